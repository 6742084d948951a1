"""logcumsumexp as a parallel scan: the blocks' totals are scanned, and each block goes on from its carry."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.core import flatten

import numkern as nk

from .._formulas.slices.inputs import COPY
from .graphs import device_of, from_tasks
from .slices import Slices
from .worker import Blocks, Worker


def scanned(slices: Slices) -> Any:
    if not slices.cross_chunks:
        return slices.per_entry(partial(_scan_from, slices.worker))
    (axis,), scan = slices.slicing.axes, slices.slicing.scan
    assert scan
    carries = _carries(slices.per_part(partial(_block_total, slices.worker)), axis, scan.reverse)
    return slices.per_entry(partial(_scan_from, slices.worker), carry=carries)


def summed_entries(worker: Worker, blocks: Blocks) -> Any:
    """What is summed, in full precision."""
    return worker.run(("value",), blocks, kernel=COPY, scan=None, axes=(), dtype=worker.slicing.precision)[
        "value"
    ]


def _block_total(worker: Worker, **blocks: Any) -> Any:
    return nk.logsumexp(summed_entries(worker, blocks), worker.slicing.axes, keepdims=True).astype(np.float64)


def added(*totals: Any) -> Any:
    with device_of(*totals).computing():
        return nk.logsumexp(np.stack(totals), 0)


def _empty_sum(total: Any) -> Any:
    with device_of(total).computing():
        return np.full_like(total, -inf)


def _runs_before(end: int, start: int = 0) -> Iterator[int]:
    """The ends of the runs that cover the blocks from `start` to `end`.

    As in a Fenwick tree, the run that ends at `n` is as long as the lowest bit of `n`.
    """
    while end > start:
        yield end
        end -= end & -end


def _carries(totals: Any, axis: int, reverse: bool) -> Any:
    """For each block, the sum of those before it, in a graph of logarithmic depth.

    Dask's own parallel scan is scheduled so that over half of the input waits in memory. This one streams.
    """
    carry, run = (f"{name}-{tokenize(totals, axis, reverse)}" for name in ("carry", "run_total"))
    graph: dict[Any, Any] = {}
    for total in flatten(totals.__dask_keys__()):
        block = total[1:]
        line = block[:axis] + block[axis + 1 :]
        k = totals.numblocks[axis] - 1 - block[axis] if reverse else block[axis]
        shorter_runs = ((run, *line, end) for end in _runs_before(k, start=k & (k + 1)))
        graph[(run, *line, k + 1)] = added, total, *shorter_runs
        earlier_runs = ((run, *line, end) for end in _runs_before(k))
        graph[(carry, *block)] = (added, *earlier_runs) if k else (_empty_sum, total)
    return from_tasks(graph, carry, like=totals)


def _scan_from(worker: Worker, carry: Any = None, **blocks: Any) -> Blocks:
    (axis, *_), scan, x = worker.slicing.axes or (0,), worker.slicing.scan, summed_entries(worker, blocks)
    assert scan
    if carry is not None:
        x = np.concatenate((x, carry) if scan.reverse else (carry, x), axis, dtype=x.dtype)
    nk.logcumsumexp(x, axis, reverse=scan.reverse, exclusive=scan.exclusive, out=x)
    own = (slice(None),) * axis + (slice(-1) if scan.reverse else slice(1, None),)
    return {"value": x if carry is None else x[own]}
