"""The options every kernel is compiled with, and compilation on first use."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import numba
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from .._cache import Cache, digest
from .simd.bounds import CHECKED

F = TypeVar("F", bound=Callable[..., Any])

# fastmath is spelt out because a caller's would otherwise leak in and delete the tests for inf and NaN.
_OPTIONS = {"fastmath": False, "error_model": "numpy", "boundscheck": False, "nogil": True}

CACHE = Cache("_cpu", (cpu_target.target_context.codegen().magic_tuple(), CHECKED))

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for debugging one's own functions; vector code has no interpreted form."""
    with global_compiler_lock:
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = disabled


def inline(function: F) -> F:
    """`@njit` for a piece of a kernel, which ends up inside its caller."""
    with _jit_enabled():
        bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
        return cast(F, numba.njit(forceinline=True, **bare, **_OPTIONS)(function))


class Routine(NamedTuple):
    """Machine code that takes and returns 64-bit integers."""

    address: int  # for other routines to call
    call: Callable[..., int]  # for Python to call, where that was asked for
    compiled: CompileResult  # for users' code to link


_loaded: dict[str, CompileResult] = {}  # also keeps the code alive


@functools.cache
def routine(
    function: Callable[..., int], *variant: object, from_python: bool = False, parallel: bool = False
) -> Routine:
    """Compile `function`, or load it from disk. `variant` must name everything that it closes over."""
    name = f"{function.__name__.strip('_')}_{digest(function.__module__, function.__qualname__, variant)}"
    with _jit_enabled():
        if name not in _loaded:
            if parallel:  # its threads need Numba's run time, which the others load faster without
                cpu_target.target_context.refresh()
            saved = CACHE.load(name)
            if saved is None:
                options = {"no_cpython_wrapper": not from_python, "parallel": parallel, "_nrt": parallel}
                _loaded[name] = _compile(function, name, options)
                assert not _loaded[name].library.has_dynamic_globals, "addresses of this process"
                CACHE.save(name, _loaded[name]._reduce())
            else:
                _loaded[name] = CompileResult._rebuild(cpu_target.target_context, *saved)
        result = _loaded[name]
        address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
        return Routine(address, result.entry_point, result)


def _compile(function: Callable[..., int], name: str, options: dict[str, bool]) -> CompileResult:
    arguments = (numba.int64,) * len(inspect.signature(function).parameters)
    # Symbols come from this name, and code from different processes must never share one.
    qualified, function.__qualname__ = function.__qualname__, name
    try:
        return numba.njit(numba.int64(*arguments), **options, **_OPTIONS)(function).overloads[arguments]
    finally:
        function.__qualname__ = qualified
