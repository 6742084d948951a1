"""Sums of rows over segments. Over bags that is the forward pass, and over sorted runs the backward."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._cpu.planning import CORES
from ..._dispatch import Arguments
from ..._dispatch.arrays.dtypes import precision_for
from ..._dispatch.devices import CPU, Device
from ..._dispatch.plans.rows import RowResult, RowTask
from ..._dispatch.plans.task import Shape
from ..._formulas.tables.embedding import Clear, PoolChunks
from ..._ir.rows import CHUNK, Constants
from ..._ir.typing import Array
from .lookups import answer, run

# Whole segments keep all cores busy if each core's share is this many times the longest segment.
_SEGMENTS_FOR_A_CORE = 8


def needs_chunks(entries: int, length: int, starts: Any = None, device: Device = CPU) -> bool:
    """Whether segments, all of `length` unless that is 0, are worth a launch for their chunks.

    `starts` may be unchecked. On the host a look at them costs less than that launch.
    """
    if entries <= 16 * CHUNK:
        return False
    if type(starts) is np.ndarray and starts.ndim == 1 and starts.size and starts.dtype.kind in "iu":
        length = max(int((starts[1:] - starts[:-1]).max(initial=0)), entries - int(starts[-1]))
    is_shared_evenly = device is CPU and length * _SEGMENTS_FOR_A_CORE * CORES <= entries
    return not (length > 0 and (length < 2 * CHUNK or is_shared_evenly))


def pooled(
    arguments: Arguments,
    task: RowTask,
    out: Array | None,
    counts: Array | None = None,
    targets: Array | None = None,
    **terms: Any,
) -> Any:
    """Run a task of `Pool`, after `PoolChunks` on the same `terms` if a segment may be long."""
    n, chunks = task.n, None
    starts = None if "found" in terms else terms.get("starts")  # those of runs fill only part of their array
    if needs_chunks(n.entries, n.length, starts, arguments.device):
        result = RowResult("out", (n.entries // CHUNK, n.columns), task.precision)
        first = RowTask(
            PoolChunks, task.precision, n._replace(items=result.shape[0]), (result,), task.broadcast
        )
        (chunks,) = run(arguments, first, **terms)
    return answer(arguments, task, out, **terms, chunks=chunks, counts=counts, targets=targets)


def zeros(arguments: Arguments, shape: Shape, dtype: np.dtype, out: Any) -> Any:
    result = RowResult("out", shape, dtype, zeroed=True)
    return answer(arguments, RowTask(Clear, precision_for(dtype), Constants(0), (result,)), out)
