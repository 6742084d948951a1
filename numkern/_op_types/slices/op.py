"""The declaration of an op on slices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..._dispatch import Arguments, Layouts, Slicing, Task, dispatch
from ..._dispatch.plans.families import Plans, value_family
from ..._dispatch.plans.shortcuts import Family, Values, pattern_of
from ..._dispatch.plans.task import Shape
from ..examples import Example
from ..lazy.matrix import LazyMatrix
from ..lazy.rule import LazyRule, LazyTotalRule, gather
from ..op import Call, Op
from ..options import Check, NumberOption
from ..plain_rule import PlainOp
from ..rule import Rule
from .groups.blocks import grouped_rule
from .groups.grouped import GroupedRule
from .groups.in_runs import RunsRule
from .groups.packed import PackedRule
from .rule import SliceRule
from .rule_family import RuleFamily


def _refuse_sign(slicing: Slicing) -> None:
    if len(slicing.results) > 1:
        raise ValueError("linearize does not take return_sign=True: a sign has no derivative")


class SliceOp(Op):
    """`examine(layouts, *options)` checks a call's shapes and gives its `Slicing`.

    `operands` has the kernel's name for each array. An op with `groups` lists `axis` first among its options.
    """

    rule_type = SliceRule

    def __init__(
        self,
        function: Callable[..., Any],
        examine: Callable[..., Slicing],
        operands: dict[str, str],
        options: dict[str, Check],
        examples: Iterable[Example],
        lazy: tuple[str, ...] = (),
    ) -> None:
        super().__init__(function, operands, options, examples)
        self.examine, self.operands, self.lazy = examine, operands, lazy
        self.numbers = tuple(check for check in options.values() if isinstance(check, NumberOption))
        self.differentiable = tuple(name for name in operands if name != "where")

        def describe(layouts: Layouts, *options: Any) -> Task:
            slicing = examine(layouts, *options)
            return slicing.task(layouts, slicing.results)

        self._describe = describe

    def evaluate(self, call: Call) -> Any:
        if call.groups is not None:
            return self._grouped(call).results(call.out)
        if self.has_lazy(call):
            return self._lazy_rule(call).results(call.out)
        return self._dense_value(call)

    def _dense_value(self, call: Call) -> Any:
        return dispatch(self._describe, call.options, call.arrays, self.required, call.out)

    def rule(self, call: Call) -> Rule:
        if self.has_lazy(call):
            rule = self._lazy_rule(call)
            _refuse_sign(rule.slicing)
            return rule
        arguments = Arguments(call.arrays, self.required)
        _refuse_sign(slicing := arguments.examine(self.examine, *call.options))
        if call.groups is not None:
            return self._grouped(call)
        return self._dense_rule(arguments, slicing, call.options)

    def _dense_rule(self, arguments: Arguments, slicing: Slicing, options: tuple[Any, ...]) -> SliceRule:
        return self.rule_type(arguments, slicing, self.differentiable)

    def has_lazy(self, call: Call) -> bool:
        """With groups a lazy matrix is refused, as it is wherever an array is wanted."""
        return call.groups is None and any(isinstance(call.arrays[name], LazyMatrix) for name in self.lazy)

    def _lazy_rule(self, call: Call) -> LazyRule:
        arguments, outline = gather(call.arrays, self.required, self.lazy)
        dense = self._dense_rule(outline, outline.examine(self.examine, *call.options), call.options)
        rule = LazyRule if dense.slicing.total is None else LazyTotalRule
        return rule(call.arrays, arguments, dense.slicing, dense.differentiable, dense.derived)

    def _grouped(self, call: Call) -> GroupedRule:
        arguments, groups = Arguments(call.arrays, self.required), call.groups
        assert groups is not None
        slicing = arguments.examine(self.examine, *call.options)
        return grouped_rule(arguments, slicing, self.differentiable, self.rule_type, groups, call.options[0])

    def can_repeat(self, call: Call) -> bool:
        return call.groups is not None and isinstance(self._grouped(call), RunsRule | PackedRule)

    def is_one_task(self, options: tuple[Any, ...]) -> bool:
        return True

    def _plain(self, values: Values) -> tuple[Call, dict[str, int], Shape] | None:
        """With its arrays' places and its extents. None unless the call is one task.

        The checks of such calls have the same outcome for a whole pattern, so a new shape needs none.
        """
        call, places, plain = self.sort(values), self.plain_places(values), pattern_of(values)
        if not (places and plain and call.groups is None and self.is_one_task(call.options)):
            return None
        return call, places, plain[1]

    def _value_family(self, values: Values) -> Family | None:
        if (plain := self._plain(values)) is None:
            return super()._value_family(values)
        call, places, extents = plain
        plans = Plans(self._describe, call.options, {name: values[k] for name, k in places.items()}, extents)
        return value_family(plans, places, self._values.general)

    def _rule_family(self, values: Values) -> Family | None:
        if (plain := self._plain(values)) is None:
            return super()._rule_family(values)
        (call, places, extents), general = plain, self._rules.general
        op = PlainOp(general, tuple(places.items()), self.differentiable)
        return RuleFamily(op, general(values), self.examine, call.options, extents)
