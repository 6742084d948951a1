"""The covariance `diag(D)`. Only its three matrix properties cost `d * d`."""

from __future__ import annotations

import numpy as np

from .._dispatch.devices import Device
from .._dispatch.matrices import run
from .._formulas.matrices import diagonal as kernels
from .batches import Array, split_sum_of_logs, sum_to, weighted_sum, wide
from .caching import cached_property
from .factor import Factor, Points, Pullback, all_finite, refuse_first
from .low_rank import DIAGONAL
from .moments import ByMoments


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
        return np.sqrt(wide(self.noise)).astype(self.noise.dtype, copy=False)

    @cached_property
    def precision_diagonal(self) -> Array:
        return 1 / wide(self.noise)

    @cached_property
    def split_half_logdet(self) -> tuple[Array, Array]:
        logs, power = split_sum_of_logs(wide(self.noise))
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

    def colour(self, draws: Array, loc: Array) -> Array:
        return loc + self.stddev * draws

    def logdet_gradient(self, name: str, g: Array) -> Array:
        return self.weighted(0.5 * g[..., None], self.precision_diagonal)

    def distance_gradient(self, name: str, points: Points, g: Array) -> Array:
        return -0.5 * weighted_sum(g, points.solved * points.solved, self.noise.shape)

    def pullback(self, points: Points, g: Array, careful: bool = False) -> Pullback:
        if not careful and ByMoments.suits(points):
            return _ByMoments(self, points, g)
        return super().pullback(points, g, careful)

    def trace_gradient(self, name: str, g: Array, other: Factor) -> Array:
        points = Points(self, self._deviations_of(other), self.origin)
        return self.pullback(points, g, self.has_zeros(g)).by_parameter(name)

    def traced_gradient(self, name: str, g: Array, other: Factor) -> Array:
        return 0.5 * self.summed_over_pairs(g, other.precision_diagonal)

    def colour_gradient(self, name: str, g: Array, draws: Array) -> Array:
        return 0.5 * sum_to(g * draws, self.noise.shape) * self.scales


class _ByMoments(ByMoments):
    def __init__(self, factor: Diagonal, points: Points, g: Array) -> None:
        super().__init__(points, g, kernels.moments, factor.scales)

    def by_loc(self) -> Array:
        return -sum_to(self._moments[0] * self._whitener, self._points.loc.shape)

    def by_parameter(self, name: str) -> Array:
        scales = self._whitener
        return -0.5 * sum_to(self._moments[1], scales.shape) * scales * scales
