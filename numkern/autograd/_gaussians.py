"""The Gaussians and their KL, with parameters that autograd may be tracing."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, TypeVar

import autograd.numpy as anp
import numpy as np

import numkern as nk

from .._distributions.frozen import DiagonalProperties, Frozen, LowRankProperties
from .._distributions.singular.stored import opens_old_pickles
from .._ir.typing import ArrayLike, RngLike, ShapeLike, UserArray
from ._tracing import call, traced_among, untraced

G = TypeVar("G", bound="_Gaussian")


def _turned(matrices: Any) -> UserArray:
    return anp.swapaxes(matrices, -1, -2)


def _refuse_traced(name: str, traced: dict[str, Any]) -> None:
    if traced:
        raise NotImplementedError(
            f"{name} has no derivative for {', '.join(traced)}, which autograd is tracing"
        )


def _wrapped(cls: type[G], plain: Any) -> G:
    gaussian = cls.__new__(cls)
    gaussian._hold(plain, {})
    return gaussian


class _Gaussian(Frozen):
    """Wraps a plain Gaussian. Were it a subclass, the plain functions would take it and lose the trace."""

    _plain: Any
    _traced: dict[str, Any]

    def __init__(self, plain: Callable[..., Any], **parameters: Any) -> None:
        traced = traced_among(parameters)
        self._hold(plain(**parameters | untraced(traced)), traced)

    def _hold(self, made: Any, traced: dict[str, Any]) -> None:
        vars(self).update(
            _plain=made,
            _traced=traced,
            _batch_shape=made.batch_shape,
            _d=made._d,
            _allow_singular=made._allow_singular,
        )

    @classmethod
    def _fitted(cls: type[G], plain: Any, x: Any, weights: Any, ridge: Any) -> G:
        _refuse_traced("fit", traced_among({"x": x, "weights": weights, "ridge": ridge}))
        return cls(*plain.fit(x, weights, ridge=ridge)._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        return tuple(map(self._traced.get, self._plain._PARAMETERS, self._plain._arguments()))

    def _origins(self) -> dict[str, Any]:
        return dict(self._plain._origins())

    def _with_origins(self: G, origins: dict[str, Any]) -> G:
        return self._replaced(_plain=self._plain._with_origins(origins))

    def __repr__(self) -> str:
        return f"numkern.autograd.{self._plain!r}"

    def expand(self: G, batch_shape: ShapeLike) -> G:
        plain = self._plain.expand(batch_shape)
        return self._replaced(_plain=plain, _batch_shape=plain.batch_shape)

    def log_prob(self, value: ArrayLike) -> UserArray:
        return call(self._plain.log_prob, {"value": value}, self._traced)

    def entropy(self) -> UserArray:
        return call(self._plain.entropy, {}, self._traced)

    def rsample(
        self, sample_shape: ShapeLike = (), *, rng: RngLike = None, noise: ArrayLike | None = None
    ) -> UserArray:
        return call(
            self._plain.rsample, {"sample_shape": sample_shape, "rng": rng, "noise": noise}, self._traced
        )

    sample = rsample

    def _derived(self, name: str, **given: Any) -> Any:
        """A plain method's result. It has no derivatives, so it must not be asked to lose a trace."""
        traced = self._traced | traced_among(given)
        if isinstance(error := given.get("error"), _Gaussian):
            given["error"] = error._plain
            traced |= {f"error.{parameter}": x for parameter, x in error._traced.items()}
        _refuse_traced(name, traced)
        return getattr(self._plain, name)(**given)

    def marginal(self: G, indices: ArrayLike) -> G:
        return _wrapped(type(self), self._derived("marginal", indices=indices))

    def condition(self: G, indices: ArrayLike, value: ArrayLike) -> G:
        return _wrapped(type(self), self._derived("condition", indices=indices, value=value))

    def transform(self, matrix: ArrayLike, error: Any = None) -> MultivariateNormal:
        return _wrapped(MultivariateNormal, self._derived("transform", matrix=matrix, error=error))

    def observe(
        self, matrix: ArrayLike, error: Any, value: ArrayLike
    ) -> tuple[MultivariateNormal, UserArray]:
        posterior, log_evidence = self._derived("observe", matrix=matrix, error=error, value=value)
        return _wrapped(MultivariateNormal, posterior), log_evidence

    def _parameter(self, name: str) -> UserArray:
        """Broadcast to the batch by a sum, which autograd can differentiate in both modes."""
        plain = getattr(self._plain, name)
        return self._traced[name] + np.zeros_like(plain) if name in self._traced else plain

    def _stddev(self, root: Any, noise: Any = 0) -> UserArray:
        """For `root @ root.T + diag(noise)`, in units of the answer so that no square leaves the range."""
        unit = self._plain.stddev
        return unit * anp.sqrt(anp.sum((root / unit[..., None]) ** 2, axis=-1) + noise / unit / unit)

    @abc.abstractmethod
    def _traced_spread(self, name: str) -> UserArray:
        """The property `name` in autograd's ops, or None if that would take a factorisation."""

    def _property(self, name: str) -> UserArray:
        if name in ("loc", "cov_factor", "cov_diag"):
            return self._parameter(name)
        if name == "rank" or not (traced := [each for each in self._traced if each != "loc"]):
            return getattr(self._plain, name)
        if (result := self._traced_spread(name)) is None:
            raise NotImplementedError(
                f"{name} has no derivative for {', '.join(traced)}, which autograd is tracing"
            )
        return result


class MultivariateNormal(_Gaussian):
    """`numkern.MultivariateNormal`, differentiable by its parameters."""

    __module__ = "numkern.autograd"

    @opens_old_pickles
    def __init__(
        self,
        loc: ArrayLike,
        covariance_matrix: ArrayLike | None = None,
        precision_matrix: ArrayLike | None = None,
        scale_tril: ArrayLike | None = None,
        *,
        allow_singular: bool = False,
    ) -> None:
        super().__init__(
            nk.MultivariateNormal,
            loc=loc,
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
            allow_singular=allow_singular,
        )

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None, *, ridge: float = 0.0) -> MultivariateNormal:
        """`numkern.MultivariateNormal.fit`. It has no derivatives."""
        return cls._fitted(nk.MultivariateNormal, x, weights, ridge)

    def _traced_spread(self, name: str) -> UserArray:
        (d,) = self.event_shape
        if name in self._traced:  # written so that its gradient is triangular or symmetric, like the methods'
            matrix = self._parameter(name)
            return (
                matrix * np.tri(d, dtype=bool) if name == "scale_tril" else matrix / 2 + _turned(matrix) / 2
            )
        if name == "covariance_matrix" and "scale_tril" in self._traced:
            return self.scale_tril @ _turned(self.scale_tril)
        if name == "stddev" and "precision_matrix" not in self._traced:
            return self._stddev(self.scale_tril) if "scale_tril" in self._traced else anp.sqrt(self.variance)
        if name == "variance" and "precision_matrix" not in self._traced:
            return self.covariance_matrix[..., np.arange(d), np.arange(d)]
        return None


class LowRankMultivariateNormal(_Gaussian, LowRankProperties):
    """`numkern.LowRankMultivariateNormal`, differentiable by its parameters."""

    __module__ = "numkern.autograd"

    def __init__(self, loc: ArrayLike, cov_factor: ArrayLike, cov_diag: ArrayLike) -> None:
        super().__init__(nk.LowRankMultivariateNormal, loc=loc, cov_factor=cov_factor, cov_diag=cov_diag)

    def _traced_spread(self, name: str) -> UserArray:
        factor, diagonal, (d,) = self.cov_factor, self.cov_diag, self.event_shape
        if name == "covariance_matrix":
            return anp.matmul(factor, _turned(factor)) + diagonal[..., None] * np.eye(d, dtype=bool)
        if name == "stddev":
            return self._stddev(factor, diagonal)
        return anp.sum(factor**2, axis=-1) + diagonal if name == "variance" else None


class DiagonalNormal(_Gaussian, DiagonalProperties):
    """`numkern.DiagonalNormal`, differentiable by its parameters."""

    __module__ = "numkern.autograd"

    def __init__(self, loc: ArrayLike, cov_diag: ArrayLike) -> None:
        super().__init__(nk.DiagonalNormal, loc=loc, cov_diag=cov_diag)

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None, *, ridge: float = 0.0) -> DiagonalNormal:
        """`numkern.DiagonalNormal.fit`. It has no derivatives."""
        return cls._fitted(nk.DiagonalNormal, x, weights, ridge)

    def _traced_spread(self, name: str) -> UserArray:
        entries = self.cov_diag
        if name in ("stddev", "scale_tril"):
            entries = anp.sqrt(entries)
        elif name == "precision_matrix":
            entries = 1 / entries
        if name in ("variance", "stddev"):
            return entries
        return entries[..., None] * np.eye(self._d, dtype=bool)


def kl_divergence(p: Any, q: Any) -> UserArray:
    """`numkern.kl_divergence`, differentiable by the parameters of both. Either may be a plain Gaussian."""
    arguments = {"p": p, "q": q}
    traced: dict[str, Any] = {}
    for side, gaussian in arguments.items():
        if isinstance(gaussian, _Gaussian):
            arguments[side] = gaussian._plain
            traced |= {f"{side}.{name}": value for name, value in gaussian._traced.items()}
    return call(nk.kl_divergence, arguments, traced)
