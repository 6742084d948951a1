"""What one entry of `c = log(exp(a) @ exp(b))` adds to the derivatives: through products, or term by term.

With the factors `L` of `a` and `R` of `b`, a term's weight is `L[i, k] * R[k, j] / P[i, j]` for `P = L @ R`.
So the gradient for `a` is `L * ((g / P) @ R.T)`, and the other derivatives are products too. An entry of `c`
is *in doubt* if something in those products could overflow, or could underflow although its weight does not.
It is then left out of them, and its own terms are added one by one. No other entry is slowed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from math import inf, nan
from typing import NamedTuple

import numpy as np

from numkern._ir.stages import Kernel, State, elementwise
from numkern._lanes import (
    Mask,
    Vector,
    any_lane,
    exp_nonpositive,
    exp_scaled,
    fma,
    if_any,
    product,
    select,
    two_sum,
)

from ..log_terms import finite_or_zero, log_times
from ..matrices import Variable, View, Word, each, matrix_kernel, when
from ..slices.normaliser import gap
from ..slices.sums import empty_sum
from .large import headroom, largest_of_line, shift_of_line


def _is_moderate(direction: Vector) -> Mask:
    """Whether a cotangent times a tangent times a factor, summed millions of times, is far from overflow."""
    return abs(direction) < 2.0 ** (int(np.finfo(direction.dtype).maxexp) // 4 - 2)


def exact_factor(x: Vector, shift: Vector) -> Vector:
    """`exp(x - shift) * 2**headroom`. Unlike the value's factor it is never raised, but it may be 0."""
    rounded, lowest = x - shift, math.log(np.finfo(x.dtype).tiny)

    def in_full_range() -> Vector:
        power = exp_scaled(rounded, 1, headroom(x))
        corrected = fma(power, x - (rounded + shift), power)
        return select(rounded < lowest - headroom(x) * math.log(2), 0, corrected)

    def usual() -> Vector:
        power = exp_nonpositive(rounded) * 2.0 ** headroom(x)
        return fma(power, x - (rounded + shift), power)

    return if_any(rounded < lowest + 1, in_full_range, usual)


def moved_factor(x: Vector, factor: Vector, v: Vector) -> Vector:
    """A factor's tangent. NaN puts the entries of its whole row or column in doubt."""
    return select(x == -inf, 0, select(_is_moderate(v), factor * v, nan))


def quick_tangent(total: Vector, moved_total: Vector | None) -> tuple[Vector, Mask]:
    """From `P` and its tangent, the entry's tangent and whether it is in doubt.

    A factor that fell to 0 has a weight under the smallest normal number unless `P` is under `2**headroom`.
    """
    sure = (total >= 2.0 ** headroom(total)) & (total < inf)
    if moved_total is None:
        return total.like(0), ~sure
    tangent = moved_total / total
    return tangent, ~(sure & (abs(tangent) < inf))


def quick_shares(total: Vector, moved_total: Vector | None, g: Vector) -> tuple[Vector, Vector, Mask]:
    """The entry's *share* `g / P * 2**headroom`, its tangent, and whether it is in doubt."""
    (tangent, doubt), tiny = quick_tangent(total, moved_total), np.finfo(g.dtype).tiny
    share = g / (total * 2.0 ** -headroom(g))
    moved_share = -share * tangent
    kept = (abs(share) >= tiny) & ((abs(moved_share) >= tiny) | (tangent == 0))
    doubt |= ~(_is_moderate(g) & (kept | (g == 0)))
    return select(doubt, 0, share), select(doubt, 0, moved_share), doubt


def quick_gradient(
    factor: Vector, shares: Vector, moved: Vector | None = None, moved_shares: Vector | None = None
) -> Vector:
    """`shares` sums the shares times the other operand's factors. For the hvp, both have tangents."""
    total = (
        factor * shares if moved is None or moved_shares is None else moved * shares + factor * moved_shares
    )
    return total * 2.0 ** -headroom(factor)


def _flag(doubt: Mask, like: Vector, value: Vector | None) -> Vector:
    """An entry whose `value` is known to be -inf has no terms, and so nothing to doubt."""
    return select(doubt if value is None else doubt & (value != -inf), like.like(1), 0)


@elementwise("tangent", "tangent_doubt")
def _tangent(total: Vector, by_left: Vector, by_right: Vector, value: Vector | None = None) -> State:
    tangent, doubt = quick_tangent(total, by_left + by_right)
    return select(doubt, 0, tangent), _flag(doubt, total, value)


@elementwise("share", "moved_share", "doubt")
def _shares(
    total: Vector,
    g: Vector,
    by_left: Vector | None = None,
    by_right: Vector | None = None,
    value: Vector | None = None,
) -> State:
    *shares, doubt = quick_shares(
        total, None if by_left is None or by_right is None else by_left + by_right, g
    )
    return *shares, _flag(doubt, total, value)


# The same formulas on whole arrays, between plain products. `total` is `P`, and its tangent has two parts.
EXACT_FACTORS = Kernel(
    "exact_factors", largest_of_line, shift_of_line, elementwise("factor")(exact_factor), inputs=("x",)
)
MOVED_FACTORS = Kernel("moved_factors", elementwise("moved")(moved_factor), inputs=("x", "factor", "v"))
ENTRIES = Kernel("product_entries", _tangent, _shares, inputs=("total", "by_left", "by_right", "value"))
GRADIENT = Kernel(
    "product_gradient",
    elementwise("gradient")(quick_gradient),
    inputs=("factor", "shares", "moved", "moved_shares"),
)


class Line(NamedTuple):
    """A row of `a` or a column of `b`, and its tangent if the derivative has one."""

    x: View
    v: View | None = None


def has_terms(row: View, column: View) -> Mask:
    found = Variable(row.zero != 0)
    for k in each(row.length):
        found.value |= log_times(row[k], column[k]) != -inf
    return found.value


def _term(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """`x + y` and its rounding error, so that a huge `x` does not hide the differences among the `y`."""
    return log_times(x, y), finite_or_zero(two_sum(x, y)[1])


class ExactEntry:
    """One entry of `c`, term by term. It keeps their weights in `weights`, with -1 for a dropped term."""

    def __init__(self, row: Line, column: Line, weights: View) -> None:
        self._row, self._column, self._weights, zero = row, column, weights, weights.zero
        top, top_error, total = Variable(zero.like(-inf)), Variable(zero), empty_sum(zero)
        for k in each(weights.length):
            term, error = _term(row.x[k], column.x[k])
            leads = (term > top.value) | (term == top.value) & (error > top_error.value)
            top.value, top_error.value = select(leads, term, top.value), select(leads, error, top_error.value)
        for k in each(weights.length):
            term, error = _term(row.x[k], column.x[k])
            weight = exp_nonpositive(gap(term, top.value) + (error - top_error.value))
            weights[k] = select(term == -inf, -1, weight)
            total.add(select(term == -inf, 0, weight))
        self._scale = 1 / total.rounded()

    def _weighted(self, k: Word, *factors: Vector) -> Vector:
        """A dropped term gives 0, whatever the factors are."""
        result: Vector = self._weights[k] * self._scale
        for factor in factors:
            result = product(result, factor)
        return select(self._weights[k] < 0, 0, result)

    def tangent(self) -> Vector:
        assert self._row.v
        assert self._column.v
        total = empty_sum(self._weights.zero)
        for k in each(self._weights.length):
            total.add(self._weighted(k, self._row.v[k] + self._column.v[k]))
        return total.rounded()

    def gradients(self, g: Vector, wanted: Mask) -> Iterator[tuple[Word, Vector]]:
        """What each term adds to the vjp, or the hvp, of both its inputs. Other lanes than `wanted` get 0."""
        v_row, v_column = self._row.v, self._column.v
        tangent = self.tangent() if v_row else None
        for k in each(self._weights.length):
            moves = [v_row[k] + v_column[k] - tangent] if v_row and v_column else []
            yield k, select(wanted, self._weighted(k, g, *moves), 0)


def add_compensated(sums: View, errors: View, k: Word, term: Vector) -> None:
    sums[k], error = two_sum(sums[k], term)
    errors[k] += finite_or_zero(error)


@matrix_kernel("(k),(m,k),(k),(m,k),(m),(m)->(m)", scratch="(k)", large=True)
def mended_tangents(
    row: View,
    columns: View,
    v_row: View,
    v_columns: View,
    doubt: View,
    quick: View,
    mended: View,
    weights: View,
) -> None:
    """A row of the jvp, with the entries in `doubt` found exactly."""
    for j in each(columns.length):
        mended[j] = quick[j]
        with when(any_lane(doubt[j] != 0)):
            exact = ExactEntry(Line(row, v_row), Line(columns[j], v_columns[j]), weights).tangent()
            mended[j] = select(doubt[j] != 0, exact, quick[j])


def _mend_gradient(
    row: Line, columns: Line, doubt: View, g: View, quick: View, mended: View, *work: View
) -> None:
    weights, errors = work
    for k in each(mended.length):
        mended[k], errors[k] = quick[k], 0
    for j in each(doubt.length):
        with when(any_lane(doubt[j] != 0)):
            entry = ExactEntry(row, Line(columns.x[j], columns.v and columns.v[j]), weights)
            for k, term in entry.gradients(g[j], doubt[j] != 0):
                add_compensated(mended, errors, k, term)
    for k in each(mended.length):
        mended[k] += errors[k]


@matrix_kernel("(k),(m,k),(m),(m),(k)->(k)", scratch="(k),(k)", large=True)
def mended_vjp(row: View, columns: View, *others: View) -> None:
    """A row of the `quick` gradient for `a`, with the terms of the entries in `doubt` added."""
    _mend_gradient(Line(row), Line(columns), *others)


@matrix_kernel("(k),(m,k),(k),(m,k),(m),(m),(k)->(k)", scratch="(k),(k)", large=True)
def mended_hvp(row: View, columns: View, v_row: View, v_columns: View, *others: View) -> None:
    _mend_gradient(Line(row, v_row), Line(columns, v_columns), *others)
