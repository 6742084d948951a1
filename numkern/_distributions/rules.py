"""`log_prob`, `entropy` and `rsample` at one point: their checks, values and derivatives."""

from __future__ import annotations

import abc
import operator
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from .._dispatch import Arguments, Layouts
from .._dispatch.axes import broadcasts_to
from .._dispatch.dtypes import floating, precision_for
from .._dispatch.out import deliver
from .._dispatch.task import Shape
from .._ops.linearize import Rule, tangent
from .batches import Array, row_sums, sum_to, weighted_sum
from .caching import cached_property
from .factor import HALF_LOG_TAU, Points
from .low_rank import FACTOR
from .parameters import common_batch, common_dtype

if TYPE_CHECKING:
    from .normal import Gaussian


def as_shape(name: str, shape: Any) -> Shape:
    try:
        extents = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    except TypeError:
        raise TypeError(f"{name} must be a tuple of integers, not {shape!r}") from None
    if min(extents, default=0) < 0:
        raise ValueError(f"{name} must not have a negative extent, but is {extents}")
    return extents


def expanded_shape(batch: Shape, batch_shape: Any) -> Shape:
    shape = as_shape("batch_shape", batch_shape)
    if not broadcasts_to(batch, shape):
        raise ValueError(f"batch_shape {shape} is not one that the batch shape {batch} broadcasts to")
    return shape


class GaussianRule(Rule):
    """Works at the shape that the arrays have, and broadcasts to an expanded batch only at the end."""

    has_default = False
    label: str  # for messages
    dtype: np.dtype

    @abc.abstractmethod
    def _unbroadcast_value(self) -> Array: ...

    @abc.abstractmethod
    def _gradients(self, g: Array) -> Callable[[str], Array]:
        """The gradient by each name, for `g` of the value's shape. It may keep axes that were broadcast."""

    @cached_property
    def _running(self) -> weakref.WeakKeyDictionary[Arguments, Callable[[str], Array]]:
        """So that the gradients of one call of `vjp` share their work, and none is kept after it."""
        return weakref.WeakKeyDictionary()

    def _input(self, arguments: Arguments, name: str) -> Array:
        return arguments.device.convert(arguments.arrays[name], precision_for(self.dtype))

    def _cotangent(self, arguments: Arguments) -> Array:
        g = self._input(arguments, "g")
        return g if g.shape == self.value_shape else np.broadcast_to(g, self.value_shape)

    def _deliver(self, result: Array, dtype: np.dtype, out: Any) -> Any:
        return deliver(self.arguments, result[...].astype(dtype, order="C", copy=False), out)

    def _as_value(self, result: Array, out: Any = None) -> Any:
        if result.shape != self.value_shape:
            result = np.broadcast_to(result, self.value_shape).copy()
        return self._deliver(result, self.dtype, out)

    def _as_gradient(self, result: Array, name: str, out: Any) -> Any:
        like = self.arguments.arrays[name]
        return self._deliver(sum_to(result, like.shape), floating(like.dtype), out)

    def value(self) -> Any:
        with self.arguments.device.computing():
            return self._as_value(self._unbroadcast_value())

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        with arguments.device.computing():
            if arguments not in self._running:
                self._running[arguments] = self._gradients(self._cotangent(arguments))
            return self._as_gradient(self._running[arguments](name), name, out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        raise NotImplementedError(f"{self.label} has no jvp, only vjp")

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        raise NotImplementedError(f"{self.label} has no hvp, only vjp")


class _Method(GaussianRule):
    def _bind(self, distribution: Gaussian, arguments: Arguments, dtype: np.dtype) -> None:
        self.differentiable = distribution._PARAMETERS
        self.arguments, self.dtype = arguments, dtype
        self._loc, self._factor = distribution._parameters.placed(arguments.device, dtype)


def examine_points(layouts: Layouts, batch: Shape) -> tuple[np.dtype, Shape]:
    dtype, shape, d = common_dtype(layouts), layouts["value"].shape, layouts["loc"].shape[-1]
    if shape[-1:] != (d,):
        raise ValueError(f"value must have shape (..., {d}), not {shape}")
    return dtype, common_batch({"value": shape[:-1], "the distribution": batch})


class LogProb(_Method):
    label, has_default = "log_prob", True

    def __init__(self, distribution: Gaussian, /, value: Any) -> None:
        arguments = distribution._parameters.arguments.joined(Arguments({"value": value}, ("value",)))
        dtype, self.value_shape = arguments.examine(examine_points, distribution.batch_shape)
        self._bind(distribution, arguments, dtype)
        self.differentiable = "value", *self.differentiable

    def _unbroadcast_value(self) -> Array:
        return self._factor.log_density(self._input(self.arguments, "value"), self._loc)

    @cached_property
    def _dropped(self) -> Array | None:
        """The points at infinity, if there are any. Their value is fixed at -inf, and has no derivative."""
        x = self._input(self.arguments, "value")
        if not self.arguments.device.download(np.isinf(x).any()):
            return None
        return np.isinf(x).any(-1) & ~np.isnan(x).any(-1)

    def _kept(self, array: Array, core_ndim: int = 0) -> Array:
        """With zeros for the dropped points."""
        return (
            array if self._dropped is None else np.where(self._dropped[(..., *[None] * core_ndim)], 0, array)
        )

    @cached_property
    def _points(self) -> Points:
        return self._factor.points(self._kept(self._input(self.arguments, "value"), 1), self._loc)

    def _gradients(self, g: Array) -> Callable[[str], Array]:
        factor, g = self._factor, -self._kept(sum_to(g, self._points.batch))
        distance = factor.pullback(self._points, g)

        def gradient(name: str) -> Array:
            if name in ("value", "loc"):
                return distance.by_x() if name == "value" else distance.by_loc()
            return distance.by_parameter(name) + factor.logdet_gradient(name, sum_to(g, factor.batch))

        return gradient

    def _tangents(self, arguments: Arguments, kind: str) -> list[Array]:
        for name in self.differentiable[2:]:
            if tangent(name) in arguments.arrays:
                raise NotImplementedError(f"log_prob has no {kind} for {name}, only for value and loc")
        names = tangent("value"), tangent("loc")
        return [self._input(arguments, v) if v in arguments.arrays else self._factor.origin for v in names]

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        with arguments.device.computing():
            v_value, v_loc = self._tangents(arguments, "jvp")
            return self._as_value(self._kept(row_sums(self._points.solved, v_loc - v_value)), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        with arguments.device.computing():
            solved = self._kept(self._factor.solve(*self._tangents(arguments, "hvp")), 1)
            g = self._kept(sum_to(self._cotangent(arguments), self._points.batch))
            product = weighted_sum(-g if name == "value" else g, solved, arguments.arrays[name].shape)
            return self._as_gradient(product, name, out)


class Entropy(_Method):
    label = "entropy"

    def __init__(self, distribution: Gaussian, /) -> None:
        self._bind(distribution, distribution._parameters.arguments, distribution._parameters.dtype)
        self.value_shape = distribution.batch_shape

    def _unbroadcast_value(self) -> Array:
        return self._factor.half_logdet + self._factor.d * (0.5 + HALF_LOG_TAU)

    def _gradients(self, g: Array) -> Callable[[str], Array]:
        g = sum_to(g, self._factor.batch)
        return lambda name: (
            np.zeros_like(self._loc) if name == "loc" else self._factor.logdet_gradient(name, g)
        )


def as_generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be what numpy.random.default_rng takes: {error}") from None


def check_noise(rng: Any, found: Shape, wanted: Shape) -> None:
    if rng is not None:
        raise ValueError("pass rng or noise, not both")
    if found != wanted:
        rule = "sample_shape + batch_shape + (d,), or (rank + d,) for low rank"
        raise ValueError(f"noise must have the shape {wanted}, not {found}: {rule}")


class Sample(_Method):
    label = "rsample"

    def __init__(
        self, distribution: Gaussian, /, sample_shape: Any = (), *, rng: Any = None, noise: Any = None
    ) -> None:
        parameters = distribution._parameters
        arguments, dtype = parameters.arguments, parameters.dtype
        batch = as_shape("sample_shape", sample_shape) + distribution.batch_shape
        rank = arguments.arrays[FACTOR].shape[-1] if FACTOR in arguments.arrays else 0
        self.value_shape, shape = (*batch, parameters.d), (*batch, rank + parameters.d)
        if noise is None:
            draws = arguments.device.standard_normal(as_generator(rng), shape, precision_for(dtype))
            arguments = arguments.replaced({"noise": draws})
        else:
            arguments = arguments.joined(Arguments({"noise": noise}, ("noise",)))
            dtype = arguments.examine(common_dtype)
            check_noise(rng, arguments.arrays["noise"].shape, shape)
        self._bind(distribution, arguments, dtype)

    def _unbroadcast_value(self) -> Array:
        return self._factor.colour(self._input(self.arguments, "noise"), self._loc)

    def _gradients(self, g: Array) -> Callable[[str], Array]:
        def gradient(name: str) -> Array:
            if name == "loc":
                return sum_to(g, self._loc.shape).copy()  # if nothing is summed, that is the user's array
            return self._factor.colour_gradient(name, g, self._input(self.arguments, "noise"))

        return gradient
