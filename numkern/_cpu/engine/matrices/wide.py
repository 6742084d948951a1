"""The storage of a kernel's wide form, where the lanes hold neighbouring entries of one item's row."""

from __future__ import annotations

from dataclasses import dataclass

from numkern._formulas.matrices import Variable, View, Word, span
from numkern._formulas.matrices.wide import along
from numkern._ir.matrices import WIDE_BYTES
from numkern._lanes import Vector, fma
from numkern._lanes.target import REGISTER_BYTES

from ..formats import read_as, write_as
from .storage import InLanes

_ROWS = 8 if REGISTER_BYTES == 64 else 4  # whose sums wait for each other least and still fit in registers


def _pair_sums(x: Vector, y: Vector, count: int) -> Vector:
    """Each holds `count` unfinished sums in turn. The result holds those of both, in half as many parts."""
    starts = range(0, x.lanes, 2 * count)
    picks = [side + start + k for start in starts for side in (0, x.lanes) for k in range(count)]
    return x.pick(picks, y) + x.pick([k + count for k in picks], y)


def _lane_sums(parts: list[Vector]) -> Vector:
    """The sum of each one's lanes. Together they take far fewer shuffles than one by one."""
    count = 1
    while len(parts) > 1:
        parts = [_pair_sums(x, y, count) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        count *= 2
    (sums,) = parts
    while sums.lanes > count:
        sums = sums.pick(range(sums.lanes // 2)) + sums.pick(range(sums.lanes // 2, sums.lanes))
    return sums


@dataclass(frozen=True)
class AlongRows(InLanes):
    entry_bytes: int = WIDE_BYTES

    @property
    def width(self) -> int:
        return self.lanes

    def read_stretch(self, address: Word) -> Vector:
        return read_as(address, self.lanes, self.precision, self.precision)

    def write_stretch(self, address: Word, x: Vector) -> None:
        write_as(address, x, self.precision)

    def multiply(self, matrix: View, x: View, y: View) -> None:
        for first in span(0, matrix.length, _ROWS):
            totals = [Variable(x.zero) for _ in range(_ROWS)]
            for j in along(x):
                for k, total in enumerate(totals):
                    total.value = fma(matrix[first + k, j], x[j], total.value)
            self.write_stretch(y.rows_from(first).address, _lane_sums([total.value for total in totals]))
