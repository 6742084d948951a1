"""A Gaussian's properties, its density and entropy, and the KL divergence."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._distributions.factors.factor import HALF_LOG_TAU
from ..._distributions.kl import kl_divergence
from ..._formulas.gaussians import dense, dense_gradients, diagonal
from ..._ir.typing import Array
from ..call import jit
from .checks import (
    OPTIONS,
    Implementation,
    Kernels,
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
    def get(self: Any) -> Any:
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
    def get(self: Any) -> Any:
        matrix = np.empty((len(self.loc), len(self.loc)), self.loc.dtype)
        for i in range(len(matrix)):
            for j in range(i + 1):
                matrix[i, j] = matrix[j, i] = self._covariance_entry(i, j)
        return matrix

    return get


@attribute("variance")
def _variance(self: GaussianType) -> Implementation:
    def get(self: Any) -> Any:
        variance = np.empty(len(self.loc), self.loc.dtype)
        for i in range(len(variance)):
            variance[i] = self._covariance_entry(i, i)
        return variance

    return get


@attribute("stddev")
def _stddev(self: GaussianType) -> Implementation:
    def get(self: Any) -> Any:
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
    precision = Kernels(gaussian_of("self", self))[dense_gradients.precision]

    def get(self: Any) -> Any:
        if self._kind == DIAGONAL:
            return np.diag(np.reciprocal(self._spread[0]))
        return precision((self.scale_tril,))

    return get


@method("_density")
def _density(self: GaussianType, x: Any, loc: Any, half_logdet: Any, shift: Any) -> Implementation:
    """As `Factor.density`."""
    kernels = Kernels(gaussian_of("self", self), array_of("value", x, 1))
    of_full, of_diagonal = kernels[dense.log_density], kernels[diagonal.log_density]

    def density(self: Any, x: Any, loc: Any, half_logdet: float, shift: float) -> Any:
        if self._kind == DIAGONAL:
            return of_diagonal((self._spread[1], x, loc, half_logdet, shift))
        return of_full((self.scale_tril, x, loc, half_logdet, shift))

    return density


@method("log_prob")
def _log_prob(self: GaussianType, value: Any) -> Implementation:
    array_of("value", value, 1)

    def log_prob(self: Any, value: Any) -> Any:
        x = np.asarray(value)
        if len(x) != len(self.loc):
            raise ValueError("value must have shape (d,), with d as in loc")
        return self._density(x, self.loc, self._half_logdet, len(x) * HALF_LOG_TAU)

    return log_prob


@method("entropy")
def _entropy(self: GaussianType) -> Implementation:
    number = self.precision.type

    def entropy(self: Any) -> Any:
        require_full_rank(self)
        return number(self._half_logdet + len(self.loc) * (0.5 + HALF_LOG_TAU))

    return entropy


@method("_pivot")
def _pivot(self: GaussianType, i: Any) -> Implementation:
    def pivot(self: Any, i: int) -> float:
        return (
            math.sqrt(np.float64(self._spread[0, i])) if self._kind == DIAGONAL else float(self._spread[i, i])
        )

    return pivot


@function(kl_divergence)
def _kl_divergence(p: Any, q: Any) -> Implementation:
    number = Kernels(gaussian_of("p", p), gaussian_of("q", q)).dtype.type

    def divergence(p: Any, q: Any) -> Any:
        d, half_trace, half_log_ratio = len(p.loc), 0.0, 0.0
        if d != len(q.loc):
            raise ValueError("p and q have different event shapes")
        origin = np.zeros(d, number)
        if p._kind == q._kind == DIAGONAL:
            half_trace -= q._density(np.sqrt(p._spread[0]), origin, 0.0, 0.0)
        else:
            for column in p.scale_tril.T:
                half_trace -= q._density(column, origin, 0.0, 0.0)
        for i in range(d):  # a scale that the two share cancels before any rounding
            half_log_ratio += math.log(q._pivot(i) / p._pivot(i))
        if not math.isfinite(half_log_ratio):
            half_log_ratio = q._half_logdet - p._half_logdet
        return number(max(half_trace - d / 2 + half_log_ratio, 0.0) - q._density(p.loc, q.loc, 0.0, 0.0))

    return divergence
