"""`python -m numkern report`: check and race a GPU's kernels when time on it is short.

Most of that time would go to compiling. So each op and dtype has a process of its own, which also confines
a crash. A round of processes compiles and compares side by side; then each is timed while the rest wait.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._dispatch.cuda import adapter
from . import run
from .cases import CASES, starting_with
from .info import info
from .places import gpus, survey

_ARRAYS_IN_A_JOB = 20  # a generous count of the arrays of the timed size that one process holds


class _OpRequest(NamedTuple):
    op: str
    dtype: np.dtype


class _Outcome(NamedTuple):
    text: str
    passed: bool


def _work(job: _OpRequest, bandwidth: float, parent: Any) -> None:
    """Send the outcome without speeds, wait for a turn alone on the GPU, and send it with them."""
    try:
        case, place = CASES[job.op], gpus()[0]
        errors = run.errors(case, place, job.dtype)

        def outcome(speeds: dict[str, str]) -> _Outcome:
            rows = (run.row(case, job.dtype, name, errors[name], speeds.get(name, "")) for name in errors)
            return _Outcome("\n".join(rows), max(errors.values()) <= run.TOLERANCE)

        races = run.races(case, place, job.dtype) if case.timed and outcome({}).passed else {}
        adapter().synchronize(0)
        parent.send(outcome({}))
        parent.recv()
        parent.send(outcome({name: run.shares(race, place, bandwidth) for name, race in races.items()}))
    except Exception:
        parent.send(_failure(job, f"FAILED\n{traceback.format_exc()}"))


def _failure(job: _OpRequest, reason: str) -> _Outcome:
    return _Outcome(f"{job.op:28}{job.dtype.name:9}{reason}", passed=False)


class _CheckingProcess:
    def __init__(self, job: _OpRequest, bandwidth: float) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._job, (self._pipe, far_end) = job, context.Pipe()
        self._process = context.Process(target=_work, args=(job, bandwidth, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def outcome(self, deadline: float) -> _Outcome:
        try:
            if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return _failure(self._job, "UNFINISHED at the time limit")
            outcome: _Outcome = self._pipe.recv()
        except (EOFError, OSError):
            return _failure(self._job, "FAILED: its process died")
        return outcome

    def timed_outcome(self, deadline: float) -> _Outcome:
        with contextlib.suppress(OSError):  # if it has died, the answer says so
            self._pipe.send("go")
        return self.outcome(deadline)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _round(jobs: list[_OpRequest], bandwidth: float, deadline: float) -> Iterator[_Outcome]:
    """A result that is wrong is not timed."""
    if time.monotonic() >= deadline:
        yield from (_failure(job, "NOT STARTED within the time limit") for job in jobs)
        return
    with contextlib.ExitStack() as stack:
        workers = []
        for job in jobs:
            workers.append(_CheckingProcess(job, bandwidth))
            stack.callback(workers[-1].stop)
        compared = [worker.outcome(deadline) for worker in workers]
        for worker, outcome in zip(workers, compared, strict=True):
            timed = worker.timed_outcome(deadline) if outcome.passed else outcome
            if outcome.passed and not timed.passed:  # keep the comparison, which did finish
                timed = timed._replace(text=f"{outcome.text}\n{timed.text}")
            yield timed


def _round_size() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    room: int = adapter().free_bytes(0) // (_ARRAYS_IN_A_JOB * run.TIMED_BYTES_ON_GPU)
    return max(min(cores, room), 1)


def report(prefixes: tuple[str, ...], output: Path, minutes: float) -> bool:
    """Whether every op ran in time and was right. Each line is written at once, in case time is cut short."""
    deadline = time.monotonic() + 60 * minutes
    cases = starting_with(prefixes, CASES.values())
    jobs = [_OpRequest(case.name, dtype) for dtype in run.DTYPES for case in cases]
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8") as file:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=file, flush=True)

        found = survey()
        write(info(found))
        if not found.gpus:
            return False
        bandwidth, size, failed = run.copy_bandwidth(found.gpus[0]), _round_size(), 0
        write(run.heading(found.gpus[0], bandwidth))
        for start in range(0, len(jobs), size):
            for outcome in _round(jobs[start : start + size], bandwidth, deadline):
                write(outcome.text)
                failed += not outcome.passed
        write(f"\n{failed} of {len(jobs)} did NOT pass." if failed else "\nAll results agree.")
    return not failed
