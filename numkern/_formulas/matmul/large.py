"""An entry of `log(exp(a) @ exp(b))`: from the shifted product where that is safe, and otherwise exactly.

A *factor* is `exp(x - shift) * 2**headroom`, where `shift` is the floor of the row's or column's maximum. A
finite `x` never gets a factor under the square root of the smallest normal number. So no product underflows,
a sum of them is 0 only if every term is dropped, and the error of that raising has a known bound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from math import inf

import numpy as np

from ..._ir.rows import Numbers, RowKernel, Rows
from ..._ir.stages import LOWEST, Entries, Kernel, Part, State, elementwise, reduction, slicewise
from ..._lanes import Mask, Vector, exp_nonpositive, floor, fma, maximum, select
from ..._lanes.elementary import log_shifted
from ..._lanes.statements import Variable, steps, when
from ..._lanes.values import Word
from ..log_terms import log_of_weights, log_times, relative_weight
from ..slices.sums import empty_sum

_SPARE_BITS = 20  # between the largest factor and the square root of overflow, which leaves room for the sum

Pairs = Callable[[], Iterator[tuple[Vector, Vector]]]


def _half_range(x: Vector) -> int:
    return int(np.finfo(x.dtype).maxexp) // 2 - 1


def headroom(x: Vector) -> int:
    return _half_range(x) - _SPARE_BITS


def shifted_exp(x: Vector, shift: Vector, lowest: float) -> Vector:
    """`exp(max(x - shift, lowest))` for a whole `shift`, without the rounding of the difference."""
    rounded = x - shift
    power = exp_nonpositive(maximum(rounded, lowest))
    return fma(power, select(rounded > lowest, x - (rounded + shift), 0), power)


def factor(x: Vector, shift: Vector) -> Vector:
    """NaN for NaN and for `+inf`, which sends the whole row or column the exact way."""
    lowest = -(_half_range(x) + headroom(x)) * math.log(2)
    return select(x == -inf, 0, shifted_exp(x, shift, lowest) * 2.0 ** headroom(x))


def _larger(earlier: State, later: State) -> State:
    return (maximum(earlier[0], later[0]),)


@reduction("x_max", combine=_larger, identity=(LOWEST,))
def largest_of_line(part: Part, x: Entries) -> State:
    return (part.max(lambda x: x, x),)


@slicewise("shift")
def shift_of_line(x_max: Vector) -> Vector:
    return floor(x_max)


FACTORS = Kernel("factors", largest_of_line, shift_of_line, elementwise("factor")(factor), inputs=("x",))


def quick_entry(product: Vector, shift: Vector, terms: Word) -> tuple[Vector, Mask]:
    """The entry from a sum of products of factors, and whether raised factors may have spoilt it."""
    least = product.like(terms) * (16 * 2.0**-_SPARE_BITS / float(np.finfo(product.dtype).eps))
    entry = select(product == 0, -inf, log_shifted(product, -2 * headroom(product), shift))
    return entry, ~((product >= least) & (product < inf) | (product == 0))


def exact_entry(pairs: Pairs, zero: Vector, any_lane: Callable[[Mask], Mask]) -> Vector:
    """The logsumexp of `x + y` over the pairs. Where this is needed, most terms are too small for an exp."""
    limits, top, total = np.finfo(zero.dtype), Variable(zero.like(-inf)), empty_sum(zero)
    for x, y in pairs():
        top.value = maximum(top.value, x + y)
    negligible = maximum(top.value + 2 * math.log(limits.eps), limits.min)
    for x, y in pairs():
        with when(any_lane(~(x + y < negligible))):
            total.add(relative_weight(log_times(x, y), top.value))
    return log_of_weights(top.value, total.rounded())


class Finish(RowKernel):
    """The entries, from a library's product of the factors. `a` has `n.rows` rows of `n.length` numbers.

    With no `product`, `out` already holds them, apart from NaN for those in doubt.
    """

    a: Numbers
    b: Rows
    out: Rows
    row_shifts: Numbers | None = None
    column_shifts: Rows | None = None
    product: Rows | None = None

    def _exact(self, row: Word, matrix: Word, column: Word) -> Vector:
        def pairs() -> Iterator[tuple[Vector, Vector]]:
            for k in steps(0, length := self.n.length):
                yield self.a.number(row * length + k), self.b.load(matrix * length + k, column)

        return exact_entry(pairs, self.thread.zero, self.thread.any_lane)

    def _quick(self, row: Word, matrix: Word, column: Word) -> tuple[Vector, Mask]:
        if self.product and self.row_shifts and self.column_shifts:
            shift = self.row_shifts.number(row) + self.column_shifts.load(matrix, column)
            return quick_entry(self.product.load(row, column), shift, self.n.length)
        entry = self.out.load(row, column)
        return entry, entry != entry

    def run(self) -> None:
        for row in self.thread.items():
            matrix = divmod(row, self.n.rows)[0]
            for column in self.thread.columns():
                quick, doubtful = self._quick(row, matrix, column)
                entry = Variable(quick)
                with when(self.thread.any_lane(doubtful)):
                    entry.value = select(doubtful, self._exact(row, matrix, column), quick)
                self.out.store(row, column, entry.value)
