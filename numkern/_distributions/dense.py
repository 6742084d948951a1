"""A full covariance `S = L @ L.T`, given as `S`, as its inverse `P`, or as `L`."""

from __future__ import annotations

import functools
import math

import numpy as np

from .._dispatch.axes import common_shape
from .._dispatch.devices import Device
from .._dispatch.task import Shape
from . import singular, triangular
from .batches import (
    Array,
    apply,
    averaged,
    by_matrix,
    diagonal,
    from_columns,
    mirrored,
    outer_sum,
    split_sum_of_logs,
    sum_to,
    symmetric,
    transposed,
    wide,
)
from .caching import cached_property
from .crossovers import points_per_chunk
from .factor import Factor, Points, Pullback, all_finite, refuse_first

COVARIANCE, PRECISION, TRIL = "covariance_matrix", "precision_matrix", "scale_tril"


def _turned(matrices: Array) -> Array:
    """Transposed about the other diagonal, which keeps the lower triangle below."""
    return transposed(matrices)[..., ::-1, ::-1]


def _fault(device: Device, name: str, matrices: Array, tolerance: float, index: Shape) -> str:
    matrix = device.download(matrices[index])
    if not np.isfinite(matrix).all():
        return "is not finite"
    if name != TRIL and not triangular.is_symmetric(matrix, tolerance):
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
            tril, half_logdet = matrices, triangular.half_logdet_of(device, matrices)
        else:
            tril, half_logdet = triangular.cholesky(device, factored, tolerance, singular.MARGIN * least)
        if not all_finite(device, half_logdet):
            bad = np.isnan(half_logdet) | singular.are_singular(
                device, factored, tril, np.isinf(half_logdet), least
            )
            refuse_first(device, name, bad, functools.partial(_fault, device, name, matrices, tolerance))
            half_logdet = triangular.half_logdet_of(device, tril)
        if name == PRECISION:  # `P = M.T @ M` for the lower triangle `M`, which is the inverse of `L`
            tril, half_logdet = _turned(triangular.inverse(device, tril)).copy(order="C"), -half_logdet
        self.root = self.tril = tril
        self.half_logdet = half_logdet

    @cached_property
    def covariance(self) -> Array:
        given = self._given.get(COVARIANCE)
        return mirrored(self.tril @ transposed(self.tril)) if given is None else averaged(given)

    @cached_property
    def precision(self) -> Array:
        return averaged(self._given[PRECISION]) if PRECISION in self._given else super().precision

    @cached_property
    def variance(self) -> Array:
        return diagonal(self._given[COVARIANCE]) if COVARIANCE in self._given else super().variance

    @property
    def precision_diagonal(self) -> Array:
        return diagonal(self.precision)

    @cached_property
    def split_half_logdet(self) -> tuple[Array, Array]:
        return split_sum_of_logs(wide(diagonal(self.tril)))

    def half_trace(self, other: Factor) -> Array:
        if other.noise is None or self.is_moderate:
            return super().half_trace(other)
        return self._half_distances(other.tril)  # our precision may be out of range

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        return triangular.log_density(self.device, self.tril, x, loc, half_logdet, shift)

    def solve(self, x: Array, loc: Array) -> tuple[Array, ...]:
        return (triangular.solve(self.device, self.tril, x, loc),)

    def colour(self, draws: Array, loc: Array) -> Array:
        return triangular.colour(self.device, self.tril, draws, loc)

    def logdet_gradient(self, name: str, g: Array) -> Array:
        if name == TRIL:
            return np.where(self.identity() == 1, g[..., None, None] / self.tril, 0)
        half, matrices = (0.5, self.precision) if name == COVARIANCE else (-0.5, self.covariance)
        return self.weighted(half * g[..., None, None], matrices)

    def pullback(self, points: Points, g: Array) -> Pullback:
        gaussians = common_shape(self.batch, points.loc.shape[:-1])
        chunk = points_per_chunk(self.device, self.d, math.prod(points.batch) // max(math.prod(gaussians), 1))
        if chunk and not points.careful:  # whitening spreads NaN and overflow among the coordinates
            return _ByMoments(self, points, g, gaussians, chunk)
        return _ByPoints(self, points, g)

    def _summed(self, g: Array, matrices: Array) -> Array:
        """Over all that are paired with each of ours, without a matrix for each pair."""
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
        whitened = from_columns(triangular.whiten(self.device, self.tril, points.x, points.loc))
        return np.tril(self._summed_by_pair(-g, solved @ transposed(whitened)))

    def _traced_gradient_by_pair(self, name: str, g: Array, other: Factor) -> Array:
        if name == COVARIANCE:
            return self._summed_by_pair(0.5 * g, other.precision)
        solved = self._summed_by_pair(g, from_columns(other.columns_of(self.tril).solved))
        return (
            np.tril(solved) if name == TRIL else self.unwhitened(name, 0.5 * transposed(self.tril) @ solved)
        )

    def trace_gradient(self, name: str, g: Array, other: Factor) -> Array:
        if not (self.is_moderate and other.is_moderate):
            return self._trace_gradient_by_pair(name, g, other)
        covariance = self._summed(g, other.covariance)
        if name == PRECISION:
            return 0.5 * mirrored(covariance)
        return self.unwhitened(name, -0.5 * symmetric(self.inverse @ covariance @ transposed(self.inverse)))

    def traced_gradient(self, name: str, g: Array, other: Factor) -> Array:
        if not (self.is_moderate and other.is_moderate):
            return self._traced_gradient_by_pair(name, g, other)
        precision = self._summed(g, other.precision)
        if name == TRIL:
            return np.tril(precision @ self.tril)
        if name == COVARIANCE:
            return 0.5 * precision
        return -0.5 * symmetric(self.covariance @ precision @ self.covariance)

    def colour_gradient(self, name: str, g: Array, draws: Array) -> Array:
        by_tril = np.tril(outer_sum(g, draws, self.batch))
        if name == TRIL:
            return by_tril
        return self.unwhitened(name, 0.5 * mirrored(transposed(self.tril) @ by_tril))

    @cached_property
    def inverse(self) -> Array:
        return triangular.inverse(self.device, self.tril)

    def unwhitened(self, name: str, gradient: Array) -> Array:
        """From the gradient by the covariance in coordinates where that is the identity."""
        if name == PRECISION:
            return -mirrored(self.tril @ gradient @ transposed(self.tril))
        halfway = transposed(self.inverse) @ gradient
        return 2 * np.tril(halfway) if name == TRIL else mirrored(halfway @ self.inverse)


class _ByPoints(Pullback):
    """From a solved vector for each point."""

    def __init__(self, factor: Dense, points: Points, g: Array) -> None:
        super().__init__(points, g)
        self._factor = factor

    def by_parameter(self, name: str) -> Array:
        factor, points, g = self._factor, self._points, self._g[..., None]
        if name == TRIL:
            z = triangular.whiten(factor.device, factor.tril, points.x, points.loc)
            return np.tril(outer_sum(-g * points.solved, z, factor.batch))
        half, vectors = (-0.5, points.solved) if name == COVARIANCE else (0.5, points.x - points.loc)
        return mirrored(outer_sum(half * g * vectors, vectors, factor.batch))


class _ByMoments(Pullback):
    """For many points under each of the Gaussians of the batch `gaussians`, in one pass over them."""

    def __init__(self, factor: Dense, points: Points, g: Array, gaussians: Shape, chunk: int) -> None:
        super().__init__(points, g)
        self._factor, self._gaussians, self._chunk = factor, gaussians, chunk

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        factor, points = self._factor, self._points
        x, g = (by_matrix(each, self._gaussians, points.batch) for each in (points.x, self._g[..., None]))
        return triangular.moments(factor.device, factor.tril, x, points.loc, g[..., 0], self._chunk)

    def by_loc(self) -> Array:
        return -sum_to(apply(transposed(self._factor.inverse), self._moments[0]), self._points.loc.shape)

    def by_parameter(self, name: str) -> Array:
        return self._factor.unwhitened(
            name, -0.5 * mirrored(sum_to(self._moments[1], self._factor.tril.shape))
        )
