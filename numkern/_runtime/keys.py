"""The keys under which compiled code is filed, which tell formulas apart by what they compute.

A name is not enough: a function that makes stages gives each of them the same one. Nor can the key be the
traced instructions, because a process that finds its code on disk has no time to trace it.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

# The folders that shape both back ends' code. Any edit to them, or to the back end, makes saved code stale.
SHARED_FOLDERS = "_formulas", "_ir", "_lanes", "_runtime"
_WATCHED = tuple(f"numkern.{folder}." for folder in (*SHARED_FOLDERS, "_cpu", "_cuda"))
_PLAIN = frozenset((str, bytes, int, float, bool, type(None)))
_EMPTY_CELL = types.CellType()


def digest(*parts: object) -> str:
    """The same in every process for parts of the same content. A function counts with all that it reads."""
    return hashlib.sha256(repr(_described(parts, {})).encode()).hexdigest()[:20]


def _described(part: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    """Nested lists of plain values. A function, class or object is spelt out only where it first occurs."""
    if type(part) in _PLAIN:
        return part
    if isinstance(part, tuple | list):
        return [_described(item, seen) for item in part]
    if isinstance(part, set | frozenset):
        return sorted(map(digest, part))
    if isinstance(part, dict):
        return _described(list(part.items()), seen)
    if isinstance(part, np.ndarray):
        return [str(part.dtype), part.shape, part.tobytes()]
    if id(part) in seen:
        return f"seen {seen[id(part)][0]}"
    if (content := _content(part)) is None:
        return repr(part)
    seen[id(part)] = len(seen), part  # kept alive, so that nothing else gets its `id`
    return _described(content, seen)


def _content(part: Any) -> Any:
    """What defines a function, a class or an object, or None if its `repr` says that."""
    if isinstance(part, types.FunctionType):
        closure = [cell.cell_contents for cell in part.__closure__ or () if cell != _EMPTY_CELL]
        # The globals of a watched module are fixed by its source, and the cache's stamp covers that.
        names = () if _is_watched(part) else _names_in(part.__code__)
        read = {name: part.__globals__[name] for name in names if name in part.__globals__}
        defaults = part.__defaults__, part.__kwdefaults__
        return part.__module__, part.__qualname__, part.__code__, closure, defaults, read
    if isinstance(part, types.CodeType):
        return part.co_code, part.co_consts, part.co_names
    if isinstance(part, types.MethodType):
        return part.__func__, part.__self__
    if isinstance(part, staticmethod | classmethod):
        return part.__func__
    if isinstance(part, property):
        return part.fget
    if isinstance(part, functools.partial):
        return part.func, part.args, part.keywords
    if isinstance(part, types.ModuleType):
        return part.__name__
    if isinstance(part, type):
        return _class_content(part)
    if isinstance(part, enum.Enum) or not hasattr(part, "__dict__"):
        return None
    return type(part), _attributes(part)


def _is_watched(definition: Any) -> bool:
    return str(definition.__module__).startswith(_WATCHED)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _class_content(kind: type) -> Any:
    name = kind.__module__, kind.__qualname__
    if _is_watched(kind) and "<locals>" not in kind.__qualname__:
        return name
    own = {key: value for key, value in vars(kind).items() if not key.startswith(("__", "_abc_"))}
    return name, kind.__bases__, own


def _attributes(part: object) -> dict[str, Any]:
    """Without those that it caches, which depend on what has been asked of it so far."""
    cached = functools.cached_property
    return {
        name: value
        for name, value in sorted(vars(part).items())
        if not isinstance(getattr(type(part), name, None), cached)
    }
