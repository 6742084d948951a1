"""A loss on chunks: what each slice counts for, and the total over the slices."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from .._dispatch import Slicing
from .._dispatch.arrays.dtypes import FLOAT64
from .._dispatch.devices import filled
from .._op_types.slices.loss import (
    LossOptions,
    along_classes,
    label_weights,
    over_total,
    positions,
    reads,
)
from .arguments import chunked_as, chunks_of, require_sizes, shape_of
from .graphs import Placed, collapsed, device_of, merge_blocks, per_block, trailing


def _sum_of(block: Any) -> dict[str, Any]:
    return {"sum": block.astype(FLOAT64).sum(keepdims=True)}


def _add(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    with device_of(earlier).computing():
        return {"sum": earlier["sum"] + later["sum"]}


def total(array: Any, dtype: np.dtype) -> Any:
    """The sum, with its axes kept. Dask's own would not select the GPU that the chunks are on."""
    axes = tuple(range(array.ndim))
    parts = per_block(_sum_of, trailing({"block": array}, array.ndim), collapsed(array.chunks, axes))
    whole = merge_blocks(parts, _add, axes)
    return per_block(
        lambda state: state["sum"], trailing({"state": whole}, whole.ndim), whole.chunks, dtype, [array]
    )


def _with_axis(array: Any, axis: int) -> Any:
    """With a new axis of length 1."""
    placed: Placed = {"block": (array, [k + (k >= axis) for k in range(array.ndim)])}
    chunks = (*array.chunks[:axis], (1,), *array.chunks[axis:])
    return per_block(
        lambda block: block[(slice(None),) * axis + (None,)], placed, chunks, array.dtype, [array]
    )


def _weigh_labels(classes: int, ignore_index: int | None, target: Any, weight: Any = None) -> Any:
    device = device_of(target, weight)
    target, weight = (
        device.upload(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x
        for x in (target, weight)
    )
    weights = label_weights(device, target, weight, classes, ignore_index, place=False)
    return filled(device, 1, target.shape, FLOAT64) if weights is None else weights


def _label_shares(labels: Any, weight: Any, slicing: Slicing, options: LossOptions) -> Any:
    weigh = partial(_weigh_labels, slicing.length, options.ignore_index)
    placed = trailing({"target": labels}, labels.ndim)
    shares = weights = per_block(weigh, placed, labels.chunks, FLOAT64, [labels])
    if weight is not None:
        whole = {"weight": (chunked_as(weight, (), core=1), [labels.ndim])}
        weights = per_block(weigh, placed | whole, labels.chunks, FLOAT64, [labels])
        shares = shares if reads(slicing, "weight") else weights
    if options.reduction != "mean":
        return shares
    placed = trailing({"shares": shares, "total": total(weights, FLOAT64)}, labels.ndim)
    return per_block(over_total, placed, labels.chunks, FLOAT64, [labels])


def loss_operands(arrays: dict[str, Any], slicing: Slicing, given: tuple[Any, ...]) -> dict[str, Any]:
    """The arrays that the kernel takes. They all broadcast against the logits."""
    options, operands = LossOptions(*given), {"input": arrays["input"], "target": arrays["target"]}
    for name, array in arrays.items():
        require_sizes(name, shape_of(array))
    if reads(slicing, "weight"):
        operands["weight"] = along_classes(arrays["weight"], slicing)
    if not reads(slicing, "label"):
        count = math.prod(slicing.reduced_shape) if options.reduction == "mean" else 1
        return operands | {"share": np.array(1 / max(count, 1))}
    labels = chunked_as(arrays["target"], chunks_of(arrays["target"]))
    labels = _with_axis(labels, slicing.axes[0])
    shares = _label_shares(labels, arrays.get("weight"), slicing, options)
    return operands | {"target": labels, "position": positions(slicing), "share": shares}
