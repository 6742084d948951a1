"""Loops and sums along a row, for a formula that also has a *wide* form.

Ordinarily each lane of the CPU, or thread of a GPU, has an item of its own. In a kernel's wide form they
share out the entries of one item's rows instead, which suits a few large items. Inside a loop `along` a row,
an entry is then only a part of the row, and a sum must be finished by `sum_over`. On the CPU such rows must
be contiguous, and fill whole vectors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial

from numkern._lanes import Mask, Vector, any_lane, maximum, minimum
from numkern._lanes.statements import rolled, span, when
from numkern._lanes.values import INT32, Word, branch, each

from .band import Band, Range
from .sums import has_registers_to_spare, row_dots
from .views import View


def along(
    row: View, loop: Callable[[Word], Iterator[Word]] = rolled, *, within: Range | None = None
) -> Iterator[Word]:
    """For a `for` statement over all of a row, or at least a part. It may not hold another such loop."""
    start, stop = entries = within or Range(row.length.like(0), row.length)
    return (
        row.storage.lane_group.along(entries)
        if row.storage.lane_group
        else (start + k for k in loop(stop - start))
    )


def neighbours(row: View) -> int:
    """How many entries an index from `along` stands for."""
    return row.storage.lane_group.neighbours if row.storage.lane_group else 1


def _over(row: View, part: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    return row.storage.lane_group.combined(part, combine) if row.storage.lane_group else part


def sum_over(row: View, part: Vector) -> Vector:
    return _over(row, part, operator.add)


def max_over(row: View, part: Vector) -> Vector:
    return _over(row, part, maximum)


def min_over(row: View, part: Vector) -> Vector:
    return _over(row, part, minimum)


def any_item(row: View, condition: Mask) -> Mask:
    """`any_lane`, for a condition on single entries. In the CPU's wide form the first lane speaks for all."""
    if row.storage.lane_group and row.zero.lanes > 1:
        return Mask(condition.builder, condition.builder.extract_element(condition.llvm, INT32(0)))
    return any_lane(condition)


def fill(row: View, number: float, within: Range | None = None) -> None:
    for j in along(row, each, within=within):
        row[j] = number


def products(matrix: View, x: View, spare: View, band: Band) -> Iterator[tuple[Word, Vector]]:
    """For a `for` statement along `matrix @ x`. It may be kept in the scratch `spare` meanwhile."""
    if lane_group := x.storage.lane_group:
        lane_group.multiply(matrix, x, spare, band)
        yield from ((i, spare[i]) for i in along(spare))
        return
    together = 8 if has_registers_to_spare(x) else x.storage.rows
    is_done = spare.storage.multiply_alone(matrix, x, spare, band) if spare.storage.is_alone else None

    def summed(first: Word) -> tuple[Vector, ...]:
        start, stop = band.columns(first, together)
        return (*row_dots(matrix.T.rows_from(start).T, first, x.rows_from(start), stop - start, together),)

    def read(first: Word) -> tuple[Vector, ...]:
        return tuple(spare[(first + k).minimum(matrix.length - 1)] for k in range(together))

    for first in span(0, matrix.length, together):
        totals = (
            summed(first)
            if is_done is None
            else branch(is_done, partial(read, first), partial(summed, first))
        )
        for k, total in enumerate(totals):
            with when(first + k < matrix.length):
                yield first + k, total
