"""The derivatives of `log_prob`, `entropy` and `rsample`."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dispatch import Arguments
from .._dispatch.arrays.axes import padded
from .._dispatch.arrays.dtypes import floating, precision_for
from .._dispatch.devices import sum_to
from .._dispatch.plans.task import Shape
from .._ir.typing import Array
from .._op_types.linearize import Rule, rule_of, tangent
from .._op_types.rule import Outs
from . import values
from .caching import cached_property
from .factors.batches import row_sums, weighted_sum
from .factors.factor import Points, all_finite
from .normal import Gaussian
from .singular.factor import Degenerate
from .values import CheckedCall

Gradients = Callable[[str], Array]  # by each name


def _unit_of(g: np.ndarray) -> float:
    """A power of two near the largest finite entry, but none that would make the smallest one underflow."""
    sizes = abs(g[np.isfinite(g) & (g != 0)])
    if not sizes.size:
        return 1
    largest, smallest = (math.frexp(size)[1] for size in (sizes.max(), sizes.min()))
    return 2.0 ** (min(largest - 1, smallest - np.finfo(g.dtype).minexp) - 1)


class GaussianRule(Rule):
    """A derivative is found the quick way first, and again with care if that one is not finite.

    The careful way leaves out what has a weight of 0, and keeps an overflow from spoiling other entries.
    """

    has_default = False
    label: str  # for messages

    def __init__(self, call: CheckedCall, differentiable: tuple[str, ...]) -> None:
        self._call, self.differentiable = call, differentiable
        self.arguments, self.value_shape = call.arguments, call.shape

    @abc.abstractmethod
    def _gradients(self, g: Array, careful: bool) -> Gradients:
        """The gradient by each name, for `g` of the value's shape. It may keep axes that were broadcast."""

    def _input(self, arguments: Arguments, name: str) -> Array:
        return arguments.device.convert(arguments.arrays[name], precision_for(self._call.dtype))

    def _cotangent(self, arguments: Arguments) -> Array:
        g = self._input(arguments, "g")
        return g if g.shape == self.value_shape else np.broadcast_to(g, self.value_shape)

    def _found(self, derivative: Callable[[bool], Array]) -> Array:
        quick = derivative(False)
        return quick if all_finite(self.arguments.device, quick) else derivative(True)

    def _as_gradient(self, result: Array, name: str, out: Array | None) -> Array:
        like = self.arguments.arrays[name]
        return CheckedCall(self.arguments, floating(like.dtype), like.shape).deliver(
            sum_to(result, like.shape), out
        )

    def vjp(self, arguments: Arguments, outs: Outs) -> tuple[Array, ...]:
        @functools.cache
        def gradients(careful: bool, unit: float = 1) -> Gradients:
            return self._gradients(g if unit == 1 else g / unit, careful)

        def gradient(name: str, careful: bool) -> Array:
            found = gradients(careful)(name)
            if not careful or all_finite(device, found) or (unit := _unit_of(device.download(g))) <= 1:
                return found
            # A large `g` may have overflowed on the way to a finite gradient.
            return np.where(np.isfinite(found), found, gradients(True, unit)(name) * unit)

        with (device := arguments.device).computing():
            g = self._cotangent(arguments)
            return tuple(
                self._as_gradient(self._found(functools.partial(gradient, name)), name, out)
                for name, out in outs.items()
            )

    def jvp(self, arguments: Arguments, out: Array | None) -> Array:
        raise NotImplementedError(f"{self.label} has no jvp, only vjp")

    def hvp(self, arguments: Arguments, outs: Outs) -> tuple[Any, ...]:
        raise NotImplementedError(f"{self.label} has no hvp, only vjp")


class _MethodRule(GaussianRule):
    def __init__(self, distribution: Gaussian, call: CheckedCall, *inputs: str) -> None:
        super().__init__(call, inputs + distribution._PARAMETERS)
        self._parameters = distribution._parameters
        self._loc, self._factor = self._parameters.factored(call.arguments.device, call.dtype)


@rule_of(Gaussian.log_prob)
class LogProb(_MethodRule):
    label, has_default = "log_prob", True

    def __init__(self, distribution: Gaussian, /, value: Any) -> None:
        call = values.log_prob_call(distribution._parameters, distribution.batch_shape, value)
        super().__init__(distribution, call, "value")

    def value(self) -> Array:
        return values.log_prob(self._parameters, self._call)

    def stacked(self, count: int) -> Rule:
        return _Stacked(self, super().stacked(count), (count,))

    def _found(self, derivative: Callable[[bool], Array]) -> Array:
        # A point off the support has a finite solve, so the quick way would not notice it.
        return derivative(True) if isinstance(self._factor, Degenerate) else super()._found(derivative)

    @cached_property
    def _dropped(self) -> Array | None:
        """The points at infinity or off the support, if any. Their value is fixed at -inf."""
        x, loc = self._points.x, self._loc
        if isinstance(self._factor, Degenerate):
            return self._factor.log_density(x, loc) == -np.inf
        if not self.arguments.device.download(np.isinf(x).any() | np.isinf(loc).any()):
            return None
        infinite = np.isinf(x).any(-1) | np.isinf(loc).any(-1)
        return infinite & ~np.isnan(self._factor.half_distance(x, loc))

    def _kept(self, array: Array) -> Array:
        """With zeros for the dropped points."""
        return array if self._dropped is None else np.where(self._dropped, 0, array)

    @cached_property
    def _points(self) -> Points:
        return Points(self._factor, self._call.input("value"), self._loc)

    def _gradients(self, g: Array, careful: bool) -> Gradients:
        g = -sum_to(g, self._points.batch)
        distance = self._factor.pullback(self._points, self._kept(g) if careful else g, careful)

        def gradient(name: str) -> Array:
            if name in ("value", "loc"):
                return distance.by_x() if name == "value" else distance.by_loc()
            return distance.with_logdet(name)

        return gradient

    def _stacked_shape(self, like: Array, stack: Shape) -> Shape:
        """With the stack's axis outside the value's, so that it broadcasts like one more of them."""
        return stack + padded(like.shape, len(self.value_shape) + 1)

    def _tangents(self, arguments: Arguments, kind: str, stack: Shape) -> list[Array]:
        for name in self.differentiable[2:]:
            if tangent(name) in arguments.arrays:
                raise NotImplementedError(f"log_prob has no {kind} for {name}, only for value and loc")
        return [
            self._input(arguments, v).reshape(self._stacked_shape(like, stack))
            if v in arguments.arrays
            else self._factor.origin
            for v, like in ((tangent("value"), self._points.x), (tangent("loc"), self._loc))
        ]

    def jvp(self, arguments: Arguments, out: Array | None, stack: Shape = ()) -> Array:
        def term(careful: bool, x: Array, loc: Array, v_value: Array, v_loc: Array) -> Array:
            v = v_loc - v_value
            if not careful:
                return row_sums(points.part(x, loc).solved, v)
            solved = Points(self._factor, x, loc, careful).solved
            return row_sums(np.where((v == 0) & np.isinf(solved), 0, solved), v)

        def derivative(careful: bool) -> Array:
            slopes = points.slabs.numbers(functools.partial(term, careful), points.x, points.loc, *tangents)
            return self._kept(slopes) if careful else slopes

        with arguments.device.computing():
            points, tangents = self._points, self._tangents(arguments, "jvp", stack)
            call = CheckedCall(self.arguments, self._call.dtype, stack + self.value_shape)
            return call.deliver(self._found(derivative), out)

    def hvp(self, arguments: Arguments, outs: Outs, stack: Shape = ()) -> tuple[Any, ...]:
        return tuple(self._hvp_for(arguments, name, out, stack) for name, out in outs.items())

    def _hvp_for(self, arguments: Arguments, name: str, out: Array | None, stack: Shape) -> Array:
        def term(
            careful: bool, like: Array, v_value: Array, v_loc: Array, g: Array, *dropped: Array
        ) -> Array:
            part, g = direction.part(v_value, v_loc), g[..., 0]
            solved = (part.without(g == 0) if careful else part).solved
            return weighted_sum(g, np.where(dropped[0], 0, solved) if dropped else solved, like.shape)

        def derivative(careful: bool) -> Array:
            vectors = (
                direction.x,
                direction.loc,
                *(each[..., None] for each in (g, self._dropped) if each is not None),
            )
            return direction.slabs.gradient(functools.partial(term, careful), like, *vectors)

        with arguments.device.computing():
            v_value, v_loc = self._tangents(arguments, "hvp", stack)
            direction = Points(self._factor, v_value, v_loc)
            g = self._kept(sum_to(self._cotangent(arguments), self._points.batch))
            g, like = (-g, self._points.x) if name == "value" else (g, self._loc)
            like, given = np.broadcast_to(like, self._stacked_shape(like, stack)), self.arguments.arrays[name]
            call = CheckedCall(self.arguments, floating(given.dtype), stack + given.shape)
            return call.deliver(self._found(derivative).reshape(call.shape), out)


class _Stacked(Rule):
    """`log_prob`'s tangents are solved together. Its cotangents, which share one solve, take turns."""

    def __init__(self, rule: LogProb, one_by_one: Rule, stack: Shape) -> None:
        self._rule, self._one_by_one, self._stack = rule, one_by_one, stack

    def value(self) -> Array:
        return self._rule.value()

    def vjp(self, arguments: Arguments, outs: Outs) -> tuple[Any, ...]:
        return self._one_by_one.vjp(arguments, outs)

    def jvp(self, arguments: Arguments, out: Array | None) -> Array:
        return self._rule.jvp(arguments, out, self._stack)

    def hvp(self, arguments: Arguments, outs: Outs) -> tuple[Any, ...]:
        return self._rule.hvp(arguments, outs, self._stack)


@rule_of(Gaussian.entropy)
class Entropy(_MethodRule):
    label = "entropy"

    def __init__(self, distribution: Gaussian, /) -> None:
        super().__init__(distribution, values.own_call(distribution._parameters, distribution.batch_shape))

    def value(self) -> Array:
        return values.entropy(self._parameters, self._call)

    def _gradients(self, g: Array, careful: bool) -> Gradients:
        g = sum_to(g, self._factor.batch)
        return lambda name: (
            np.zeros_like(self._loc) if name == "loc" else self._factor.logdet_gradient(name, g)
        )


@rule_of(Gaussian.rsample)
class Sample(_MethodRule):
    label = "rsample"

    def __init__(
        self, distribution: Gaussian, /, sample_shape: Any = (), *, rng: Any = None, noise: Any = None
    ) -> None:
        call = values.sample_call(
            distribution._parameters, distribution.batch_shape, sample_shape, rng, noise
        )
        super().__init__(distribution, call)

    def value(self) -> Array:
        return values.sample(self._parameters, self._call)

    def _gradients(self, g: Array, careful: bool) -> Gradients:
        def gradient(name: str) -> Array:
            if name == "loc":
                return sum_to(g, self._loc.shape).copy()  # `g` may be the user's own array
            by_name, draws = (
                functools.partial(self._factor.unwhiten_gradient, name),
                self._call.input("noise"),
            )
            if not careful:
                return by_name(g, draws)
            # An infinite draw counts only for the entries in which it meets a weight other than 0.
            infinite = np.isinf(draws)
            meetings = by_name((g != 0).astype(g.dtype), infinite.astype(g.dtype))
            return np.where(meetings == 0, by_name(g, np.where(infinite, 0, draws)), by_name(g, draws))

        return gradient
