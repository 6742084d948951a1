"""The shortcuts of `linearize` for an op that is one task. They serve every shape of a pattern at once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from ..._cpu.planning import SERIAL_BYTES, can_keep_terms
from ..._dispatch import Layouts, Slicing, Task
from ..._dispatch.arrays.arguments import layouts_from, layouts_key
from ..._dispatch.plans.families import Plans
from ..._dispatch.plans.lowering import lower
from ..._dispatch.plans.shortcuts import Shortcut, Values, like
from ..._dispatch.plans.task import Shape
from ..._ir.stages import KEPT
from ..._ir.typing import Array
from ..plain_rule import PlainOp, PlainRule
from ..rule import Gradients, Rule
from .rule import SliceRule

Examine = Callable[..., Slicing]


def _describe(
    layouts: Layouts,
    examine: Examine,
    options: tuple[Any, ...],
    wanted: tuple[str, ...],
    argument: str = "",
    *_: Any,
) -> Task:
    """With an `argument`, for its gradient. What follows that only tells the plans for other arrays apart."""
    slicing = examine(layouts, *options)
    return (
        slicing.gradient_task(layouts, wanted[0], layouts[argument])
        if argument
        else slicing.task(layouts, wanted)
    )


class RuleFamily:
    """For one pattern, learnt from the `rule` of one call."""

    def __init__(
        self, op: PlainOp, rule: SliceRule, examine: Examine, options: tuple[Any, ...], extents: Shape
    ) -> None:
        slicing, arrays = rule.slicing, rule.arguments.arrays
        self.op, self.precision = op, slicing.precision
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
        first = slicing.operands[0][0]
        # The gradient that can be made in place, from the exps that the value's launch keeps.
        self.from_kept = first if slicing.kernel.stores(KEPT) and first in self.gradients else None
        self.plans: dict[Hashable, Plans] = {}

    def __call__(self, values: Values, extents: Shape) -> Shortcut:
        return partial(_OneTaskRule, self, extents, self.value_shape(extents), {})


class _OneTaskRule(PlainRule):
    """Launches what a `SliceRule` would. If it needs one after all, it hands over its state."""

    _state: dict[str, Any] | None = None
    _kept: Array | None = None  # the exps, if the value's launch stored them

    def __init__(
        self, family: RuleFamily, extents: Shape, value_shape: Shape, planned: dict[Any, Any], values: Values
    ) -> None:
        """Calls of the same layouts share what is `planned`."""
        self._family, self._extents, self._planned = family, extents, planned
        PlainRule.__init__(self, family.op, value_shape, values)

    def _run(self, arrays: dict[str, Any], *task: Any) -> tuple[Array, ...]:
        """The results of `_describe(..., *task)`."""
        if (planned := self._planned.get(task)) is None:
            family = self._family
            if (plans := family.plans.get(task)) is None:
                options = family.examine, family.options, *task
                plans = family.plans[task] = Plans(_describe, options, arrays, self._extents)
            planned = self._planned[task] = plans.pick, *plans.at(arrays, self._extents)
        pick, launch, makers = planned
        results: tuple[Array, ...] = (arrays["out"],) if "out" in arrays else ()
        for make in makers:
            results += (make(),)
        launch(pick(arrays) + results)
        return results

    def _value(self, *also: str) -> tuple[Any, list[Array]]:
        """With the further results of these names."""
        names = self._family.state if self._state is None else ()
        value, *others = self._run(self.arguments.arrays, ("value", *names, *also))
        if names:
            self._state = dict(zip(names, others, strict=False))
        return value if value.ndim else value[()], others[len(names) :]

    def value(self) -> Any:
        return self._general.value() if self._general else self._value()[0]

    def _can_keep_terms(self) -> bool:
        if KEPT not in self._planned:
            family, layouts = self._family, layouts_from((), layouts_key(self.arguments.arrays))
            task = _describe(layouts, family.examine, family.options, ("value",))
            self._planned[KEPT] = can_keep_terms(lower(task, layouts).work)
        return bool(self._planned[KEPT])

    def value_before(self, names: tuple[str, ...]) -> Any:
        family, name = self._family, self._family.from_kept
        is_first = self._state is None and not self._general
        is_large = name in names and self.arguments.arrays[name].nbytes > 2 * SERIAL_BYTES
        if not (is_first and is_large and family.gradients.keys() >= {*names} and self._can_keep_terms()):
            return self.value()
        value, (self._kept,) = self._value(KEPT)
        return value

    def _plain_gradients(self, g: Array, names: tuple[str, ...]) -> Gradients:
        family, arrays = self._family, self.arguments.arrays
        for name in names:
            if name not in family.gradients:
                return ()
        if self._state is None:
            first = family.state_first
            state = dict(zip(first, self._run(arrays, first), strict=True)) if first else {}
            state.pop("value", None)
            self._state = state
        arrays = {**arrays, "g": g, **self._state}
        gradients: tuple[Any, ...] = ()
        for name in names:
            task: tuple[Any, ...] = family.gradients[name], name, g.dtype, g.ndim
            own = arrays
            has_kept = self._kept is not None and name == family.from_kept
            # Taken in one step, because the array is handed over and two threads must not both get it.
            if has_kept and (kept := vars(self).pop("_kept", None)) is not None:
                task, own = (*task, KEPT), arrays | {KEPT: kept, "out": kept}
            (gradient,) = self._run(own, *task)
            gradients += (gradient if gradient.ndim else gradient[()],)
        return gradients

    def _general_rule(self) -> Rule:
        rule = super()._general_rule()
        if self._state is not None and isinstance(rule, SliceRule):
            rule.states.setdefault(self._family.precision, self._state)
        return rule
