"""kl_div: each block's terms, or a tree of their sums."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

import numkern as nk

from .._dispatch.axes import AxisLike
from .arguments import refuse_out, require_sizes
from .graphs import Axes
from .slices import Slices, itself, widened


def kl_div(
    input: Any,
    target: Any,
    *,
    reduction: str = "mean",
    log_target: bool = False,
    axis: AxisLike = None,
    out: Any = None,
) -> Any:
    """`numkern.kl_div` as a lazy Dask array. This is PyTorch's function, not ``scipy.special.kl_div``."""
    refuse_out(out)
    slices = Slices({"input": input, "target": target}, axis, keepdims=False, real=True)
    options: dict[str, Any] = {"reduction": reduction, "log_target": log_target}
    nk.linearize(nk.kl_div, **slices.stand_ins, **options, axis=axis)  # checks them, and computes nothing
    if reduction == "none":
        return slices.per_entry(partial(nk.kl_div, **options))
    count = None
    if reduction != "sum":
        extents = [sum(slices.chunks[k]) for k in (slices.axes if reduction == "mean" else slices.axes[:1])]
        require_sizes("input and target", extents)
        count = math.prod(extents)
    share = partial(_share, log_target=log_target, count=count)
    return slices.per_slice(itself, slices.states(share, partial(np.sum, axis=0)))


def _share(input: np.ndarray, target: np.ndarray, axis: Axes, log_target: bool, count: int | None) -> Any:
    """A block's sum, divided by `count` if there is one."""
    terms = math.prod(np.broadcast_shapes(input.shape, target.shape)[k] for k in axis)
    reduction = "mean" if count and terms else "sum"  # a sum may overflow where the mean does not
    value = widened(nk.kl_div(input, target, reduction=reduction, log_target=log_target, axis=axis))
    return np.expand_dims(value if count is None else value * np.divide(terms, count), axis)
