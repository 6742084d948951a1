"""The derivatives of `log_prob`, `entropy` and `rsample`."""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dispatch import Arguments
from .._dispatch.dtypes import floating, precision_for
from .._ops.linearize import Rule, rule_of, tangent
from . import values
from .batches import Array, row_sums, sum_to, weighted_sum
from .caching import cached_property
from .factor import Points, all_finite
from .normal import Gaussian
from .values import Call

Gradients = Callable[[str], Array]  # by each name


class GaussianRule(Rule):
    """A derivative is found the quick way first, and again with care if that one is not finite.

    The careful way leaves out what has a weight of 0, and keeps an overflow from spoiling other entries.
    """

    has_default = False
    label: str  # for messages

    def __init__(self, call: Call, differentiable: tuple[str, ...]) -> None:
        self._call, self.differentiable = call, differentiable
        self.arguments, self.value_shape = call.arguments, call.shape

    @abc.abstractmethod
    def _gradients(self, g: Array, careful: bool) -> Gradients:
        """The gradient by each name, for `g` of the value's shape. It may keep axes that were broadcast."""

    @cached_property
    def _running(self) -> weakref.WeakKeyDictionary[Arguments, Callable[[bool], Gradients]]:
        """So that the gradients of one call of `vjp` share their work, and none is kept after it."""
        return weakref.WeakKeyDictionary()

    def _input(self, arguments: Arguments, name: str) -> Array:
        return arguments.device.convert(arguments.arrays[name], precision_for(self._call.dtype))

    def _cotangent(self, arguments: Arguments) -> Array:
        g = self._input(arguments, "g")
        return g if g.shape == self.value_shape else np.broadcast_to(g, self.value_shape)

    def _found(self, derivative: Callable[[bool], Array]) -> Array:
        quick = derivative(False)
        return quick if all_finite(self.arguments.device, quick) else derivative(True)

    def _as_gradient(self, result: Array, name: str, out: Any) -> Any:
        like = self.arguments.arrays[name]
        return Call(self.arguments, floating(like.dtype), like.shape).deliver(sum_to(result, like.shape), out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        with arguments.device.computing():
            if arguments not in self._running:
                g = self._cotangent(arguments)
                self._running[arguments] = functools.cache(functools.partial(self._gradients, g))
            gradients = self._running[arguments]
            return self._as_gradient(self._found(lambda careful: gradients(careful)(name)), name, out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        raise NotImplementedError(f"{self.label} has no jvp, only vjp")

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        raise NotImplementedError(f"{self.label} has no hvp, only vjp")


class _Method(GaussianRule):
    def __init__(self, distribution: Gaussian, call: Call, *inputs: str) -> None:
        super().__init__(call, inputs + distribution._PARAMETERS)
        self._parameters = distribution._parameters
        self._loc, self._factor = self._parameters.factored(call.arguments.device, call.dtype)


@rule_of(Gaussian.log_prob)
class LogProb(_Method):
    label, has_default = "log_prob", True

    def __init__(self, distribution: Gaussian, /, value: Any) -> None:
        call = values.log_prob_call(distribution._parameters, distribution.batch_shape, value)
        super().__init__(distribution, call, "value")

    def value(self) -> Any:
        return values.log_prob(self._parameters, self._call)

    @cached_property
    def _dropped(self) -> Array | None:
        """The points at infinity, if there are any. Their value is fixed at -inf, and has no derivative."""
        x, loc = self._points.x, self._loc
        if not self.arguments.device.download(np.isinf(x).any() | np.isinf(loc).any()):
            return None
        return (np.isinf(x) | np.isinf(loc)).any(-1) & ~np.isnan(x - loc).any(-1)

    def _kept(self, array: Array, core_ndim: int = 0) -> Array:
        """With zeros for the dropped points."""
        return (
            array if self._dropped is None else np.where(self._dropped[(..., *[None] * core_ndim)], 0, array)
        )

    @cached_property
    def _points(self) -> Points:
        return Points(self._factor, self._call.input("value"), self._loc)

    def _gradients(self, g: Array, careful: bool) -> Gradients:
        factor, points, g = self._factor, self._points, -sum_to(g, self._points.batch)
        if careful:
            g = self._kept(g)
            points = points.without(g == 0)
        distance = factor.pullback(points, g)

        def gradient(name: str) -> Array:
            if name in ("value", "loc"):
                return distance.by_x() if name == "value" else distance.by_loc()
            return distance.by_parameter(name) + factor.logdet_gradient(name, sum_to(g, factor.batch))

        return gradient

    def _tangents(self, arguments: Arguments, kind: str) -> list[Array]:
        for name in self.differentiable[2:]:
            if tangent(name) in arguments.arrays:
                raise NotImplementedError(f"log_prob has no {kind} for {name}, only for value and loc")
        return [
            self._input(arguments, v).reshape(like.shape) if v in arguments.arrays else self._factor.origin
            for v, like in ((tangent("value"), self._points.x), (tangent("loc"), self._loc))
        ]

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        def derivative(careful: bool) -> Array:
            if not careful:
                return row_sums(self._points.solved, v)
            solved = Points(self._factor, self._points.x, self._loc, careful).solved
            return self._kept(row_sums(np.where((v == 0) & np.isinf(solved), 0, solved), v))

        with arguments.device.computing():
            v_value, v_loc = self._tangents(arguments, "jvp")
            v = v_loc - v_value
            return self._call.deliver(self._found(derivative), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        def derivative(careful: bool) -> Array:
            solved = self._kept((direction.without(g == 0) if careful else direction).solved, 1)
            if name == "value":
                return weighted_sum(-g, solved, self._points.x.shape)
            return weighted_sum(g, solved, self._loc.shape)

        with arguments.device.computing():
            v_value, v_loc = self._tangents(arguments, "hvp")
            direction = Points(self._factor, v_value, v_loc)
            g = self._kept(sum_to(self._cotangent(arguments), self._points.batch))
            return self._as_gradient(self._found(derivative), name, out)


@rule_of(Gaussian.entropy)
class Entropy(_Method):
    label = "entropy"

    def __init__(self, distribution: Gaussian, /) -> None:
        super().__init__(
            distribution, values.entropy_call(distribution._parameters, distribution.batch_shape)
        )

    def value(self) -> Any:
        return values.entropy(self._parameters, self._call)

    def _gradients(self, g: Array, careful: bool) -> Gradients:
        g = sum_to(g, self._factor.batch)
        return lambda name: (
            np.zeros_like(self._loc) if name == "loc" else self._factor.logdet_gradient(name, g)
        )


@rule_of(Gaussian.rsample)
class Sample(_Method):
    label = "rsample"

    def __init__(
        self, distribution: Gaussian, /, sample_shape: Any = (), *, rng: Any = None, noise: Any = None
    ) -> None:
        call = values.sample_call(
            distribution._parameters, distribution.batch_shape, sample_shape, rng, noise
        )
        super().__init__(distribution, call)

    def value(self) -> Any:
        return values.sample(self._parameters, self._call)

    def _gradients(self, g: Array, careful: bool) -> Gradients:
        def gradient(name: str) -> Array:
            if name == "loc":
                return sum_to(g, self._loc.shape).copy()  # if nothing is summed, that is the user's array
            by_name, draws = functools.partial(self._factor.colour_gradient, name), self._call.input("noise")
            if not careful:
                return by_name(g, draws)
            # An infinite draw counts only for the entries in which it meets a weight other than 0.
            infinite = np.isinf(draws)
            meetings = by_name((g != 0).astype(g.dtype), infinite.astype(g.dtype))
            return np.where(meetings == 0, by_name(g, np.where(infinite, 0, draws)), by_name(g, draws))

        return gradient
