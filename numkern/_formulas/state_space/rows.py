"""Arithmetic on whole rows, and the scratch memory that holds them.

For one series the CPU's lanes share out a row. So all but `entries` and `copy_entries` take only rows of
scratch, which are padded with zeros to whole vectors.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from numkern._lanes import Vector, any_lane, fma, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..matrices.wide import along, sum_over

Index = tuple[Word, ...]
TINY = sys.float_info.min  # a smaller variance counts as 0


class Space:
    """Hands out vectors and matrices of zeros from a kernel's scratch, which has a stack of each shape."""

    def __init__(self, counts: dict[str, int], stacks: Sequence[View]) -> None:
        self._stacks, self._left = dict(zip(counts, stacks, strict=True)), dict(counts)
        for stack in stacks:
            clear(stack)

    def take(self, shape: str, count: int = 1) -> View:
        """`shape` is like "m,d". Several matrices come as one, each under the one before."""
        self._left[shape] -= count
        assert self._left[shape] >= 0, f"the kernel needs more scratch of shape ({shape})"
        first: View = self._stacks[shape][self._left[shape]]
        return first.rows_before(first.length * count)


def between(start: Word | int, stop: Word) -> Iterator[Word]:
    for k in rolled(stop - start):
        yield k + start


def backwards(count: Word) -> Iterator[Word]:
    for k in rolled(count):
        yield count - 1 - k


def entries(view: View, index: Index = ()) -> Iterator[Index]:
    """For a `for` statement over each entry's index."""
    if len(index) == len(view.shape):
        yield index
        return
    for i in rolled(view.shape[len(index)]):
        yield from entries(view, (*index, i))


def stretches(view: View, index: Index = ()) -> Iterator[Index]:
    """As `entries`, but `along` each row."""
    if len(view.shape) == 1:
        yield from ((*index, j) for j in along(view))
        return
    for i in rolled(view.length):
        yield from stretches(view[i], (*index, i))


def copy_entries(source: View, target: View) -> None:
    for index in entries(source):
        target[index] = source[index]


def copy(source: View, target: View) -> None:
    for index in stretches(source):
        target[index] = source[index]


def clear(view: View) -> None:
    for index in stretches(view):
        view[index] = 0


def set_identity(matrix: View) -> None:
    clear(matrix)
    for i in rolled(matrix.length):
        matrix[i, i] = 1


def up_to(row: View, last: Word) -> View:
    """The part of a triangle's row that may differ from 0."""
    return row.rows_before(last + 1)


def inner(x: View, y: View) -> Vector:
    """Over the length of `x`."""
    total = Variable(x.zero)
    for j in along(x):
        total.value = fma(x[j], y[j], total.value)
    return sum_over(x, total.value)


def added(term: Vector, x: Vector, y: Vector, rounding: Vector | None) -> Vector:
    """`term + x * y`, or 0 if they cancel to within `rounding` times the term."""
    total = fma(x, y, term)
    return total if rounding is None else select(abs(total) < rounding * abs(term), 0, total)


def add_multiple(target: View, factor: Vector, row: View, rounding: Vector | None = None) -> None:
    """Over the length of `row`."""
    for j in along(row):
        target[j] = added(target[j], factor, row[j], rounding)


def add_combination(target: View, factors: View, rows: View) -> None:
    """Add `factors @ rows`."""
    for j in along(target):
        total = Variable(target[j])
        for i in rolled(factors.length):
            total.value = fma(factors[i], rows[i, j], total.value)
        target[j] = total.value


def add_product(target: View, left: View, right: View) -> None:
    """Add `left @ right`. `left` need not be scratch, and its zeros cost little."""
    for k, i in entries(left):
        factor = left[k, i]
        with when(any_lane(factor != 0)):
            add_multiple(target[k], factor, right[i])


def multiply_by_sparse(
    target: View, left: View, right: View, *, is_triangle: bool = False, rounding: Vector | None = None
) -> None:
    """Set `left @ right`, where the zeros of `right` cost little. `left` may be a lower triangle."""
    clear(target)
    for i, j in stretches(right):
        stretch = right[i, j]
        with when(any_lane(stretch != 0)):
            for k in between(i if is_triangle else 0, left.length):
                target[k, j] = added(target[k, j], left[k, i], stretch, rounding)


def square(root: View, cov: View) -> None:
    """Set `root.T @ root`, for a lower triangle."""
    clear(cov)
    for k in rolled(root.length):
        for i in rolled(k + 1):
            add_multiple(cov[i], root[k, i], up_to(root[k], k))


def mirror(source: View, target: View) -> None:
    """Set both triangles of `target` from the lower one of `source`."""
    for i in rolled(source.length):
        for j in rolled(i + 1):
            target[i, j] = target[j, i] = source[i, j]


def symmetrise(source: View, target: View) -> None:
    for i in rolled(source.length):
        for j in rolled(i + 1):
            target[i, j] = target[j, i] = fma(source[i, j], 0.5, source[j, i] * 0.5)
