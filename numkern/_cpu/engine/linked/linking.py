"""Calls from a user's function to routines that are already machine code.

Numba would link a routine's instructions into each caller, and compile them again for a second or more. So
the caller only names the routine, and a caller that Numba caches keeps a copy of the machine code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numkern._cpu.runtime.compiler import CACHE, traced_routine
from numkern._lanes.values import INT64, Word
from numkern._runtime.numba_internals import (
    Code,
    can_save_code,
    declared_function,
    from_bytes,
    run_when_loaded,
    to_bytes,
)

_present: set[str] = set()  # the symbols that this process is known to have


def linked_routine(emit: Callable[..., Word | None], label: str = "", *variant: object) -> Code:
    """A `traced_routine` whose symbol is not that of the copy that another release left in a user's cache."""
    return traced_routine(emit, label, CACHE.stamp, *variant)


def _restore(symbol: str, saved: bytes) -> None:
    if symbol not in _present:
        from_bytes(saved)
        _present.add(symbol)


@functools.cache
def _restorer(code: Code) -> Callable[[], None] | None:
    saved = can_save_code() and (CACHE.load(code.symbol) or to_bytes(code))
    _present.add(code.symbol)
    return functools.partial(_restore, code.symbol, saved) if saved else None


def linked_address(context: Any, builder: ir.IRBuilder, wanted: Code, count: int = 3) -> Word:
    """The address of a `linked_routine` of `count` words, for the function that is being compiled."""
    restore = _restorer(wanted)
    if not (restore and run_when_loaded(context, restore)):
        context.add_linking_libs([wanted.library])
    signature = ir.FunctionType(INT64, [INT64] * count)
    return Word(builder, builder.ptrtoint(declared_function(builder.module, signature, wanted.symbol), INT64))
