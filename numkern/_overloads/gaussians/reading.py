"""A Gaussian's properties, its density and entropy, and the KL divergence."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._cpu.engine.linked import on_items
from ..._dispatch.arrays.dtypes import FLOAT64
from ..._distributions.factors.factor import HALF_LOG_TAU, difference_of_logs
from ..._distributions.kl import divergence, kl_divergence
from ..._formulas.gaussians import dense, dense_gradients, diagonal
from ..._ir.typing import Array
from ..call import jit
from .checks import (
    OPTIONS,
    Implementation,
    PromotedKernels,
    array_of,
    attribute,
    function,
    gaussian_of,
    method,
    refusal,
)
from .value import DIAGONAL, FULL, SINGULAR, GaussianType

attribute("mean")(lambda self: lambda self: self.loc)
attribute("mode")(lambda self: lambda self: self.loc)
attribute("d")(lambda self: lambda self: len(self.loc))
attribute("event_shape")(lambda self: lambda self: self.loc.shape)
attribute("batch_shape")(lambda self: lambda self: ())


def _refuse(name: str) -> None:
    @attribute(name)
    def unsupported(self: GaussianType) -> None:
        raise refusal(f"{name} is not supported")


for _name in "rsample", "sample", "expand", "cov_factor":
    _refuse(_name)


@jit(**OPTIONS)
def require_full_rank(gaussian: Any) -> None:
    if gaussian._kind == SINGULAR:
        raise ValueError(
            "in @njit code a singular Gaussian has only its moments, rank, transform and observe"
        )


@attribute("rank")
def _rank(self: GaussianType) -> Implementation:
    def get(self: Any) -> int:
        d = len(self.loc)
        return sum([self._spread[:d, j].any() for j in range(d)]) if self._kind == SINGULAR else d

    return get


@attribute("cov_diag")
def _cov_diag(self: GaussianType) -> Implementation:
    def get(self: Any) -> Array:
        if self._kind != DIAGONAL:
            raise AttributeError("a MultivariateNormal has no cov_diag; read its variance")
        return self._spread[0]

    return get


@attribute("scale_tril")
def _scale_tril(self: GaussianType) -> Implementation:
    def get(self: Any) -> Array:
        require_full_rank(self)
        return self._root

    return get


@attribute("_root")
def _root(self: GaussianType) -> Implementation:
    """The Cholesky factor, or a singular Gaussian's `_spread`."""

    def get(self: Any) -> Array:
        if self._kind != DIAGONAL:
            return self._spread
        tril = np.zeros((len(self.loc), len(self.loc)), self.loc.dtype)
        for i in range(len(tril)):
            tril[i, i] = math.sqrt(self._spread[0, i])
        return tril

    return get


@method("_covariance_entry")
def _covariance_entry(self: GaussianType, i: Any, j: Any) -> Implementation:
    def entry(self: Any, i: int, j: int) -> float:
        if self._kind == DIAGONAL:
            return float(self._spread[0, i]) if i == j else 0.0
        total = 0.0
        for k in range(min(i, j) + 1 if self._kind == FULL else len(self.loc)):
            total += np.float64(self._spread[i, k]) * self._spread[j, k]
        return total

    return entry


@attribute("covariance_matrix")
def _covariance_matrix(self: GaussianType) -> Implementation:
    def get(self: Any) -> Array:
        matrix = np.empty((len(self.loc), len(self.loc)), self.loc.dtype)
        for i in range(len(matrix)):
            for j in range(i + 1):
                matrix[i, j] = matrix[j, i] = self._covariance_entry(i, j)
        return matrix

    return get


@attribute("variance")
def _variance(self: GaussianType) -> Implementation:
    def get(self: Any) -> Array:
        variance = np.empty(len(self.loc), self.loc.dtype)
        for i in range(len(variance)):
            variance[i] = self._covariance_entry(i, i)
        return variance

    return get


@attribute("stddev")
def _stddev(self: GaussianType) -> Implementation:
    def get(self: Any) -> Array:
        """It is in range even where the variance is not."""
        if self._kind == DIAGONAL:
            return np.sqrt(self._spread[0])
        stddev = np.zeros(len(self.loc), self.loc.dtype)
        for i in range(len(stddev)):
            for k in range(len(stddev)):
                stddev[i] = math.hypot(stddev[i], self._spread[i, k])
        return stddev

    return get


@attribute("precision_matrix")
def _precision_matrix(self: GaussianType) -> Implementation:
    precision = PromotedKernels(gaussian_of("self", self))[dense_gradients.precision]

    def get(self: Any) -> Array:
        if self._kind == DIAGONAL:
            return np.diag(np.reciprocal(self._spread[0]))
        return precision((self.scale_tril,))

    return get


@method("_density")
def _density(self: GaussianType, x: Any, loc: Any, half_logdet: Any, shift: Any) -> Implementation:
    """As `Factor.density`."""
    kernels = PromotedKernels(gaussian_of("self", self), array_of("value", x, 1, or_more=True))
    of_full, of_diagonal = kernels[dense.log_density], kernels[diagonal.log_density]

    def density(self: Any, x: Array, loc: Array, half_logdet: float, shift: float) -> Array:
        if self._kind == DIAGONAL:
            return of_diagonal((self._spread[1], x, loc, half_logdet, shift))
        require_full_rank(self)
        return of_full((self._spread, x, loc, half_logdet, shift))

    return density


@method("log_prob")
def _log_prob(self: GaussianType, value: Any) -> Implementation:
    array_of("value", value, 1, or_more=True)

    def log_prob(self: Any, value: Any) -> Array:
        x = np.asarray(value)
        if x.shape[-1] != self.d:
            raise ValueError("value must have shape (..., d), with d as in loc")
        return self._density(x, self.loc, self._half_logdet, self.d * HALF_LOG_TAU)

    return log_prob


@method("entropy")
def _entropy(self: GaussianType) -> Implementation:
    number = self.precision.type

    def entropy(self: Any) -> Any:
        require_full_rank(self)
        return number(self._half_logdet + len(self.loc) * (0.5 + HALF_LOG_TAU))

    return entropy


# `kl.divergence` takes a Gaussian here in place of its `Factor`, so these are named as its methods are.


@method("half_distance")
def _half_distance(self: GaussianType, x: Any, loc: Any) -> Implementation:
    return lambda self, x, loc: -self._density(x, loc, 0.0, 0.0)


@method("half_trace")
def _half_trace(self: GaussianType, other: GaussianType) -> Implementation:
    def half_trace(self: Any, other: Any) -> float:
        origin, total = np.zeros(self.d, self.loc.dtype), 0.0
        if self._kind == other._kind == DIAGONAL:
            return float(self.half_distance(np.sqrt(other._spread[0]), origin))
        for column in other.scale_tril.T:
            total += self.half_distance(column, origin)
        return total

    return half_trace


@method("half_log_ratio")
def _half_log_ratio(self: GaussianType, other: GaussianType) -> Implementation:
    split_logdet = on_items(diagonal.split_logdet, FLOAT64)

    @jit(**OPTIONS)
    def split_half_logdet(gaussian: Any) -> tuple[float, float]:
        if gaussian._kind == DIAGONAL:
            logs, power = split_logdet((gaussian._spread[0],))
            return logs / 2, power / 2
        logs, power = split_logdet((gaussian._spread.ravel()[:: gaussian.d + 1],))
        return logs, power

    return lambda self, other: _difference(split_half_logdet(self), split_half_logdet(other))


_difference, _divergence = jit(difference_of_logs, **OPTIONS), jit(divergence, **OPTIONS)


@function(kl_divergence)
def _kl_divergence(p: Any, q: Any) -> Implementation:
    number = PromotedKernels(gaussian_of("p", p), gaussian_of("q", q)).dtype.type

    def checked(p: Any, q: Any) -> Any:
        if p.d != q.d:
            raise ValueError("p and q have different event shapes")
        return number(_divergence(p, p.loc, q, q.loc))

    return checked
