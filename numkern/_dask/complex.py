"""Complex slices that cross chunks. Their terms carry a sign as a phase, so the blocks' logsumexps add up."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

import numpy as np

import numkern as nk

from .graphs import Axes, merge_blocks, per_block, trailing
from .slices import Slices
from .worker import Blocks


def _log_sum(axes: Axes, a: Any, b: Any = None, where: Any = None) -> Any:
    return nk.logsumexp(a.astype(complex), axes, b, keepdims=True, where=where)


def _with_sign(total: Any) -> Blocks:
    log_size, sign = nk.logsumexp(total, (), return_sign=True)
    return {"value": total, "log_size": log_size, "sign": sign}


def _largest(axes: Axes, x: Any, where: Any = True) -> Any:
    return np.where(where, x, -inf).astype(complex).max(axes, keepdims=True, initial=-inf)


def _lowered(x: Any, x_max: Any, where: Any = True) -> Any:
    gap = np.where(x == x_max, 0, x - x_max)
    return np.where(where & (x.real != -inf), gap, -inf)


def _shares(logs: bool, x: Any, x_max: Any, total: Any, where: Any = True) -> Blocks:
    gap = _lowered(x, x_max, where)
    log_shares = np.where(gap.real == -inf, -inf, gap - total)
    return {"value": log_shares if logs else np.exp(log_shares)}


def _lowered_sum(axes: Axes, **blocks: Any) -> Any:
    return _log_sum(axes, _lowered(**blocks))


def complex_results(slices: Slices) -> Any:
    axes, add = slices.slicing.axes, partial(nk.logsumexp, axis=0)
    if slices.slicing.reduces:
        total = merge_blocks(slices.per_part(partial(_log_sum, axes)), add, axes)
        return per_block(_with_sign, trailing({"total": total}, total.ndim), total.chunks)
    x_max = merge_blocks(slices.per_part(partial(_largest, axes)), partial(np.max, axis=0), axes)
    total = merge_blocks(slices.per_part(partial(_lowered_sum, axes), x_max=x_max), add, axes)
    return slices.per_entry(partial(_shares, slices.worker.op == "log_softmax"), x_max=x_max, total=total)
