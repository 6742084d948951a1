"""What `linearize` needs of an op."""

from __future__ import annotations

import abc
from collections.abc import Callable
from functools import partial
from typing import Any

from .._dispatch import Arguments, Layout
from .._dispatch.arrays.dtypes import floating, promote
from .._dispatch.arrays.out import deliver
from .._dispatch.devices import empty
from .._dispatch.plans.slicing import tangent
from .._dispatch.plans.task import Shape


class Rule(abc.ABC):
    """An op at one point. It is built from the op's own arguments, apart from `out`.

    Its derivatives get `arguments` with the checked cotangent `g` and each `tangent(name)` added.
    """

    differentiable: tuple[str, ...]
    has_default = True  # whether the first of those is the default `wrt`
    arguments: Arguments
    value_shape: Shape

    @abc.abstractmethod
    def value(self) -> Any: ...

    @abc.abstractmethod
    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any: ...

    @abc.abstractmethod
    def jvp(self, arguments: Arguments, out: Any) -> Any: ...

    @abc.abstractmethod
    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any: ...

    def plain_vjp(self, g: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
        """Each `vjp` from the user's own unchecked `g`, or nothing if the rule has no shortcut for that."""
        return ()

    def stacked(self, count: int) -> Rule:
        """The rule for `count` directions, along a first axis of `vjp`'s `g` or else of the tangents."""
        return _OneByOne(self, count)


class _OneByOne(Rule):
    """For an op whose kernels take one direction. They still share its state."""

    def __init__(self, rule: Rule, count: int) -> None:
        self._rule, self._count = rule, count

    def value(self) -> Any:
        return self._rule.value()

    def _loop(
        self, derive: Callable[..., Any], arguments: Arguments, stacked: list[str], like: Any, out: Any
    ) -> Any:
        device, arrays = arguments.device, arguments.arrays
        results = empty(device, (self._count, *like.shape), floating(like.dtype))
        with device.computing():
            stacks = {
                name: device.convert(arrays[name], arrays[name].dtype) for name in stacked if name in arrays
            }
            for k in range(self._count):
                derive(
                    arguments.replaced({name: x[k, ...] for name, x in stacks.items()}), out=results[k, ...]
                )
        return deliver(arguments, results, out)

    def _tangents(self) -> list[str]:
        return list(map(tangent, self._rule.differentiable))

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._loop(partial(self._rule.vjp, name=name), arguments, ["g"], arguments.arrays[name], out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        rule = self._rule
        floats = [(name, x) for name, x in rule.arguments.arrays.items() if name in rule.differentiable]
        dtype = promote([Layout((), (), x.dtype, name in rule.arguments.weak) for name, x in floats])
        return self._loop(rule.jvp, arguments, self._tangents(), Layout(rule.value_shape, (), dtype), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._loop(
            partial(self._rule.hvp, name=name), arguments, self._tangents(), arguments.arrays[name], out
        )
