"""logsumexp as a tree reduction.

Where terms cannot cancel, or carry their sign as a phase, it is the logsumexp of the blocks' logsumexps.
Real weights need more: their sum is kept apart from the peak, which would round it away.
"""

from __future__ import annotations

from functools import partial
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

import numkern as nk

from .._dispatch import as_flag
from .._dispatch.axes import AxisLike
from .arguments import refuse_out
from .graphs import Axes
from .slices import Slices, gap, itself, lowered, masked, peak_of, widened


def logsumexp(
    a: Any,
    axis: AxisLike = None,
    b: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
    *,
    where: Any = None,
    out: Any = None,
) -> Any:
    """`numkern.logsumexp` as a lazy Dask array, or a pair of them with `return_sign`.

    Examples
    --------
    >>> import dask.array as da, numkern.dask as nkd
    >>> print(f"{nkd.logsumexp(da.from_array([0.0, -40.0], chunks=1)).compute():.4e}")
    4.2484e-18
    """
    refuse_out(out)
    signed = as_flag("return_sign", return_sign)
    slices = Slices({"a": a} if b is None else {"a": a, "b": b}, axis, keepdims, where=where)
    is_complex = slices.dtype.kind == "c"
    if b is not None and not is_complex and (signed or slices.cross_chunks):
        sums = slices.states(_weighted_sum, _merge_weighted_sums)
        if signed:
            return slices.per_slice(_log_size, sums), slices.per_slice(_sign, sums)
        return slices.per_slice(_value, sums)
    logs = slices.states(_log_sum, partial(nk.logsumexp, axis=0))
    if signed:  # for complex input, the sign takes the phase
        real = np.finfo(slices.dtype).dtype if is_complex else slices.dtype
        return slices.per_slice(_real_part, logs, real), slices.per_slice(_sign_of_exp, logs)
    return slices.per_slice(itself, logs)


def _log_sum(a: np.ndarray, axis: Axes, b: Any = None, where: Any = None) -> Any:
    return widened(nk.logsumexp(a, axis, b, keepdims=True, where=where))


def _real_part(state: Any) -> Any:
    return state.real


def _sign_of_exp(state: Any) -> Any:
    return nk.logsumexp(state, (), return_sign=True)[1]


class _WeightedSum(NamedTuple):
    """`sign * exp(peak + log_total)`."""

    peak: Any
    log_total: Any
    sign: Any


def _weighted_sum(a: np.ndarray, b: np.ndarray, axis: Axes, where: Any = None) -> _WeightedSum:
    kept = widened(masked(a, b != 0 if where is None else (b != 0) & where))
    peak = peak_of(kept, axis)
    return _WeightedSum(peak, *nk.logsumexp(gap(kept, peak), axis, widened(b), True, return_sign=True))


def _merge_weighted_sums(parts: _WeightedSum) -> _WeightedSum:
    peak = parts.peak.max(0)
    logs = lowered(parts.log_total, gap(parts.peak, peak))
    return _WeightedSum(peak, *nk.logsumexp(logs, 0, parts.sign, return_sign=True))


def _log_size(state: _WeightedSum) -> Any:
    return state.peak + state.log_total


def _sign(state: _WeightedSum) -> Any:
    return np.where((state.peak == inf) & (state.sign == 0), nan, state.sign)


def _value(state: _WeightedSum) -> Any:
    return np.where(state.sign < 0, nan, _log_size(state))
