"""Repeat a plain call without looking at its arguments again. A small call is otherwise mostly Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy import ndarray

from .arguments import PLANS_KEPT

_PLAIN = frozenset((type(None), bool, int, float, str))

Shortcut = Callable[[tuple[Any, ...]], Any]  # from a call's arguments, keywords last, to its result


def with_shortcuts(
    function: Callable[..., Any], shortcut_for: Callable[..., Shortcut | None]
) -> Callable[..., Any]:
    """`function`, for which `shortcut_for(*args, **keywords)` may know a quicker way after a call has worked.

    That way serves every later call with NumPy arrays of the same layouts, and the same plain values.
    """
    known: dict[tuple[Any, ...], Shortcut | None] = {}

    def call(*args: Any, **keywords: Any) -> Any:
        key: tuple[Any, ...]
        key, values = (tuple(keywords), args + tuple(keywords.values())) if keywords else ((), args)
        for value in values:
            if (kind := type(value)) is ndarray:
                key += value.shape, value.strides, value.dtype
            elif kind in _PLAIN:
                key += kind, value
            else:
                return function(*args, **keywords)
        if shortcut := known.get(key):
            return shortcut(values)
        result = function(*args, **keywords)
        if key not in known:
            if len(known) >= PLANS_KEPT:
                known.clear()
            known[key] = shortcut_for(*args, **keywords)
        return result

    return call
