"""softmax and log_softmax: a tree reduction finds each slice's peak and total, and a second pass divides."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

import numkern as nk

from .._dispatch.axes import AxisLike
from .arguments import refuse_out
from .graphs import Axes
from .slices import Slices, gap, lowered, masked, peak_of, widened


def softmax(x: Any, axis: AxisLike = None, *, where: Any = None, out: Any = None) -> Any:
    """`numkern.softmax` as a lazy Dask array.

    Examples
    --------
    >>> import dask.array as da, numkern.dask as nkd
    >>> nkd.softmax(da.full(4, -1e9, chunks=3)).compute()
    array([0.25, 0.25, 0.25, 0.25])
    """
    refuse_out(out)
    slices = Slices({"x": x}, axis, where=where)
    if not slices.cross_chunks:
        return slices.per_entry(partial(nk.softmax, axis=slices.axes))
    if slices.dtype.kind == "c":
        return np.exp(log_softmax(x, axis, where=where))
    return slices.per_entry(_softmax, state=slices.states(_total, _merge_totals))


def log_softmax(x: Any, axis: AxisLike = None, *, where: Any = None, out: Any = None) -> Any:
    """`numkern.log_softmax` as a lazy Dask array."""
    refuse_out(out)
    slices = Slices({"x": x}, axis, where=where)
    if not slices.cross_chunks:
        return slices.per_entry(partial(nk.log_softmax, axis=slices.axes))
    return slices.per_entry(_log_softmax, state=slices.states(_log_total, _merge_log_totals))


class _Total(NamedTuple):
    """The sum of `exp(x - peak)`. Taken from its logarithm it would be `log(total)` ulps off."""

    peak: Any
    total: Any


def _total(x: np.ndarray, axis: Axes, where: Any = None) -> _Total:
    x = masked(x, where)
    top_weight = widened(nk.softmax(x, axis).max(axis, keepdims=True, initial=0))
    return _Total(widened(peak_of(x, axis)), np.where(top_weight == 0, 0, 1 / top_weight))


def _merge_totals(parts: _Total) -> _Total:
    peak = parts.peak.max(0)
    return _Total(peak, (parts.total * np.exp(gap(parts.peak, peak))).sum(0))


def _softmax(x: np.ndarray, state: _Total, where: Any = None) -> Any:
    terms = np.exp(gap(masked(x, where), state.peak.astype(x.dtype)))
    # A total that is 0 or NaN would spoil the dropped entries, and the other terms say the same already.
    return terms / np.where(state.total > 0, state.total, 1).astype(x.dtype)


class _LogTotal(NamedTuple):
    """The logarithm of that sum, which keeps the other terms where the sum rounds to 1."""

    peak: Any
    log_total: Any


def _log_total(x: np.ndarray, axis: Axes, where: Any = None) -> _LogTotal:
    x = masked(x, where)
    peak = peak_of(x, axis)
    return _LogTotal(widened(peak), widened(nk.logsumexp(gap(x, peak), axis, keepdims=True)))


def _merge_log_totals(parts: _LogTotal) -> _LogTotal:
    peak = parts.peak.max(0)
    return _LogTotal(peak, nk.logsumexp(lowered(parts.log_total, gap(parts.peak, peak)), 0))


def _log_softmax(x: np.ndarray, state: _LogTotal, where: Any = None) -> Any:
    log_total = np.where(state.log_total.real > -inf, state.log_total, 0)  # as in `_softmax`
    return gap(masked(x, where), state.peak.astype(x.dtype)) - log_total.astype(x.dtype)
