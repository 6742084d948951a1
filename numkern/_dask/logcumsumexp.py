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

from .arguments import refuse_out
from .graphs import from_tasks
from .slices import Slices, widened


def logcumsumexp(
    x: Any, axis: int | None = None, *, reverse: bool = False, exclusive: bool = False, out: Any = None
) -> Any:
    """`numkern.logcumsumexp` as a lazy Dask array.

    Examples
    --------
    >>> import dask.array as da, numkern.dask as nkd
    >>> nkd.logcumsumexp(da.from_array([-2000.0, 0.0, -40.0, 1000.0], chunks=2)).compute()
    array([-2.00000000e+03,  0.00000000e+00,  4.24835426e-18,  1.00000000e+03])
    """
    refuse_out(out)
    slices = Slices({"x": x}, axis, real=True)
    options: dict[str, Any] = {"axis": axis, "reverse": reverse, "exclusive": exclusive}
    nk.linearize(nk.logcumsumexp, **slices.stand_ins, **options)  # checks the options, and computes nothing
    if not slices.cross_chunks:
        return slices.per_entry(partial(nk.logcumsumexp, **options))
    (options["axis"],) = slices.axes
    carries = _carries(slices.parts(_block_total), slices.axes[0], reverse)
    return slices.per_entry(partial(_scan_from, **options), carry=carries)


def _block_total(x: np.ndarray, axis: tuple[int]) -> Any:
    return widened(nk.logsumexp(x, axis, keepdims=True))


def _add(*totals: np.ndarray) -> Any:
    return nk.logsumexp(np.stack(totals), 0)


def _empty_sum(total: np.ndarray) -> np.ndarray:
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
        graph[(run, *line, k + 1)] = _add, total, *shorter_runs
        earlier_runs = ((run, *line, end) for end in _runs_before(k))
        graph[(carry, *block)] = (_add, *earlier_runs) if k else (_empty_sum, total)
    return from_tasks(graph, carry, like=totals)


def _scan_from(x: np.ndarray, carry: np.ndarray, axis: int, reverse: bool, exclusive: bool) -> Any:
    joined = np.concatenate((x, carry) if reverse else (carry, x), axis, dtype=x.dtype)
    nk.logcumsumexp(joined, axis, reverse=reverse, exclusive=exclusive, out=joined)
    return joined[(slice(None),) * axis + (slice(-1) if reverse else slice(1, None),)]
