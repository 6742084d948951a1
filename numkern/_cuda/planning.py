"""Plan any kind of work for a GPU. This is the way into the back end."""

from __future__ import annotations

from typing import Any

from .._formulas.tables.indices import Sort
from .._ir.matrices import MatrixWork
from .._ir.rows import RowWork
from .._ir.slices import Launcher, Work
from .engine import launches, matrices
from .engine.rows import plan_rows
from .kernels.indices import plan_sort


def plan(work: Work | RowWork | MatrixWork, gpu: Any) -> Launcher:
    if isinstance(work, RowWork):
        return plan_sort(work, gpu) if work.kernel is Sort else plan_rows(work, gpu)
    if isinstance(work, MatrixWork):
        return matrices.plan(work, gpu)
    return launches.plan(work, gpu)
