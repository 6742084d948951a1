"""The declaration of an op on slices, from which its value, its derivatives and its integrations follow."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from ..._dispatch import Arguments, Layouts, Slicing, Task, dispatch
from ..._dispatch.plans.families import Plans, value_family
from ..._dispatch.plans.shortcuts import Family, pattern_of, with_shortcuts
from ..._dispatch.plans.task import Shape
from ..groups import as_groups
from ..linearize import Rule, rule_of
from ..registry import Example, declare
from .groups.blocks import grouped_rule
from .groups.grouped import GroupedRule
from .plain_rule import PlainRules
from .rule import SliceRule

P = ParamSpec("P")
# A call's arrays by name, its options as plain hashable values, and its `out`.
Call = tuple[dict[str, Any], tuple[Any, ...], Any]


class Number(NamedTuple):
    """A numeric option that a kernel takes as a constant. Inside `@njit` it may vary at run time."""

    option: str
    constant: str
    # From the option and the precision's smallest normal number; NaN for a bad option. Numba compiles it.
    derive: Callable[[float, float], float]
    requirement: str

    def checked(self, given: Any) -> float:
        number = given[()] if isinstance(given, np.ndarray) else given
        if type(number) is not float and not isinstance(number, numbers.Real):
            raise ValueError(f"{self.option} must be {self.requirement}, not {given!r}")
        return float(number)

    def constant_for(self, number: float, precision: np.dtype) -> tuple[str, float]:
        if math.isnan(derived := self.derive(number, float(np.finfo(precision).tiny))):
            raise ValueError(f"{self.option} must be {self.requirement}, not {number}")
        return self.constant, derived


class _PlainCall(NamedTuple):
    arrays: dict[str, Any]
    options: tuple[Any, ...]
    places: dict[str, int]  # of the arrays, among all the arguments
    extents: Shape


class SliceOp:
    """A decorator for an op's public signature and docstring, whose body returns the `Call`.

    `examine(layouts, *options)` checks the call's shapes and gives its `Slicing`. `operands` has the kernel's
    name for each array. An op with `groups` lists them among its arrays, and `axis` first among its options.
    """

    rule = SliceRule

    def __init__(
        self,
        examine: Callable[..., Slicing],
        operands: dict[str, str],
        *examples: Example,
        numbers: tuple[Number, ...] = (),
    ) -> None:
        self.examine, self.operands, self.numbers, self._examples = examine, operands, numbers, examples
        self.differentiable = tuple(name for name in operands if name != "where")

        def describe(layouts: Layouts, *options: Any) -> Task:
            slicing = examine(layouts, *options)
            return slicing.task(layouts, slicing.results)

        self._describe = describe

    def __call__(self, bind: Callable[P, Call]) -> Callable[P, Any]:
        self.bind: Callable[..., Call] = bind
        self.signature = inspect.signature(bind)
        parameters = self.signature.parameters
        self.required = tuple(name for name in self.operands if parameters[name].default is not None)
        evaluate, describe, required = self.evaluator(), self._describe, self.required

        def value(*args: P.args, **keywords: P.kwargs) -> Any:
            given, options, out = bind(*args, **keywords)
            if (groups := given.pop("groups", None)) is not None:
                return self._grouped(given, options, groups).results(out)
            return evaluate(describe, options, given, required, out)

        self._value: Callable[..., Any] = value
        op = functools.wraps(bind)(with_shortcuts(value, self._value_family))
        op.__annotations__ = bind.__annotations__ | {"return": "Any"}
        op.__signature__ = self.signature.replace(return_annotation="Any")  # type: ignore[attr-defined]
        rule_of(op)(with_shortcuts(self._linearize, self._rule_family))
        declare(op, *self._examples, on_slices=self)
        return op

    def evaluator(self) -> Callable[..., Any]:
        """What gives the value, from the arguments of `dispatch`."""
        return dispatch

    def is_one_task(self, options: tuple[Any, ...]) -> bool:
        return self.evaluator() is dispatch

    def _plain(self, *args: Any, **keywords: Any) -> _PlainCall | None:
        """None unless the call is one task, which only its arrays' layouts shape."""
        given, options, out = self.bind(*args, **keywords)
        passed = dict(zip(self.signature.parameters, args, strict=False)) | keywords
        arrays = {name: array for name, array in (given | {"out": out}).items() if array is not None}
        # Any other array, such as labels, counts by more than its layout.
        others = [value for name, value in passed.items() if name not in (*self.operands, "out")]
        if "groups" in arrays or any(isinstance(each, np.ndarray) for each in others):
            return None
        if any(type(x) is not np.ndarray or x.dtype.hasobject for x in arrays.values()):
            return None
        places, plain = {name: list(passed).index(name) for name in arrays}, pattern_of((*passed.values(),))
        return _PlainCall(arrays, options, places, plain[1]) if plain and self.is_one_task(options) else None

    def _value_family(self, *args: Any, **keywords: Any) -> Family | None:
        if (call := self._plain(*args, **keywords)) is None:
            return None
        plans = Plans(self._describe, call.options, call.arrays, call.extents)
        names = [*list(self.signature.parameters)[: len(args)], *keywords]
        return value_family(
            plans, call.places, lambda values: self._value(**dict(zip(names, values, strict=True)))
        )

    def _rule_family(self, *args: Any, **keywords: Any) -> Family | None:
        if (call := self._plain(*args, **keywords)) is None:
            return None
        rule = self._linearize(*args, **keywords)
        assert isinstance(rule, SliceRule)
        return PlainRules(rule, self.examine, call.options, call.places, call.extents)

    def _grouped(self, given: dict[str, Any], options: tuple[Any, ...], groups: Any) -> GroupedRule:
        arguments, groups = Arguments(given, self.required), as_groups(groups)
        slicing = arguments.examine(self.examine, *options)
        return grouped_rule(arguments, slicing, self.differentiable, self.rule, groups, options[0])

    def _linearize(self, *args: Any, **keywords: Any) -> Rule:
        given, options, _ = self.bind(*args, **keywords)
        groups, arguments = given.pop("groups", None), Arguments(given, self.required)
        slicing = arguments.examine(self.examine, *options)
        if len(slicing.results) > 1:
            raise ValueError("linearize does not take return_sign=True: a sign has no derivative")
        if groups is not None:
            return self._grouped(given, options, groups)
        return self.rule(arguments, slicing, self.differentiable)
