"""The wide form of a matrix kernel: a block of threads has one item, and they share out each row's entries.

Every thread runs all the rest of the formula, on the same numbers. So they all meet at every barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from numkern._formulas.matrices import Variable, View
from numkern._formulas.matrices.band import Band, Range
from numkern._lanes import Vector, fma, select
from numkern._lanes.statements import steps
from numkern._lanes.values import Word

from .geometry import LARGEST_BLOCK, WARP
from .instructions import States, barrier, thread_index
from .thread_groups import exchange

_LOADS = 8  # a thread starts this many loads before it waits for any


def block_size(row_length: int) -> int:
    return WARP if row_length <= 2 * WARP else min(8 * WARP, LARGEST_BLOCK)


class ThreadBlock:
    """The threads of one item, which compute on numbers like `zero`."""

    neighbours = 1

    def __init__(self, size: int, zero: Vector) -> None:
        self.size, self._member = size, thread_index(zero.builder)
        self._shared_memory = States.shared(zero, LARGEST_BLOCK)

    def along(self, entries: Range) -> Iterator[Word]:
        """Outside this loop any thread may use any entry, so a barrier stands on either side."""
        barrier(self._member.builder)
        yield from steps(entries.start + self._member, entries.stop, self.size)
        barrier(self._member.builder)

    def combined(self, part: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        for bit in range(self.size.bit_length() - 1):
            part = combine(part, *exchange(self._shared_memory, (part,), self._member.like(1 << bit)))
        return part

    def multiply(self, matrix: View, x: View, y: View, band: Band) -> None:
        """A thread for each row. Their loads are adjacent if the matrix lies by columns."""
        for i in self.along(Range(y.length.like(0), y.length)):
            total, (start, stop) = Variable(x.zero), band.columns(i)
            for first in steps(start, stop, _LOADS):
                part = x.zero
                for k in range(_LOADS):
                    j = (first + k).minimum(stop - 1)
                    part = fma(matrix[i, j], select(first + k < stop, x[j], 0), part)
                total.value += part
            y[i] = total.value
