"""The covariance `W @ W.T + diag(D)`. Only its three matrix properties cost `d * d`."""

from __future__ import annotations

import numpy as np

from .._dispatch.axes import common_shape
from .._dispatch.devices import Device
from .batches import (
    Array,
    apply,
    columns,
    from_columns,
    mirrored,
    outer_sum,
    sum_to,
    transposed,
    weighted_sum,
    wide,
)
from .caching import cached_property
from .capacitance import Capacitance
from .factor import Factor, Points, refuse_first
from .triangle import Triangle

FACTOR, DIAGONAL = "cov_factor", "cov_diag"


class LowRank(Factor):
    noise: Array

    def __init__(self, device: Device, factor: Array, noise: Array) -> None:
        self.device, self.root, self.noise = device, factor, noise
        self.batch = common_shape(factor.shape[:-2], noise.shape[:-1])
        self._capacitance = Capacitance(device, factor, noise)
        if not self._capacitance.trusted or 0 in self.batch:
            refuse_first(device, FACTOR, ~np.isfinite(factor).all((-2, -1)), lambda index: "is not finite")
            valid = ((wide(noise) > 0) & (noise < np.inf)).all(-1)
            refuse_first(device, DIAGONAL, ~valid, lambda index: "is not positive and finite")
        self._for_densities = self._capacitance if self._capacitance.trusted else self._triangle
        self.half_logdet = self._for_densities.half_logdet

    @cached_property
    def _triangle(self) -> Triangle:
        return Triangle(self.device, self.root, self.noise)

    @cached_property
    def solver(self) -> Capacitance | Triangle:
        return self._capacitance if self._capacitance.solves_accurately() else self._triangle

    @cached_property
    def covariance(self) -> Array:
        return mirrored(self.root @ transposed(self.root)) + self.identity() * self.noise[..., None]

    @cached_property
    def tril(self) -> Array:
        return self._triangle.tril(self.identity()).astype(self.root.dtype, copy=False)

    @property
    def precision_diagonal(self) -> Array:
        return self.solver.precision_diagonal

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        return self._for_densities.density(x, loc, half_logdet, shift)

    @cached_property
    def split_half_logdet(self) -> tuple[Array, Array]:
        if self.device.download((abs(self.half_logdet) <= 2 * self.d).all()):  # the trace is rounded as much
            return self.half_logdet, 0
        return self._for_densities.split_half_logdet()

    def solve(self, x: Array, loc: Array) -> tuple[Array, ...]:
        return self.solver.solve(x, loc)

    def colour(self, draws: Array, loc: Array) -> Array:
        rank = self.root.shape[-1]
        return loc + apply(self.root, draws[..., :rank]) + np.sqrt(self.noise) * draws[..., rank:]

    def logdet_gradient(self, name: str, g: Array) -> Array:
        if name == FACTOR:
            return self.weighted(g[..., None, None], self.solver.solved_factor())
        return self.weighted(0.5 * g[..., None], self.precision_diagonal)

    def distance_gradient(self, name: str, points: Points, g: Array) -> Array:
        solved, latent = points.solution
        if name == FACTOR:
            return outer_sum(solved, -g[..., None] * latent, self.batch)
        return -0.5 * weighted_sum(g, solved * solved, (*self.batch, self.d))

    def trace_gradient(self, name: str, g: Array, other: Factor) -> Array:
        points = Points(self, columns(other.root, g.ndim), self.origin)
        gradient = self.pullback(points, g, self.has_zeros(g)).by_parameter(name)
        if other.noise is None:
            return gradient
        weights = self.summed_over_pairs(g, other.noise)
        if name == FACTOR:
            return gradient - from_columns(
                self.columns_of(weights[..., None] * self.solver.solved_factor()).solved
            )
        solver = self._capacitance if self._capacitance.squares_accurately() else self._triangle
        return gradient - 0.5 * np.where((weights == 0).all(-1, keepdims=True), 0, solver.sandwich(weights))

    def traced_gradient(self, name: str, g: Array, other: Factor) -> Array:
        if name == FACTOR:
            roots = np.broadcast_to(self.root, self.batch + self.root.shape[-2:])
            by_column = other.pullback(other.columns_of(roots), g, self.has_zeros(g)).by_x()
            return from_columns(by_column).reshape(roots.shape)
        return 0.5 * self.summed_over_pairs(g, other.precision_diagonal)

    def colour_gradient(self, name: str, g: Array, draws: Array) -> Array:
        rank = self.root.shape[-1]
        if name == FACTOR:
            return outer_sum(g, draws[..., :rank], self.batch)
        return 0.5 * sum_to(g * draws[..., rank:], (*self.batch, self.d)) / np.sqrt(self.noise)
