"""Plan any kind of work for the CPU. This is the way into the back end."""

from __future__ import annotations

from .._formulas.tables.indices import Sort
from .._ir.matrices import MatrixWork
from .._ir.placeholders import AnySize
from .._ir.rows import RowWork
from .._ir.runs import RunWork
from .._ir.slices import Launcher, Work
from .engine import matrices, runs
from .engine.rows import plan_any_count, plan_rows
from .engine.tiles import any_size, jobs, tiling
from .kernels.complex_logsumexp import ComplexKernel
from .kernels.indices import plan_sort
from .runtime.fingerprint import fingerprinter
from .runtime.parallel import CORES, SERIAL_BYTES

__all__ = ["CORES", "SERIAL_BYTES", "fingerprinter", "plan", "plan_any_count", "plan_any_size"]


def plan(work: Work | RowWork | MatrixWork) -> Launcher:
    if isinstance(work, RowWork):
        return plan_sort(work) if work.kernel is Sort else plan_rows(work)
    if isinstance(work, MatrixWork):
        return matrices.plan(work)
    return work.kernel.plan(work) if isinstance(work.kernel, ComplexKernel) else jobs.plan(work)


def plan_runs(work: RunWork) -> Launcher:
    return runs.plan_runs(work)


def plan_any_size(work: Work) -> AnySize | None:
    return None if isinstance(work.kernel, ComplexKernel) else any_size.launchers(work)


def can_keep_terms(work: Work) -> bool:
    return tiling.choose(work, scanning=False).can_keep_terms
