"""log_matmul and its gradients on small matrices, and its derivatives term by term."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import inf

import numpy as np

from numkern._lanes import Vector, any_lane, exp_nonpositive, floor, maximum, product, select, two_sum

from ..log_terms import finite_or_zero, gap, log_times
from ..matrices import Variable, View, each, matrix_kernel, row_products, when
from ..slices.sums import empty_sum
from .large import exact_entry, factor, plain_factor, quick_entry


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


def _pairs(row: View, column: View) -> Iterator[tuple[Vector, Vector]]:
    for k in each(row.length):
        yield row[k], column[k]


@matrix_kernel("(n,k),(k,m)->(n,m)", scratch="(k),(m,k),(m),(m)")
def small_product(a: View, b: View, c: View, row: View, columns: View, shifts: View, sums: View) -> None:
    for j in each(columns.length):
        shifts[j] = factors_of(b.T[j], columns[j])
    for i in each(a.length):
        shift = factors_of(a[i], row)
        for j, total in row_products(columns, row, row.length):
            sums[j] = total
        for j in each(columns.length):
            quick, doubtful = quick_entry(sums[j], shift + shifts[j], row.length)
            c[i, j] = quick
            with when(any_lane(doubtful)):
                c[i, j] = select(
                    doubtful, exact_entry(partial(_pairs, a[i], b.T[j]), c.zero, any_lane), quick
                )


@matrix_kernel("(n,k),(k,m),(n,m)->(n,k),(k,m),()", scratch="(n,k),(m,k),(n,m)")
def small_gradients(
    a: View, b: View, g: View, for_a: View, for_b: View, rows: View, columns: View, scaled: View
) -> Vector:
    """Both vjps, as products of the plain factors. Gives 0, or NaN if they must go term by term instead."""
    check = Variable(a.zero)
    for j in each(columns.length):
        factors_of(b.T[j], columns[j], plain_factor)
    for i in each(rows.length):
        factors_of(a[i], rows[i], plain_factor)
        for j, total in row_products(columns, rows[i], b.length):
            scaled[i, j] = total
        for j in each(columns.length):
            total = scaled[i, j]
            scaled[i, j] = ratio = g[i, j] / total
            with when(any_lane(total == 0)):  # the terms may all be dropped, or all lie far below the maxima
                dropped = Variable(total == 0)
                for x, y in _pairs(a[i], b.T[j]):
                    dropped.value &= log_times(x, y) == -inf
                scaled[i, j] = select(dropped.value, 0, ratio)
    for gradient, own, other, weights in (for_a, rows, columns, scaled), (for_b.T, columns, rows, scaled.T):
        for i in each(own.length):
            for k, total in row_products(other.T, weights[i], other.length):
                gradient[i, k] = entry = own[i, k] * total
                check.value += entry - entry
    return check.value


def _term(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """`x + y` and its rounding error, so that a huge `x` does not hide the differences among the `y`."""
    return log_times(x, y), finite_or_zero(two_sum(x, y)[1])


def _weighted(x: Vector, y: Vector, top: Vector, top_error: Vector, amount: Vector) -> Vector:
    """`amount * exp(x + y - top)`, and 0 for a dropped term."""
    term, error = _term(x, y)
    return select(term == -inf, 0, product(exp_nonpositive(gap(term, top) + (error - top_error)), amount))


@matrix_kernel("(k),(k),(k),(k)->(),(),(),()")
def exact_tangent(row: View, column: View, v_row: View, v_column: View) -> tuple[Vector, ...]:
    """An entry's largest term in two parts, the sum of the weights relative to it, and its tangent."""
    zero = row.zero
    top, top_error, total, moved = Variable(zero.like(-inf)), Variable(zero), empty_sum(zero), empty_sum(zero)
    for x, y in _pairs(row, column):
        term, error = _term(x, y)
        leads = (term > top.value) | (term == top.value) & (error > top_error.value)
        top.value, top_error.value = select(leads, term, top.value), select(leads, error, top_error.value)
    for k in each(row.length):
        weighted = partial(_weighted, row[k], column[k], top.value, top_error.value)
        total.add(weighted(zero.like(1)))
        moved.add(weighted(v_row[k] + v_column[k]))
    weights = total.rounded()
    return top.value, top_error.value, weights, select(weights == 0, 0, moved.rounded() / weights)


@matrix_kernel("(),(m),(m),(m),(m),(m),(),(m),(m)->()")
def exact_gradient(
    a: Vector, b: View, top: View, top_error: View, total: View, g: View, v_a: Vector, v_b: View, v_c: View
) -> Vector:
    """For one entry of `a`, the sum of `g * weight * (v_a + v_b - v_c)` over the terms that it is in."""
    gradient = empty_sum(b.zero)
    for j in each(b.length):
        amount = product(g[j] / total[j], v_a + v_b[j] - v_c[j])
        gradient.add(_weighted(a, b[j], top[j], top_error[j], amount))
    return gradient.rounded()
