"""A low-rank Gaussian's gradients and variances, one coordinate an item: its `row` of the factor and `noise`.

All that the coordinates share is of the rank's size. So even one Gaussian fills the lanes, or a GPU, and
nothing is stored for each pair of a point and a coordinate. `P` is the precision; for `root` see `low_rank`.
"""

from __future__ import annotations

from numkern._lanes import Vector, any_lane, fma, select
from numkern._lanes.values import FLOAT64

from ..matrices import Variable, View, dot, each, matrix_kernel, row_products, span, when
from ..matrices.sums import multiply_lower
from .dense_gradients import mirror


@matrix_kernel("(r),()->()", precision=FLOAT64)
def variance(row: View, noise: Vector) -> Vector:
    return dot(row, row, row.length) + noise


def _solve_row(row: View, root: View, loading: View, solved: View) -> None:
    """Set `solved = inv(K) @ row`, which over the noise is a row of `P @ factor`."""
    multiply_lower(root, row, loading)
    multiply_lower(root.T.flipped(), loading.flipped(), solved.flipped())


@matrix_kernel("(r),(),(r,r),()->(r),()", scratch="(r)", precision=FLOAT64)
def of_logdet(row: View, noise: Vector, root: View, g: Vector, by_row: View, loading: View) -> Vector:
    """Of `g * half_logdet`: `g * P @ factor`, and half of `g * diag(P)` by the noise."""
    inverse, unused = 1 / noise, g == 0
    _solve_row(row, root, loading, by_row)
    for k in each(row.length):
        by_row[k] = select(unused, 0, g * (by_row[k] * inverse))
    return select(unused, 0, 0.5 * g * (inverse * (1 - inverse * dot(loading, loading, row.length))))


@matrix_kernel("(r),(),(r,r),(),(),(n),(n,r),(n)->(r),(),()", scratch="(r),(block)", precision=FLOAT64)
def of_points(
    row: View,
    noise: Vector,
    root: View,
    g_logdet: Vector,
    loc: Vector,
    x: View,
    latent: View,
    g: View,
    by_row: View,
    loading: View,
    weighted: View,
) -> tuple[Vector, Vector]:
    """Of `sum(g * half_distance) + g_logdet * half_logdet`, by the row, the noise and `loc`.

    `latent` holds each point's likeliest latent factors.
    """
    inverse, by_noise, by_loc = 1 / noise, Variable(row.zero), Variable(row.zero)
    by_row.fill(0)
    with when(any_lane(g_logdet != 0)):
        by_noise.value = of_logdet.formula(row, noise, root, g_logdet, by_row, loading)
    for start in span(0, g.length, weighted.storage.block):  # whose latent factors stay in the cache
        count = (g.length - start).minimum(weighted.storage.block)
        block = latent.rows_from(start).rows_before(count)
        for i, explained in row_products(block, row, row.length):
            solved = (x[start + i] - loc - explained) * inverse
            weighted[i] = term = g[start + i] * solved
            by_loc.value -= term
            by_noise.value = fma(-0.5 * term, solved, by_noise.value)
        for k, total in row_products(block.T, weighted, count):
            by_row[k] -= total
    return by_noise.value, by_loc.value


@matrix_kernel("(r),(),(n),(n,r),()->(n)", precision=FLOAT64)
def of_columns(row: View, noise: Vector, x: View, latent: View, g: Vector, by_x: View) -> None:
    """Of `g * half_distance` by the points, if they are the columns of another factor."""
    inverse = 1 / noise
    for i, explained in row_products(latent, row, row.length):
        by_x[i] = select(g == 0, 0, g * ((x[i] - explained) * inverse))


@matrix_kernel("(d,r),(d),(r,r),(d)->(r,r)", scratch="(r),(r,block)", precision=FLOAT64)
def inner_products(
    factor: View, noise: View, root: View, weights: View, inner: View, loading: View, solved: View
) -> None:
    """`(P @ factor).T @ diag(weights) @ (P @ factor)`, for a whole Gaussian."""
    inner.fill(0)
    for start in span(0, factor.length, solved.storage.block):
        count = (factor.length - start).minimum(solved.storage.block)
        for i in each(count):
            of_logdet.formula(
                factor[start + i], noise[start + i], root, inner.zero.like(1), solved.T[i], loading
            )
        inner.add_outer_products(solved.T, weights.rows_from(start), count)
    mirror(inner)


@matrix_kernel("(r),(),(r,r),(),(r,r)->(r),()", scratch="(r),(r)", precision=FLOAT64)
def of_diagonal(
    row: View,
    noise: Vector,
    root: View,
    weight: Vector,
    inner: View,
    by_row: View,
    loading: View,
    solved: View,
) -> Vector:
    """Of `sum(weights * diag(P)) / 2`, given its `inner_products`."""
    inverse, squares = 1 / noise, Variable(weight)
    _solve_row(row, root, loading, solved)
    for k, total in row_products(inner, row, row.length):
        own = weight * (solved[k] * inverse)
        by_row[k] = (total - own) * inverse
        squares.value = fma(row[k], total - 2 * own, squares.value)
    return -0.5 * (squares.value * inverse) * inverse
