"""The only place that decides between serial and threaded.

A *task routine* `(job, arrays, start, stop)` does the pieces `start` to `stop` of a job and returns 0,
or 1 if it ran out of memory. What a piece computes never depends on who runs it, so results do not
depend on the number of threads. Under bounds checks all pieces run on the calling thread.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from numkern._ir.slices import Launcher
from numkern._runtime.numba_internals import Code

from . import pool
from .bounds_check import with_bounds_checks
from .checked_access import CHECKED
from .compiler import routine
from .native import Table, invoke
from .thread_limit import allowed_threads

# Work is counted in bytes through an exp. Under this much, a second thread saves less than it costs.
SERIAL_BYTES = 128 * 1024
_CLAIM_BYTES, _MOST_CLAIMS = 64 * 1024, 32
_NO_MEMORY = "no memory for a kernel's work space"

# What a layout may depend on: unlike the number of threads, it is fixed for a machine.
CORES = os.cpu_count() or 1


def _alone(crew: int, threads: int, task: int, job: int, arrays: int, pieces: int) -> int:
    """Stands in for `pool.spread`, which a small call need not compile."""
    status: int = invoke(task, (job, arrays, 0, pieces))
    return status


def most_threads(nbytes: int) -> int:
    """How many threads a job may get. `allowed_threads` can lower this at any call."""
    return 1 if CHECKED else max(1, min(pool.SEATS, 2 * nbytes // SERIAL_BYTES))


def _crew(nbytes: int, threads: int) -> tuple[Code, Table]:
    """The routine that spreads a task, and its first argument."""
    if threads == 1:
        return routine(_alone, from_python=True), Table([[0]])
    claims = max(1, min(nbytes // (threads * _CLAIM_BYTES), _MOST_CLAIMS))
    return routine(pool.spread, from_python=True), Table([[pool.POOL, routine(pool.serve).address, claims]])


def _launcher(entry: Code, crew: Table, threads: int, first: int, job: Table, pieces: int) -> Launcher:
    call = with_bounds_checks(entry, job) if CHECKED else entry.call
    crew_address, job_address = crew.address, job.address

    def alone(arrays: tuple[Any, ...], alive: tuple[Table, Table] = (crew, job)) -> None:
        if call(crew_address, 1, first, job_address, id(arrays), pieces):
            raise MemoryError(_NO_MEMORY)

    def together(arrays: tuple[Any, ...], alive: tuple[Table, Table] = (crew, job)) -> None:
        if call(crew_address, min(threads, allowed_threads()), first, job_address, id(arrays), pieces):
            raise MemoryError(_NO_MEMORY)

    return together if threads > 1 else alone


def launcher(task: int, job: Table, pieces: int, nbytes: int) -> Launcher:
    """A function that runs the routine at `task` on a tuple of arrays. `nbytes` measures the work."""
    threads = most_threads(nbytes) if pieces > 1 else 1
    return _launcher(*_crew(nbytes, threads), threads, task, job, pieces)


def multi_phase(phases: Callable[..., int], job: Table, pieces: int, nbytes: int) -> Launcher:
    """Like `launcher`, for a job of several parallel phases.

    `phases(crew, threads, spread, job, arrays, pieces)` runs on the calling thread, and starts each phase
    by invoking `spread` with `(crew, threads, task, job, arrays, pieces)`.
    """
    threads = most_threads(nbytes)
    spread, crew = _crew(nbytes, threads)
    return _launcher(routine(phases, from_python=True), crew, threads, spread.address, job, pieces)
