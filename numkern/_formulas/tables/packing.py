"""Move entries along one axis of an array, which is how groups of any sizes become dense slices.

`loose[k, entry]` belongs at `packed[k, places[entry]]`. Both directions go through the loose array in order.
The packed one is then met as one stream for each group, which the cache serves far better than a gather.
"""

from __future__ import annotations

from ..._ir.rows import Numbers, RowKernel, Rows
from ..._lanes.values import Word, branch


class _Moving(RowKernel):
    """`n.entries` is the length of the loose axis, and `n.length` that of the packed one."""

    places: Numbers

    def _packed(self, item: Word) -> Word:
        n = self.n
        k, entry = branch(item < n.entries, lambda: (item.like(0), item), lambda: divmod(item, n.entries))
        return k * n.length + self.places.integer(entry)


class PackNumbers(_Moving):
    source: Numbers
    out: Numbers

    def run(self) -> None:
        for item in self.thread.items():
            self.out.set_number(self._packed(item), self.source.number(item))


class UnpackNumbers(_Moving):
    source: Numbers
    out: Numbers

    def run(self) -> None:
        for item in self.thread.items():
            self.out.set_number(item, self.source.number(self._packed(item)))


class PackRows(_Moving):
    source: Rows
    out: Rows

    def run(self) -> None:
        for item in self.thread.items():
            packed = self._packed(item)
            for column in self.thread.columns():
                self.out.store(packed, column, self.source.load(item, column))


class UnpackRows(_Moving):
    source: Rows
    out: Rows

    def run(self) -> None:
        for item in self.thread.items():
            packed = self._packed(item)
            for column in self.thread.columns():
                self.out.store(item, column, self.source.load(packed, column))
