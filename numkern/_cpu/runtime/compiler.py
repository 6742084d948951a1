"""Compilation on first use. A *routine* is machine code that takes and returns 64-bit integers.

Nearly all routines are traced: their Python runs once and leaves LLVM instructions behind, which go straight
to Numba's back end. Its front end takes a second to start and as long again to type a driver, so it is kept
for the few routines that are much clearer as ordinary Python.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import event

from numkern._lanes.values import INT64, Word
from numkern._runtime import numba_internals
from numkern._runtime.cache import Cache
from numkern._runtime.first_use import undisturbed
from numkern._runtime.float_mode import default_mode
from numkern._runtime.keys import digest
from numkern._runtime.numba_internals import Code, code_in, lean_options

from .checked_access import CHECKED
from .interrupts import TaskBuilder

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


def _load_or_compile(name: str, compile_: Callable[[], Code]) -> Code:
    with _jit_enabled():
        if name in _loaded:
            return _loaded[name]
        cached = numba_internals.can_save_code()
        if cached and (saved := CACHE.load(name)):
            code = numba_internals.from_bytes(saved)
        else:
            with default_mode():
                start, code = time.perf_counter(), compile_()
            _log.info("compiled %s for the CPU in %.2f s", name, time.perf_counter() - start)
            if cached and (body := numba_internals.to_bytes(code)):
                CACHE.save(name, body)
        _loaded[name] = code
        return code


def _signature(function: Callable[..., Any]) -> Any:
    return numba.int64(*[numba.int64] * len(inspect.signature(function).parameters))


@functools.cache
def routine(function: Callable[..., int], *variant: object) -> Code:
    """A routine in ordinary Python, for Numba to type. `variant` must name all that it closes over."""
    name = f"{function.__name__.strip('_')}_{digest(function.__module__, function.__qualname__, variant)}"

    def compile_() -> Code:
        signature, options = _signature(function), lean_options(no_cpython_wrapper=True, _nrt=False)
        # Symbols come from this name, and code from different processes must never share one.
        qualified, function.__qualname__ = function.__qualname__, name
        try:
            compiled = numba.njit(signature, **options, **_OPTIONS)(function).overloads[signature.args]
        finally:
            function.__qualname__ = qualified
        return code_in(*numba_internals.library_of(compiled))

    return _load_or_compile(name, compile_)


def _trace(emit: Callable[..., Word | None], name: str, builder_type: type[ir.IRBuilder]) -> Code:
    signature = _signature(emit)

    def fill(module: ir.Module) -> None:
        function = ir.Function(module, ir.FunctionType(INT64, [INT64] * len(signature.args)), name)
        builder = builder_type(function.append_basic_block())
        status = emit(*(Word(builder, argument) for argument in function.args))
        builder.ret(INT64(0) if status is None else status.llvm)

    # Tools that watch Numba compile hear of this too, in the form that it documents.
    details = {
        "dispatcher": SimpleNamespace(py_func=emit),
        "args": signature.args,
        "return_type": numba.int64,
    }
    with event.trigger_event("numba:compile", data=details):
        return code_in(numba_internals.library_from(name, fill), name)


_traced: dict[tuple[object, ...], Code] = {}


def _routine(
    builder_type: type[ir.IRBuilder], emit: Callable[..., Word | None], label: str, variant: object
) -> Code:
    key = emit.__module__, emit.__qualname__, label, variant
    if (code := _traced.get(key)) is None:
        words = [part.strip("_") for part in (label or emit.__name__).split(".")[-2:] if part.isidentifier()]
        name = "_".join([*words, digest(key)])
        code = _traced[key] = _load_or_compile(name, lambda: _trace(emit, name, builder_type))
    return code


def traced_routine(emit: Callable[..., Word | None], label: str = "", *variant: object) -> Code:
    """A routine whose body `emit` writes in the manner of `_lanes`. It returns 0 unless `emit` gives a word.

    `variant` must hold all that `emit` closes over: a kernel or a formula itself, and not just its name.
    `label` is for profilers and the cache's files.
    """
    return _routine(ir.IRBuilder, emit, label, variant)


def traced_task(emit: Callable[[Word, Word, Word, Word], None], label: str = "", *variant: object) -> int:
    """The address of a `traced_routine` that is a task for `parallel.launcher`, and that Ctrl-C can stop."""
    return _routine(TaskBuilder, emit, label, variant).address
