"""Loops and sums along a row, which serve whether a `Vector` holds many items or many entries of one row.

The CPU runs a kernel's `wide` form in the second way, which suits a few large items. Its rows must then be
contiguous, and fill whole vectors. An ordinary index still gives one entry, in every lane.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

from numkern._lanes import Vector, maximum, minimum
from numkern._lanes.arithmetic import reduce_lanes
from numkern._lanes.statements import rolled
from numkern._lanes.values import Word, each

from .sums import row_products
from .views import Stretch, View


def along(row: View, loop: Callable[[Word], Iterator[Word]] = rolled) -> Iterator[Word]:
    """For a `for` statement over all of a row, a `Vector` at a time."""
    width = row.storage.width
    if width == 1:
        return loop(row.length)
    return (Stretch(k.builder, (k * width).llvm) for k in rolled(divmod(row.length, width)[0]))


def _over(row: View, part: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Finish what a loop `along` the row has gathered."""
    return part if row.storage.width == 1 else reduce_lanes(part, combine).pick([0] * part.lanes)


def sum_over(row: View, part: Vector) -> Vector:
    return _over(row, part, operator.add)


def max_over(row: View, part: Vector) -> Vector:
    return _over(row, part, maximum)


def min_over(row: View, part: Vector) -> Vector:
    return _over(row, part, minimum)


def fill(row: View, number: float) -> None:
    for j in along(row, each):
        row[j] = number


def products(matrix: View, x: View, spare: View) -> Iterator[tuple[Word, Vector]]:
    """For a `for` statement along `matrix @ x`. The wide form keeps that in `spare` meanwhile."""
    if x.storage.width == 1:
        yield from row_products(matrix, x, x.length)
        return
    x.storage.multiply(matrix, x, spare)
    for i in along(spare):
        yield i, spare[i]
