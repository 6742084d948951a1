"""The Gaussians' cases. A shape is the points under each distribution, the distributions, and d."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import numkern as nk

from .._distributions.normal import Gaussian
from .._ir.typing import Array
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


def _log_prob(value: Array, **given: Array) -> Invocation:
    return _gaussian(given).log_prob, (value,), {}


def _sample(noise: Array, **given: Array) -> Invocation:
    return _gaussian(given).rsample, (noise.shape[:1],), {"noise": noise}


def _divergence(**given: Array) -> Invocation:
    return nk.kl_divergence, (_gaussian(given, "p."), _gaussian(given, "q.")), {}


def _evaluate(describe: Callable[..., Invocation], **given: Array) -> Any:
    f, arguments, options = describe(**given)
    return f(*arguments, **options)


def _entropy(**given: Array) -> Invocation:
    return _gaussian(given).entropy, (), {}


@dataclass(frozen=True)
class _GaussianCase(Case):
    """Building the distributions is part of each call."""

    order: int = 1
    describe: Callable[..., Invocation] = _log_prob

    def timed_shape(self, numbers: int) -> Shape:
        return 1, numbers // _TIMED_SIDE**2, _TIMED_SIDE

    def linearize(self, arrays: dict[str, Any], settings: dict[str, Any]) -> nk.Linearization:
        f, arguments, options = self.describe(**arrays, **settings)
        return nk.linearize(f, *arguments, **options, wrt=tuple(arrays))

    def calls(self, arrays: dict[str, Any], g: Any, settings: dict[str, Any]) -> Calls:
        calls: Calls = {"value": lambda: self.results(arrays, settings)}
        return calls | ({"vjp": lambda: self.linearize(arrays, settings).vjp(g)} if self.order else {})


@dataclass(frozen=True)
class _AlgebraCase(_GaussianCase):
    order: int = 0


@dataclass(frozen=True)
class _FitCase(Case):
    order: int = 0

    def timed_shape(self, numbers: int) -> Shape:
        return numbers // (2 * _TIMED_SIDE), _TIMED_SIDE, _TIMED_SIDE


# These give two densities, which depend on the means and the factors of their results.


def _split(value: Array, odd: Array, even: Array, **given: Array) -> tuple[Array, Array]:
    whole, coordinates = _gaussian(given), np.arange(value.shape[-1])
    last_first, rest = whole.marginal(coordinates[::-1]), whole.condition(coordinates[1::2], odd)
    return last_first.log_prob(value), rest.log_prob(even)


def _filtered(matrix: Array, value: Array, **given: Array) -> tuple[Array, Array]:
    state, error = _gaussian(given, "p."), _gaussian(given, "q.")
    posterior, log_evidence = state.transform(matrix, error).observe(matrix, error, value)
    return posterior.log_prob(value), log_evidence


def _every_other(first: int) -> Build:
    return lambda rng, shape: _points(rng, shape)[..., first::2]


def _matrix(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(rng.standard_normal(2 * shape[-1:]) / shape[-1] ** 0.5)


def _two_rows(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return _matrix(rng, shape)[:2]


def _fitted_covariance(x: Array, weights: Array) -> Any:
    return nk.MultivariateNormal.fit(x, weights, ridge=1.0).covariance_matrix


def _fitted_variance(x: Array, weights: Array) -> Any:
    return nk.DiagonalNormal.fit(x, weights).variance


def _unweighted(x: Array) -> tuple[Array, ...]:
    return nk.MultivariateNormal.fit(x).covariance_matrix, nk.DiagonalNormal.fit(x).variance


def _with_gaps(x: Array, weights: Array) -> tuple[Array, ...]:
    """The ridge is too small for a sum to keep."""
    return tuple(
        each.fit(x, weights, ridge=1e-20).stddev for each in (nk.MultivariateNormal, nk.DiagonalNormal)
    )


def _points_on_a_plane(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    x = rng.integers(-9, 9, (shape[0], 1, shape[2])).astype(float)
    x[..., 0], x[0] = x[..., 1], np.nan
    return x


def _weights_with_gaps(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    weights = rng.random(shape[:2])
    weights[0] = weights[:, 0] = 0
    return weights


def _kinds(given: dict[str, Array]) -> Iterator[Gaussian]:
    """A Gaussian that is built in each way."""
    for names in _TRIL, _COVARIANCE, _PRECISION, _LOW_RANK, _DIAGONAL:
        yield _gaussian({name: given[name] for name in names})


def _properties(**given: Array) -> tuple[Array, ...]:
    names = "variance", "stddev", "covariance_matrix", "precision_matrix", "scale_tril", "rank"
    return tuple(getattr(each, name) for each in _kinds(given) for name in names)


def _second_derivatives(value: Array, stack: Array, **given: Array) -> tuple[Array, ...]:
    linears = [nk.linearize(each.log_prob, value) for each in _kinds(given)]
    derivatives = [(each.jvp(value), each.hvp(1.0, value), each.jvp(stack, stacked=True)) for each in linears]
    return sum(derivatives, ())


def _with_a_point_at_infinity(value: Array, **given: Array) -> tuple[Array, ...]:
    return tuple(nk.linearize(each.expand(value.shape[:-1]).log_prob, value).vjp() for each in _kinds(given))


def _stack(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.stack([_points(rng, shape), _points(rng, shape)])


def _first_at_infinity(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    points = rng.standard_normal(shape)
    points[0, 0, 0] = np.inf
    return points


def _each(builds: dict[str, Build], change: Callable[[np.ndarray], np.ndarray]) -> dict[str, Build]:
    def changed(build: Build) -> Build:
        return lambda rng, shape: change(build(rng, shape))

    return {name: changed(build) for name, build in builds.items()}


def _algebra_of_each(matrix: Array, **given: Array) -> tuple[Array, ...]:
    d, results = matrix.shape[-1], []
    for each in _kinds(given):
        results += [each.marginal(np.arange(0, d, 2)), each.condition([0], 1.0), each.transform(matrix)]
    return tuple(array for each in results for array in (each.mean, each.variance))


def _singular(matrix: Array, loc: Array, covariance_matrix: Array) -> tuple[Array, ...]:
    flat = nk.MultivariateNormal(loc, covariance_matrix, allow_singular=True)
    slope = nk.linearize(flat.log_prob, loc).vjp()
    posterior, log_evidence = flat.observe(matrix, None, [1, 2])
    results = (
        flat.transform(covariance_matrix, flat),
        flat.marginal([0, 1]),
        flat.condition([0], 1.0),
        posterior,
    )
    return (
        log_evidence,
        slope,
        *(array for each in results for array in (each.mean, each.variance, each.rank)),
    )


def _singular_covariances(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Small integers, so that both precisions have the same ones. The first two coordinates are equal."""
    _, count, d = shape
    roots = rng.integers(-1, 2, (count, d, d)) + d * np.eye(d)
    roots[:, 0] = roots[:, 1]
    return np.asarray(roots @ roots.mT)


def _seeded(loc: Array) -> Array:
    """Each device has draws of its own, so these are scaled to agree as long as they are finite."""
    return nk.DiagonalNormal(loc, [1e-36] * loc.shape[-1]).sample(50, rng=0)


def _rare(name: str, op: Callable[..., Any], arrays: dict[str, Build], *shapes: Shape) -> Case:
    return Case(f"gaussian {name}", op, arrays, shapes=shapes, timed=False, order=0)


def _case(
    name: str,
    describe: Callable[..., Invocation],
    arrays: dict[str, Build],
    shapes: tuple[Shape, ...] = _SHAPES,
    timed: bool = True,
    **fixed: Build,
) -> Case:
    op = functools.partial(_evaluate, describe)
    return _GaussianCase(
        f"gaussian {name}", op, arrays, fixed=fixed, shapes=shapes, timed=timed, describe=describe
    )


def _pair(p: dict[str, Build], q: dict[str, Build]) -> dict[str, Build]:
    return {f"{side}.{name}": build for side, each in (("p", p), ("q", q)) for name, build in each.items()}


_TRIL: dict[str, Build] = {"loc": _means, "scale_tril": _trils}
_COVARIANCE: dict[str, Build] = {"loc": _means, "covariance_matrix": covariances}
_PRECISION: dict[str, Build] = {"loc": _means, "precision_matrix": covariances}
_LOW_RANK: dict[str, Build] = {"loc": _means, "cov_factor": _factors, "cov_diag": _diagonals}
_DIAGONAL: dict[str, Build] = {"loc": _means, "cov_diag": _diagonals}
_HALVES: dict[str, Build] = {"odd": _every_other(1), "even": _every_other(0)}
_WEIGHTED: dict[str, Build] = {"x": _points, "weights": lambda rng, shape: rng.random(shape[:2])}

_LOPSIDED = _PRECISION | _each({"precision_matrix": covariances}, lambda x: x + 1e-6 * np.triu(x))
_EVERY_KIND = _TRIL | _COVARIANCE | _PRECISION | _LOW_RANK | _DIAGONAL
_ENDS = (1, 9, 4), _SHAPES[-1]  # on each side of a GPU's crossovers

GAUSSIAN_CASES = (
    _case("log_prob", _log_prob, {"value": _points, **_COVARIANCE}),
    _case("tril log_prob", _log_prob, {"value": _points, **_TRIL}, _SHAPES),
    _case("precision", _log_prob, {"value": _points, **_LOPSIDED}, (*_SHAPES, (3000, 5, 40))),
    _case("entropy", _entropy, _TRIL, _ENDS),
    _case("rsample", _sample, _TRIL, noise=_draws),
    _case("covariance rsample", _sample, _COVARIANCE, _ENDS, noise=_draws),
    _case("kl", _divergence, _pair(_TRIL, _PRECISION)),
    _case("kl reversed", _divergence, _pair(_PRECISION, _COVARIANCE), _ENDS),
    _case(
        "kl of all pairs",
        _divergence,
        _pair(_each(_COVARIANCE, lambda x: x[:, None]), _TRIL),
        _ENDS,
        timed=False,
    ),
    _case(
        "kl out of range", _divergence, _pair(*2 * [_each(_TRIL, lambda x: 1e-9 * x)]), _ENDS[:1], timed=False
    ),
    _case("kl to low rank", _divergence, _pair(_TRIL, _LOW_RANK), _ENDS),
    _case("diagonal rsample", _sample, _DIAGONAL, _SHAPES[:1], noise=_draws),
    _case(
        "tiny diagonal kl", _divergence, _pair(_DIAGONAL, _LOW_RANK | {"cov_diag": _tiny_diagonals}), _ENDS
    ),
    _case("low-rank", _log_prob, {"value": _points, **_LOW_RANK}),
    _case("tiny diagonal", _log_prob, {"value": _points, **_LOW_RANK, "cov_diag": _tiny_diagonals}),
    _case("low-rank kl", _divergence, _pair(_LOW_RANK, _LOW_RANK)),
    _case("low-rank rsample", _sample, _LOW_RANK, (*_SHAPES[:2], _SHAPES[-1]), noise=_low_rank_draws),
    _case("kl to a diagonal", _divergence, _pair(_LOW_RANK, _DIAGONAL), _SHAPES[:1]),
    _case("kl of diagonals", _divergence, _pair(_DIAGONAL, _DIAGONAL), (_SHAPES[0], (1, 2, 600))),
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
    _rare("unweighted fit", _unweighted, {"x": _points}, (300, 1, 5), (300, 1, 20), (900, 1, 70)),
    _rare("fit with gaps", _with_gaps, {"x": _points_on_a_plane, "weights": _weights_with_gaps}, (90, 3, 4)),
    _rare("properties", _properties, _EVERY_KIND, *_ENDS),
    _rare("jvp and hvp", _second_derivatives, {"value": _points, "stack": _stack, **_EVERY_KIND}, *_ENDS),
    _rare(
        "infinite point", _with_a_point_at_infinity, {"value": _first_at_infinity, **_EVERY_KIND}, (2, 9, 4)
    ),
    _rare("algebra", _algebra_of_each, {"matrix": _two_rows, **_EVERY_KIND}, *_ENDS),
    _rare(
        "singular",
        _singular,
        {"matrix": _two_rows, "loc": _means, "covariance_matrix": _singular_covariances},
        (1, 3, 4),
    ),
    _rare("seeded draws", _seeded, {"loc": _means}, (1, 2, 3)),
)
