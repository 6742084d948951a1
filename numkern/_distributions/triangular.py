"""Cholesky factors and their solves, by our kernels or, for large matrices, by the device's library."""

from __future__ import annotations

import functools
import math

import numpy as np

from .._dispatch.devices import Device
from .._dispatch.matrices import run
from .._formulas.matrices import dense as kernels
from . import crossovers
from .batches import (
    Array,
    apply,
    columns,
    diagonal,
    from_columns,
    per_matrix,
    row_sums,
    sum_of_logs,
    transposed,
)
from .factor import density_at


def _is_small(device: Device, matrices: Array) -> bool:
    return crossovers.kernel_factorises(device, matrices.shape[-1], math.prod(matrices.shape[:-2]))


def _log_diagonal(tril: Array, valid: Array) -> Array:
    return np.where(valid, sum_of_logs(diagonal(tril)), np.nan)


def is_symmetric(matrices: Array, tolerance: float) -> Array:
    scales = np.sqrt(abs(diagonal(matrices)))
    allowed = (tolerance * scales[..., :, None]) * scales[..., None, :]
    return (abs(matrices - transposed(matrices)) <= allowed).all((-2, -1))


def cholesky(device: Device, matrices: Array, tolerance: float) -> tuple[Array, Array]:
    """The factors and half the log-determinants. The latter is not finite where a matrix is not valid."""
    if _is_small(device, matrices):
        tril, half_logdet = run(device, kernels.cholesky, matrices, constants=(tolerance,))
        return tril, half_logdet
    valid = (matrices == transposed(matrices)).all((-2, -1))  # the usual case, and far quicker to tell
    if not device.download(valid.all()):
        valid = is_symmetric(matrices, tolerance)
    tril = device.cholesky(matrices)
    return tril, _log_diagonal(tril, valid)


def half_logdet_of(device: Device, tril: Array) -> Array:
    """Of `tril @ tril.T`. It is not finite where `tril` is no Cholesky factor."""
    if _is_small(device, tril):
        return run(device, kernels.half_logdet, tril)
    return _log_diagonal(tril, np.isfinite(tril).all((-2, -1)) & ~np.triu(tril, 1).any((-2, -1)))


def whiten(device: Device, tril: Array, x: Array, loc: Array) -> Array:
    """`inv(tril) @ (x - loc)`."""
    if crossovers.kernel_solves(device, tril.shape[-1]):
        return run(device, kernels.whiten, tril, x, loc)
    return per_matrix(device.solve_triangular, tril, x - loc)


def solve(device: Device, tril: Array, x: Array, loc: Array) -> Array:
    """`inv(tril @ tril.T) @ (x - loc)`."""
    if crossovers.kernel_solves(device, tril.shape[-1]):
        return run(device, kernels.solve, tril, x, loc)
    backward = functools.partial(device.solve_triangular, transposed=True)
    return per_matrix(backward, tril, whiten(device, tril, x, loc))


def inverse(device: Device, tril: Array) -> Array:
    origin = np.zeros_like(tril, shape=tril.shape[-1:])
    return from_columns(whiten(device, tril, columns(np.diag(origin + 1), tril.ndim - 2), origin))


def log_density(device: Device, tril: Array, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
    if crossovers.kernel_solves(device, tril.shape[-1]):
        return run(device, kernels.log_density, tril, x, loc, half_logdet, constants=(shift,))
    z = whiten(device, tril, x, loc)
    return density_at(row_sums(z, z), x - loc, half_logdet + shift)


def moments(device: Device, tril: Array, x: Array, loc: Array, g: Array, chunk: int) -> tuple[Array, Array]:
    """Sums over the rows `z` of `x`, whitened: of `g * z`, and of `tril(g * outer(z, z))`.

    The kernel sums a chunk of rows, and the chunks are added up in float64.
    """
    *batch, count, d = x.shape
    whole = count - count % chunk
    parts = [(x[..., :whole, :].reshape(*batch, -1, chunk, d), g[..., :whole].reshape(*batch, -1, chunk))]
    if whole < count:
        parts.append((x[..., None, whole:, :], g[..., None, whole:]))
    first = second = 0
    for rows, weights in parts:
        sums = run(device, kernels.moments, tril[..., None, :, :], rows, loc[..., None, :], weights)
        first, second = first + sums[0].sum(-2, dtype=np.float64), second + sums[1].sum(-3, dtype=np.float64)
    return first, second


def colour(device: Device, tril: Array, draws: Array, loc: Array) -> Array:
    if crossovers.kernel_solves(device, tril.shape[-1]):
        return run(device, kernels.colour, tril, draws, loc)
    return loc + apply(tril, draws)
