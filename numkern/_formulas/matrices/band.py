"""The band of a square matrix, which keeps a loop away from the entries that do not count."""

from __future__ import annotations

from typing import NamedTuple

from numkern._lanes import Vector, maximum
from numkern._lanes.arithmetic import reduce_lanes
from numkern._lanes.values import INT32, INT64, Scalar, Word


def largest_index(x: Vector, alike: bool = False) -> Word:
    """Of the whole numbers in the lanes, which may be known to be `alike`."""
    builder = x.builder
    top = x if alike or isinstance(x, Scalar) else reduce_lanes(x, maximum)
    number = top.llvm if isinstance(x, Scalar) else builder.extract_element(top.llvm, INT32(0))
    return Word(builder, builder.fptosi(number, INT64))


class Range(NamedTuple):
    start: Word
    stop: Word  # not less than `start`


class Band(NamedTuple):
    """The main diagonal, and some on either side of it."""

    below: Word
    above: Word
    side: Word  # of the matrix

    @classmethod
    def whole(cls, side: Word) -> Band:
        return cls(side, side, side)

    @property
    def T(self) -> Band:
        return Band(self.above, self.below, self.side)

    def columns(self, first: Word, rows: int = 1) -> Range:
        """Those in which some `rows` from `first` on meet the band."""
        first = Word(first.builder, first.llvm)  # no longer an index that may stand for several
        stop = (first + rows + self.above).minimum(self.side)
        return Range((first - first.minimum(self.below)).minimum(stop), stop)
