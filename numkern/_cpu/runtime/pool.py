"""numkern's own threads. They run compiled code only, and hold no lock that Python could leak.

A job's pieces are cut into one *share* for each thread. A thread claims pieces from its own share first,
which keeps them in its cache from call to call, and then from the others'. The caller takes part, and
withdraws its invitation from any worker that has not started by the time the pieces run out. So a worker
with no core to run on costs nothing, and the process's other threads are never waited for.
"""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numba
from llvmlite import ir

from numkern._lanes.values import INT32, INT64, Word, call_llvm

from .compiler import inline
from .memory import CACHE_LINE
from .native import WORD, invoke, reader, record, words
from .tracing import traced

# The job in hand. One caller at a time has the pool, and any other runs its job alone.
_POOL = record("taken", "task", "job", "arrays", "pieces", "grain", "threads", "failures")
# Seat 0 is the caller's. `cursor` is the first piece of the seat's share that nobody has claimed.
_SEAT = record("state", "cursor", "alarm", "number", *(f"padding{k}" for k in range(CACHE_LINE // WORD + 4)))
_pool_at, _seat_at = reader(_POOL), reader(_SEAT)
_SEAT_BYTES, _CURSOR, _FAILURES = _SEAT.itemsize, WORD, 7 * WORD

_ABSENT, _ASLEEP, _IDLE, _INVITED, _WORKING = range(5)
# An idle worker offers its core this many times before it sleeps. That bridges the Python between calls.
_PATIENCE = 1000
_YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"

SEATS = int(numba.config.NUMBA_NUM_THREADS)
_BYTES = (1 + SEATS) * _SEAT_BYTES
_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
# Never freed, because a worker may still look at its seat while the interpreter exits.
_memory = _calloc(("PyMem_RawCalloc", ctypes.pythonapi))(1, _BYTES + _SEAT_BYTES)
POOL: int = _memory + -_memory % _SEAT_BYTES

if hasattr(os, "register_at_fork"):  # the child has none of the workers, and starts its own
    os.register_at_fork(after_in_child=lambda: ctypes.memset(POOL, 0, _BYTES))


def _cell(address: Word) -> ir.Value:
    return address.builder.inttoptr(address.llvm, INT64.as_pointer())


@traced
def _read(address: Any) -> Any:
    return Word(address.builder, address.builder.load_atomic(_cell(address), "acquire", WORD))


@traced
def _add(address: Any, amount: Any) -> Any:
    """Atomically. Returns the word as it was, as the next two do."""
    return Word(address.builder, address.builder.atomic_rmw("add", _cell(address), amount.llvm, "acq_rel"))


@traced
def _swap(address: Any, new: Any) -> Any:
    return Word(address.builder, address.builder.atomic_rmw("xchg", _cell(address), new.llvm, "acq_rel"))


@traced
def _swap_if(address: Any, expected: Any, new: Any) -> Any:
    pair = address.builder.cmpxchg(_cell(address), expected.llvm, new.llvm, "acq_rel", "acquire")
    return Word(address.builder, address.builder.extract_value(pair, 0))


@traced
def _offer_core(anchor: Any) -> None:
    call_llvm(anchor.builder, _YIELD, INT32)


# CPython's own threads and locks need no interpreter, and are the same on every system.


@traced
def _new_alarm(anchor: Any) -> Any:
    return Word(anchor.builder, call_llvm(anchor.builder, "PyThread_allocate_lock", INT64))


@traced
def _wait_for(alarm: Any) -> None:
    call_llvm(alarm.builder, "PyThread_acquire_lock", INT32, alarm.llvm, INT32(1))


@traced
def _ring(alarm: Any) -> None:
    call_llvm(alarm.builder, "PyThread_release_lock", ir.VoidType(), alarm.llvm)


@traced
def _start_thread(function: Any, argument: Any) -> Any:
    """-1 if the system has no thread to give."""
    builder = function.builder
    identity = ir.IntType(8 * ctypes.sizeof(ctypes.c_ulong))
    started = call_llvm(builder, "PyThread_start_new_thread", identity, function.llvm, argument.llvm)
    return Word(builder, builder.sext(started, INT64))


@inline
def _seat(pool: int, number: int) -> int:
    return pool + (1 + number) * _SEAT_BYTES


@inline
def _take_pieces(address: int, own: int) -> None:
    pool = _pool_at(address, 0)
    for k in range(pool.threads):
        share = (own + k) % pool.threads
        cursor, end = _seat(address, share) + _CURSOR, (share + 1) * pool.pieces // pool.threads
        start = _add(cursor, pool.grain)
        while start < end:
            if invoke(pool.task, (pool.job, pool.arrays, start, min(start + pool.grain, end))):
                _add(address + _FAILURES, 1)
            start = _add(cursor, pool.grain)


def serve(seat: int) -> int:
    """A worker's whole life."""
    number, idle = _seat_at(seat, 0).number, 0
    while number:
        if _read(seat) == _INVITED and _swap_if(seat, _INVITED, _WORKING) == _INVITED:
            _take_pieces(seat - _seat(0, number), number)
            _swap(seat, _IDLE)
            idle = 0
        elif idle < _PATIENCE:
            _offer_core(seat)
            idle += 1
        elif _swap_if(seat, _IDLE, _ASLEEP) == _IDLE:
            _wait_for(_seat_at(seat, 0).alarm)
            idle = 0
    return 0


@inline
def _invite(address: int, number: int, worker: int) -> None:
    seat, before = _seat_at(address, 0), _swap(address, _INVITED)
    if before == _ASLEEP:
        _ring(seat.alarm)
    elif before == _ABSENT:  # if this fails the seat stays empty, and the others take its share
        seat.number, seat.alarm = number, _new_alarm(address)
        if seat.alarm:
            _wait_for(seat.alarm)
            _start_thread(worker, address)


# How one launch may use the pool. `claims` is how many times a thread comes back for more of its share.
CREW = record("pool", "worker", "claims")
_crew_at = reader(CREW)


def spread(crew_address: int, threads: int, task: int, job: int, arrays: int, pieces: int) -> int:
    """Run the task on up to `threads` threads. Returns how many of its calls failed."""
    threads, crew = min(threads, pieces), _crew_at(crew_address, 0)
    if threads < 2 or _swap(crew.pool, 1):
        status: int = invoke(task, (job, arrays, 0, pieces))
        return status
    pool = _pool_at(crew.pool, 0)
    pool.task, pool.job, pool.arrays, pool.pieces, pool.threads = task, job, arrays, pieces, threads
    pool.grain, pool.failures = (pieces - 1) // (threads * crew.claims) + 1, 0
    for number in range(threads):
        words(_seat(crew.pool, number) + _CURSOR)[0] = number * pieces // threads
    for number in range(1, threads):
        _invite(_seat(crew.pool, number), number, crew.worker)
    _take_pieces(crew.pool, 0)
    for number in range(1, threads):
        while _swap_if(_seat(crew.pool, number), _INVITED, _IDLE) == _WORKING:
            _offer_core(threads)
    failures: int = pool.failures
    _swap(crew.pool, 0)
    return failures
