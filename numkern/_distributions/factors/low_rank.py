"""The covariance `W @ W.T + diag(D)`. Only its three matrix properties cost `d * d`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..._dispatch.arrays.axes import broadcasts_to, common_shape
from ..._dispatch.arrays.dtypes import FLOAT32, FLOAT64
from ..._dispatch.devices import Device, filled, sum_to, transposed
from ..._dispatch.plans.matrices import run
from ..._formulas.gaussians import low_rank as kernels
from ..._formulas.gaussians import low_rank_gradients
from ..._ir.typing import Array
from ..caching import cached_property
from ..fitting.moments import in_chunks
from . import crossovers, multiplying
from .batches import (
    apply,
    by_matrix,
    columns,
    from_columns,
    mirrored,
    outer_sum,
    weighted_sum,
    wide,
)
from .capacitance import Capacitance, LowRankGradients
from .factor import Factor, Points, Pullback, refuse_first, square_root
from .low_rank_cholesky import Triangle
from .slabs import Slabs

FACTOR, DIAGONAL = "cov_factor", "cov_diag"


class LowRank(Factor):
    noise: Array

    def __init__(self, device: Device, factor: Array, noise: Array) -> None:
        self.device, self.root, self.noise = device, factor, noise
        self.batch = common_shape(factor.shape[:-2], noise.shape[:-1])
        (d, rank), count = factor.shape[-2:], math.prod(self.batch)
        self._tried_float32 = factor.dtype == FLOAT32 and crossovers.tries_float32(device, d, rank, count)
        self._first = Capacitance(device, factor, noise, FLOAT32 if self._tried_float32 else FLOAT64)
        quick = self._first if self._first.trusted else self._in_float64
        if not quick.trusted or 0 in self.batch:
            refuse_first(device, FACTOR, ~np.isfinite(factor).all((-2, -1)), lambda index: "is not finite")
            valid = ((wide(noise) > 0) & (noise < np.inf)).all(-1)
            refuse_first(device, DIAGONAL, ~valid, lambda index: "is not positive and finite")
        self._for_densities = quick if quick.trusted else self._triangle
        self.half_logdet = self._for_densities.half_logdet

    @cached_property
    def _triangle(self) -> Triangle:
        return Triangle(self.device, self.root, self.noise)

    @cached_property
    def _in_float64(self) -> Capacitance:
        return Capacitance(self.device, self.root, self.noise) if self._tried_float32 else self._first

    @cached_property
    def _capacitance(self) -> Capacitance:
        """The one for derivatives, which need more digits than densities do."""
        may_serve = self._tried_float32 and crossovers.float32_may_square(*self.root.shape[-2:])
        return self._first if may_serve and self._first.squares_accurately() else self._in_float64

    @cached_property
    def solver(self) -> Capacitance | Triangle:
        return self._capacitance if self._capacitance.solves_accurately() else self._triangle

    @cached_property
    def covariance(self) -> Array:
        return mirrored(self.root @ transposed(self.root)) + self.identity() * self.noise[..., None]

    @cached_property
    def tril(self) -> Array:
        return self._triangle.tril(self.identity()).astype(self.root.dtype, copy=False)

    @cached_property
    def variance(self) -> Array:
        return run(self.device, low_rank_gradients.variance, self.root, self.noise)

    @property
    def precision_diagonal(self) -> Array:
        return self.solver.precision_diagonal

    def noise_trace(self, noise: Array) -> Array:
        quick = (
            self._for_densities.noise_trace(noise) if isinstance(self._for_densities, Capacitance) else None
        )
        return super().noise_trace(noise) if quick is None else quick

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        return self._for_densities.density(x, loc, half_logdet, shift)

    @cached_property
    def split_half_logdet(self) -> tuple[Array, Array | int]:
        if self.device.download((abs(self.half_logdet) <= 2 * self.d).all()):  # the trace is rounded as much
            return self.half_logdet, 0
        return self._for_densities.split_half_logdet()

    def solve(self, x: Array, loc: Array) -> tuple[Array, ...]:
        return self.solver.solve(x, loc)

    @cached_property
    def _deviations(self) -> Array:
        return square_root(self.device, self.noise)

    def unwhiten(self, draws: Array, loc: Array) -> Array:
        rank = self.root.shape[-1]
        shared, own = draws[..., :rank], draws[..., rank:]
        if crossovers.kernel_applies_factor(self.device, self.d, rank):
            return run(self.device, kernels.unwhiten, self.root, self._deviations, shared, own, loc)
        return loc + apply(self.root, shared) + self._deviations * own

    def logdet_gradient(self, name: str, g: Array) -> Array:
        if name == DIAGONAL:
            return self.weighted(0.5 * g[..., None], self.precision_diagonal)
        if isinstance(self.solver, Capacitance):
            return self.solver.logdet_gradients(g).by_factor
        return self.weighted(g[..., None, None], self.solver.solved_factor())

    def distance_gradient(self, name: str, points: Points, g: Array) -> Array:
        solved, latent = points.solution
        if name == FACTOR:
            return outer_sum(solved, -g[..., None] * latent, self.batch)
        return -0.5 * weighted_sum(g, solved * solved, (*self.batch, self.d))

    def pullback(self, points: Points, g: Array, careful: bool = False) -> Pullback:
        quick = not (careful or points.careful) and self.root.size and math.prod(points.batch)
        if quick and broadcasts_to(points.loc.shape[:-1], self.batch) and self.solver is self._capacitance:
            return _ByCoordinates(self, self._capacitance, points, g)
        return super().pullback(points, g, careful)

    def _diagonal_gradient(self, name: str, weights: Array) -> Array:
        """Of `sum(weights * diag(P)) / 2`, by the triangle."""
        if name == FACTOR:
            solved = weights[..., None] * self._triangle.solved_factor()
            return -from_columns(self.columns_of(solved).solved)
        return -0.5 * np.where((weights == 0).all(-1, keepdims=True), 0, self._triangle.sandwich(weights))

    def trace_gradients(self, g: Array, other: Factor, careful: bool) -> Callable[[str], Array]:
        points = Points(self, columns(other.root, g.ndim), self.origin)
        by_columns = self.pullback(points, sum_to(g, points.batch[1:]), careful)
        if other.noise is None:
            return by_columns.by_parameter
        weights, capacitance = self.summed_over_pairs(g, other.noise), self._capacitance
        if careful or self.solver is not capacitance or not capacitance.squares_accurately():
            return lambda name: by_columns.by_parameter(name) + self._diagonal_gradient(name, weights)
        by_diagonal = capacitance.diagonal_gradients(weights)
        return lambda name: by_columns.by_parameter(name) + _named(by_diagonal, name)

    def column_gradient(self, matrices: Array, g: Array, careful: bool) -> Array:
        if careful or g.shape != matrices.shape[:-2] or self.solver is not self._capacitance:
            return super().column_gradient(matrices, g, careful)
        latent = np.moveaxis(self._capacitance.latent(self.columns_of(matrices).x, self.origin), 0, -2)
        rows = self.root, self.noise, matrices, latent[..., None, :, :], g[..., None]
        return run(self.device, low_rank_gradients.of_columns, *rows)

    def traced_gradient(self, name: str, g: Array, other: Factor, careful: bool) -> Array:
        if name == FACTOR:
            return other.column_gradient(
                np.broadcast_to(self.root, self.batch + self.root.shape[-2:]), g, careful
            )
        return 0.5 * self.summed_over_pairs(g, other.precision_diagonal)

    def unwhiten_gradient(self, name: str, g: Array, draws: Array) -> Array:
        rank = self.root.shape[-1]
        if name == FACTOR:
            return multiplying.outer_products(self.device, g, draws[..., :rank], self.batch)
        return 0.5 * sum_to(g * draws[..., rank:], (*self.batch, self.d)) / self._deviations


def _named(gradients: LowRankGradients, name: str) -> Array:
    return gradients.by_factor if name == FACTOR else gradients.by_noise


class _ByCoordinates(Pullback):
    """One pass over the points finds their latent factors, and another all the parameters' gradients."""

    def __init__(self, factor: LowRank, capacitance: Capacitance, points: Points, g: Array) -> None:
        super().__init__(points, g)
        self._factor, self._capacitance = factor, capacitance
        self._found: dict[bool, tuple[Array, ...]] = {}

    def _sums(self, with_logdet: bool) -> tuple[Array, ...]:
        """By the factor, the noise and `loc`."""
        if with_logdet not in self._found:
            self._found[with_logdet] = self._summed(with_logdet)
        return self._found[with_logdet]

    def _launches(self) -> Iterator[tuple[Array, Array]]:
        """Chunks of points and their weights. Slabs keep a broadcast weight from being repeated for all."""
        factor, points = self._factor, self._points
        device, batch, (d, rank) = factor.device, factor.batch, factor.root.shape[-2:]
        slabs = Slabs(batch, max(factor.root.size, self._g.size), points.x[..., :1], points.loc[..., :1])
        for slab in slabs.cuts(points.x, self._g[..., None]):
            x, g = (by_matrix(each, batch, common_shape(batch, slab[0].shape[:-1])) for each in slab)
            chunk = crossovers.points_per_coordinate(device, x.shape[-2])
            yield from in_chunks(device, x, g[..., 0], chunk, (d + chunk) * rank, fills_lanes=False)

    def _summed(self, with_logdet: bool) -> tuple[Array, ...]:
        device, batch, points = self._factor.device, self._factor.batch, self._points
        g_logdet = (
            sum_to(wide(self._g), batch)[..., None] if with_logdet else filled(device, 0, (1,), self._g.dtype)
        )
        totals: list[Array] = []
        for rows, weights in self._launches():
            chunks = rows.shape[-3]
            is_first = device.upload((np.arange(chunks) == 0) & (not totals))  # it takes the log-determinant
            sums = [
                each.sum(len(batch)) if chunks > 1 else each.reshape(batch + each.shape[len(batch) + 1 :])
                for each in self._capacitance.point_gradients(rows, points.loc, weights, g_logdet * is_first)
            ]
            totals = list(map(np.add, totals, sums)) if totals else sums
        return tuple(totals)

    def by_loc(self) -> Array:
        """The pass that `with_logdet` makes has it too, but costs as much as a point for each column."""
        points, rank = self._points, self._factor.root.shape[-1]
        if rank > crossovers.FEW_POINTS * (math.prod(points.batch) // math.prod(self._factor.batch)):
            return super().by_loc()
        return sum_to(self._sums(True)[2], points.loc.shape)

    def by_parameter(self, name: str) -> Array:
        return self._sums(False)[name != FACTOR]

    def with_logdet(self, name: str) -> Array:
        return self._sums(True)[name != FACTOR]
