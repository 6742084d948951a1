"""Let Ctrl-C stop a long call.

Python runs its signal handlers only on the main thread, and only when asked. So a task counts the turns of
its loops, and looks at the clock after every few thousand. Ten times a second the main thread then takes the
GIL and runs the handlers. If one raises, every thread gives up at its next look, and the call raises.
A small call ends before its first look.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from numkern._lanes.statements import Variable, when
from numkern._lanes.values import INT32, INT64, Mask, Word, call_llvm
from numkern._runtime.numba_internals import declared_function

from .memory import on_stack
from .native import WORD, Watcher, Words, release, write_fields

_TURNS_BETWEEN_LOOKS = 2**14
# A call of another routine counts as this many turns, since its own loops are not counted.
_TURNS_OF_A_CALL = 64
# In a loop of this many instructions, the test for whether to check for Ctrl-C costs nothing.
_LONG_BODY = 400
# Taking the GIL from a busy thread takes 5 ms, so checks must be much rarer than that.
_MILLISECONDS_BETWEEN_CHECKS = 100

_main_thread = ctypes.c_uint64(threading.main_thread().ident or 0)
MAIN_THREAD_ADDRESS = ctypes.addressof(_main_thread)
THREAD_IDENTITY = ir.IntType(8 * ctypes.sizeof(ctypes.c_ulong))

if hasattr(os, "register_at_fork"):  # the thread that forks is the child's main thread
    os.register_at_fork(after_in_child=lambda: setattr(_main_thread, "value", threading.get_ident()))


class _Header(NamedTuple):
    """The state of one call. It lies just before the table `arrays`, which every task is given."""

    main_thread: Any
    thread_state: Any  # CPython's, with which the caller takes the GIL back
    next_check: Any  # a time in milliseconds, or 0 before the first check
    interrupted: Any


HEADER_BYTES = len(_Header._fields) * WORD
_AT = _Header(*range(-len(_Header._fields), 0))  # each field's index, counted from `arrays`


def release_gil(arrays: Word, main_thread: Word) -> None:
    """Begin a call, by filling in its header."""
    state = Word(arrays.builder, call_llvm(arrays.builder, "PyEval_SaveThread", INT64))
    write_fields(arrays - HEADER_BYTES, _Header(main_thread, state, 0, 0))


def take_gil(arrays: Word) -> None:
    call_llvm(arrays.builder, "PyEval_RestoreThread", ir.VoidType(), Words(arrays)[_AT.thread_state].llvm)


def was_interrupted(arrays: Word) -> Mask:
    """If so, Python's exception has been set, and the results are unfinished."""
    builder, address = arrays.builder, arrays + _AT.interrupted * WORD
    flag = builder.load_atomic(builder.inttoptr(address.llvm, INT64.as_pointer()), "monotonic", WORD)
    return Word(builder, flag) > 0


def _milliseconds(builder: ir.IRBuilder) -> Word:
    if not hasattr(time, "CLOCK_MONOTONIC"):  # Windows
        return Word(builder, call_llvm(builder, "GetTickCount64", INT64))
    now = Words(on_stack(builder, ir.ArrayType(INT64, 2)))
    call_llvm(builder, "clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), now.address.llvm)
    return now[0] * 1000 + divmod(now[1], 10**6)[0]


def _check_signals_if_due(arrays: Word) -> None:
    builder, header = arrays.builder, Words(arrays)
    thread = Word(
        builder, builder.zext(call_llvm(builder, "PyThread_get_thread_ident", THREAD_IDENTITY), INT64)
    )
    with when(thread.equals(header[_AT.main_thread]) & ~was_interrupted(arrays)):
        now, due = _milliseconds(builder), header[_AT.next_check]
        with when((due > 0) & (now > due)):
            take_gil(arrays)
            raised = call_llvm(builder, "PyErr_CheckSignals", INT32)
            header[_AT.interrupted] = Word(builder, builder.zext(raised, INT64))
            call_llvm(builder, "PyEval_SaveThread", INT64)
        with when(now > due):
            header[_AT.next_check] = _milliseconds(builder) + _MILLISECONDS_BETWEEN_CHECKS


def should_stop(arrays: Word) -> Mask:
    """One look. It is a function of its own, so that the loops around it keep their registers."""
    function = declared_function(
        arrays.builder.module, ir.FunctionType(ir.IntType(1), [INT64]), "should_stop"
    )
    if function.is_declaration:
        function.linkage = "internal"
        for attribute in ("noinline", "cold", "nounwind"):
            function.attributes.add(attribute)
        builder = ir.IRBuilder(function.append_basic_block())
        _check_signals_if_due(own := Word(builder, function.args[0]))
        builder.ret(was_interrupted(own).llvm)
    return Mask(arrays.builder, arrays.builder.call(function, [arrays.llvm]))


def _instruction_count(function: ir.Function) -> int:
    return sum(len(block.instructions) for block in function.blocks)


class TaskBuilder(Watcher):
    """Writes a task `(job, arrays, start, stop)`, whose loops give up when the call is interrupted.

    A test of the count would slow the innermost loops down, so theirs is only added up, once for the whole
    loop. A loop tests it at each turn if it holds two more levels of loops, if it is in the task's two
    outermost levels and holds any, or if its body is long.
    """

    def __init__(self, block: ir.Block) -> None:
        super().__init__(block)
        self._arrays = Word(self, self.function.args[1])
        self._turns_left = Variable(self._arrays.like(_TURNS_BETWEEN_LOOKS))
        self._levels = 0  # of loops inside the body that is being written
        self._depth = 0  # of loops around it
        self._work_spaces: list[Word] = []

    def watch_loop(self, turns: Word | None) -> contextlib.AbstractContextManager[None]:
        if turns is not None:
            self._turns_left.value -= turns
        return self._body(turns)

    def watch_call(self) -> None:
        self._turns_left.value -= _TURNS_OF_A_CALL
        self._levels = max(self._levels, 2)

    def watch_allocation(self, address: Word) -> None:
        self._work_spaces.append(address)

    def watch_release(self, address: Word) -> None:
        self._work_spaces = [each for each in self._work_spaces if each is not address]

    @contextlib.contextmanager
    def _body(self, turns: Word | None) -> Iterator[None]:
        beside, self._levels, before = self._levels, 0, _instruction_count(self.function)
        self._depth += 1
        yield
        self._depth -= 1
        is_outer = self._levels >= 2 or (self._levels == 1 and self._depth < 2)
        is_long = _instruction_count(self.function) - before > _LONG_BODY
        # A loop of constant length may be unrolled, with its arrays in registers. A test would prevent that.
        constant = turns is not None and isinstance(turns.llvm, ir.Constant)
        tested = (is_outer or is_long) and not constant
        if tested or turns is None:
            self._turns_left.value -= 1
        if tested:
            self._look_if_due()
        self._levels = max(beside, self._levels + (not constant))

    def _look_if_due(self) -> None:
        with when(self._turns_left.value < 0, likely=False):
            self._turns_left.value = self._arrays.like(_TURNS_BETWEEN_LOOKS)
            with when(should_stop(self._arrays), likely=False):
                for address in (held := self._work_spaces):
                    release(address)
                self._work_spaces = held
                self.ret(INT64(1))
