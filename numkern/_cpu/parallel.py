"""The only place that decides between serial and threaded, and the only parallel region.

A *task routine* `(job, arrays, start, stop)` does the pieces `start` to `stop` of a job and returns 0,
or 1 if it ran out of memory. What a piece computes never depends on who runs it, so results do not
depend on the number of threads. Under bounds checks all pieces run on the calling thread.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numba

from .._work import Launcher
from .compiler import Routine, routine
from .native import Table, invoke
from .simd.bounds import CHECKED
from .simd.tracing import traced
from .simd.values import INT64, Word, call_llvm
from .watch import watched

# Under this many bytes through an exp, a second thread saves less than waking it costs.
SERIAL_BYTES = 128 * 1024


# On a busy machine a region waits milliseconds for a thread that has no core. After such a stall, calls
# that are short even on one thread stay serial for a multiple of the time lost.
_SHORT_SECONDS, _STALL_SECONDS, _BACKING_OFF, _LONGEST_BACK_OFF = 5e-4, 2e-3, 20, 0.2
_busy_until = 0.0

# What a layout may depend on: unlike the number of threads, it is fixed for a machine.
CORES = os.cpu_count() or 1


def _forked_before_import() -> bool:
    """Whether this looks like a forked worker whose parent had already started Numba's threads."""
    started = getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)
    worker = multiprocessing.parent_process() is not None
    return started and worker and multiprocessing.get_start_method(allow_none=True) == "fork"


# Held while a region runs: the workqueue layer aborts if two Python threads enter one together.
_region = threading.Lock()


def _stay_serial() -> None:
    """GNU OpenMP cannot start a region in a forked child, so the child takes the lock for good."""
    _region.acquire(blocking=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stay_serial)
if _forked_before_import():
    _stay_serial()


@traced
def _thread_setting(anchor: Any) -> Any:
    """`numba.get_num_threads()`, which itself compiles to an address that cannot be cached."""
    return Word(anchor.builder, call_llvm(anchor.builder, "get_num_threads", INT64))


def _alone(task: int, job: int, arrays: int, pieces: int) -> int:
    status: int = invoke(task, (job, arrays, 0, pieces))
    return status


def _spread(task: int, job: int, arrays: int, pieces: int) -> int:
    workers = min(_thread_setting(pieces), pieces)
    failures = 0
    for worker in numba.prange(workers):
        start = numba.int64(worker) * pieces
        failures += invoke(task, (job, arrays, start // workers, (start + pieces) // workers))
    return failures


def most_threads(nbytes: int) -> int:
    """How many threads a job may get. `numba.set_num_threads` can lower this at any call."""
    return int(numba.config.NUMBA_NUM_THREADS) if nbytes >= SERIAL_BYTES else 1


def _launcher(
    serial: tuple[Routine, int], threaded: tuple[Routine, int] | None, job: Table, pieces: int, threads: int
) -> Launcher:
    """Each way is a routine `(first, job, arrays, pieces)` and its first argument."""

    def way(entry: Routine, first: int) -> Launcher:
        call, address = watched(entry, job) if CHECKED else entry.call, job.address

        def launch(arrays: tuple[Any, ...], alive: Table = job) -> None:
            if call(first, address, id(arrays), pieces):
                raise MemoryError("no memory for a kernel's work space")

        return launch

    if threaded is None:
        return way(*serial)
    on_one, on_several, quickest = way(*serial), way(*threaded), math.inf

    def launch(arrays: tuple[Any, ...]) -> None:
        global _busy_until
        nonlocal quickest
        start, short = perf_counter(), threads * quickest < _SHORT_SECONDS
        if (short and start < _busy_until) or not _region.acquire(False):
            return on_one(arrays)
        try:
            on_several(arrays)
        finally:
            _region.release()
        seconds = perf_counter() - start
        quickest = min(quickest, seconds)
        if short and seconds > _STALL_SECONDS:
            _busy_until = start + seconds + min(_BACKING_OFF * seconds, _LONGEST_BACK_OFF)

    return launch


def _spreader() -> Routine:
    return routine(_spread, from_python=True, parallel=True)


def launcher(task: int, job: Table, pieces: int, threads: int) -> Launcher:
    """A function that runs the routine at `task` on a tuple of arrays."""
    threaded = (_spreader(), task) if threads > 1 and pieces > 1 and not CHECKED else None
    return _launcher((routine(_alone, from_python=True), task), threaded, job, pieces, threads)


def conducted(conductor: Callable[..., int], job: Table, pieces: int, threads: int) -> Launcher:
    """Like `launcher`, for a job of several parallel steps.

    `conductor(spread, job, arrays, pieces)` runs on the calling thread, and starts each step by invoking
    `spread` with `(task, job, arrays, pieces)`.
    """
    entry = routine(conductor, from_python=True)
    threaded = (entry, _spreader().address) if threads > 1 and not CHECKED else None
    return _launcher((entry, routine(_alone, from_python=True).address), threaded, job, pieces, threads)
