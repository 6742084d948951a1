"""cross_entropy."""

from __future__ import annotations

from math import nan
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from .._dispatch import Layouts, Slicing
from .._dispatch.arrays.dtypes import (
    FLOAT32_INTEGERS,
    FLOAT64,
    check_real,
    is_floating,
    precision_for,
    promote,
)
from .._dispatch.plans.task import Shape
from .._formulas.slices.cross_entropy import CROSS_ENTROPY, LABEL_CROSS_ENTROPY
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Build, Example, logits, probabilities, row_weights
from .._op_types.options import Choice, NumberOption, as_integer, as_integer_or_none
from .._op_types.slices.loss import LossOp

_OPERANDS = {"input": "x", "target": "p", "weight": "weight"}
_REDUCTIONS = "none", "sum", "mean"
_SMOOTHING = NumberOption(
    "label_smoothing",
    "trust",
    lambda amount, tiny: 1 - amount if 0 <= amount <= 1 else nan,
    "between 0 and 1",
)


def _holds_labels(layouts: Layouts, axis: int) -> bool:
    shape, (found, _, dtype, _) = layouts["input"].shape, layouts["target"]
    without_axis = shape[:axis] + shape[axis + 1 :]
    if dtype.kind == "b":
        raise TypeError("target must hold integer labels or floating probabilities, not bool")
    labels = not is_floating(dtype) or (0 in found and found == without_axis)  # `[]` is floating
    if found != (without_axis if labels else shape):
        raise ValueError(
            f"target of dtype {dtype} has shape {found}, but for input of shape {shape} with classes on axis "
            f"{axis}, integer labels need shape {without_axis} and floating probabilities shape {shape}"
        )
    return labels


def _examine(
    layouts: Layouts, axis: int, ignore_index: int | None, smoothing: float, reduction: str
) -> Slicing:
    for name, layout in layouts.items():
        check_real(name, layout.dtype)
    shape = layouts["input"].shape
    if not -len(shape) <= axis < len(shape):
        raise AxisError(axis, len(shape))
    axis, classes = axis % len(shape), shape[axis]
    labels = _holds_labels(layouts, axis)
    if ignore_index is not None and not labels:
        raise ValueError("ignore_index is for integer labels, but target holds probabilities")
    if "weight" in layouts and layouts["weight"].shape != (classes,):
        raise ValueError(f"weight has shape {layouts['weight'].shape}, but there are {classes} classes")
    dtype = promote([layout for name, layout in layouts.items() if not (labels and name == "target")])
    precision = FLOAT64 if labels and classes > FLOAT32_INTEGERS else precision_for(dtype)
    targets = (("target", "label"), ("position", "position")) if labels else (("target", "p"),)
    operands = ("input", "x"), *targets, ("share", "share")
    slicing = Slicing(LABEL_CROSS_ENTROPY, operands, shape, (axis,), dtype, precision, reduces=True)
    if smoothing or not labels:
        slicing = slicing._replace(
            kernel=CROSS_ENTROPY,
            operands=operands + (("weight", "weight"),) * ("weight" in layouts),
            constants=(_SMOOTHING.constant_for(smoothing, precision), ("floor", smoothing / max(classes, 1))),
        )
    return slicing if reduction == "none" else slicing._replace(dtype=precision, total=dtype)


def _labels(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(max(shape[-1], 1), size=shape[:-1])


def _class_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """In float32, which leaves the precision to the logits."""
    return row_weights(rng, shape).astype(np.float32)


_SOFT: dict[str, Build] = {"input": logits, "target": probabilities}
_SMOOTHED: dict[str, Any] = {"label_smoothing": 0.1}


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    axis: int = -1,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    out: UserArray | None = None,
) -> UserArray:
    """The cross-entropy of `target` with ``softmax(input)``, as in ``torch.nn.functional.cross_entropy``.

    .. warning::
        PyTorch has its classes on axis 1, and ignores the label -100 by default. Here the classes are on the
        last axis, and no label is ignored, unless you say otherwise.

    Parameters
    ----------
    input
        The logits.
    target
        Integer labels, of `input`'s shape without `axis`. Or floating probabilities of `input`'s shape, where
        a zero drops its term. It is never broadcast.
    axis
        The axis that the classes lie along.
    weight
        A factor for each class. It has no derivative.
    ignore_index
        A label whose loss and gradient are 0, whatever its logits hold.
    label_smoothing
        How much of the uniform distribution to mix into the target, from 0 to 1.
    reduction
        "none", "sum" or "mean". A mean divides by the total weight of the labels that are not ignored or, for
        probabilities, by the number of distributions. If that is 0, so is the mean.
    out
        An array of the result's shape and dtype to store it in.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> print(f"{nk.cross_entropy(np.float32([[0, -20, -20]]), [0]):.4e}")
    4.1223e-09
    """
    return _CROSS_ENTROPY.call(input, target, axis, weight, ignore_index, label_smoothing, reduction, out)


_CROSS_ENTROPY = LossOp(
    cross_entropy,
    _examine,
    _OPERANDS,
    options={
        "axis": as_integer,
        "ignore_index": as_integer_or_none,
        "label_smoothing": _SMOOTHING,
        "reduction": Choice(_REDUCTIONS),
    },
    lazy=("input",),
    examples=[
        Example({"input": logits}, {"ignore_index": 0}, fixed={"target": _labels}),
        Example(_SOFT, _SMOOTHED | {"reduction": "none"}, "soft", {"weight": _class_weights}),
        Example({"input": logits}, label="plain", fixed={"target": _labels}, warm_only=True),
        Example({"input": logits}, _SMOOTHED, "smoothed", {"target": _labels}, warm_only=True),
        Example(_SOFT, label="unweighted", warm_only=True),
    ],
)
