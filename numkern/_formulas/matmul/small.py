"""log_matmul and its derivatives for one pair of matrices. They take any size, but suit small ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from numkern._lanes import Mask, Vector, any_lane, floor, maximum, select
from numkern._lanes.statements import repeat_while, steps

from ..log_terms import finite_or_zero
from ..matrices import Variable, View, Word, each, matrix_kernel, row_dots, when
from .derivatives import (
    ExactEntry,
    Line,
    add_compensated,
    exact_factor,
    has_terms,
    moved_factor,
    quick_gradient,
    quick_shares,
    quick_tangent,
)
from .large import exact_entry, factor, quick_entry

_LEAST_BLOCK = 32


def _shift(x: View) -> Vector:
    top = Variable(x.zero.like(np.finfo(x.zero.dtype).min))
    for k in each(x.length):
        top.value = maximum(top.value, x[k])
    return floor(top.value)


def factors_of(x: View, found: View, form: Callable[[Vector, Vector], Vector] = factor) -> Vector:
    """Of a row or a column. Gives its shift."""
    shift = _shift(x)
    for k in each(x.length):
        found[k] = form(x[k], shift)
    return shift


def _products(matrix: View, x: View) -> Iterator[tuple[Word, Vector]]:
    """For a `for` statement along `matrix @ x`.

    It sums in blocks of about the root of `x`'s length, which bounds the error by as many eps.
    """
    builder, block = x.length.builder, Variable(x.length.like(_LEAST_BLOCK))
    for _ in repeat_while(builder, lambda: block.value * block.value < x.length):
        block.value *= 2
    for first in steps(0, matrix.length, x.storage.rows):
        totals = list(map(Variable, row_dots(matrix, first, x, x.length.minimum(block.value))))
        start = Variable(block.value)
        for _ in repeat_while(builder, lambda: start.value < x.length):  # noqa: B023 (called at once)
            rest, count = x.rows_from(start.value), (x.length - start.value).minimum(block.value)
            for total, part in zip(
                totals, row_dots(matrix.T.rows_from(start.value).T, first, rest, count), strict=True
            ):
                total.value += part
            start.value += block.value
        for k, total in enumerate(totals):
            with when(first + k < matrix.length):
                yield first + k, total.value


def _multiply(matrix: View, x: View, sums: View) -> None:
    for i, total in _products(matrix, x):
        sums[i] = total


def _add_products(matrix: View, x: View, sums: View) -> None:
    for i, total in _products(matrix, x):
        sums[i] += total


def _pairs(row: View, column: View) -> Iterator[tuple[Vector, Vector]]:
    for k in each(row.length):
        yield row[k], column[k]


@matrix_kernel("(n,k),(k,m)->(n,m)", scratch="(k),(m,k),(m),(m)")
def small_product(a: View, b: View, c: View, row: View, columns: View, shifts: View, sums: View) -> None:
    for j in each(columns.length):
        shifts[j] = factors_of(b.T[j], columns[j])
    for i in each(a.length):
        shift = factors_of(a[i], row)
        _multiply(columns, row, sums)
        for j in each(columns.length):
            quick, doubtful = quick_entry(sums[j], shift + shifts[j], row.length)
            c[i, j] = quick
            with when(any_lane(doubtful)):
                c[i, j] = select(
                    doubtful, exact_entry(partial(_pairs, a[i], b.T[j]), c.zero, any_lane), quick
                )


class _SideView(NamedTuple):
    """`a` or the transpose of `b`, with room for its factors. With a tangent `v`, they have one too."""

    x: View
    factors: View
    v: View | None = None
    moved: View | None = None

    def line(self, i: Word) -> Line:
        return Line(self.x[i], self.v and self.v[i])

    def find_factors(self) -> None:
        for i in each(self.x.length):
            factors_of(self.x[i], self.factors[i], exact_factor)
            if self.v and self.moved:
                for k in each(self.x.shape[1]):
                    self.moved[i, k] = moved_factor(self.x[i, k], self.factors[i, k], self.v[i, k])

    def clear_nans(self) -> None:
        """They have put their lines in doubt, where the shares are 0."""
        for i in each(self.x.length):
            for k in each(self.x.shape[1]):
                for found in filter(None, (self.factors, self.moved)):
                    found[i, k] = finite_or_zero(found[i, k])


def _totals(
    left: _SideView, right: _SideView, totals: View, moved_totals: View | None
) -> Iterator[tuple[Word, Word, Vector, Vector | None]]:
    """For a `for` statement over the entries, with the product of the factors and its tangent."""
    left.find_factors()
    right.find_factors()
    for i in each(left.x.length):
        _multiply(right.factors, left.factors[i], totals[i])
        if left.moved and right.moved and moved_totals:
            _multiply(right.factors, left.moved[i], moved_totals[i])
            _add_products(right.moved, left.factors[i], moved_totals[i])
        for j in each(right.x.length):
            yield i, j, totals[i, j], moved_totals[i, j] if moved_totals else None


def _if_doubted(doubt: Mask, row: Line, column: Line, weights: View) -> Iterator[ExactEntry]:
    """For a `for` statement whose body runs if any lane's entry is in doubt and has terms."""
    with when(any_lane(doubt), likely=False), when(any_lane(doubt & has_terms(row.x, column.x))):
        yield ExactEntry(row, column, weights)


@matrix_kernel("(n,k),(k,m),(n,k),(k,m)->(n,m)", scratch="(n,k),(m,k),(n,k),(m,k),(n,m),(k)")
def small_jvp(a: View, b: View, v_a: View, v_b: View, v_c: View, *work: View) -> None:
    rows, columns, moved_rows, moved_columns, totals, weights = work
    left, right = _SideView(a, rows, v_a, moved_rows), _SideView(b.T, columns, v_b.T, moved_columns)
    for i, j, total, moved_total in _totals(left, right, totals, v_c):
        tangent, doubt = quick_tangent(total, moved_total)
        v_c[i, j] = select(doubt, 0, tangent)
        for entry in _if_doubted(doubt, left.line(i), right.line(j), weights):
            v_c[i, j] = select(doubt, entry.tangent(), tangent)


def _quick_gradient(
    own: _SideView, other: _SideView, shares: View, moved_shares: View | None, gradient: View, spare: View
) -> None:
    for i in each(own.x.length):
        if other.moved and moved_shares:
            _multiply(other.moved.T, shares[i], spare)
            _add_products(other.factors.T, moved_shares[i], spare)
        for k, total in _products(other.factors.T, shares[i]):
            moves = (own.moved[i, k], spare[k]) if own.moved else ()
            gradient[i, k] = quick_gradient(own.factors[i, k], total, *moves)


def _add_exact_terms(
    left: _SideView, right: _SideView, g: View, doubts: View, gradients: tuple[View, View], weights: View
) -> None:
    """The factors are no longer needed, so their room takes what rounding takes from the sums."""
    (for_left, for_right), errors = gradients, (left.factors, right.factors)
    for lost in errors:
        lost.fill(0)
    for i in each(g.length):
        for j in each(g.shape[1]):
            doubt = doubts[i, j] != 0
            for entry in _if_doubted(doubt, left.line(i), right.line(j), weights):
                for k, term in entry.gradients(g[i, j], doubt):
                    add_compensated(for_left[i], errors[0][i], k, term)
                    add_compensated(for_right[j], errors[1][j], k, term)
    for gradient, lost in zip(gradients, errors, strict=True):
        for i in each(gradient.length):
            for k in each(weights.length):
                gradient[i, k] += lost[i, k]


def _gradients(
    left: _SideView,
    right: _SideView,
    g: View,
    for_a: View,
    for_b: View,
    moved_shares: View | None,
    *work: View,
) -> None:
    (shares, doubts, spare), doubted = work, Variable(g.zero != 0)
    for i, j, total, moved_total in _totals(left, right, shares, moved_shares):
        shares[i, j], moved_share, doubt = quick_shares(total, moved_total, g[i, j])
        if moved_shares:
            moved_shares[i, j] = moved_share
        doubts[i, j] = select(doubt, total.like(1), 0)
        doubted.value |= doubt
    with when(any_lane(doubted.value), likely=False):
        left.clear_nans()
        right.clear_nans()
    _quick_gradient(left, right, shares, moved_shares, for_a, spare)
    _quick_gradient(right, left, shares.T, moved_shares and moved_shares.T, for_b.T, spare)
    with when(any_lane(doubted.value), likely=False):
        _add_exact_terms(left, right, g, doubts, (for_a, for_b.T), spare)


_GRADIENT_WORK = "(n,m),(n,m),(k)"


@matrix_kernel("(n,k),(k,m),(n,m)->(n,k),(k,m)", scratch=f"(n,k),(m,k),{_GRADIENT_WORK}")
def small_vjp(
    a: View, b: View, g: View, for_a: View, for_b: View, rows: View, columns: View, *work: View
) -> None:
    _gradients(_SideView(a, rows), _SideView(b.T, columns), g, for_a, for_b, None, *work)


@matrix_kernel(
    "(n,k),(k,m),(n,m),(n,k),(k,m)->(n,k),(k,m)", scratch=f"(n,k),(m,k),(n,k),(m,k),(n,m),{_GRADIENT_WORK}"
)
def small_hvp(a: View, b: View, g: View, v_a: View, v_b: View, for_a: View, for_b: View, *work: View) -> None:
    rows, columns, moved_rows, moved_columns, *others = work
    left, right = _SideView(a, rows, v_a, moved_rows), _SideView(b.T, columns, v_b.T, moved_columns)
    _gradients(left, right, g, for_a, for_b, *others)
