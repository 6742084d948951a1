"""Check a loss's labels, and find what each one's slice counts for."""

from __future__ import annotations

from functools import partial

from ..._ir.rows import Numbers
from ..._lanes import Vector, select
from ..._lanes.statements import Variable
from ..._lanes.values import Word, branch
from ..tables.segments import OverEntries


class WeighLabels(OverEntries):
    """`weights[labels] / total`, and 0 for a label that is ignored.

    There are `n.rows` classes. If `n.ignores`, the label `n.padding` is ignored, and need not be one of them.
    """

    labels: Numbers
    weights: Numbers | None = None
    total: Numbers | None = None
    out: Numbers | None = None  # without it, the labels are only checked

    def _share(self, label: Word) -> Vector:
        one = self.thread.zero.pick([0]).like(1)
        weight = self.weights.number(label).pick([0]) if self.weights else one
        if not self.total:
            return weight
        total = self.total.number(label.like(0)).pick([0])
        return select((total == 0) | (weight == 0), 0, weight / total)  # a mean over a total of 0 is 0

    def run(self) -> None:
        n, signs = self.n, Variable(self.n.items.like(0))
        for entry in self.thread.items():
            label = self.labels.integer(entry)
            ignored = (n.ignores > 0) & label.equals(n.padding)
            sign = label | (n.rows - 1 - label)  # negative outside the classes, with no branch
            signs.value |= select(ignored, 0, sign)
            if self.out:
                nothing = partial(self.thread.zero.pick, [0])
                self.out.set_number(entry, branch(ignored | (sign < 0), nothing, partial(self._share, label)))
        self.report(signs.value < 0)
