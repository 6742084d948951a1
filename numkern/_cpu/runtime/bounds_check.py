"""Run a call under bounds checks: it may touch only its arrays, tables, work space and stack.

An array counts from its lowest byte to its highest, and is written only if its flags allow that.
`checked_access.py` puts the questions into the code, and this answers them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from numkern._ir.placeholders import OpenLauncher
from numkern._lanes import Mask
from numkern._lanes.statements import rolled, when
from numkern._lanes.values import INT64, Word
from numkern._runtime.numba_internals import compiler_lock

from .checked_access import ALLOCATE, READ, RELEASE, WRITE, current_checker
from .compiler import traced_routine
from .entry import Launch, entry, run
from .memory import on_stack
from .native import WORD, Table, read_fields, write_fields

_WORK_SPACES = 16  # the most that a call may hold at once
_STACK_BYTES = 256 * 1024  # more than a call uses, and less than a thread has


class _Checker(NamedTuple):
    answer: Any  # the routine
    regions: Any
    region_count: Any
    stack_top: Any = 0
    # The first access that was refused.
    action: Any = 0
    address: Any = 0
    size: Any = 0


class _Region(NamedTuple):
    """Memory that the call may touch. One that starts at 0 is free for a work space."""

    low: Any = 0
    high: Any = 0
    writable: Any = 0


class OutOfBoundsError(RuntimeError):
    """A fault in numkern, and never in its arguments."""


def _set_checker(address: Word) -> None:
    address.builder.store(address.llvm, current_checker(address.builder.module))


def _answer(checker_address: Word, action: Word, address: Word, size: Word) -> Word:
    """1 if an access may go ahead. The first that may not is noted."""
    checker, stack = read_fields(_Checker, checker_address), on_stack(address.builder, INT64)

    def allow_if(condition: Mask, change: Callable[[], None] = lambda: None) -> None:
        with when(condition):
            change()
            address.builder.ret(INT64(1))

    def lies_between(low: Word, high: Word) -> Mask:
        return ~(address < low) & ~(address + size > high)

    depth = checker.stack_top - stack
    allow_if(~((depth > 0) & (depth < _STACK_BYTES)))  # another thread, in a user's own @njit code
    for k in rolled(checker.region_count):
        region = read_fields(_Region, checker.regions, k)
        replace = partial(write_fields, checker.regions + k * len(region) * WORD)
        allow_if(
            action.equals(ALLOCATE) & region.low.equals(0), partial(replace, (address, address + size, 1))
        )
        allow_if(action.equals(RELEASE) & region.low.equals(address), partial(replace, _Region()))
        permitted = action.equals(READ) | (action.equals(WRITE) & (region.writable > 0))
        allow_if(permitted & lies_between(region.low, region.high))
    allow_if((size < 1) | lies_between(stack, checker.stack_top))
    with when(checker.size.equals(0)):
        write_fields(checker_address, checker._replace(action=action, address=address, size=size))
    return address.like(0)


def _run(checker: Word, threads: Word, task: Word, launch: Word, arrays: Word, pieces: Word) -> Word:
    """The routine of a `Launch` whose team is the checker, and whose job is the launch to check."""
    write_fields(checker, read_fields(_Checker, checker)._replace(stack_top=on_stack(checker.builder, INT64)))
    _set_checker(checker)
    status = run(read_fields(Launch, launch), arrays)
    _set_checker(checker.like(0))
    return status


def _describe(action: int, address: int, size: int, spans: list[tuple[int, int, bool]]) -> str:
    number = min(range(len(spans)), key=lambda k: max(spans[k][0] - address, address - spans[k][1] + 1))
    low, high, writable = spans[number]
    return (
        f"a kernel tried to {'read' if action == READ else 'write'} {size} bytes at offset {address - low} "
        f"of its {'' if writable else 'read-only '}array {number}, which spans {high - low} bytes"
    )


def with_bounds_checks(launch: Launch) -> OpenLauncher:
    """Stands in for `entry`, with a launch that starts no thread."""
    checking, answer, tables = traced_routine(_run).address, traced_routine(_answer).address, Table([launch])
    others = [(*span, False) for span in tables.spans()] + [_Region()] * _WORK_SPACES

    def call(*arguments: Any) -> None:
        arrays = arguments[-1]
        spans = [(*np.lib.array_utils.byte_bounds(array), array.flags.writeable) for array in arrays]
        regions = np.array(spans + others, np.int64)
        checker = np.array(_Checker(answer, regions.ctypes.data, len(regions)), np.int64)
        checked = entry(Launch(checking, checker.ctypes.data, 1, 0, tables, 0))
        with compiler_lock:  # there is one checker at a time, and this lock is safe across a fork
            checked(*arguments)
        if (noted := _Checker(*checker.tolist())).size:
            raise OutOfBoundsError(_describe(noted.action, noted.address, noted.size, spans))

    return call
