"""The CUDA back end's one entrance."""

from __future__ import annotations

from typing import Any

from .._ir.matrices import MatrixWork
from .._ir.rows import RowWork
from .._ir.slices import Launcher, Work
from .runtime import toolkit  # noqa: F401


def plan(work: Work | RowWork | MatrixWork, gpu: Any) -> Launcher:
    if isinstance(work, RowWork):
        return work.plan("numkern._cuda.kernels", gpu)

    if isinstance(work, MatrixWork):
        from .engine import matrices

        return matrices.plan(work, gpu)

    return work.plan("numkern._cuda.kernels", gpu)
