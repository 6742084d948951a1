"""The CPU back end's one entrance."""

from __future__ import annotations

from .._formulas.indices import Sort
from .._ir.matrices import MatrixWork
from .._ir.rows import RowWork
from .._ir.slices import Launcher, Work
from .engine.rows import plan_rows
from .kernels.indices import plan_sort


def plan(work: Work | RowWork | MatrixWork) -> Launcher:
    if isinstance(work, RowWork):
        return plan_sort(work) if work.kernel is Sort else plan_rows(work)

    if isinstance(work, MatrixWork):
        from .engine import matrices

        return matrices.plan(work)

    return work.plan("numkern._cpu.kernels")
