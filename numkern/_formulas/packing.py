"""Gather entries along one axis of an array, which is how groups of any sizes become dense slices."""

from __future__ import annotations

from math import inf

from .._ir.rows import Numbers, RowKernel, Rows
from .._lanes import Vector, select
from .._lanes.values import Mask, Word, branch


class _Taking(RowKernel):
    """`out[k, place] = source[k, picks[place]]`, for `length` places in `source` and `entries` in `out`."""

    picks: Numbers

    def _source_of(self, item: Word) -> tuple[Mask, Word]:
        """Whether an item is padding, and an item of `source` that may be read either way."""
        n = self.n
        before, place = branch(
            item < n.entries, lambda: (item.like(0), item), lambda: divmod(item, n.entries)
        )
        pick = self.picks.integer(place)
        return pick < 0, before * n.length + select(pick < 0, 0, pick)

    def _padding(self) -> Vector:
        return select(self.n.logs > 0, self.thread.zero.like(-inf), 0)


class TakeNumbers(_Taking):
    source: Numbers
    out: Numbers

    def run(self) -> None:
        for item in self.thread.items():
            padding, own = self._source_of(item)
            self.out.set_number(item, select(padding, self._padding(), self.source.number(own)))


class TakeRows(_Taking):
    source: Rows
    out: Rows

    def run(self) -> None:
        for item in self.thread.items():
            padding, own = self._source_of(item)
            for column in self.thread.columns():
                self.out.store(item, column, select(padding, self._padding(), self.source.load(own, column)))
