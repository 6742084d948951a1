"""Arithmetic on whole rows, and the scratch memory that holds them.

For one series the CPU's lanes share out a row. So all but `entries` and `copy_entries` take only rows of
scratch, which are padded with zeros to whole vectors.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Iterator, Sequence

from numkern._lanes import Vector, any_lane, fma, select
from numkern._lanes.statements import rolled, steps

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


def add_product(
    target: View, left: View, right: View, *, is_triangle: bool = False, rounding: Vector | None = None
) -> None:
    """Add `left @ right`. The zeros of `right` cost little, as do those of a lower triangle `left`."""
    together, last = right.storage.rows, right.length - 1
    for first in steps(0, right.length, together):
        terms = [(first + k).minimum(last) for k in range(together)]
        for j in along(right[first]):
            parts: list[Vector] = [select(first + k > last, 0, right[i, j]) for k, i in enumerate(terms)]
            with when(any_lane(functools.reduce(operator.add, map(abs, parts)) != 0)):
                for k in between(first if is_triangle else 0, left.length):
                    total = target[k, j]
                    for i, part in zip(terms, parts, strict=True):
                        total = added(total, left[k, i], part, rounding)
                    target[k, j] = total


def multiply(
    target: View, left: View, right: View, *, is_triangle: bool = False, rounding: Vector | None = None
) -> None:
    clear(target)
    add_product(target, left, right, is_triangle=is_triangle, rounding=rounding)


def mirror(source: View, target: View) -> None:
    """Set both triangles of `target` from the lower one of `source`."""
    for i in rolled(source.length):
        for j in rolled(i + 1):
            target[i, j] = target[j, i] = source[i, j]


def symmetrise(source: View, target: View) -> None:
    for i in rolled(source.length):
        for j in rolled(i + 1):
            target[i, j] = target[j, i] = fma(source[i, j], 0.5, source[j, i] * 0.5)
