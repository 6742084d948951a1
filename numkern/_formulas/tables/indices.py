"""Kernels on indices: check them, sort them into runs, and count and weigh the entries of segments."""

from __future__ import annotations

from ..._ir.rows import PADDING, Numbers, RowKernel
from ..._lanes import select
from ..._lanes.statements import Variable, when
from ..._lanes.values import branch
from .segments import OverEntries, OverSegments


class Check(OverEntries):
    """Copy indices as int64, with `PADDING` for the padding."""

    indices: Numbers
    out: Numbers

    def run(self) -> None:
        signs = Variable(self.n.items.like(0))
        for entry in self.thread.items():
            row = self.indices.integer(entry)
            signs.value |= row | (self.n.rows - 1 - row)  # negative for a bad index, with no branch
            self.out.set_integer(entry, select(row.equals(self.n.padding), PADDING, row))
        self.report(signs.value < 0)


class CheckOffsets(OverSegments):
    """Copy offsets as int64."""

    out: Numbers

    def run(self) -> None:
        for bag in self.thread.items():
            self.out.set_integer(bag, self.span(bag)[0])


class Sort(RowKernel):
    """Sort the entries by row, stably and with padding first. Each device has its own algorithm."""

    ids: Numbers
    order: Numbers
    starts: Numbers  # of the runs of entries that hit one row
    targets: Numbers  # their rows
    found: Numbers  # how many there are


class Count(OverSegments):
    """How many entries of each segment are not padding."""

    ids: Numbers | None = None  # runs hold no padding
    out: Numbers

    def run(self) -> None:
        for segment in self.thread.items(self.segment_count()):
            self.out.set_integer(segment, self.count(self.ids, *self.span(segment)))


class Own(OverSegments):
    """The segment of each entry."""

    out: Numbers

    def run(self) -> None:
        segment, end = Variable(self.n.items.like(-1)), Variable(self.n.items.like(0))
        for entry in self.thread.items():
            with when(~(entry < end.value)):
                segment.value = self.holding(entry)
                end.value = branch(segment.value < 0, lambda: end.value, lambda: self.span(segment.value)[1])
            self.out.set_integer(self.position(entry), segment.value)


class Share(OverEntries):
    """`weights / counts[owners]` for each entry that is not padding."""

    ids: Numbers
    weights: Numbers | None = None
    counts: Numbers
    owners: Numbers
    out: Numbers

    def run(self) -> None:
        for entry in self.thread.items():
            with when(self.picks(self.ids.integer(entry))):
                count = self.counts.number(self.owners.integer(entry)).pick([0])
                self.out.set_number(
                    entry, (self.weights.number(entry).pick([0]) if self.weights else 1) / count
                )
