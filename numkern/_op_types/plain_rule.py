"""The rule of a plain call, as `shortcuts.py` describes those. It has quick ways to the value and the vjp."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from .._dispatch import Arguments
from .._dispatch.plans.shortcuts import Values
from .._dispatch.plans.task import Shape
from .._ir.typing import Array
from .rule import Gradients, Outs, Rule

_ONE = np.ones(())
_NUMBERS = frozenset((float, np.float32, np.float64))


class PlainOp(NamedTuple):
    """What all the plain calls of one pattern share."""

    general: Callable[[Values], Rule]
    places: tuple[tuple[str, int], ...]  # of the arrays, among the values
    differentiable: tuple[str, ...]
    gradient_gives_value: bool = False


class PlainRule(Rule):
    """For anything else it makes the op's general rule."""

    _general: Rule | None = None

    def __init__(self, op: PlainOp, value_shape: Shape, values: Values) -> None:
        self._op, self._values = op, values
        arrays = {}
        for name, k in op.places:  # a comprehension would cost a frame
            arrays[name] = values[k]
        self.arguments = Arguments.of_numpy(arrays)
        self.differentiable, self.value_shape = op.differentiable, value_shape
        self.gradient_gives_value = op.gradient_gives_value

    @abc.abstractmethod
    def _plain_gradients(self, g: Array, names: tuple[str, ...]) -> Gradients:
        """For a `g` in C order that is a number or has the value's shape. Nothing if none is quick."""

    def plain_vjp(self, g: Any, names: tuple[str, ...]) -> Gradients:
        g = _ONE if g is None else np.array(g) if type(g) in _NUMBERS else g
        fits = type(g) is ndarray and g.shape in ((), self.value_shape) and g.flags.c_contiguous
        return self._plain_gradients(g, names) if fits and g.dtype.char in "fd" and not self._general else ()

    def _general_rule(self) -> Rule:
        if self._general is None:
            self._general = self._op.general(self._values)
        return self._general

    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return self._general_rule().vjp(arguments, outs)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return self._general_rule().jvp(arguments, out)

    def hvp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return self._general_rule().hvp(arguments, outs)

    def stacked(self, count: int) -> Rule:
        return self._general_rule().stacked(count)
