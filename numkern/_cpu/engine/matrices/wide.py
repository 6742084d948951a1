"""The storage of a kernel's wide form, where the lanes hold neighbouring entries of one item's row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numkern._formulas.matrices import Variable, View, Word, span
from numkern._formulas.matrices.band import Band, Range
from numkern._ir.matrices import WIDE_BYTES
from numkern._lanes import Vector, fma
from numkern._lanes.arithmetic import reduce_lanes
from numkern._lanes.statements import rolled
from numkern._lanes.target import REGISTER_BYTES

from ..formats import write_as
from ..transposing import lane_sums
from .schedule import ALONE_BYTES
from .storage import InLanes

# With this many, the sums wait for each other least and still fit in registers.
_ROWS = 8 if REGISTER_BYTES == 64 else 4


class _Stretch(Word):
    """An index that stands for a vector of neighbouring entries. Any other gives one entry, in every lane."""


@dataclass(frozen=True)
class AlongRows(InLanes):
    entry_bytes: int = WIDE_BYTES

    @property
    def lane_group(self) -> AlongRows:
        return self

    def narrowed(self) -> AlongRows:
        return replace(self, entry_bytes=ALONE_BYTES)

    def for_index(self, index: Any) -> InLanes:
        return replace(self, shared=None) if isinstance(index, _Stretch) else self

    @property
    def neighbours(self) -> int:
        return self.lanes

    def along(self, entries: Range) -> Iterator[Word]:
        first = entries.start & -self.lanes
        for k in rolled(divmod(entries.stop - first + (self.lanes - 1), self.lanes)[0]):
            yield _Stretch(k.builder, (first + k * self.lanes).llvm)

    def combined(self, part: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        return reduce_lanes(part, combine).pick([0] * self.lanes)

    def multiply(self, matrix: View, x: View, y: View, band: Band) -> None:
        for first in span(0, matrix.length, _ROWS):
            totals = [Variable(x.zero) for _ in range(_ROWS)]
            for j in self.along(band.columns(first, _ROWS)):
                for k, total in enumerate(totals):
                    total.value = fma(matrix[first + k, j], x[j], total.value)
            write_as(y.rows_from(first).address, lane_sums([total.value for total in totals]), self.precision)
