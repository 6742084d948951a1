"""The quick way to invert `W @ W.T + diag(D)`: by the capacitance `K = I + W.T @ (W / D)`.

It works in float64. For float32 parameters it may instead work in float32, and is then trusted only as far as
float64 is for float64 parameters, with no digits to spare.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.arrays.dtypes import FLOAT32, FLOAT64
from ..._dispatch.cuda import converted
from ..._dispatch.devices import Device, copy_by_kernel, empty, filled, transposed
from ..._dispatch.plans.matrices import run
from ..._formulas.gaussians import low_rank as kernels
from ..._formulas.gaussians import low_rank_gradients
from ..._ir.matrices import MatrixKernel
from ..._ir.typing import Array
from ..caching import cached_property
from . import cholesky, crossovers
from .batches import apply, diagonal, row_sums, sum_of_logs, wide
from .factor import all_finite, density_at, half_gap, split_logdet
from .multiplying import large_product
from .slabs import LEAST_NUMBERS, Slabs

# No density or solve loses more than a factor `trace(K)`, and float64 has this much to spare for float32.
_MOST_SINGLE_TRACE = 2.0**26
# With no digits to spare, a distance is a sum of squared residuals, whose error is `eps**2 * trace(K)`.
# Rounding `K` costs the log-determinant `sum(diag(K) * diag(inv(K)))` eps, and a solve loses a factor of
# `1 / (diag(P) * D)`.
_MOST_TRACE = {FLOAT32: 2.0**20, FLOAT64: 2.0**40}
_MOST_LOSS_PER_DIMENSION, _MOST_SOLVING_LOSS = 8.0, 16


_Product = Callable[[Array, Array], Array]


def _without_blas(matrices: Array, points: Array) -> Array:
    """`apply` in the matrices' precision. BLAS would wake its threads for too little work."""
    return row_sums(matrices, converted(points, matrices.dtype)[..., None, :])


@functools.cache
def _in_float32(kernel: MatrixKernel) -> MatrixKernel:
    other = copy.copy(kernel)
    other.precision = FLOAT32
    return other


class LowRankGradients(NamedTuple):
    by_factor: Array
    by_noise: Array


class Capacitance:
    """`trusted` says whether it is accurate for densities. Invalid parameters are never trusted."""

    def __init__(self, device: Device, factor: Array, noise: Array, precision: np.dtype = FLOAT64) -> None:
        self._device, self._factor, self._noise, self._precision = device, factor, noise, precision
        self._has_spare_digits = factor.dtype != precision
        (d, rank), matrices = factor.shape[-2:], math.prod(common_shape(factor.shape[:-2], noise.shape[:-1]))
        self._kernel_squares = crossovers.kernel_squares_factor(device, d, rank, matrices)
        self._kernel_applies = crossovers.kernel_applies_factor(device, d, rank)
        limits = _MOST_SINGLE_TRACE, math.inf
        if not self._has_spare_digits:
            limits = _MOST_TRACE[precision], _MOST_LOSS_PER_DIMENSION * d
        # `_root` is the inverse of K's Cholesky factor.
        if self._kernel_squares:
            self._root, self.half_logdet = run(
                device, self._own(kernels.capacitance), factor, noise, constants=limits
            )
        else:
            self._root, self.half_logdet = self._by_library(matrices, *limits)
        self.trusted = all_finite(device, self.half_logdet)

    def _own(self, kernel: MatrixKernel) -> MatrixKernel:
        return kernel if self._precision == FLOAT64 else _in_float32(kernel)

    def _by_library(self, matrices: int, most_trace: float, most_loss: float) -> tuple[Array, Array]:
        (d, rank), scales = (
            self._factor.shape[-2:],
            converted(1 / np.sqrt(self._wide_noise), self._precision)[..., None],
        )
        step = max(8 * rank, LEAST_NUMBERS // max(matrices * rank, 1))  # rows, which stay in the cache
        matrix = np.diag(filled(self._device, 1, (rank,), self._precision))
        for start in range(0, max(d, 1), step):
            scaled = self._factor[..., start : start + step, :] * scales[..., start : start + step, :]
            matrix = matrix + large_product(self._device, transposed(scaled), scaled, lower=True)
        if crossovers.tiles_multiply(self._device, rank, min(d, step), rank):
            tril, half_logdet = run(self._device, kernels.factorise_capacitance, matrix)
        else:
            tril, half_logdet = cholesky.factorise(self._device, matrix, math.inf, amid_products=True)
        root = empty(self._device, tril.shape, tril.dtype)
        if root.size:
            copy_by_kernel(self._device, cholesky.inverse(self._device, tril), root)
        loss = row_sums(diagonal(matrix), (root * root).sum(-2))
        trusted = (diagonal(matrix).sum(-1) <= most_trace) & (loss <= most_loss)
        return root, np.where(trusted, half_logdet + 0.5 * sum_of_logs(self._wide_noise), np.nan)

    @property
    def latent_root(self) -> Array:
        """`latent_root.T @ latent_root` is `inv(K)`, the covariance of the latent factors given a point."""
        return self._root

    def split_half_logdet(self) -> tuple[Array, Array]:
        noise_logs, noise_power = split_logdet(self._device, self._noise)
        root_logs, root_power = split_logdet(self._device, diagonal(self._root))
        return 0.5 * noise_logs - root_logs, 0.5 * noise_power - root_power

    @cached_property
    def _least_kept(self) -> float:
        """The reciprocal of the most that a solve loses, or NaN."""
        noise = self._wide_noise if self._has_spare_digits else self._noise
        kept = self.precision_diagonal * noise
        return float(self._device.download(kept.min())) if kept.size else 1.0

    def _loses_at_most(self, factor: float) -> bool:
        return self._least_kept >= 1 / factor

    def solves_accurately(self) -> bool:
        return self.trusted and (self._has_spare_digits or self._loses_at_most(_MOST_SOLVING_LOSS))

    def squares_accurately(self) -> bool:
        """For `diagonal_gradients`, which loses the square of what a solve does."""
        spare = _MOST_SINGLE_TRACE if self._has_spare_digits else _MOST_SOLVING_LOSS
        return self.trusted and self._loses_at_most(math.sqrt(spare))

    @cached_property
    def _wide_factor(self) -> Array:
        return wide(self._factor)

    @cached_property
    def _wide_noise(self) -> Array:
        return wide(self._noise)

    def _latent(self, gap: Array, factor: Array, times: _Product = apply) -> Array:
        projected = times(transposed(factor), gap / self._wide_noise)
        return times(transposed(self._root), times(self._root, projected))

    def _residuals(self, gap: Array, factor: Array, times: _Product = apply) -> tuple[Array, Array]:
        """`gap - W @ a` and `a`, for the most likely latent factors `a`."""
        latent = self._latent(gap, factor, times)
        return gap - times(factor, latent), latent

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        batch, (d, rank) = self._root.shape[:-2], self._factor.shape[-2:]
        points = math.prod(common_shape(batch, x.shape[:-1], loc.shape[:-1])) // max(math.prod(batch), 1)
        are_few = crossovers.leaves_lanes_idle(self._device, d, rank, points)
        if self._kernel_applies and not are_few:
            operands = self._factor, self._noise, self._root, x, loc, half_logdet
            return run(self._device, self._own(kernels.log_density), *operands, constants=(shift,))
        factor = converted(self._factor, self._precision) if are_few else self._wide_factor

        def by_library(x: Array, loc: Array) -> Array:
            gap = half_gap(wide(x), loc)
            residuals, latent = self._residuals(gap, factor, _without_blas if are_few else apply)
            distance = row_sums(residuals / self._wide_noise, residuals) + row_sums(
                wide(latent), wide(latent)
            )
            return density_at(distance, gap, half_logdet + shift)

        return Slabs(batch, self._factor.size, x, loc).numbers(by_library, x, loc)

    def solve(self, x: Array, loc: Array) -> tuple[Array, Array]:
        """`u = P @ (x - loc)`, and `W.T @ u`."""
        if self._kernel_applies:
            solved, latent = run(self._device, kernels.solve, self._factor, self._noise, self._root, x, loc)
            return solved, latent
        residuals, latent = self._residuals(wide(x) - loc, self._wide_factor)
        return residuals / self._wide_noise, latent

    def latent(self, x: Array, loc: Array) -> Array:
        """`W.T @ P @ (x - loc)`, the likeliest latent factors."""
        if self._kernel_applies:
            return run(self._device, kernels.latent, self._factor, self._noise, self._root, x, loc)
        return self._latent(wide(x) - loc, self._wide_factor)

    @cached_property
    def precision_diagonal(self) -> Array:
        if self._kernel_squares:
            return run(
                self._device, self._own(kernels.precision_diagonal), self._factor, self._noise, self._root
            )
        loadings = large_product(
            self._device, converted(self._factor, self._precision), transposed(self._root)
        )
        return (1 - row_sums(loadings, loadings) / self._wide_noise) / self._wide_noise

    def noise_trace(self, noise: Array) -> Array | None:
        """`trace(P @ diag(noise))`, or None if it loses too many digits.

        An entry of `diag(P)` may cancel without harming the sum. The KL takes `d` from that sum, so an error
        that is small beside `d` does no harm either.
        """
        trace = row_sums(noise, self.precision_diagonal)
        if self._has_spare_digits:
            return trace
        uncancelled, d = row_sums(noise, 1 / self._wide_noise), self._factor.shape[-2]
        is_accurate = uncancelled / _MOST_SOLVING_LOSS <= np.maximum(trace, d)
        return trace if self._device.download((is_accurate & (uncancelled < np.inf)).all()) else None

    def logdet_gradients(self, g: Array) -> LowRankGradients:
        """Of `g * half_logdet`."""
        rows = self._factor, self._noise, self._root[..., None, :, :], g[..., None]
        return LowRankGradients(*run(self._device, low_rank_gradients.of_logdet, *rows))

    def point_gradients(self, x: Array, loc: Array, g: Array, g_logdet: Array) -> tuple[Array, ...]:
        """Of `sum(g * half_distance) + g_logdet * half_logdet`: by the factor, the noise and `loc`.

        `x` has the shape `(*batch, chunks, points, d)`, and the results have a sum for each chunk.
        """
        latent = np.moveaxis(self.latent(np.moveaxis(x, (-3, -2), (0, 1)), loc), (0, 1), (-3, -2))
        rows = self._factor[..., None, :, :], self._noise[..., None, :], self._root[..., None, None, :, :]
        points = loc[..., None, :], transposed(x), latent[..., None, :, :], g[..., None, :]
        return tuple(run(self._device, low_rank_gradients.of_points, *rows, g_logdet[..., None], *points))

    def diagonal_gradients(self, weights: Array) -> LowRankGradients:
        """Of `sum(weights * diag(P)) / 2`."""
        if self._kernel_squares:
            inner = run(
                self._device,
                low_rank_gradients.inner_products,
                self._factor,
                self._noise,
                self._root,
                weights,
            )
        else:
            solved = self.logdet_gradients(filled(self._device, 1, (), weights.dtype)).by_factor
            inner = transposed(solved) @ (weights[..., None] * solved)
        rows = self._factor, self._noise, self._root[..., None, :, :], weights, inner[..., None, :, :]
        return LowRankGradients(*run(self._device, low_rank_gradients.of_diagonal, *rows))
