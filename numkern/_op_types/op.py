"""The declaration of an array op, from which its value, its derivatives and its integrations all follow."""

from __future__ import annotations

import abc
import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from numpy import ndarray

from .._dispatch.plans.shortcuts import Family, Shortcut, Shortcuts, Values
from .examples import Example
from .groups import Groups, as_groups
from .linearize import rule_of
from .options import Check
from .plain_rule import PlainOp
from .repeats import RepeatedRule, from_second_call, repeated_value
from .rule import Rule

DECLARED: dict[str, Op] = {}
OPS: dict[str, Op] = {}  # those of them that are public


class Call(NamedTuple):
    """An op's arguments, sorted by what they are. The options are checked, and the arrays not yet."""

    arrays: dict[str, Any]  # None for one that was not given
    options: tuple[Any, ...]
    groups: Groups | None = None
    out: Any = None
    # Whether a numerical failure gives NaN instead of raising, as a sampler needs in order to go on.
    tolerant: bool = False
    corner: tuple[int, ...] = ()  # if its batch is a block of a larger one, the index there of its first item


def _in_order(name: str, signature: inspect.Signature) -> Callable[..., Values]:
    """A function with this signature that returns its arguments. `Signature.bind` takes 30 times as long."""
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    scope: dict[str, Callable[..., Values]] = {}
    exec(f"def {name}{inspect.Signature(bare)}: return {', '.join(signature.parameters)},", scope)
    return scope[name]


class Op(abc.ABC):
    """The body of the public `function` hands its parameters, in order, to `call`.

    Each parameter is one of `arrays`, one of `options`, `groups` or `out`. The `examples` are the calls that
    `check`, `warm` and the tests of every op make, and together they must reach all of the op's kernels.
    """

    differentiable: tuple[str, ...]
    order = 2  # of its highest derivative
    small_bytes = 2**18  # of arguments, beyond which Python is a small part of a call
    _is_tolerant = False
    lazy: tuple[str, ...] = ()  # the arrays that may be lazy matrices

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Iterable[str],
        options: dict[str, Check],
        examples: Iterable[Example],
    ) -> None:
        self.function, self.name, self.signature = function, function.__name__, inspect.signature(function)
        self.arrays, self.options, self.examples = tuple(arrays), options, tuple(examples)
        parameters = self.signature.parameters
        self.required = tuple(name for name in self.arrays if parameters[name].default is not None)
        self.values_of = _in_order(self.name, self.signature)
        self.places = {name: place for place, name in enumerate(parameters)}
        self._start_shortcuts()
        DECLARED[self.name] = self
        if not self.name.startswith("_"):
            OPS[self.name] = self
        rule_of(function)(self.linearized)

    def _start_shortcuts(self) -> None:
        self._values = Shortcuts(lambda values: self.evaluate(self.sort(values)), self._value_family)
        self._rules = Shortcuts(
            lambda values: self.rule(self.sort(values)), self._rule_family, only_checks=True
        )

    @functools.cached_property
    def tolerant(self) -> Op:
        """The same op, all of whose calls are tolerant."""
        twin = copy.copy(self)
        twin._is_tolerant = True
        twin._start_shortcuts()
        return twin

    def call(self, *values: Any) -> Any:
        """`evaluate`, or a shortcut to its result if the call is like an earlier one."""
        shortcuts = self._values
        return (shortcuts.known.get(shortcuts.key_of(values)) or shortcuts.find)(values)

    def linearized(self, *args: Any, **keywords: Any) -> Rule:
        """`rule`, or a shortcut to one, from arguments as the public function takes them."""
        values, shortcuts = self.values_of(*args, **keywords), self._rules
        return (shortcuts.known.get(shortcuts.key_of(values)) or shortcuts.find)(values)

    def sort(self, values: Values) -> Call:
        places = self.places
        options = tuple([check(name, values[places[name]]) for name, check in self.options.items()])
        groups = values[places["groups"]] if "groups" in places else None
        return Call(
            {name: values[places[name]] for name in self.arrays},
            options,
            None if groups is None else as_groups(groups),
            values[places["out"]] if "out" in places else None,
            self._is_tolerant,
        )

    def options_by_name(self, call: Call) -> dict[str, Any]:
        return dict(zip(self.options, call.options, strict=True))

    def bind(self, *args: Any, **keywords: Any) -> Call:
        """From arguments as the public function takes them."""
        return self.sort(self.values_of(*args, **keywords))

    def plain_places(self, values: Values) -> dict[str, int] | None:
        """Where the arrays and `out` are among the values, if those are all NumPy's and no other value is."""
        given = {name: k for name, k in self.places.items() if values[k] is not None}
        places = {name: given[name] for name in (*self.arrays, "out") if name in given}
        numeric = {
            name for name, k in given.items() if type(values[k]) is ndarray and not values[k].dtype.hasobject
        }
        return places if numeric == places.keys() else None

    @abc.abstractmethod
    def evaluate(self, call: Call) -> Any:
        """What the public function returns."""

    @abc.abstractmethod
    def rule(self, call: Call) -> Rule:
        """The op at this point, for `linearize`."""

    def can_repeat(self, call: Call) -> bool:
        """Whether this small call and its vjp do all their work in steps that `recording.py` can see."""
        return False

    def _repeats(self, values: Values, places: dict[str, int]) -> bool:
        is_small = sum(values[k].nbytes for k in places.values()) <= self.small_bytes
        return is_small and self.can_repeat(self.sort(values))

    def _value_family(self, values: Values) -> Family | None:
        """The shortcuts for all plain calls of the pattern of this one."""
        general, places = self._values.general, self.plain_places(values)
        if places is None or "out" in places:
            return None
        return from_second_call(
            self._values,
            lambda values: repeated_value(general, places) if self._repeats(values, places) else general,
        )

    def _rule_family(self, values: Values) -> Family | None:
        general, places = self._rules.general, self.plain_places(values)
        if places is None:
            return None

        def shortcut_for(values: Values) -> Shortcut:
            if not self._repeats(values, places):
                return general
            rule = general(values)
            op = PlainOp(general, tuple(places.items()), rule.differentiable, rule.gradient_gives_value)
            return partial(RepeatedRule, {}, op, rule.value_shape)

        return from_second_call(self._rules, shortcut_for)
