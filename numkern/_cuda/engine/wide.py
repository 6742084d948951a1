"""The wide form of a matrix kernel: a block of threads has one item, and they share out each row's entries.

Every thread runs all the rest of the formula, on the same numbers. So they all meet at every barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from numkern._formulas.matrices import Variable, View
from numkern._formulas.matrices.band import Band, Range
from numkern._lanes import Vector, fma, select
from numkern._lanes.statements import steps
from numkern._lanes.values import INT64, Scalar, Word

from ..runtime.toolkit import cuda, device, types
from .geometry import LARGEST_BLOCK, WARP
from .thread_groups import exchange

_LOADS = 8  # that a thread waits for together


def block_size(row_length: int) -> int:
    return WARP if row_length <= 2 * WARP else min(8 * WARP, LARGEST_BLOCK)


@device
def _wait() -> None:
    cuda.syncthreads()


@device
def _swap(shared_memory: Any, number: float, distance: int) -> float:
    other: float = exchange(shared_memory, (number,), distance)[0]
    return other


class Block:
    """The threads of one item. `shared_memory` is a Numba type and a value, with room for `exchange`."""

    neighbours = 1

    def __init__(self, context: Any, size: int, member: Word, shared_memory: tuple[Any, ir.Value]) -> None:
        self._context, self.size, self._member, self._shared_memory = context, size, member, shared_memory

    def _call(self, function: Any, *arguments: tuple[Any, ir.Value]) -> ir.Value:
        typing = self._context.typing_context
        kind = typing.resolve_value_type(function)
        signature = typing.resolve_function_type(kind, tuple(each[0] for each in arguments), {})
        return self._context.get_function(kind, signature)(
            self._member.builder, [each[1] for each in arguments]
        )

    def along(self, entries: Range) -> Iterator[Word]:
        """Outside this loop any thread may use any entry, so a barrier stands on either side."""
        self._call(_wait)
        yield from steps(entries.start + self._member, entries.stop, self.size)
        self._call(_wait)

    def combined(self, part: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        memory = self._shared_memory
        for bit in range(self.size.bit_length() - 1):
            other = self._call(_swap, memory, (memory[0].dtype, part.llvm), (types.int64, INT64(1 << bit)))
            part = combine(part, Scalar(part.builder, other))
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
