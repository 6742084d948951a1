"""Compilation on first use. A *routine* is machine code that takes and returns 64-bit integers.

Routines are traced: their Python runs once and leaves LLVM instructions behind, which go straight to Numba's
back end. Its front end would take a second to start, and as long again to infer a driver's types.
"""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import ir
from numba.core import event

from numkern._lanes.values import INT64, Word
from numkern._runtime import numba_internals
from numkern._runtime.cache import Cache
from numkern._runtime.first_use import undisturbed
from numkern._runtime.float_mode import default_mode
from numkern._runtime.keys import digest
from numkern._runtime.numba_internals import Code, code_in

from .checked_access import CHECKED
from .interrupts import TaskBuilder

CACHE = Cache("_cpu", (numba_internals.processor, CHECKED))
_log = logging.getLogger("numkern")


_loaded: dict[str, Code] = {}


def _load_or_compile(name: str, compile_: Callable[[], Code]) -> Code:
    with undisturbed():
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
