"""Repeat a plain call without looking at its arguments again. A small call is otherwise mostly Python.

A call is *plain* if its arguments are NumPy arrays, None, flags, numbers, strings, short tuples and small
`Groups`. Its *extents* are 0, 1 and then the shapes of its arrays, end to end. Its *pattern* is all that can
be said of it without those: the other arguments, the dtypes, which extents are equal, and how the strides
compare. A pattern has a *family* of shortcuts, with one for each set of layouts.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from numpy import ndarray

from ..._cpu.planning import fingerprinter
from ..._ir.placeholders import picker
from ..arrays.arguments import PLANS_KEPT
from .task import Layout, Shape

_PLAIN = frozenset((type(None), bool, int, float, str))
_MOST_ITEMS = 8  # a longer tuple is more likely data, which a key would keep alive

Values = tuple[Any, ...]  # a call's arguments, in the order of the op's parameters
Shortcut = Callable[[Values], Any]  # gives the result of calls with one set of layouts
Family = Callable[[Values, Shape], Shortcut]  # gives the shortcut for a call of one pattern, and its extents


class Immutable:
    """An argument that a key may name by its identity. The key keeps it alive, so it must be small."""

    _is_small: bool


def _is_named(value: Any) -> bool:
    return isinstance(value, Immutable) and value._is_small


def _are_plain(items: tuple[Any, ...]) -> bool:
    """In a key, True and 1.0 would pass for 1."""
    return len(items) <= _MOST_ITEMS and all(type(item) in (int, str) for item in items)


def arrangement(array: ndarray | Layout) -> tuple[int, ...]:
    """Tells the axes' order in memory, their directions, and where there are gaps between entries."""
    steps = (*map(abs, strides := array.strides),)
    distances = 0, array.dtype.itemsize, *steps, *map(operator.mul, steps, array.shape)
    return (*map(sorted(distances).index, distances), *map(operator.eq, strides, steps))


def pattern_of(values: Values) -> tuple[tuple[Any, ...], Shape] | None:
    """With the extents. None unless the call is plain."""
    pattern: tuple[Any, ...] = ()
    extents: Shape = 0, 1
    for value in values:
        if (kind := type(value)) is ndarray:
            pattern += value.ndim, value.dtype, value.flags.c_contiguous or arrangement(value)
            extents += value.shape
        elif kind in _PLAIN or (kind is tuple and _are_plain(value)) or _is_named(value):
            pattern += kind, value
        else:
            return None
    return (*pattern, *map(extents.index, extents)), extents


def like(shape: Iterable[int], extents: Shape) -> Callable[[Shape], Shape]:
    """A function from the extents of another call of this pattern to what `shape` is there."""
    return picker(map(extents.index, shape))


def remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    if len(known) >= PLANS_KEPT:
        known.clear()
    known[key] = value


def _no_key(values: Values) -> None:
    return None


class Shortcuts:
    """Quick ways to `general(values)`, from the family that `family_of` finds once a pattern has worked.

    A caller runs `(known.get(key_of(values)) or find)(values)`, written out because a method costs a frame.
    If `general` `only_checks`, the first call takes the shortcut too, and so compiles what later ones launch.
    """

    def __init__(
        self, general: Shortcut, family_of: Callable[[Values], Family | None], only_checks: bool = False
    ) -> None:
        self.general, self._family_of, self._only_checks = general, family_of, only_checks
        self.known: dict[bytes | None, Shortcut] = {}
        self.key_of: Callable[[Values], bytes | None] = _no_key  # nothing is compiled until there is a family
        self._families: dict[tuple[Any, ...], Family | None] = {}

    def find(self, values: Values) -> Any:
        if (plain := pattern_of(values)) is None:
            return self.general(values)
        pattern, extents = plain
        if (family := self._families.get(pattern)) is None:
            result = self.general(values)
            if pattern not in self._families:
                remember(self._families, pattern, family := self._family_of(values))
                if family:
                    self.key_of = fingerprinter()
            if not (family and self._only_checks):
                return result
        return self.keep(values, family(values, extents))(values)

    def keep(self, values: Values, shortcut: Shortcut) -> Shortcut:
        """For later calls with the layouts of this one."""
        if (key := self.key_of(values)) is not None:
            self.known.pop(key, None)
            remember(self.known, _Key.holding(key, values), shortcut)
        return shortcut


class _Key(bytes):
    """A fingerprint names some objects by `id`, so it must keep them alive."""

    named: list[Any]

    @classmethod
    def holding(cls, key: bytes, values: Values) -> _Key:
        held = cls(key)
        held.named = [x.dtype if type(x) is ndarray else x for x in values]
        return held
