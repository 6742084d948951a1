"""Run a call under bounds checks: it may touch only its arrays, tables, work space and stack.

An array counts from its lowest byte to its highest, and is written only if its flags allow that.
`checked_access.py` puts the questions into the code, and this answers them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numkern._ir.blanks import OpenLauncher
from numkern._lanes.values import INT64, Word
from numkern._runtime.numba_internals import alloca_once, compiler_lock

from .checked_access import ALLOCATE, READ, RELEASE, current_checker
from .compiler import routine, traced_routine
from .entry import Launch, entry, run
from .native import Table, Words, read_fields, reader, record
from .tracing import traced

_CHECKER = record("answer", "regions", "region_count", "stack_top", "action", "address", "size")
_REGION = record("low", "high", "writable")
_checker_at, _region_at = reader(_CHECKER), reader(_REGION)
_STACK_TOP = 3  # its place among the checker's fields
_WORK_SPACES = 16  # that a call may hold at once
_STACK_BYTES = 256 * 1024  # more than a call uses, and less than a thread has


class OutOfBoundsError(RuntimeError):
    """A fault in numkern, and never in its arguments."""


@traced
def _stack_address(anchor: Any) -> Any:
    return Word(anchor.builder, anchor.builder.ptrtoint(alloca_once(anchor.builder, INT64), INT64))


def _set_checker(address: Word) -> None:
    address.builder.store(address.llvm, current_checker(address.builder.module))


def _answer(checker_address: int, action: int, address: int, size: int) -> int:
    """Whether an access may go ahead. The first that may not is noted."""
    checker, stack = _checker_at(checker_address, 0), _stack_address(address)
    if not 0 < checker.stack_top - stack < _STACK_BYTES:  # another thread, in a user's own @njit code
        return 1
    for k in range(checker.region_count):
        region = _region_at(checker.regions, k)
        if action == ALLOCATE:
            if not region.low:
                region.low, region.high, region.writable = address, address + size, 1
                return 1
        elif action == RELEASE:
            if region.low == address:
                region.low = region.high = 0
                return 1
        elif region.low <= address <= region.high - size and (action == READ or region.writable):
            return 1
    if size <= 0 or stack <= address <= checker.stack_top - size:
        return 1
    if not checker.size:
        checker.action, checker.address, checker.size = action, address, size
    return 0


def _run(checker: Word, threads: Word, task: Word, launch: Word, arrays: Word, pieces: Word) -> Word:
    """The routine of a `Launch` whose crew is the checker, and whose job is the launch to check."""
    Words(checker)[_STACK_TOP] = _stack_address(checker)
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
    checking, answer, tables = traced_routine(_run).address, routine(_answer).address, Table([launch])
    others = [(*span, False) for span in tables.spans()] + [(0, 0, False)] * _WORK_SPACES

    def call(*arguments: Any) -> None:
        arrays = arguments[-1]
        spans = [(*np.lib.array_utils.byte_bounds(array), array.flags.writeable) for array in arrays]
        regions = np.array(spans + others, np.int64)
        checker = np.array([(answer, regions.ctypes.data, len(regions), 0, 0, 0, 0)], _CHECKER)
        checked = entry(Launch(checking, checker.ctypes.data, 1, 0, tables, 0))
        with compiler_lock:  # there is one checker at a time, and this lock is safe across a fork
            checked(*arguments)
        action, address, size = checker[["action", "address", "size"]].item()
        if size:
            raise OutOfBoundsError(_describe(action, address, size, spans))

    return call
