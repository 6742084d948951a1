"""Gaussians whose covariance is `factor @ factor.T + diag(noise)`, always in float64.

The capacitance is `K = I + factor.T @ (factor / noise)`, and `root` is the inverse of its Cholesky factor.
"""

from __future__ import annotations

from math import nan

from numkern._lanes import Vector, fma, select, sqrt

from ..engine.matrices import (
    ROWS,
    View,
    add_outer_products,
    diagonal,
    dot,
    is_widened,
    matrix_kernel,
    row_dots,
    rows_from,
    sum_of_logs,
    transposed,
    zero_like,
)
from ..runtime.compiler import inline
from .dense import density_at, factorise, set_diagonal

_BLOCK = 32  # rows of the factor, which stay in the first-level cache for all its pairs of columns


@inline
def _multiply(matrix: View, x: View, y: View) -> None:
    """`y = matrix @ x`."""
    for first in range(0, len(matrix), ROWS):
        sums = row_dots(matrix, first, x, len(x))
        for k in range(ROWS):
            if first + k < len(matrix):
                y[first + k] = sums[k]


@inline
def _invert(tril: View, inverse: View) -> None:
    for i in range(len(tril)):
        inverse[i, i] = scale = 1 / tril[i, i]
        for j in range(i):
            inverse[i, j] = -scale * dot(rows_from(tril[i], j), rows_from(transposed(inverse)[j], j), i - j)
            inverse[j, i] = zero_like(inverse)


@matrix_kernel(scratch=f"(r,r),(r,r),({_BLOCK})")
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
    set_diagonal(matrix, 1.0)
    for start in range(0, len(factor), _BLOCK):
        count = min(len(factor) - start, _BLOCK)
        for i in range(count):
            weights[i] = 1 / noise[start + i]
        add_outer_products(rows_from(factor, start), weights, count, matrix)
    factorise(matrix, tril)
    _invert(tril, root)
    trace = loss = zero_like(root)
    for j in range(len(root)):
        trace += matrix[j, j]
        loss += matrix[j, j] * dot(transposed(root)[j], transposed(root)[j], len(root))
    half_logdet = sum_of_logs(diagonal(tril)) + 0.5 * sum_of_logs(noise)
    return select((trace <= most_trace) & (loss <= most_loss), half_logdet, nan)


@inline
def _project(factor: View, noise: View, root: View, x: View, loc: View, y: View, a: View, b: View) -> Vector:
    """Set `b = root @ factor.T @ y` for `y = (x - loc) / noise`, and return `(x - loc) @ y`."""
    total = zero_like(y)
    for i in range(len(x)):
        gap = x[i] - loc[i]
        y[i] = gap * (1 / noise[i])
        total = fma(gap, y[i], total)
    _multiply(transposed(factor), y, a)
    _multiply(root, a, b)
    return total


@inline
def _residuals(
    factor: View, noise: View, root: View, x: View, loc: View, b: View, u: View, a: View
) -> Vector:
    """Set the likeliest latent factors `a` and `u = (x - loc - factor @ a) / noise`. Return the distance."""
    _multiply(transposed(root), b, a)
    _multiply(factor, a, u)
    distance = dot(a, a, len(a))
    for i in range(len(x)):
        residual = (x[i] - loc[i]) - u[i]
        u[i] = residual * (1 / noise[i])
        distance = fma(u[i], residual, distance)
    return distance


@matrix_kernel(scratch="(d),(r),(r)")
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
    distance = _project(factor, noise, root, x, loc, y, a, b)
    if is_widened(factor):  # float64 has the digits to spare for a difference
        distance -= dot(b, b, len(b))
    else:
        distance = _residuals(factor, noise, root, x, loc, b, y, a)
    return density_at(distance, x, loc, half_logdet + shift)


@matrix_kernel(scratch="(r)")
def solve(factor: View, noise: View, root: View, x: View, loc: View, u: View, a: View, b: View) -> None:
    _project(factor, noise, root, x, loc, u, a, b)
    _residuals(factor, noise, root, x, loc, b, u, a)


@matrix_kernel()
def precision_diagonal(factor: View, noise: View, root: View, out: View) -> None:
    for first in range(0, len(factor), ROWS):
        s0 = s1 = s2 = s3 = zero_like(out)
        for j in range(len(root)):
            b0, b1, b2, b3 = row_dots(factor, first, root[j], j + 1)
            s0, s1, s2, s3 = fma(b0, b0, s0), fma(b1, b1, s1), fma(b2, b2, s2), fma(b3, b3, s3)
        for k, explained in enumerate((s0, s1, s2, s3)):
            if first + k < len(factor):
                weight = 1 / noise[first + k]
                out[first + k] = weight * (1 - weight * explained)


@matrix_kernel(scratch="(r)")
def triangularise(factor: View, noise: View, gains: View, pivots: View, root: View, f: View) -> None:
    """The covariance's Cholesky factor is `tril(factor @ gains.T, -1) + diag(pivots)`.

    One reflection takes in each row, and updates `root` so that `root.T @ root` ends as `inv(K)`.
    """
    rank = len(root)
    set_diagonal(root, 1.0)
    for i in range(len(factor)):
        _multiply(root, factor[i], f)
        _multiply(transposed(root), f, gains[i])
        pivots[i] = pivot = sqrt(dot(f, f, rank) + noise[i])
        inverse, step = 1 / pivot, 1 / (pivot + sqrt(noise[i]))
        for k in range(rank):
            gains[i, k] *= inverse
        for j in range(rank):
            share = f[j] * -step
            for k in range(rank):
                root[j, k] = fma(share, gains[i, k], root[j, k])


@matrix_kernel(scratch="(r)")
def sweep(factor: View, gains: View, pivots: View, x: View, z: View, state: View) -> None:
    """Solve with the triangle that `triangularise` describes."""
    for k in range(len(state)):
        state[k] = zero_like(state)
    for i in range(len(x)):
        z[i] = entry = (x[i] - dot(factor[i], state, len(state))) / pivots[i]
        for k in range(len(state)):
            state[k] = fma(gains[i, k], entry, state[k])
