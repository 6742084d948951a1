"""The only place that decides between serial and threaded, and the only parallel region.

A *task routine* `(job, arrays, start, stop)` does the pieces `start` to `stop` of a job and returns 0,
or 1 if it ran out of memory. What a piece computes never depends on who runs it, so results do not
depend on the number of threads.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numba

from .._work import Launcher
from .compiler import routine
from .native import Table, invoke
from .simd.tracing import traced
from .simd.values import INT64, Word, call_llvm

# Under this many bytes through an exp, a second thread saves less than waking it costs.
SERIAL_BYTES = 96 * 1024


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


def spread_address() -> int:
    """The routine `(task, job, arrays, pieces)` that runs a task on threads, for a `conductor` to call."""
    return routine(_spread, from_python=True, parallel=True).address


def launcher(task: int, job: Table, pieces: int, threads: int, conductor: int | None = None) -> Launcher:
    """A function that runs `task` on a tuple of arrays.

    Given threads, `conductor` runs in place of `task`, on the calling thread, and spreads its own steps.
    """
    alone: Callable[..., int] = routine(_alone, from_python=True).call

    def serial(arrays: tuple[Any, ...]) -> None:
        if alone(task, job.address, id(arrays), pieces):
            raise MemoryError("no memory for a kernel's work space")

    if threads == 1 or (pieces == 1 and conductor is None):
        return serial
    enter = routine(_spread, from_python=True, parallel=True).call if conductor is None else alone

    def threaded(arrays: tuple[Any, ...]) -> None:
        if not _region.acquire(False):
            return serial(arrays)
        try:
            if enter(conductor or task, job.address, id(arrays), pieces):
                raise MemoryError("no memory for a kernel's work space")
        finally:
            _region.release()

    return threaded
