"""Launch a task on one thread or on several. Nothing else makes that choice.

A *task routine* `(job, arrays, start, stop)` does the pieces `start` to `stop` of a job and returns 0,
or 1 if it ran out of memory or was interrupted. What a piece computes never depends on who runs it, so
results do not depend on the number of threads. Under bounds checks all pieces run on the calling thread.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from numkern._ir.placeholders import OpenLauncher, Placeholder
from numkern._ir.slices import Launcher
from numkern._lanes.values import Word

from . import pool
from .bounds_check import with_bounds_checks
from .checked_access import CHECKED
from .compiler import traced_routine
from .entry import Launch, entry
from .native import Table, invoke
from .thread_limit import allowed_threads

# Work is counted in bytes through an exp. Under this much, a second thread saves less than it costs.
SERIAL_BYTES = 128 * 1024
_CLAIM_BYTES, _MOST_CLAIMS = 64 * 1024, 32

# What a layout may depend on: unlike the number of threads, it is fixed for a machine.
CORES = os.cpu_count() or 1


def _alone(team: Word, threads: Word, task: Word, job: Word, arrays: Word, pieces: Word) -> Word:
    """Stands in for `pool.spread`, which a call on one thread need not compile."""
    return invoke(task, (job, arrays, 0, pieces))


def most_threads(nbytes: int) -> int:
    """How many threads a job may get. `allowed_threads` can lower this at any call."""
    return 1 if CHECKED else max(1, min(pool.MOST_THREADS, 2 * nbytes // SERIAL_BYTES))


def _team(nbytes: int, threads: int) -> Table:
    claims = max(1, min(nbytes // (threads * _CLAIM_BYTES), _MOST_CLAIMS))
    return Table([pool.Team(pool.POOL, traced_routine(pool.serve).address, claims)])


def _launcher(launch: Launch) -> OpenLauncher:
    most = launch.threads
    if most == 1:
        return with_bounds_checks(launch) if CHECKED else entry(launch)
    enter = entry(launch._replace(threads=Placeholder(most, 0)))
    return lambda arrays: enter(min(most, allowed_threads()), arrays)


def launcher(task: int, job: Table, pieces: int, nbytes: int) -> OpenLauncher:
    """A function that runs the routine at `task` on a tuple of arrays. `nbytes` measures the work.

    A job with placeholders stays on one thread.
    """
    threads = most_threads(nbytes) if pieces > 1 and not job.has_placeholders else 1
    spread, team = (traced_routine(pool.spread).address, _team(nbytes, threads)) if threads > 1 else (0, 0)
    return _launcher(Launch(spread, team, threads, task, job, pieces))


def multi_phase(phases: Callable[..., Word], job: Table, pieces: int, nbytes: int) -> Launcher:
    """Like `launcher`, for a job of several parallel phases.

    The traced `phases(team, threads, spread, job, arrays, pieces)` runs on the calling thread, and starts
    each phase by invoking `spread` with `(team, threads, task, job, arrays, pieces)`.
    """
    threads = most_threads(nbytes)
    spread, team = (pool.spread, _team(nbytes, threads)) if threads > 1 else (_alone, 0)
    routine, task = traced_routine(phases).address, traced_routine(spread).address
    return _launcher(Launch(routine, team, threads, task, job, pieces))
