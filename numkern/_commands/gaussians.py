"""The Gaussians' cases. A shape is the points under each distribution, the distributions, and d."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import numkern as nk

from .._distributions.normal import Gaussian
from .case import Build, Calls, Case, Shape

_RANK, _TIMED_SIDE = 3, 8
# A batch, a mixture, one Gaussian at many points and at one, and a size that a GPU hands to CuPy.
_SHAPES = (1, 150, 4), (300, 3, 8), (40, 1, 5), (1, 1, 5), (2, 2, 180)
_FIT_SHAPES = (300, 8, 8), (300, 1, 5), (20, 2, 130)

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]  # a function, arguments and options


def _means(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape[1:])


def _points(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    points, _, d = shape
    return rng.standard_normal((points, 1, d) if points > 1 else shape[1:])


def covariances(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    _, count, d = shape
    roots = rng.standard_normal((count, d, d))
    return np.asarray(roots @ roots.mT / d + np.eye(d))


def _trils(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.linalg.cholesky(covariances(rng, shape))


def _factors(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal((*shape[1:], _RANK)) / 2


def _diagonals(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[1:])


def _draws(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _low_rank_draws(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal((*shape[:2], _RANK + shape[2]), np.float32)


def _tiny_diagonals(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    diagonals = _diagonals(rng, shape)
    diagonals[:, 0] = 1e-20
    return diagonals


def gaussian_class(given: dict[str, Any]) -> type[Gaussian]:
    if "cov_diag" not in given:
        return nk.MultivariateNormal
    return nk.LowRankMultivariateNormal if "cov_factor" in given else nk.DiagonalNormal


def _gaussian(given: dict[str, Any], prefix: str = "") -> Gaussian:
    own = {name.removeprefix(prefix): array for name, array in given.items() if name.startswith(prefix)}
    return gaussian_class(own)(**own)


def _log_prob(value: Any, **given: Any) -> Invocation:
    return _gaussian(given).log_prob, (value,), {}


def _sample(noise: Any, **given: Any) -> Invocation:
    return _gaussian(given).rsample, (noise.shape[:1],), {"noise": noise}


def _divergence(**given: Any) -> Invocation:
    return nk.kl_divergence, (_gaussian(given, "p."), _gaussian(given, "q.")), {}


def _evaluate(describe: Callable[..., Invocation], **given: Any) -> Any:
    f, arguments, options = describe(**given)
    return f(*arguments, **options)


@dataclass(frozen=True)
class _GaussianCase(Case):
    """Building the distributions is part of each call."""

    describe: Callable[..., Invocation] = _log_prob

    def timed_shape(self, numbers: int) -> Shape:
        return 1, numbers // _TIMED_SIDE**2, _TIMED_SIDE

    def linearize(self, arrays: dict[str, Any], settings: dict[str, Any]) -> nk.Linearization:
        f, arguments, options = self.describe(**arrays, **settings)
        return nk.linearize(f, *arguments, **options, wrt=tuple(arrays))

    def calls(self, arrays: dict[str, Any], g: Any, settings: dict[str, Any]) -> Calls:
        return {
            "value": lambda: (self.op(**arrays, **settings),),
            "vjp": lambda: self.linearize(arrays, settings).vjp(g),
        }


@dataclass(frozen=True)
class _AlgebraCase(_GaussianCase):
    has_derivatives = False

    def calls(self, arrays: dict[str, Any], g: Any, settings: dict[str, Any]) -> Calls:
        return {"value": lambda: self.op(**arrays, **settings)}


@dataclass(frozen=True)
class _FitCase(Case):
    has_derivatives = False

    def calls(self, arrays: dict[str, Any], g: Any, settings: dict[str, Any]) -> Calls:
        return {"value": lambda: (self.op(**arrays, **settings),)}

    def timed_shape(self, numbers: int) -> Shape:
        return numbers // (2 * _TIMED_SIDE), _TIMED_SIDE, _TIMED_SIDE


# These give two densities, which depend on the means and the factors of their results.


def _split(value: Any, odd: Any, even: Any, **given: Any) -> tuple[Any, Any]:
    whole, coordinates = _gaussian(given), np.arange(value.shape[-1])
    last_first, rest = whole.marginal(coordinates[::-1]), whole.condition(coordinates[1::2], odd)
    return last_first.log_prob(value), rest.log_prob(even)


def _filtered(matrix: Any, value: Any, **given: Any) -> tuple[Any, Any]:
    state, error = _gaussian(given, "p."), _gaussian(given, "q.")
    posterior, log_evidence = state.transform(matrix, error).observe(matrix, error, value)
    return posterior.log_prob(value), log_evidence


def _every_other(first: int) -> Build:
    return lambda rng, shape: _points(rng, shape)[..., first::2]


def _matrix(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(rng.standard_normal(2 * shape[-1:]) / shape[-1] ** 0.5)


def _fitted_covariance(x: Any, weights: Any) -> Any:
    return nk.MultivariateNormal.fit(x, weights, ridge=1.0).covariance_matrix


def _fitted_variance(x: Any, weights: Any) -> Any:
    return nk.DiagonalNormal.fit(x, weights).variance


def _case(
    name: str,
    describe: Callable[..., Invocation],
    arrays: dict[str, Build],
    shapes: tuple[Shape, ...] = _SHAPES,
    **fixed: Build,
) -> Case:
    op = functools.partial(_evaluate, describe)
    return _GaussianCase(f"gaussian {name}", op, arrays, fixed=fixed, shapes=shapes, describe=describe)


def _pair(p: dict[str, Build], q: dict[str, Build]) -> dict[str, Build]:
    return {f"{side}.{name}": build for side, each in (("p", p), ("q", q)) for name, build in each.items()}


_TRIL: dict[str, Build] = {"loc": _means, "scale_tril": _trils}
_COVARIANCE: dict[str, Build] = {"loc": _means, "covariance_matrix": covariances}
_PRECISION: dict[str, Build] = {"loc": _means, "precision_matrix": covariances}
_LOW_RANK: dict[str, Build] = {"loc": _means, "cov_factor": _factors, "cov_diag": _diagonals}
_DIAGONAL: dict[str, Build] = {"loc": _means, "cov_diag": _diagonals}
_HALVES: dict[str, Build] = {"odd": _every_other(1), "even": _every_other(0)}
_WEIGHTED: dict[str, Build] = {"x": _points, "weights": lambda rng, shape: rng.random(shape[:2])}

GAUSSIAN_CASES = (
    _case("log_prob", _log_prob, {"value": _points, **_COVARIANCE}),
    _case("rsample", _sample, _TRIL, noise=_draws),
    _case("covariance rsample", _sample, _COVARIANCE, _SHAPES[:1], noise=_draws),
    _case("kl", _divergence, _pair(_TRIL, _PRECISION)),
    _case("low-rank", _log_prob, {"value": _points, **_LOW_RANK}),
    _case("tiny diagonal", _log_prob, {"value": _points, **_LOW_RANK, "cov_diag": _tiny_diagonals}),
    _case("low-rank kl", _divergence, _pair(_LOW_RANK, _LOW_RANK)),
    _case("low-rank rsample", _sample, _LOW_RANK, _SHAPES[:2], noise=_low_rank_draws),
    _case("kl to a diagonal", _divergence, _pair(_LOW_RANK, _DIAGONAL), _SHAPES[:1]),
    _case("kl of diagonals", _divergence, _pair(_DIAGONAL, _DIAGONAL), _SHAPES[:1]),
    _case("diagonal", _log_prob, {"value": _points, **_DIAGONAL}),
    _case("diagonal kl", _divergence, _pair(_DIAGONAL, _TRIL)),
    _AlgebraCase("gaussian condition", _split, {"value": _points, **_HALVES, **_TRIL}, shapes=_SHAPES),
    _AlgebraCase(
        "gaussian observe",
        _filtered,
        {"matrix": _matrix, "value": _points, **_pair(_TRIL, _DIAGONAL)},
        shapes=_SHAPES,
    ),
    _FitCase("gaussian fit", _fitted_covariance, _WEIGHTED, shapes=_FIT_SHAPES),
    _FitCase("gaussian diagonal fit", _fitted_variance, _WEIGHTED, shapes=_FIT_SHAPES),
)
