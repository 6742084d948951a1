"""The declaration of an op on slices, from which its value, its derivatives and its integrations follow."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from .._dispatch import Arguments, Layouts, Slicing, Task, dispatch
from .._dispatch.launch import shortcut
from .._dispatch.shortcuts import Shortcut, with_shortcuts
from .grouped import GroupedRule, grouped_axis
from .groups import as_groups
from .linearize import Rule, rule_of
from .registry import Example, declare
from .slice_rule import SliceRule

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

        op = functools.wraps(bind)(with_shortcuts(value, self._shortcut))
        op.__annotations__ = bind.__annotations__ | {"return": "Any"}
        op.__signature__ = self.signature.replace(return_annotation="Any")  # type: ignore[attr-defined]
        rule_of(op)(self._linearize)
        declare(op, *self._examples, on_slices=self)
        return op

    def evaluator(self) -> Callable[..., Any]:
        """What gives the value, from the arguments of `dispatch`."""
        return dispatch

    def is_one_task(self, options: tuple[Any, ...]) -> bool:
        return self.evaluator() is dispatch

    def _shortcut(self, *args: Any, **keywords: Any) -> Shortcut | None:
        given, options, _ = self.bind(*args, **keywords)
        passed = dict(zip(self.signature.parameters, args, strict=False)) | keywords
        # Any other array, such as `out` or labels, counts by more than its layout.
        others = [value for name, value in passed.items() if name not in self.operands]
        if any(isinstance(each, np.ndarray) for each in others) or not self.is_one_task(options):
            return None
        return shortcut(self._describe, options, given, list(passed))

    def _grouped(self, given: dict[str, Any], options: tuple[Any, ...], groups: Any) -> GroupedRule:
        arguments, groups = Arguments(given, self.required), as_groups(groups)
        slicing = arguments.examine(self.examine, *options)
        axis = grouped_axis(slicing, groups, options[0])
        return GroupedRule(arguments, slicing, self.differentiable, self.rule, groups, axis)

    def _linearize(self, *args: Any, **keywords: Any) -> Rule:
        given, options, _ = self.bind(*args, **keywords)
        groups, arguments = given.pop("groups", None), Arguments(given, self.required)
        slicing = arguments.examine(self.examine, *options)
        if len(slicing.results) > 1:
            raise ValueError("linearize does not take return_sign=True: a sign has no derivative")
        if groups is not None:
            return self._grouped(given, options, groups)
        return self.rule(arguments, slicing, self.differentiable)
