"""Cholesky factors and their solves, by our kernels or, for large matrices, by the device's library."""

from __future__ import annotations

import functools
import math

import numpy as np

from ..._dispatch import lapack
from ..._dispatch.devices import CPU, Device, filled, transposed
from ..._dispatch.plans.matrices import run
from ..._formulas.gaussians import dense as kernels
from ..._formulas.gaussians import dense_gradients
from ..._ir.typing import Array, ArrayOrScalar
from . import crossovers
from .batches import (
    apply,
    columns,
    diagonal,
    from_columns,
    mirrored,
    per_matrix,
    row_sums,
    sum_of_logs,
)
from .factor import all_finite, density_at, half_gap
from .slabs import Slabs


def is_small(device: Device, matrices: Array) -> bool:
    return crossovers.kernel_factorises(device, matrices.shape[-1], math.prod(matrices.shape[:-2]))


def _log_diagonal(tril: Array, valid: ArrayOrScalar) -> Array:
    total = sum_of_logs(diagonal(tril))
    return np.where(valid & np.isfinite(total), total, np.nan)


def is_symmetric(matrices: Array, tolerance: float) -> Array:
    scales = np.sqrt(abs(diagonal(matrices)))
    allowed = (tolerance * scales[..., :, None]) * scales[..., None, :]
    return (abs(matrices - transposed(matrices)) <= allowed).all((-2, -1))


def _are_doubtful(device: Device, matrices: Array, tril: Array, half_logdet: Array, least: float) -> Array:
    """The `cholesky` kernel's test, by the device's library."""
    scales = np.sqrt(diagonal(matrices))
    doubtful = half_logdet - np.log(scales).sum(-1) <= 0.5 * math.log(3 * least)
    if not device.download(doubtful.any()):
        return doubtful
    scales = scales[..., None, :]
    first = scales * device.solve_triangular(tril, np.full_like(scales, 1), transposed=True)
    second = device.solve_triangular(tril, scales * first)
    return doubtful & ~(least * row_sums(second, second) < row_sums(first, first))[..., 0]


def factorise(
    device: Device, matrices: Array, tolerance: float, least: float = 0.0, amid_products: bool = False
) -> tuple[Array, Array]:
    """The factors and half the log-determinants, from the mean of each matrix's two triangles.

    The latter is NaN where a matrix is not valid, and infinite where its correlation matrix seems to have an
    eigenvalue under `least`. `tolerance` is for its asymmetry, relative to its diagonal.
    `amid_products` says that the work before or after this is NumPy's matrix products.
    """
    if is_small(device, matrices):
        tril, half_logdet = run(device, kernels.cholesky, matrices, constants=(tolerance, least))
        return tril, half_logdet
    valid = (matrices == transposed(matrices)).all((-2, -1))  # the usual case, and far quicker to tell
    if not device.download(valid.all()):
        valid = is_symmetric(matrices, tolerance)
        matrices = matrices + 0.5 * (transposed(matrices) - matrices)
    tril = (
        lapack.cholesky_amid_products(matrices)
        if amid_products and device is CPU
        else device.cholesky(matrices)
    )
    half_logdet = _log_diagonal(tril, valid)
    if least:
        half_logdet = np.where(_are_doubtful(device, matrices, tril, half_logdet, least), np.inf, half_logdet)
    return tril, half_logdet


def half_logdet_of(device: Device, tril: Array) -> Array:
    """Of `tril @ tril.T`. It is NaN where `tril` is no Cholesky factor."""
    if is_small(device, tril):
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
    if math.prod(tril.shape[:-2]) >= tril.shape[-1] and is_small(device, tril):  # or columns fill the lanes
        return run(device, dense_gradients.inverse_of, tril)
    origin = filled(device, 0, tril.shape[-1:], tril.dtype)
    return from_columns(whiten(device, tril, columns(np.diag(origin + 1), tril.ndim - 2), origin))


def precision(device: Device, tril: Array) -> Array:
    """`inv(tril @ tril.T)`. An entry that overflows may spoil others."""
    if is_small(device, tril):
        return run(device, dense_gradients.precision, tril)
    if device is CPU:
        return lapack.precision(tril)
    root = inverse(device, tril)
    return mirrored(transposed(root) @ root)


def log_density(device: Device, tril: Array, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
    if crossovers.kernel_solves(device, tril.shape[-1]):
        return run(device, kernels.log_density, tril, x, loc, half_logdet, constants=(shift,))

    def by_library(x: Array, loc: Array) -> Array:
        gap = half_gap(x, loc)
        z = per_matrix(device.solve_triangular, tril, gap)
        return density_at(row_sums(z, z), gap, half_logdet + shift)

    return Slabs(tril.shape[:-2], tril.size, x, loc).numbers(by_library, x, loc)


def unwhiten(device: Device, tril: Array, draws: Array, loc: Array) -> Array:
    # A library multiplies by the zeros above the diagonal too, which would spread NaN to every coordinate.
    if crossovers.kernel_solves(device, tril.shape[-1]) or not all_finite(device, draws):
        return run(device, kernels.unwhiten, tril, draws, loc)
    return loc + apply(tril, draws)
