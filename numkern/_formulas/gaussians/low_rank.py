"""Gaussians whose covariance is `factor @ factor.T + diag(noise)`, solved in float64 by default.

The capacitance is `K = I + factor.T @ (factor / noise)`, and `root` is the inverse of its Cholesky factor.
"""

from __future__ import annotations

from collections.abc import Callable
from math import nan

from numkern._lanes import Vector, fma, maximum, select, sqrt
from numkern._lanes.values import FLOAT64

from ..matrices import (
    Variable,
    View,
    Word,
    dividing_by,
    dot,
    each,
    matrix_kernel,
    multiply,
    row_dots,
    row_products,
    span,
    sum_of_logs,
    when,
)
from .dense import density_at, factorise, half_gap, invert

Gap = Callable[[Word], Vector]  # a point's coordinates, from the mean


@matrix_kernel("(d,r),(d)->(r,r),()", scratch="(r,r),(r,r),(block)", precision=FLOAT64)
def capacitance(
    factor: View,
    noise: View,
    root: View,
    matrix: View,
    tril: View,
    weights: View,
    most_trace: Vector,
    most_loss: Vector,
) -> Vector:
    """Half the covariance's log-determinant, or NaN if `K` is too large or too ill-conditioned to trust."""
    matrix.set_identity()
    for start in span(0, factor.length, weights.storage.block):
        count = (factor.length - start).minimum(weights.storage.block)
        for i in each(count):
            weights[i] = 1 / noise[start + i]
        matrix.add_outer_products(factor.rows_from(start), weights, count)
    factorise(matrix, tril)
    invert(tril, root)
    trace, loss = Variable(root.zero), Variable(root.zero)
    for j in each(root.length):
        trace.value += matrix[j, j]
        loss.value += matrix[j, j] * dot(root.T[j], root.T[j], root.length)
    half_logdet = sum_of_logs(tril.diagonal()) + 0.5 * sum_of_logs(noise)
    return select((trace.value <= most_trace) & (loss.value <= most_loss), half_logdet, nan)


@matrix_kernel("(r,r)->(r,r),()")
def factorise_capacitance(matrix: View, tril: View) -> Vector:
    """From its lower triangle. Gives half its log-determinant."""
    factorise(matrix, tril)
    return sum_of_logs(tril.diagonal())


def _project(factor: View, noise: View, root: View, gap: Gap, y: View, a: View, b: View) -> Vector:
    """Set `b = root @ factor.T @ y` for `y = gap / noise`, and return `gap @ y`."""
    total = Variable(y.zero)
    for i in each(y.length):
        entry = gap(i)
        y[i] = weighted = dividing_by(noise[i])(entry)
        total.value = fma(entry, weighted, total.value)
    multiply(factor.T, y, a)
    multiply(root, a, b)
    return total.value


def _residuals(factor: View, noise: View, root: View, gap: Gap, b: View, u: View, a: View) -> Vector:
    """Set the likeliest latent factors `a` and `u = (gap - factor @ a) / noise`. Return the distance."""
    multiply(root.T, b, a)
    multiply(factor, a, u)
    distance = Variable(dot(a, a, a.length))
    for i in each(u.length):
        residual = gap(i) - u[i]
        u[i] = weighted = dividing_by(noise[i])(residual)
        distance.value = fma(weighted, residual, distance.value)
    return distance.value


@matrix_kernel("(d,r),(d),(r,r),(d),(d),()->()", scratch="(d),(r),(r)", precision=FLOAT64)
def log_density(
    factor: View,
    noise: View,
    root: View,
    x: View,
    loc: View,
    half_logdet: Vector,
    y: View,
    a: View,
    b: View,
    shift: Vector,
) -> Vector:
    def gap(i: Word) -> Vector:
        return half_gap(x, loc, i)

    distance = _project(factor, noise, root, gap, y, a, b)
    if factor.storage.widened:  # float64 has the digits to spare for a difference
        distance -= dot(b, b, b.length)
    else:
        distance = _residuals(factor, noise, root, gap, b, y, a)
    return density_at(distance, x, loc, half_logdet + shift)


@matrix_kernel("(d,r),(d),(r,r),(d),(d)->(d),(r)", scratch="(r)", precision=FLOAT64)
def solve(factor: View, noise: View, root: View, x: View, loc: View, u: View, a: View, b: View) -> None:
    _project(factor, noise, root, lambda i: x[i] - loc[i], u, a, b)
    _residuals(factor, noise, root, lambda i: x[i] - loc[i], b, u, a)


@matrix_kernel("(d,r),(d),(r,r),(d),(d)->(r)", scratch="(d),(r)", precision=FLOAT64)
def latent(factor: View, noise: View, root: View, x: View, loc: View, a: View, y: View, b: View) -> None:
    """The likeliest latent factors."""
    _project(factor, noise, root, lambda i: x[i] - loc[i], y, a, b)
    multiply(root.T, b, a)


@matrix_kernel("(d,r),(d),(r),(d),(d)->(d)")
def unwhiten(factor: View, deviations: View, shared: View, own: View, loc: View, x: View) -> None:
    """From the factor's draws and each coordinate's `own`, in the precision that they have."""
    for i, total in row_products(factor, shared, shared.length):
        x[i] = fma(deviations[i], own[i], loc[i] + total)


@matrix_kernel("(d,r),(d),(r,r)->(d)", precision=FLOAT64)
def precision_diagonal(factor: View, noise: View, root: View, out: View) -> None:
    for first in span(0, factor.length, out.storage.rows):
        explained = [Variable(out.zero) for _ in range(out.storage.rows)]
        for j in each(root.length):
            for total, loading in zip(explained, row_dots(factor, first, root[j], j + 1), strict=True):
                total.value = fma(loading, loading, total.value)
        for k, total in enumerate(explained):
            with when(first + k < factor.length):
                weight = 1 / noise[first + k]
                out[first + k] = weight * (1 - weight * total.value)


def _hypotenuse(sides: View, last_side: Vector) -> Vector:
    """In units of the longest side, so that no square overflows. `last_side` is positive."""
    longest = Variable(last_side)
    for k in each(sides.length):
        longest.value = maximum(longest.value, abs(sides[k]))
    unit = 1 / longest.value
    squares = Variable((last_side * unit) * (last_side * unit))
    for k in each(sides.length):
        side = sides[k] * unit
        squares.value = fma(side, side, squares.value)
    return longest.value * sqrt(squares.value)


@matrix_kernel("(d,r),(d)->(d,r),(d),(r,r)", scratch="(r)", precision=FLOAT64)
def triangularise(factor: View, noise: View, gains: View, pivots: View, root: View, f: View) -> None:
    """The covariance's Cholesky factor is `tril(factor @ gains.T, -1) + diag(pivots)`.

    One reflection takes in each row, and updates `root` so that `root.T @ root` ends as `inv(K)`.
    """
    root.set_identity()
    for i in each(factor.length):
        multiply(root, factor[i], f)
        multiply(root.T, f, gains[i])
        deviation = sqrt(noise[i])
        pivots[i] = pivot = _hypotenuse(f, deviation)
        divided, step = dividing_by(pivot), 1 / (pivot + deviation)
        for k in each(root.length):
            gains[i, k] = divided(gains[i, k])
        for j in each(root.length):
            share = f[j] * -step
            for k in each(root.length):
                root[j, k] = fma(share, gains[i, k], root[j, k])


@matrix_kernel("(d,r),(d,r),(d),(d)->(d)", scratch="(r)", precision=FLOAT64)
def sweep(factor: View, gains: View, pivots: View, x: View, z: View, state: View) -> None:
    """Solve with the triangle that `triangularise` describes."""
    state.fill(0)
    for i in each(x.length):
        z[i] = entry = (x[i] - dot(factor[i], state, state.length)) / pivots[i]
        for k in each(state.length):
            state[k] = fma(gains[i, k], entry, state[k])
