"""A full covariance `S = L @ L.T`, given as `S`, as its inverse `P`, or as `L`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from ..._dispatch import lapack
from ..._dispatch.devices import CPU, Device, sum_to, transposed
from ..._dispatch.plans.matrices import run
from ..._dispatch.plans.task import Shape
from ..._formulas.gaussians import dense as kernels
from ..._formulas.gaussians import dense_gradients
from ..._ir.typing import Array
from ..caching import cached_property
from ..fitting.moments import ByMoments
from ..singular import detection
from . import cholesky, crossovers, multiplying
from .batches import (
    apply,
    averaged,
    by_matrix,
    diagonal,
    from_columns,
    mirrored,
    outer_sum,
)
from .factor import Factor, Points, Pullback, all_finite, refuse_first, split_logdet

COVARIANCE, PRECISION, TRIL = "covariance_matrix", "precision_matrix", "scale_tril"
_GRADIENTS = {
    COVARIANCE: dense_gradients.by_covariance,
    PRECISION: dense_gradients.by_precision,
    TRIL: dense_gradients.by_tril,
}


def _turned(matrices: Array) -> Array:
    """Transposed about the other diagonal, which keeps the lower triangle below."""
    return transposed(matrices)[..., ::-1, ::-1]


def _fault(device: Device, name: str, matrices: Array, tolerance: float, index: Shape) -> str:
    matrix = device.download(matrices[index])
    if not np.isfinite(matrix).all():
        return "is not finite"
    if name != TRIL and not cholesky.is_symmetric(matrix, tolerance):
        return "is not symmetric"
    if name != TRIL:
        return (
            "is not positive definite, or is so only by rounding. "
            "A singular Gaussian needs a covariance_matrix and allow_singular=True"
        )
    if np.triu(matrix, 1).any():
        return "is not lower triangular: it has entries above its diagonal"
    return "does not have a positive diagonal"


class Dense(Factor):
    def __init__(
        self, device: Device, name: str, matrices: Array, tolerance: float = 0.0, least: float = 0.0
    ) -> None:
        """`matrices` is the parameter `name`.

        `tolerance` is for its asymmetry, and `least` is the least eigenvalue its correlation matrix may have.
        """
        self.device, self.batch, self._given = device, matrices.shape[:-2], {name: matrices}
        factored = _turned(matrices) if name == PRECISION else matrices
        if name == TRIL:
            tril, half_logdet = matrices, cholesky.half_logdet_of(device, matrices)
        else:
            tril, half_logdet = cholesky.factorise(device, factored, tolerance, detection.MARGIN * least)
        if not all_finite(device, half_logdet):
            bad = np.isnan(half_logdet) | detection.are_singular(
                device, factored, tril, np.isinf(half_logdet), least
            )
            refuse_first(device, name, bad, functools.partial(_fault, device, name, matrices, tolerance))
            half_logdet = cholesky.half_logdet_of(device, tril)
        if name == PRECISION:  # `P = M.T @ M` for the lower triangle `M`, which is the inverse of `L`
            tril, half_logdet = _turned(cholesky.inverse(device, tril)).copy(order="C"), -half_logdet
        self.root = self.tril = tril
        self.half_logdet = half_logdet

    @classmethod
    def of_triangle(cls, device: Device, tril: Array, half_logdet: Array) -> Dense:
        """For a Cholesky factor that is known to be valid."""
        self = cls.__new__(cls)
        self.device, self.batch, self._given = device, tril.shape[:-2], {TRIL: tril}
        self.root, self.tril, self.half_logdet = tril, tril, half_logdet
        return self

    @cached_property
    def covariance(self) -> Array:
        given = self._given.get(COVARIANCE)
        if given is None:
            return multiplying.symmetric(self.device, self.tril, transposed(self.tril))
        return averaged(given)

    @cached_property
    def precision(self) -> Array:
        if PRECISION in self._given:
            return averaged(self._given[PRECISION])
        quick = cholesky.precision(self.device, self.tril)
        return quick if all_finite(self.device, quick) else super().precision

    @cached_property
    def variance(self) -> Array:
        return diagonal(self._given[COVARIANCE]) if COVARIANCE in self._given else super().variance

    @property
    def precision_diagonal(self) -> Array:
        return diagonal(self.precision)

    @cached_property
    def split_half_logdet(self) -> tuple[Array, Array]:
        return split_logdet(self.device, diagonal(self.tril))

    def half_trace(self, other: Factor) -> Array:
        if other.noise is None or self.is_moderate:
            return super().half_trace(other)
        return self._half_distances(other.tril)  # our precision may be out of range

    @cached_property
    def _lifts(self) -> Array | None:
        """Powers of 2 for the rows, if a pivot is subnormal: the CPU's solves use its reciprocal."""
        if TRIL not in self._given or self.device is not CPU:
            return None
        limits = np.finfo(self.tril.dtype)
        subnormal = diagonal(self.tril) < limits.tiny
        if not subnormal.any():
            return None
        return np.where(subnormal & np.isfinite(self.tril / limits.eps).all(-1), 1 / limits.eps, 1)

    @property
    def rescales_solves(self) -> bool:
        return self._lifts is not None

    def _system(self, x: Array, loc: Array) -> tuple[Array, Array, Array]:
        """A triangle, a point and a mean that whiten to the same vector as ours."""
        if self._lifts is None:
            return self.tril, x, loc
        lifted = self._lifts > 1
        x, loc = np.where(lifted, (x - loc) * self._lifts, x), np.where(lifted, 0, loc)
        return self.tril * self._lifts[..., None], x, loc

    def _whiten(self, points: Points) -> Array:
        return cholesky.whiten(self.device, *self._system(points.x, points.loc))

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        return cholesky.log_density(self.device, *self._system(x, loc), half_logdet, shift)

    def solve(self, x: Array, loc: Array) -> tuple[Array, ...]:
        if self._lifts is None:
            return (cholesky.solve(self.device, self.tril, x, loc),)
        # Rescaling comes after lifting, or it would flush the points' subnormal coordinates.
        tril, x, loc = self._system(x, loc)
        lifted = Dense(self.device, TRIL, tril)
        vars(lifted)["_lifts"] = None
        return (Points(lifted, x, loc, careful=True).solved * self._lifts,)

    def unwhiten(self, draws: Array, loc: Array) -> Array:
        return cholesky.unwhiten(self.device, self.tril, draws, loc)

    def logdet_gradient(self, name: str, g: Array) -> Array:
        if name == TRIL and cholesky.is_small(self.device, self.tril):
            return run(self.device, dense_gradients.logdet_by_tril, self.tril, g)
        if name == TRIL:
            return np.where(self.identity() == 1, g[..., None, None] / self.tril, 0)
        half, matrices = (0.5, self.precision) if name == COVARIANCE else (-0.5, self.covariance)
        return self.weighted(half * g[..., None, None], matrices)

    def distance_gradient(self, name: str, points: Points, g: Array) -> Array:
        g = g[..., None]
        if name == TRIL:
            return multiplying.outer_products(
                self.device, -g * points.solved, self._whiten(points), self.batch, tril=True
            )
        half, vectors = (-0.5, points.solved) if name == COVARIANCE else (0.5, points.x - points.loc)
        return mirrored(outer_sum(half * g * vectors, vectors, self.batch))

    def pullback(self, points: Points, g: Array, careful: bool = False) -> Pullback:
        # The quicker ways spread NaN and overflow among the coordinates.
        if not (careful or points.careful or self.tril.size == 0):
            count = math.prod(points.batch) // math.prod(self.batch)
            if 0 < count <= crossovers.few_points(self.device, self.d):
                return _ByFewPoints(self, points, g)
            if crossovers.kernel_sums_moments(
                self.device, self.d, count, math.prod(self.batch)
            ) and ByMoments.suits(points):
                return _ByMoments(self, points, g)
        return super().pullback(points, g, careful)

    def _summed(self, g: Array, matrices: Array) -> Array:
        """Over all that are paired with each of ours, without a matrix for each pair."""
        if g.shape == self.batch:
            return g[..., None, None] * matrices
        flat = matrices.reshape(*matrices.shape[:-2], self.d**2)
        return outer_sum(g[..., None], flat, self.batch).reshape(self.tril.shape)

    def _summed_by_pair(self, g: Array, matrices: Array) -> Array:
        return sum_to(self.weighted(g[..., None, None], matrices), self.tril.shape)

    def _trace_gradient_by_pair(self, name: str, g: Array, other: Factor) -> Array:
        """From a solve for each pair, which needs neither covariance nor its inverse to be in range."""
        if name == PRECISION:
            return self._summed_by_pair(0.5 * g, other.covariance)
        points = self.columns_of(other.tril)
        solved = from_columns(points.solved)
        if name == COVARIANCE:
            return mirrored(self._summed_by_pair(-0.5 * g, solved @ transposed(solved)))
        whitened = from_columns(self._whiten(points))
        return np.tril(self._summed_by_pair(-g, solved @ transposed(whitened)))

    def _traced_gradient_by_pair(self, name: str, g: Array, other: Factor) -> Array:
        if name == COVARIANCE:
            return self._summed_by_pair(0.5 * g, other.precision)
        solved = self._summed_by_pair(g, from_columns(other.columns_of(self.tril).solved))
        return (
            np.tril(solved) if name == TRIL else self.unwhitened(name, 0.5 * transposed(self.tril) @ solved)
        )

    def trace_gradients(self, g: Array, other: Factor, careful: bool) -> Callable[[str], Array]:
        return functools.partial(self._trace_gradient, g=g, other=other)

    def _trace_gradient(self, name: str, g: Array, other: Factor) -> Array:
        if not (self.is_moderate and other.is_moderate):
            return self._trace_gradient_by_pair(name, g, other)
        covariance = self._summed(g, other.covariance)
        if name == PRECISION:
            return 0.5 * mirrored(covariance)
        return self.unwhitened(name, self._sandwich(self.inverse, covariance, -0.5))

    def traced_gradient(self, name: str, g: Array, other: Factor, careful: bool) -> Array:
        if not (self.is_moderate and other.is_moderate):
            return self._traced_gradient_by_pair(name, g, other)
        precision = self._summed(g, other.precision)
        if name == TRIL:
            return multiplying.lower(self.device, precision, self.tril)
        if name == COVARIANCE:
            return 0.5 * precision
        return self._sandwich(self.covariance, precision, -0.5)

    def unwhiten_gradient(self, name: str, g: Array, draws: Array) -> Array:
        by_tril = multiplying.outer_products(self.device, g, draws, self.batch, tril=True)
        if name == TRIL:
            return by_tril
        return self.unwhitened(name, multiplying.symmetric(self.device, transposed(self.tril), by_tril, 0.5))

    @cached_property
    def inverse(self) -> Array:
        return cholesky.inverse(self.device, self.tril)

    def _sandwich(self, outer: Array, inner: Array, scale: float = 1.0) -> Array:
        """`scale * outer @ inner @ outer.T`, for a symmetric `inner`."""
        halfway = multiplying.product(self.device, outer, inner)
        return multiplying.symmetric(self.device, halfway, transposed(outer), scale)

    def unwhitened(self, name: str, gradient: Array) -> Array:
        """From the gradient by the covariance in coordinates where that is the identity."""
        if name == PRECISION:
            return self._sandwich(self.tril, gradient, -1.0)
        if name == TRIL:
            return multiplying.lower(self.device, transposed(self.inverse), gradient, 2.0)
        return self._sandwich(transposed(self.inverse), gradient)


class _ByFewPoints(Pullback):
    """Each matrix's whole gradient is put together where it is stored."""

    def __init__(self, factor: Dense, points: Points, g: Array) -> None:
        super().__init__(points, g)
        self._factor = factor

    def by_loc(self) -> Array:
        points = self._points
        if cholesky.is_small(self._factor.device, self._factor.tril):
            return super().by_loc()
        # NumPy's matrix product would wake its own BLAS's threads, to spin beside LAPACK's.
        return -sum_to(self._g[..., None] * points.solved, points.loc.shape)

    def with_logdet(self, name: str) -> Array:
        factor, points = self._factor, self._points
        rows = functools.partial(by_matrix, batch=factor.batch, full=points.batch)
        g = rows(self._g[..., None])
        if cholesky.is_small(factor.device, factor.tril):
            return run(
                factor.device, _GRADIENTS[name], factor.tril, rows(points.x), rows(points.loc), g[..., 0]
            )
        if factor.device is CPU and name == COVARIANCE:
            solved = rows(points.solved)
            return lapack.precision(factor.tril, (0.5 * g.sum((-2, -1)), -0.5 * g * solved, solved))
        return super().with_logdet(name)


class _ByMoments(ByMoments):
    def __init__(self, factor: Dense, points: Points, g: Array) -> None:
        super().__init__(points, g, kernels.moments, factor.tril)
        self._factor = factor

    def by_loc(self) -> Array:
        return -sum_to(apply(transposed(self._factor.inverse), self._moments[0]), self._points.loc.shape)

    def by_parameter(self, name: str) -> Array:
        return self._factor.unwhitened(
            name, -0.5 * mirrored(sum_to(self._moments[1], self._factor.tril.shape))
        )
