"""The covariance `diag(D)`. Only its three matrix properties cost `d * d`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..._dispatch.arrays.axes import broadcasts_to
from ..._dispatch.devices import Device, filled, sum_to
from ..._dispatch.plans.matrices import run
from ..._formulas.gaussians import diagonal as kernels
from ..._formulas.gaussians import low_rank_gradients
from ..._ir.typing import Array
from ..caching import cached_property
from ..fitting.moments import ByMoments
from . import crossovers
from .batches import by_matrix, weighted_sum, wide
from .factor import Factor, Points, Pullback, all_finite, refuse_first, split_logdet, square_root
from .low_rank import DIAGONAL


class Diagonal(Factor):
    """To the other kinds it is a low-rank factor whose `root` has no columns."""

    noise: Array

    def __init__(self, device: Device, noise: Array) -> None:
        self.device, self.batch, self.noise = device, noise.shape[:-1], noise
        self.root = noise[..., None][..., :0]
        self.scales, self.half_logdet = run(device, kernels.factorise, noise)
        if not all_finite(device, self.half_logdet):
            bad = np.isnan(self.half_logdet)
            refuse_first(device, DIAGONAL, bad, lambda index: "is not positive and finite")

    def _as_matrix(self, entries: Array) -> Array:
        return np.where(self.identity() == 1, entries[..., None], 0)

    @cached_property
    def covariance(self) -> Array:
        return self._as_matrix(self.noise)

    @cached_property
    def precision(self) -> Array:
        return self._as_matrix(self.precision_diagonal.astype(self.noise.dtype, copy=False))

    @cached_property
    def tril(self) -> Array:
        return self._as_matrix(self.stddev)

    @cached_property
    def variance(self) -> Array:
        return self.noise

    @cached_property
    def stddev(self) -> Array:
        return square_root(self.device, self.noise)

    @cached_property
    def precision_diagonal(self) -> Array:
        return 1 / wide(self.noise)

    @cached_property
    def split_half_logdet(self) -> tuple[Array, Array]:
        logs, power = split_logdet(self.device, self.noise)
        return 0.5 * logs, 0.5 * power

    def _deviations_of(self, other: Factor) -> Array:
        """As a point, whose distance is the trace. Unlike the variances, they are in range."""
        return other.stddev.astype(self.noise.dtype, copy=False)

    def half_trace(self, other: Factor) -> Array:
        return wide(self.half_distance(self._deviations_of(other), self.origin))

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        return run(self.device, kernels.log_density, self.scales, x, loc, half_logdet, constants=(shift,))

    def solve(self, x: Array, loc: Array) -> tuple[Array, ...]:
        return ((x - loc) * self.scales * self.scales,)

    def unwhiten(self, draws: Array, loc: Array) -> Array:
        return loc + self.stddev * draws

    def logdet_gradient(self, name: str, g: Array) -> Array:
        quick = 0.5 * g[..., None] * self.scales * self.scales
        if all_finite(self.device, quick):
            return quick
        return self.weighted(0.5 * g[..., None], self.precision_diagonal)  # a KL's other term may cancel it

    def distance_gradient(self, name: str, points: Points, g: Array) -> Array:
        return -0.5 * weighted_sum(g, points.solved * points.solved, self.noise.shape)

    def pullback(self, points: Points, g: Array, careful: bool = False) -> Pullback:
        if not careful and ByMoments.suits(points):
            return _ByMoments(self, points, g)
        few = 0 < math.prod(points.batch) <= crossovers.FEW_POINTS * math.prod(self.batch)
        if not (careful or points.careful) and few and broadcasts_to(points.loc.shape[:-1], self.batch):
            return _ByFewPoints(self, points, g)
        return super().pullback(points, g, careful)

    def trace_gradients(self, g: Array, other: Factor, careful: bool) -> Callable[[str], Array]:
        return self.pullback(Points(self, self._deviations_of(other), self.origin), g, careful).by_parameter

    def column_gradient(self, matrices: Array, g: Array, careful: bool) -> Array:
        if careful or g.shape != matrices.shape[:-2]:
            return super().column_gradient(matrices, g, careful)
        no_latent = filled(self.device, 0, (matrices.shape[-1], 0), g.dtype)
        return run(
            self.device,
            low_rank_gradients.of_columns,
            self.root,
            self.noise,
            matrices,
            no_latent,
            g[..., None],
        )

    def traced_gradient(self, name: str, g: Array, other: Factor, careful: bool) -> Array:
        return 0.5 * self.summed_over_pairs(g, other.precision_diagonal)

    def unwhiten_gradient(self, name: str, g: Array, draws: Array) -> Array:
        return 0.5 * sum_to(g * draws, self.noise.shape) * self.scales


class _ByFewPoints(Pullback):
    def __init__(self, factor: Diagonal, points: Points, g: Array) -> None:
        super().__init__(points, g)
        self._factor = factor

    @cached_property
    def _gradients(self) -> tuple[Array, Array]:
        factor, points = self._factor, self._points
        x, g = (by_matrix(each, factor.batch, points.batch) for each in (points.x, self._g[..., None]))
        by_loc, by_noise = run(factor.device, kernels.gradients, factor.scales, x, points.loc, g[..., 0])
        return by_loc, by_noise

    def by_loc(self) -> Array:
        return sum_to(self._gradients[0], self._points.loc.shape)

    def with_logdet(self, name: str) -> Array:
        return self._gradients[1]


class _ByMoments(ByMoments):
    def __init__(self, factor: Diagonal, points: Points, g: Array) -> None:
        super().__init__(points, g, kernels.moments, factor.scales)

    def by_loc(self) -> Array:
        return -sum_to(self._moments[0] * self._whitener, self._points.loc.shape)

    def by_parameter(self, name: str) -> Array:
        scales = self._whitener
        return -0.5 * sum_to(self._moments[1], scales.shape) * scales * scales
