"""logcumsumexp as a parallel scan: the blocks' totals are scanned, and each block goes on from its carry."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

import dask.array as da
import numpy as np

import numkern as nk

from .arguments import refuse_out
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


def _own_total(total: np.ndarray, **_: Any) -> np.ndarray:
    return total


def _empty_sum(total: np.ndarray, **_: Any) -> np.ndarray:
    return np.full_like(total, -inf)


def _add(first: np.ndarray, second: np.ndarray) -> Any:
    with np.errstate(all="ignore"):
        return np.logaddexp(first, second)


def _carries(totals: Any, axis: int, reverse: bool) -> Any:
    """The exclusive scan of blocks of one entry. No carry waits for a later block, so the scan can stream."""
    order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
    carries = da.reductions.cumreduction(
        _empty_sum, _add, -inf, totals.blocks[order], axis, totals.dtype, method="blelloch", preop=_own_total
    )
    return carries.blocks[order]


def _scan_from(x: np.ndarray, carry: np.ndarray, axis: int, reverse: bool, exclusive: bool) -> Any:
    joined = np.concatenate((x, carry) if reverse else (carry, x), axis, dtype=x.dtype)
    nk.logcumsumexp(joined, axis, reverse=reverse, exclusive=exclusive, out=joined)
    return joined[(slice(None),) * axis + (slice(-1) if reverse else slice(1, None),)]
