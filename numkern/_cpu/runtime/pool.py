"""numkern's own threads. They run compiled code only, and hold no lock that Python could leak.

A job's pieces are cut into one *share* for each thread. A thread claims pieces from its own share first,
which keeps them in its cache from call to call, and then from the others'. The caller takes part, and
withdraws its invitation from any worker that has not started by the time the pieces run out. So a worker
with no core to run on costs nothing, and the process's other threads are never waited for.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any, NamedTuple

import numba
from llvmlite import ir

from numkern._lanes.statements import Variable, repeat_while, rolled, when
from numkern._lanes.values import INT32, INT64, Word, branch, call_llvm
from numkern._runtime.float_mode import enter_default_mode

from .interrupts import THREAD_IDENTITY, should_stop
from .memory import CACHE_LINE
from .native import WORD, Words, invoke, read_fields, write_fields


class Team(NamedTuple):
    """How one launch may use the pool."""

    pool: Any
    worker: Any  # the routine `serve`
    claims: Any  # how many times a thread comes back for more of its share


class _Order(NamedTuple):
    """The job that the pool is working on."""

    task: Any
    job: Any
    arrays: Any
    pieces: Any
    grain: Any  # how many pieces are claimed at once
    threads: Any


# Offsets in the pool. One caller at a time has taken it, and any other runs its job alone.
_TAKEN, _FAILURES, _ORDER = range(0, 3 * WORD, WORD)
# Each thread has a mailbox, which starts with its state and goes on with these. Number 0 is the caller's. The
# cursor is the first piece of the thread's share that nobody has claimed. The alarm is the lock it sleeps on.
_CURSOR, _ALARM, _NUMBER = range(WORD, 4 * WORD, WORD)
_MAILBOX_BYTES = 2 * CACHE_LINE

_ABSENT, _ASLEEP, _IDLE, _INVITED, _WORKING = range(5)
# An idle worker stays awake for this long, so that it is ready again after the Python between two calls.
_YIELDS_BEFORE_SLEEP = 1000
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"

MOST_THREADS = int(numba.config.NUMBA_NUM_THREADS)
_BYTES = (1 + MOST_THREADS) * _MAILBOX_BYTES
_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
# Never freed, because a worker may still look at its mailbox while the interpreter exits.
_memory = _calloc(("PyMem_RawCalloc", ctypes.pythonapi))(1, _BYTES + _MAILBOX_BYTES)
POOL: int = _memory + -_memory % _MAILBOX_BYTES

if hasattr(os, "register_at_fork"):  # the child has none of the workers, and starts its own
    os.register_at_fork(after_in_child=lambda: ctypes.memset(POOL, 0, _BYTES))


def _cell(address: Word) -> ir.Value:
    return address.builder.inttoptr(address.llvm, INT64.as_pointer())


def _read(address: Word) -> Word:
    return Word(address.builder, address.builder.load_atomic(_cell(address), "acquire", WORD))


def _write(address: Word, value: Word | int) -> None:
    """Not atomically: a later swap publishes it."""
    Words(address)[0] = value


def _add(address: Word, amount: Word | int) -> Word:
    """Atomically. Returns the word as it was, as the next two do."""
    builder = address.builder
    return Word(builder, builder.atomic_rmw("add", _cell(address), address.like(amount).llvm, "acq_rel"))


def _swap(address: Word, new: int) -> Word:
    return Word(address.builder, address.builder.atomic_rmw("xchg", _cell(address), INT64(new), "acq_rel"))


def _swap_if(address: Word, expected: int, new: int) -> Word:
    pair = address.builder.cmpxchg(_cell(address), INT64(expected), INT64(new), "acq_rel", "acquire")
    return Word(address.builder, address.builder.extract_value(pair, 0))


def _offer_core(builder: ir.IRBuilder) -> None:
    call_llvm(builder, _YIELD, INT32)


# CPython's own threads and locks need no interpreter, and are the same on every system.


def _new_alarm(builder: ir.IRBuilder) -> Word:
    return Word(builder, call_llvm(builder, "PyThread_allocate_lock", INT64))


def _wait_for(alarm: Word) -> None:
    call_llvm(alarm.builder, "PyThread_acquire_lock", INT32, alarm.llvm, INT32(1))


def _ring(alarm: Word) -> None:
    call_llvm(alarm.builder, "PyThread_release_lock", ir.VoidType(), alarm.llvm)


def _start_thread(function: Word, argument: Word) -> None:
    call_llvm(function.builder, "PyThread_start_new_thread", THREAD_IDENTITY, function.llvm, argument.llvm)


def _mailbox(pool: Word, number: Word) -> Word:
    return pool + (1 + number) * _MAILBOX_BYTES


def _share_start(order: _Order, share: Word) -> Word:
    return divmod(share * order.pieces, order.threads)[0]


def _take_pieces(pool: Word, own: Word) -> None:
    order = read_fields(_Order, pool + _ORDER)

    def take_from(share: Word) -> None:
        cursor, end = _mailbox(pool, share) + _CURSOR, _share_start(order, share + 1)
        start = Variable(_add(cursor, order.grain))
        for _ in repeat_while(pool.builder, lambda: start.value < end):
            stop = (start.value + order.grain).minimum(end)
            with when(invoke(order.task, (order.job, order.arrays, start.value, stop)) > 0):
                _add(pool + _FAILURES, 1)
            start.value = branch(should_stop(order.arrays), lambda: end, lambda: _add(cursor, order.grain))

    for k in rolled(order.threads):
        take_from(divmod(own + k, order.threads)[1])


def serve(mailbox: Word) -> None:
    """A worker's whole life."""
    enter_default_mode(mailbox.builder)
    number, idle = _read(mailbox + _NUMBER), Variable(mailbox.like(0))

    def work() -> None:
        with when(_swap_if(mailbox, _INVITED, _WORKING).equals(_INVITED)):
            _take_pieces(mailbox - _mailbox(mailbox.like(0), number), number)
            _swap(mailbox, _IDLE)
            idle.value = mailbox.like(0)

    def wait() -> None:
        _offer_core(mailbox.builder)
        idle.value += 1

    def sleep() -> None:
        with when(_swap_if(mailbox, _IDLE, _ASLEEP).equals(_IDLE)):
            _wait_for(_read(mailbox + _ALARM))
            idle.value = mailbox.like(0)

    for _ in repeat_while(mailbox.builder, lambda: number > 0):
        branch(
            _read(mailbox).equals(_INVITED),
            work,
            lambda: branch(idle.value < _YIELDS_BEFORE_SLEEP, wait, sleep),
        )


def _invite(mailbox: Word, number: Word, worker: Word) -> None:
    before = _swap(mailbox, _INVITED)
    with when(before.equals(_ASLEEP)):
        _ring(_read(mailbox + _ALARM))
    with when(before.equals(_ABSENT)):  # if no thread can be started, the others take its share
        _write(mailbox + _NUMBER, number)
        _write(mailbox + _ALARM, alarm := _new_alarm(mailbox.builder))
        with when(~alarm.equals(0)):
            _wait_for(alarm)
            _start_thread(worker, mailbox)


def _withdraw(mailbox: Word, arrays: Word) -> None:
    """Take an invitation back, or wait for the worker that took it up."""
    for _ in repeat_while(mailbox.builder, lambda: _swap_if(mailbox, _INVITED, _IDLE).equals(_WORKING)):
        _offer_core(mailbox.builder)
        should_stop(arrays)  # only the caller can notice Ctrl-C for the worker


def spread(team_address: Word, threads: Word, task: Word, job: Word, arrays: Word, pieces: Word) -> Word:
    """Run the task on up to `threads` threads. Returns how many of its calls failed."""
    threads, (pool, worker, claims) = threads.minimum(pieces), read_fields(Team, team_address)

    def together() -> Word:
        order = _Order(task, job, arrays, pieces, divmod(pieces - 1, threads * claims)[0] + 1, threads)
        write_fields(pool + _ORDER, order)
        _write(pool + _FAILURES, 0)
        for number in rolled(threads):
            _write(_mailbox(pool, number) + _CURSOR, _share_start(order, number))
        for k in rolled(threads - 1):
            _invite(_mailbox(pool, k + 1), k + 1, worker)
        _take_pieces(pool, pool.like(0))
        for k in rolled(threads - 1):
            _withdraw(_mailbox(pool, k + 1), arrays)
        failures = _read(pool + _FAILURES)
        _swap(pool + _TAKEN, 0)
        return failures

    taken = branch(threads > 1, lambda: _swap(pool + _TAKEN, 1), lambda: pool.like(1))
    return branch(taken.equals(0), together, lambda: invoke(task, (job, arrays, 0, pieces)))
