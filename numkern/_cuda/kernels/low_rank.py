"""Gaussians whose covariance is `factor @ factor.T + diag(noise)`, always in float64.

The capacitance is `K = I + factor.T @ (factor / noise)`, and `root` is the inverse of its Cholesky factor.
"""

from __future__ import annotations

import math

from ..engine.matrices import matrix_kernel
from ..runtime.toolkit import device, types
from .dense import Array, add_log, density_at, dot, factorise, log_diagonal, total_log


@device
def _set_identity(matrix: Array) -> None:
    for j in range(len(matrix)):
        for k in range(len(matrix)):
            matrix[j, k] = 1.0 if j == k else 0.0


@device
def _multiply(matrix: Array, x: Array, y: Array) -> None:
    """`y = matrix @ x`."""
    for j in range(len(y)):
        y[j] = dot(matrix[j], x, len(x))


@device
def _multiply_transposed(matrix: Array, x: Array, y: Array) -> None:
    for j in range(len(y)):
        y[j] = dot(matrix[:, j], x, len(x))


@matrix_kernel(scratch="(r,r),(r,r)")
def capacitance(
    factor: Array, noise: Array, root: Array, matrix: Array, tril: Array, most_trace: float, most_loss: float
) -> float:
    """Half the covariance's log-determinant, or NaN if `K` is too large or too ill-conditioned to trust."""
    rank, logs = len(root), (0.0, 0.0)
    _set_identity(matrix)
    for i in range(len(factor)):
        logs = add_log(logs, types.float64(noise[i]))
        weight = 1.0 / noise[i]
        for j in range(rank):
            for k in range(j + 1):
                matrix[j, k] += (factor[i, j] * weight) * factor[i, k]
    factorise(matrix, tril)
    _set_identity(root)
    trace = loss = 0.0
    for j in range(rank):
        for i in range(j, rank):
            root[i, j] = (root[i, j] - dot(tril[i], root[:, j], i)) / tril[i, i]
        trace += matrix[j, j]
        loss += matrix[j, j] * dot(root[:, j], root[:, j], rank)
    return (
        log_diagonal(tril) + 0.5 * total_log(logs) if trace <= most_trace and loss <= most_loss else math.nan
    )


@device
def _latent(factor: Array, noise: Array, root: Array, x: Array, loc: Array, a: Array, b: Array) -> None:
    """Set the most likely latent factors, `a = inv(K) @ factor.T @ ((x - loc) / noise)`."""
    for j in range(len(a)):
        a[j] = 0.0
    for i in range(len(x)):
        weighted = (types.float64(x[i]) - loc[i]) / noise[i]
        for j in range(len(a)):
            a[j] += factor[i, j] * weighted
    _multiply(root, a, b)
    _multiply_transposed(root, b, a)


@device
def _residual(factor: Array, x: Array, loc: Array, a: Array, i: int) -> float:
    gap: float = types.float64(x[i]) - loc[i]
    return gap - dot(factor[i], a, len(a))


@matrix_kernel(scratch="(r),(r)")
def log_density(
    factor: Array,
    noise: Array,
    root: Array,
    x: Array,
    loc: Array,
    half_logdet: float,
    a: Array,
    b: Array,
    shift: float,
) -> float:
    _latent(factor, noise, root, x, loc, a, b)
    distance = dot(a, a, len(a))
    for i in range(len(x)):
        residual = _residual(factor, x, loc, a, i)
        distance += residual / noise[i] * residual
    return density_at(distance, x, loc, half_logdet + shift)


@matrix_kernel(scratch="(r)")
def solve(
    factor: Array, noise: Array, root: Array, x: Array, loc: Array, u: Array, a: Array, b: Array
) -> None:
    _latent(factor, noise, root, x, loc, a, b)
    for i in range(len(x)):
        u[i] = _residual(factor, x, loc, a, i) / noise[i]


@matrix_kernel()
def precision_diagonal(factor: Array, noise: Array, root: Array, out: Array) -> None:
    for i in range(len(factor)):
        explained, weight = 0.0, 1.0 / noise[i]
        for j in range(len(root)):
            loading = dot(factor[i], root[j], j + 1)
            explained += loading * loading
        out[i] = weight * (1.0 - weight * explained)


@matrix_kernel(scratch="(r)")
def triangularise(factor: Array, noise: Array, gains: Array, pivots: Array, root: Array, f: Array) -> None:
    """The covariance's Cholesky factor is `tril(factor @ gains.T, -1) + diag(pivots)`.

    One reflection takes in each row, and updates `root` so that `root.T @ root` ends as `inv(K)`.
    """
    _set_identity(root)
    for i in range(len(factor)):
        _multiply(root, factor[i], f)
        _multiply_transposed(root, f, gains[i])
        pivots[i] = pivot = math.sqrt(dot(f, f, len(f)) + noise[i])
        step = 1.0 / (pivot + math.sqrt(noise[i]))
        for k in range(len(f)):
            gains[i, k] = gain = gains[i, k] / pivot
            for j in range(len(f)):
                root[j, k] -= (f[j] * step) * gain


@matrix_kernel(scratch="(r)")
def sweep(factor: Array, gains: Array, pivots: Array, x: Array, z: Array, state: Array) -> None:
    """Solve with the triangle that `triangularise` describes."""
    for k in range(len(state)):
        state[k] = 0.0
    for i in range(len(x)):
        z[i] = entry = (x[i] - dot(factor[i], state, len(state))) / pivots[i]
        for k in range(len(state)):
            state[k] += gains[i, k] * entry
