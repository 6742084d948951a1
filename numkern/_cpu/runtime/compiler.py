"""The options every kernel is compiled with, and compilation on first use."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic

from numkern._lanes.values import INT64, Word
from numkern._runtime import numba_internals
from numkern._runtime.cache import Cache, digest
from numkern._runtime.first_use import undisturbed
from numkern._runtime.numba_internals import Code, lean_options

from .checked_access import CHECKED

F = TypeVar("F", bound=Callable[..., Any])

# fastmath is spelt out because a caller's would otherwise leak in and delete the tests for inf and NaN.
_OPTIONS = {"fastmath": False, "error_model": "numpy", "boundscheck": False, "nogil": True}
_BARE = lean_options(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)

CACHE = Cache("_cpu", (numba_internals.processor, CHECKED))
_log = logging.getLogger("numkern")


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for debugging one's own functions; vector code has no interpreted form."""
    with undisturbed():
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = disabled


def inline(function: F) -> F:
    """`@njit` for a piece of a kernel, which ends up inside its caller."""
    with _jit_enabled():
        return cast(F, numba.njit(forceinline=True, **_BARE, **_OPTIONS)(function))


_loaded: dict[str, Code] = {}


@functools.cache
def routine(function: Callable[..., int], *variant: object, from_python: bool = False) -> Code:
    """Machine code that takes and returns 64-bit integers, compiled or loaded from disk.

    `variant` must name everything that `function` closes over. Python can `call` it only if `from_python`.
    """
    name = f"{function.__name__.strip('_')}_{digest(function.__module__, function.__qualname__, variant)}"
    with _jit_enabled():
        if name not in _loaded:
            _loaded[name] = numba_internals.code_of(_load_or_compile(function, name, from_python))
        return _loaded[name]


_traced: dict[tuple[object, ...], Code] = {}


def traced_routine(emit: Callable[..., None], label: str, *variant: object) -> Code:
    """A `routine` of three or four words, whose whole body `emit` writes in the manner of `_lanes`."""
    if (key := (emit.__qualname__, label, *variant)) in _traced:
        return _traced[key]

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit(*(Word(builder, builder.extract_value(arguments[0], k)) for k in range(len(signature.args[0]))))
        return INT64(0)

    body = intrinsic(lambda typing, words: (numba.int64(words), lower))
    shells = {3: lambda a, b, c: body((a, b, c)), 4: lambda a, b, c, d: body((a, b, c, d))}
    shell: Any = shells[len(inspect.signature(emit).parameters)]
    shell.__name__ = "_".join(part.strip("_") for part in label.split(".")[-2:] if part.isidentifier())
    return _traced.setdefault(key, routine(shell, *key))


def _load_or_compile(function: Callable[..., int], name: str, from_python: bool) -> Any:
    cached = numba_internals.can_save_code()
    if cached and (saved := CACHE.load(name)):
        return numba_internals.from_parts(pickle.loads(saved))
    start, arguments = time.perf_counter(), (numba.int64,) * len(inspect.signature(function).parameters)
    options = _OPTIONS | lean_options(no_cpython_wrapper=not from_python, _nrt=False)
    # Symbols come from this name, and code from different processes must never share one.
    qualified, function.__qualname__ = function.__qualname__, name
    try:
        compiled = numba.njit(numba.int64(*arguments), **options)(function).overloads[arguments]
    finally:
        function.__qualname__ = qualified
    _log.info("compiled %s for the CPU in %.2f s", name, time.perf_counter() - start)
    if cached and (body := numba_internals.to_bytes(compiled)):
        CACHE.save(name, body)
    return compiled
