"""What `linearize` needs of an op."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dispatch import Arguments, Layout
from .._dispatch.arrays.dtypes import floating, promote
from .._dispatch.arrays.out import deliver
from .._dispatch.devices import empty
from .._dispatch.plans.slicing import tangent
from .._dispatch.plans.task import Shape
from .._ir.typing import Array

Outs = dict[str, Any]  # the arguments whose gradients are wanted, each with its `out` or None
Gradients = tuple[Any, ...]  # in that order


class Rule(abc.ABC):
    """An op at one point.

    Its derivatives get `arguments` with the checked cotangent `g` and each `tangent(name)` added. Where there
    are several `outs`, none overlaps an argument.
    """

    differentiable: tuple[str, ...]
    has_default = True  # whether the first of those is the default `wrt`
    # Whether the gradient's launch leaves the value all but known, and a `g` of 1 is the likely one.
    gradient_gives_value = False
    arguments: Arguments
    value_shape: Shape

    @property
    def layouts(self) -> list[Layout]:
        """The shape and dtype of each of the op's results."""
        arguments = self.arguments
        floats = [(name, x) for name, x in arguments.arrays.items() if name in self.differentiable]
        dtype = promote([Layout((), (), x.dtype, name in arguments.weak) for name, x in floats])
        return [Layout(self.value_shape, (), dtype)]

    @abc.abstractmethod
    def value(self) -> Any: ...

    @abc.abstractmethod
    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients: ...

    @abc.abstractmethod
    def jvp(self, arguments: Arguments, out: Any) -> Any: ...

    @abc.abstractmethod
    def hvp(self, arguments: Arguments, outs: Outs) -> Gradients: ...

    def value_before(self, names: tuple[str, ...]) -> Any:
        """The value, for a user who means to go on to these arguments' gradients."""
        return self.value()

    def plain_vjp(self, g: Any, names: tuple[str, ...]) -> Gradients:
        """Each `vjp` from the user's own unchecked `g`, or nothing if the rule has no shortcut for that."""
        return ()

    def stacked(self, count: int) -> Rule:
        """The rule for `count` directions, along a first axis of `vjp`'s `g` or else of the tangents."""
        return _InTurns(self, count)


class SeparateGradients(Rule):
    """For an op whose gradients share nothing but its state, so that each is found on its own."""

    @abc.abstractmethod
    def vjp_for(self, arguments: Arguments, name: str, out: Any) -> Any: ...

    @abc.abstractmethod
    def hvp_for(self, arguments: Arguments, name: str, out: Any) -> Any: ...

    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return tuple([self.vjp_for(arguments, name, out) for name, out in outs.items()])

    def hvp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return tuple([self.hvp_for(arguments, name, out) for name, out in outs.items()])


class _InTurns(Rule):
    """For an op whose kernels take one direction. The directions still share its state."""

    def __init__(self, rule: Rule, count: int) -> None:
        self._rule, self._count = rule, count

    def value(self) -> Any:
        return self._rule.value()

    def _stack(self, arguments: Arguments, shape: Shape, dtype: np.dtype) -> Array:
        return empty(arguments.device, (self._count, *shape), floating(dtype))

    def _turns(self, arguments: Arguments, stacked: list[str]) -> list[Arguments]:
        device, arrays = arguments.device, arguments.arrays
        stacks = {
            name: device.convert(arrays[name], arrays[name].dtype) for name in stacked if name in arrays
        }
        return [
            arguments.replaced({name: x[k, ...] for name, x in stacks.items()}) for k in range(self._count)
        ]

    def _tangents(self) -> list[str]:
        return list(map(tangent, self._rule.differentiable))

    def _gradients(
        self,
        derive: Callable[[Arguments, Outs], Gradients],
        arguments: Arguments,
        stacked: list[str],
        outs: Outs,
    ) -> Gradients:
        arrays = arguments.arrays
        results = {name: self._stack(arguments, arrays[name].shape, arrays[name].dtype) for name in outs}
        with arguments.device.computing():
            for k, turn in enumerate(self._turns(arguments, stacked)):
                derive(turn, {name: stack[k, ...] for name, stack in results.items()})
        return tuple(deliver(arguments, results[name], out) for name, out in outs.items())

    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return self._gradients(self._rule.vjp, arguments, ["g"], outs)

    def hvp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return self._gradients(self._rule.hvp, arguments, self._tangents(), outs)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        rule = self._rule
        result = self._stack(arguments, rule.value_shape, rule.layouts[0].dtype)
        with arguments.device.computing():
            for k, turn in enumerate(self._turns(arguments, self._tangents())):
                rule.jvp(turn, result[k, ...])
        return deliver(arguments, result, out)
