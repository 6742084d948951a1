"""The shortcut of `linearize` on slices: the value and `vjp` of a plain call, as `shortcuts.py` has it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from ..._dispatch import Arguments, Layouts, Slicing, Task
from ..._dispatch.plans.families import Plans
from ..._dispatch.plans.shortcuts import Shortcut, Values, like
from ..._dispatch.plans.task import Shape
from ..rule import Gradients, Outs, Rule
from .rule import SliceRule

Examine = Callable[..., Slicing]
_ONE = np.ones(())
_NUMBERS = frozenset((float, np.float32, np.float64))


def _describe(
    layouts: Layouts,
    examine: Examine,
    options: tuple[Any, ...],
    wanted: tuple[str, ...],
    argument: str = "",
    *_: Any,
) -> Task:
    """With an `argument`, for its gradient. What follows that only tells the plans for each `g` apart."""
    slicing = examine(layouts, *options)
    return (
        slicing.gradient_task(layouts, wanted[0], layouts[argument])
        if argument
        else slicing.task(layouts, wanted)
    )


class PlainRules:
    """The family of one pattern, learnt from the `rule` of one call."""

    def __init__(
        self,
        rule: SliceRule,
        examine: Examine,
        options: tuple[Any, ...],
        places: dict[str, int],
        extents: Shape,
    ) -> None:
        slicing, arrays = rule.slicing, rule.arguments.arrays
        self.rule_type, self.differentiable, self.places = type(rule), rule.differentiable, places.items()
        self.examine, self.options = examine, options
        self.state, self.state_first = slicing.kernel.state, rule.state_names(slicing)
        self.value_shape = like(slicing.value_shape, extents)
        # The gradients that take one launch: of arrays that are not broadcast, and need no more precision.
        self.gradients = {
            name: (f"vjp_{own}",)
            for name, own in slicing.operands
            if arrays[name].shape == slicing.shape and arrays[name].dtype == slicing.precision
            if f"vjp_{own}" in slicing.kernel.names  # a scan has none of its own for `bias`
        }
        self.plans: dict[Hashable, Plans] = {}

    def __call__(self, values: Values, extents: Shape) -> Shortcut:
        return partial(_PlainRule, self, extents, self.value_shape(extents), {})


class _PlainRule(Rule):
    """Launches what a `SliceRule` would. For anything else it makes one, and hands over its state."""

    _state: dict[str, Any] | None = None
    _general: SliceRule | None = None

    def __init__(
        self, family: PlainRules, extents: Shape, value_shape: Shape, planned: dict[Any, Any], values: Values
    ) -> None:
        """Calls of the same layouts share what is `planned`."""
        self._family, self._extents, self._planned = family, extents, planned
        self.arguments = Arguments.of_numpy({name: values[k] for name, k in family.places})
        self.differentiable, self.value_shape = family.differentiable, value_shape

    def _run(self, arrays: dict[str, Any], *task: Any) -> list[Any]:
        """The results of `_describe(..., *task)`."""
        if (planned := self._planned.get(task)) is None:
            family = self._family
            if (plans := family.plans.get(task)) is None:
                options = family.examine, family.options, *task
                plans = family.plans[task] = Plans(_describe, options, arrays, self._extents)
            planned = self._planned[task] = plans.inputs, *plans.at(arrays, self._extents)
        inputs, launch, makers = planned
        results = [make() for make in makers]
        launch((*map(arrays.__getitem__, inputs), *results))
        return results

    def value(self) -> Any:
        if self._general:
            return self._general.value()
        kept = self._family.state if self._state is None else ()
        value, *state = self._run(self.arguments.arrays, ("value", *kept))
        if kept:
            self._state = dict(zip(kept, state, strict=True))
        return value if value.ndim else value[()]

    def plain_vjp(self, g: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
        family, arrays = self._family, self.arguments.arrays
        g = _ONE if g is None else np.array(g) if type(g) in _NUMBERS else g
        fits = type(g) is ndarray and g.shape in ((), self.value_shape) and g.flags.c_contiguous
        if not (fits and g.dtype.char in "fd" and family.gradients.keys() >= {*names}) or self._general:
            return ()
        if self._state is None:
            first = family.state_first
            state = dict(zip(first, self._run(arrays, first), strict=True)) if first else {}
            state.pop("value", None)
            self._state = state
        arrays = {**arrays, "g": g, **self._state}
        gradients: tuple[Any, ...] = ()
        for name in names:
            (gradient,) = self._run(arrays, family.gradients[name], name, g.dtype, g.ndim)
            gradients += (gradient if gradient.ndim else gradient[()],)
        return gradients

    def _rule(self) -> SliceRule:
        if self._general is None:
            family = self._family
            slicing = self.arguments.examine(family.examine, *family.options)
            self._general = family.rule_type(self.arguments, slicing, self.differentiable)
            if self._state is not None:
                self._general.states[slicing.precision] = self._state
        return self._general

    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return self._rule().vjp(arguments, outs)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return self._rule().jvp(arguments, out)

    def hvp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return self._rule().hvp(arguments, outs)

    def stacked(self, count: int) -> Rule:
        return self._rule().stacked(count)
