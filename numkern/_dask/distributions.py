"""The Gaussians and their KL, with lazy results."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import dask.array as da
import numpy as np

import numkern as nk

from .._dispatch import Arguments
from .._dispatch.arrays.dtypes import precision_for
from .._dispatch.plans.task import Shape
from .._distributions.algebra.coordinates import checked_indices, examine_value
from .._distributions.algebra.linear import examine_linear
from .._distributions.factors.dense import COVARIANCE, TRIL
from .._distributions.factors.low_rank import DIAGONAL
from .._distributions.frozen import DiagonalProperties, Frozen, LowRankProperties
from .._distributions.kl import paired_batch, refuse_side
from .._distributions.parameters import (
    CORES,
    ORIGIN_CORES,
    common_dtype,
    examine_parameters,
    one_matrix,
    singular_allowed,
)
from .._distributions.singular.stored import as_stored, opens_old_pickles
from .._distributions.values import check_noise, examine_points, expanded_shape
from .._ir.typing import Array, ArrayLike, RngLike, ShapeLike
from .._op_types.options import as_shape
from .arguments import random_array, read, require_sizes, shape_of, stand_ins
from .batches import Batch, expanded, over_batches, parts_over_batches
from .fitting import fit

G = TypeVar("G", bound="Gaussian")
_EVIDENCE = "log_evidence"


def _examined(check: Callable[..., Any], arrays: dict[str, Any], *options: Any) -> Any:
    return Arguments(stand_ins(arrays), ()).examine(check, *options)


def _read_sized(given: dict[str, Any]) -> dict[str, Any]:
    arrays = read(given, tuple(given))
    for name, array in arrays.items():
        require_sizes(name, shape_of(array))
    return arrays


def _with_cores(arrays: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """With the axes of length 1 that they may leave out. A Python number takes the `dtype` of the others."""
    arrays = {
        name: np.asarray(x, dtype) if type(x) in (float, int, bool) else x for name, x in arrays.items()
    }
    return {name: x[(None,) * (len(CORES[name]) - x.ndim)] for name, x in arrays.items()}


class Gaussian(Frozen):
    """What the three classes share."""

    _batch: Batch

    def _start(self, plain: Callable[..., Any], given: dict[str, Any]) -> None:
        parameters = {name: copy.copy(array) for name, array in _read_sized(given).items()}
        dtype, shape = _examined(examine_parameters, parameters)
        parameters = _with_cores(parameters, dtype)
        if not any(isinstance(array, da.Array) for array in parameters.values()):
            plain(**parameters)  # nothing is lazy, so the values can be checked at once
        vars(self).update(
            _batch=Batch(plain, parameters, shape, dtype), _batch_shape=shape, _d=parameters["loc"].shape[-1]
        )

    def _arguments(self) -> tuple[Any, ...]:
        parameters = inspect.signature(type(self)).parameters.values()
        return tuple(self._batch.parameters.get(p.name) for p in parameters if p.kind is not p.KEYWORD_ONLY)

    def _origins(self) -> dict[str, Any]:
        return self._batch.origins

    def _with_origins(self: G, origins: dict[str, Any]) -> G:
        return self._replaced(_batch=self._batch._replace(origins=origins))

    def _as_stored(self: G) -> G:
        """With blocks that take the matrices which an earlier release did."""
        return self._replaced(_batch=self._batch._replace(plain=partial(as_stored, self._batch.plain)))

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments, state = super().__reduce__()
        return make, arguments, state | {"refuses_singular": isinstance(self._batch.plain, type)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not state.get("refuses_singular"):
            vars(self).update(vars(self._as_stored()))

    def __repr__(self) -> str:
        return f"numkern.dask.{self._described(self._batch.dtype)}"

    def expand(self: G, batch_shape: ShapeLike) -> G:
        """The same distributions, broadcast to `batch_shape`."""
        shape = expanded_shape(self.batch_shape, batch_shape)
        return self._replaced(_batch=self._batch._replace(shape=shape), _batch_shape=shape)

    def _lazily(self, f: Callable[..., Any], core: Shape, dtype: np.dtype, **points: Any) -> Array:
        return over_batches(f, {"distribution": self._batch}, points, core, dtype)

    def log_prob(self, value: ArrayLike) -> Array:
        """The log density at points of shape ``(..., d)``, whose other axes broadcast with the batch."""
        points = read({"value": value}, ("value",))
        require_sizes("value", shape_of(points["value"])[-1:])
        dtype, _ = _examined(examine_points, self._batch.parameters | points, self.batch_shape)
        return self._lazily(_log_prob, (), dtype, **points)

    def entropy(self) -> Array:
        """The differential entropy in nats, of shape `batch_shape`."""
        return self._lazily(_entropy, (), self._batch.dtype)

    def rsample(
        self, sample_shape: ShapeLike = (), *, rng: RngLike = None, noise: ArrayLike | None = None
    ) -> Array:
        """Draws of shape ``sample_shape + batch_shape + (d,)``, the same each time that they are computed.

        A seed's draws differ from those of the plain distribution.
        """
        parameters, (d,) = self._batch.parameters, self.event_shape
        rank = parameters["cov_factor"].shape[-1] if "cov_factor" in parameters else 0
        shape = (*as_shape("sample_shape", sample_shape), *self.batch_shape, rank + d)
        if noise is None:
            noise = random_array("standard_normal", rng, shape, precision_for(self._batch.dtype))
            return self._lazily(_draw, (d,), self._batch.dtype, noise=noise)
        points = read({"noise": noise}, ())
        check_noise(rng, shape_of(points["noise"]), shape)
        return self._lazily(_draw, (d,), _examined(common_dtype, parameters | points), **points)

    sample = rsample

    def marginal(self: G, indices: ArrayLike) -> G:
        """The Gaussian of the coordinates `indices`, in that order."""
        chosen = checked_indices(indices, self._d)
        call = partial(nk.MultivariateNormal.marginal, indices=chosen)
        return cast(G, self._derived(call, {}, {}, len(chosen), self._batch.dtype, self.batch_shape)[0])

    def condition(self: G, indices: ArrayLike, value: ArrayLike) -> G:
        """The Gaussian of the other coordinates, given that those at `indices` equal `value`."""
        chosen, points = checked_indices(indices, self._d), _read_sized({"value": value})
        checked = _examined(examine_value, self._batch.parameters | points, len(chosen), self.batch_shape)
        points = _with_cores(points, checked[0])
        call = partial(nk.MultivariateNormal.condition, indices=chosen)
        return cast(G, self._derived(call, {}, points, self._d - len(chosen), *checked)[0])

    def transform(self, matrix: ArrayLike, error: Any = None) -> MultivariateNormal:
        """The Gaussian of ``matrix @ x + e``. Its `error` may be a plain Gaussian."""
        return self._linear(nk.MultivariateNormal.transform, error, matrix=matrix)[0]

    def observe(self, matrix: ArrayLike, error: Any, value: ArrayLike) -> tuple[MultivariateNormal, Array]:
        """The posterior and the log evidence, once ``matrix @ x + e`` is seen to be `value`."""
        return self._linear(nk.MultivariateNormal.observe, error, matrix=matrix, value=value)

    def _linear(
        self, method: Callable[..., Any], error: Any, **given: Any
    ) -> tuple[MultivariateNormal, Array]:
        points, error = _read_sized(given), None if error is None else _as_lazy("error", error)
        arrays = self._batch.parameters | points
        arrays |= {f"error.{name}": x for name, x in error._batch.parameters.items()} if error else {}
        shapes = (each and each.batch_shape + each.event_shape for each in (self, error))
        checked = _examined(examine_linear, arrays, *shapes)
        points = _with_cores(points, checked[0])
        d = self._d if "value" in points else points["matrix"].shape[-2]
        if error is None:
            return self._derived(partial(method, error=None), {}, points, d, *checked)
        return self._derived(method, {"error": error}, points, d, *checked)

    def _derived(
        self,
        method: Callable[..., Any],
        errors: dict[str, Gaussian],
        points: dict[str, Any],
        d: int,
        dtype: np.dtype,
        batch: Shape,
    ) -> tuple[Any, Any]:
        """A method's Gaussian, and its log evidence if it has one.

        Whether a result is singular is not known yet, so one that may be has a covariance and origins.
        """
        gaussians, is_linear = {"prior": self, **errors}, "matrix" in points
        singular = (is_linear and not errors) or any(each._allow_singular for each in gaussians.values())
        cores: dict[str, Shape] = {"loc": (d,), COVARIANCE if singular else TRIL: (d, d)}
        if not (is_linear or isinstance(self, MultivariateNormal)):
            cores = {
                name: (d, *x.shape[-1:])[: len(CORES[name])] for name, x in self._batch.parameters.items()
            }
        origins = {name: (d,) * len(core) for name, core in ORIGIN_CORES.items() if singular}
        evidence: dict[str, Shape] = {_EVIDENCE: ()} if is_linear and "value" in points else {}
        batches = {name: each._batch for name, each in gaussians.items()}
        parts = parts_over_batches(
            partial(_parts, method, tuple(cores)), batches, points, cores | origins | evidence, dtype
        )
        make: Any = type(self) if DIAGONAL in cores else partial(MultivariateNormal, allow_singular=singular)
        log_evidence = expanded(parts.pop(_EVIDENCE), batch) if evidence else None
        made = make(**{name: parts.pop(name) for name in cores})
        return made._with_origins(parts).expand(batch), log_evidence

    def _property(self, name: str) -> Array:
        core = (
            self._batch.parameters[name].shape[-2:]
            if name == "cov_factor"
            else self.event_shape * len(CORES[name])
        )
        return self._lazily(
            partial(_attribute, name), core, np.dtype(np.int64) if name == "rank" else self._batch.dtype
        )


class MultivariateNormal(Gaussian):
    """`numkern.MultivariateNormal` with lazy results. Its parameters and points may be Dask arrays.

    Examples
    --------
    >>> import dask.array as da, numpy as np, numkern.dask as nkd
    >>> nkd.MultivariateNormal([0.0, 0.0], np.eye(2)).log_prob(da.zeros((3, 2), chunks=2)).compute().round(2)
    array([-1.84, -1.84, -1.84])
    """

    __module__ = "numkern.dask"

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
        given = one_matrix(covariance_matrix, precision_matrix, scale_tril)
        plain: Callable[..., Any] = nk.MultivariateNormal
        if singular_allowed(allow_singular, given):
            plain, vars(self)["_allow_singular"] = partial(plain, allow_singular=True), True
        self._start(plain, {"loc": loc, **given})

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None, *, ridge: float = 0.0) -> MultivariateNormal:
        """`numkern.MultivariateNormal.fit`, in one pass over the chunks of points, whose moments merge."""
        loc, tril = fit(x, weights, ridge, full=True)
        return cls(loc, scale_tril=tril)


class LowRankMultivariateNormal(Gaussian, LowRankProperties):
    """`numkern.LowRankMultivariateNormal` with lazy results. Its parameters and points may be Dask arrays."""

    __module__ = "numkern.dask"

    def __init__(self, loc: ArrayLike, cov_factor: ArrayLike, cov_diag: ArrayLike) -> None:
        self._start(
            nk.LowRankMultivariateNormal, {"loc": loc, "cov_factor": cov_factor, "cov_diag": cov_diag}
        )


class DiagonalNormal(Gaussian, DiagonalProperties):
    """`numkern.DiagonalNormal` with lazy results. Its parameters and points may be Dask arrays."""

    __module__ = "numkern.dask"

    def __init__(self, loc: ArrayLike, cov_diag: ArrayLike) -> None:
        self._start(nk.DiagonalNormal, {"loc": loc, "cov_diag": cov_diag})

    @classmethod
    def fit(cls, x: ArrayLike, weights: ArrayLike | None = None, *, ridge: float = 0.0) -> DiagonalNormal:
        """`numkern.DiagonalNormal.fit`, in one pass over the chunks of points, whose moments merge."""
        return cls(*fit(x, weights, ridge, full=False))


_TWINS = {
    nk.MultivariateNormal: MultivariateNormal,
    nk.LowRankMultivariateNormal: LowRankMultivariateNormal,
    nk.DiagonalNormal: DiagonalNormal,
}


def _as_lazy(side: str, given: Any) -> Gaussian:
    if isinstance(given, Gaussian):
        return given
    twin = next((twin for plain, twin in _TWINS.items() if isinstance(given, plain)), None)
    if twin is None:
        refuse_side(side, given)
    options = {"allow_singular": True} if given._allow_singular else {}
    # The arguments were checked when `given` was made.
    lazy: Gaussian = as_stored(twin, *given._arguments(), **options)
    return lazy._as_stored()._with_origins(given._origins()).expand(given.batch_shape)


def kl_divergence(p: Any, q: Any) -> Array:
    """`numkern.kl_divergence` as a lazy Dask array, between Gaussians of this module or plain ones."""
    p, q = _as_lazy("p", p), _as_lazy("q", q)
    paired_batch(p, q)
    sides = {"p": p._batch, "q": q._batch}
    parameters = {
        f"{side}.{name}": x for side, batch in sides.items() for name, x in batch.parameters.items()
    }
    return over_batches(nk.kl_divergence, sides, {}, (), _examined(common_dtype, parameters))


def _log_prob(distribution: Any, value: np.ndarray) -> Array:
    return distribution.log_prob(value)


def _entropy(distribution: Any) -> Array:
    return distribution.entropy()


def _draw(distribution: Any, noise: np.ndarray) -> Array:
    return distribution.expand(noise.shape[:-1]).rsample(noise=noise)


def _parts(method: Callable[..., Any], names: tuple[str, ...], prior: Any, **blocks: Any) -> dict[str, Any]:
    result = method(prior, **blocks)
    gaussian, log_evidence = result if isinstance(result, tuple) else (result, None)
    parts = {name: getattr(gaussian, name) for name in names} | {_EVIDENCE: log_evidence}
    if COVARIANCE not in names:
        return parts
    d = gaussian.event_shape[0]
    origins = gaussian._origins() or {"root": gaussian.scale_tril, "basis": np.eye(d), "leeway": np.zeros(d)}
    shapes = {name: gaussian.batch_shape + (d,) * len(core) for name, core in ORIGIN_CORES.items()}
    return parts | {name: np.broadcast_to(origins[name], shape) for name, shape in shapes.items()}


def _attribute(name: str, distribution: Any) -> Array:
    return getattr(distribution, name)
