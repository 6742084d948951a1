"""Switch NumPy's floating-point warnings off in a way that Ctrl-C cannot make permanent.

Python raises `KeyboardInterrupt` when it next starts a function that is written in Python. After a long
NumPy operation that is often `errstate.__exit__`, which then restores nothing. Here both ends are in C.
"""

from __future__ import annotations

import contextvars
import ctypes
from collections.abc import Callable
from functools import partial, wraps
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

# NumPy keeps its settings in a context variable: the only one that `seterr` sets in an empty context.
_context = contextvars.Context()
_context.run(np.seterr, all="ignore")
((_SETTINGS, _ALL_IGNORED),) = _context.items()

# `ContextVar.reset`, in a form that ignores the three further arguments of `__exit__`. It returns 0.
_reset = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.py_object] * 5)(("PyContextVar_Reset", ctypes.pythonapi))


class NoWarnings:
    """For one `with` statement, in place of `np.errstate(all="ignore")`."""

    __slots__ = ("_restore",)

    def __init__(self) -> None:
        # Setting the variable to what it holds changes nothing yet, and gives the token that restores it.
        self._restore = partial(_reset, _SETTINGS, _SETTINGS.set(_SETTINGS.get()))

    if TYPE_CHECKING:

        def __enter__(self) -> Any: ...

        def __exit__(self, *exception: object) -> None: ...

    else:
        __enter__ = staticmethod(partial(_SETTINGS.set, _ALL_IGNORED))
        __exit__ = property(attrgetter("_restore"))


def without_warnings(function: F) -> F:
    """A decorator that does the same in less time. The function runs in a copy of the caller's context."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        context = contextvars.copy_context()
        context.run(_SETTINGS.set, _ALL_IGNORED)
        return context.run(function, *arguments)

    return cast(F, call)
