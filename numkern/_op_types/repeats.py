"""The shortcut that every op has: a small call repeats the recorded steps of one with the same layouts."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy import ndarray

from .._dispatch.plans.recording import Recording, Script, Slots
from .._dispatch.plans.rows import FaultError
from .._dispatch.plans.shortcuts import Family, Shortcut, Shortcuts, Values
from .._dispatch.plans.task import Shape
from .._ir.placeholders import picker
from .._ir.typing import Array
from .plain_rule import PlainRule
from .rule import Gradients, Rule

Request = tuple[Any, ...]  # empty for the value; for a vjp, its names and the layout of its `g`


def from_second_call(shortcuts: Shortcuts, shortcut_for: Callable[[Values], Shortcut]) -> Family:
    """A recording costs more than it saves unless its layouts come again, so their first call is general."""

    def family(values: Values, extents: Shape) -> Shortcut:
        calls = itertools.count()

        def undecided(values: Values) -> Any:
            shortcut = shortcuts.keep(values, shortcut_for(values)) if next(calls) else shortcuts.general
            return shortcut(values)

        return undecided

    return family


def _apart(value: Any) -> Any:
    """A copy with the same layout, if it can have one. Arguments that overlap would spoil a recording."""
    is_copied = type(value) is ndarray and value.flags.c_contiguous
    return copied if is_copied and (copied := value.copy()).strides == value.strides else value


def repeated_value(general: Shortcut, places: dict[str, int]) -> Shortcut:
    """For calls of one set of layouts, whose arrays have `places` among the values."""
    pick = picker(places.values())
    scripts: list[Script | None] = []

    def shortcut(values: Values) -> Any:
        if not scripts:
            values = tuple(map(_apart, values))
            (recording := Recording()).add_inputs(*pick(values))
            result, script = recording.run(partial(general, values))
            scripts.append(script)
            return result
        if script := scripts[0]:
            try:
                return script([*pick(values)])
            except FaultError:
                pass  # the general way names the index
        return general(values)

    return shortcut


def _answer(rule: Rule, request: Request, g: Array | None) -> Any:
    return rule.vjp(rule.arguments.replaced({"g": g}), dict.fromkeys(request[0])) if request else rule.value()


class RepeatedRule(PlainRule):
    """The first two requests have scripts, of which the second goes on from the slots of the first."""

    _first: tuple[Request, Array | None] | None = None

    def __init__(self, scripts: dict[Any, Script | None], *arguments: Any) -> None:
        """Calls of the same layouts share their `scripts`."""
        super().__init__(*arguments)
        self._scripts = scripts
        self._slots: Slots = [*self.arguments.arrays.values()]

    def _record(self, request: Request, g: Array | None, slots: int) -> tuple[Any, Script | None]:
        """The first request runs again, to show which of its `slots` the second reads."""
        values, g, recording = tuple(map(_apart, self._values)), _apart(g), Recording()
        rule = self._op.general(values)
        recording.add_inputs(*(values[k] for _, k in self._op.places))
        if self._first:
            recording.add_inputs(*self._first[1:] if self._first[0] else ())
            recording.run(partial(_answer, rule, *self._first))
        is_aligned = len(recording) == slots
        recording.add_inputs(*(g,) if request else ())
        result, script = recording.run(partial(_answer, rule, request, g))
        self._general = rule  # which has the state for any later request
        return result, script if is_aligned else None

    def _repeat(self, request: Request, g: Array | None) -> Any:
        # Whoever takes the slots owns them, so threads that share this rule do not share a list.
        slots, first = vars(self).pop("_slots", None), self._first
        if slots is not None and self._general is None:
            key = (first[0], request) if first else (request,)
            if key not in self._scripts:
                result, self._scripts[key] = self._record(request, g, len(slots))
                return result
            if script := self._scripts[key]:
                if request:
                    slots.append(g)
                try:
                    result = script(slots)
                except FaultError:
                    pass  # the general rule names the index
                else:
                    if not first:
                        self._first, self._slots = (request, g), slots
                    return result
        return _answer(self._general_rule(), request, g)

    def value(self) -> Any:
        return self._repeat((), None)

    def _plain_gradients(self, g: Array, names: tuple[str, ...]) -> Gradients:
        return self._repeat((names, g.dtype, g.ndim), g)
