"""The CPU back end's one entrance."""

from __future__ import annotations

from .._ir.matrices import MatrixWork
from .._ir.rows import RowWork
from .._ir.slices import Launcher, Work


def plan(work: Work | RowWork | MatrixWork) -> Launcher:
    if isinstance(work, RowWork):
        return work.plan("numkern._cpu.kernels")

    if isinstance(work, MatrixWork):
        from .engine import matrices

        return matrices.plan(work)

    return work.plan("numkern._cpu.kernels")
