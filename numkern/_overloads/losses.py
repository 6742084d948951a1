"""A loss in `@njit` code: its labels are checked and weighed, and then its kernel runs on each slice."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import types
from numpy.exceptions import AxisError

from .._cpu.engine.linked import Plan, Sweep, launcher
from .._dispatch.arrays.dtypes import FLOAT64
from .._formulas.slices.cross_entropy import CROSS_ENTROPY
from .._formulas.slices.inputs import COPY
from .._op_types.slices.loss import LossOptions, reads
from .call import Call, derived, jit, known

_LOSS = Sweep(CROSS_ENTROPY, ("x", "p", "weight"), ("share", "trust", "floor"), True)
_SUM = Sweep(COPY, ("x",), (), True)

# An array with its classes along the rows, by its dimensions.
_AS_ROWS = {1: lambda x, axis: x[None, :], 2: lambda x, axis: x if axis & 1 else x.T}


@functools.cache
def _summer(precision: np.dtype) -> Any:
    """A compensated sum of a 1-D array."""
    add_up = launcher(_SUM, precision, 1, False)
    return jit(lambda terms: add_up((terms,), Plan(None, 1, len(terms), 1), False, False))


@functools.cache
def _rows(ndim: int) -> Any:
    as_rows = jit(_AS_ROWS[ndim])

    def rows(array: Any, axis: int) -> Any:
        if axis < -ndim or axis >= ndim:
            raise AxisError(axis, ndim)
        return as_rows(array, axis)

    return jit(rows)


@jit
def _class_weights(weight: Any, x: Any, dtype: Any) -> Any:
    if weight is None:
        return np.ones(x.shape[1], dtype)
    if len(weight) != x.shape[1]:
        raise ValueError("weight must have one entry for each class")
    return weight.astype(dtype)


@jit
def _is_ignored(label: int, ignore_index: int | None) -> bool:
    if ignore_index is None:
        return False
    return label == ignore_index


@functools.cache
def _by_probabilities(dtype: np.dtype, mean: bool) -> Any:
    loss = launcher(_LOSS, dtype, 1, False)

    def losses(x: Any, p: Any, weights: Any, trust: float, floor: float) -> Any:
        if p.shape != x.shape:
            raise ValueError("target holds probabilities, so it must have input's shape")
        found, plan = np.empty(len(x), dtype), Plan(None, 1, x.shape[1], 1)
        for k in range(len(x)):
            found[k] = loss(
                (x[k], p[k], weights, 1 / len(x) if mean else 1.0, trust, floor), plan, False, False
            )
        return found

    return jit(losses)


@functools.cache
def _by_labels(dtype: np.dtype, mean: bool) -> Any:
    loss, total_of = launcher(_LOSS, dtype, 1, False), _summer(FLOAT64)

    def losses(x: Any, labels: Any, ignore_index: Any, weights: Any, trust: float, floor: float) -> Any:
        if len(labels) != len(x):
            raise ValueError("target holds labels, so it must have input's shape without axis")
        classes, counted = np.full(len(x), -1), np.zeros(len(x))
        for k in range(len(x)):
            label = labels[k]
            if not _is_ignored(label, ignore_index):
                if label < 0 or label >= x.shape[1]:
                    raise IndexError("a label in target is outside the classes")
                classes[k], counted[k] = label, weights[label]
        total = total_of(counted) if mean else 1.0
        # One row of probabilities serves every label in turn.
        found, p, plan = np.zeros(len(x), dtype), np.zeros(x.shape[1], dtype), Plan(None, 1, x.shape[1], 1)
        for k in range(len(x) if total != 0 else 0):
            if classes[k] >= 0:
                p[classes[k]] = 1
                found[k] = loss((x[k], p, weights, 1 / total, trust, floor), plan, False, False)
                p[classes[k]] = 0
        return found

    return jit(losses)


@jit
def _stored(result: Any, out: Any, shape: tuple[int, ...]) -> Any:
    if out.shape != shape:
        raise ValueError("out does not have the result's shape")
    for k in np.ndindex(shape):
        out[k] = result[k]
    return out


class LossCall(Call):
    def _stand_in(self, name: str, kind: Any) -> Any:
        if name == "ignore_index" and isinstance(kind, types.Integer):
            return 0
        return super()._stand_in(name, kind)

    def body(self) -> tuple[list[str], dict[str, Any]]:
        slicing, dtype = self.slicing, self.slicing.value_dtype
        labelled, ndim = reads(slicing, "label"), len(slicing.shape)
        mean = LossOptions(*self.options).reduction == "mean"
        functions = {
            "np": np,
            "dtype": dtype,
            "rows": _rows(ndim),
            "class_weights": _class_weights,
            "trust": derived(self._op.numbers[0], dtype),
            "losses": (_by_labels if labelled else _by_probabilities)(dtype, mean),
            "total": _summer(dtype),
            "stored": _stored,
        }
        labels = "target" if ndim == 2 else "np.asarray(target).reshape(1)"
        target = f"{labels}, ignore_index" if labelled else "rows(target, axis)"
        smoothing = "trust(label_smoothing), label_smoothing / max(x.shape[1], 1)"
        lines = [
            "x = rows(input, axis)",
            f"each = losses(x, {target}, class_weights(weight, x, dtype), {smoothing})",
            f"result = {'each' if slicing.value_shape else 'total(each)'}",
        ]
        if known(self._out) is None:
            return [*lines, "return result"], functions
        self._check_out(len(slicing.value_shape))
        shape = "each.shape" if slicing.value_shape else "()"
        return [*lines, f"return stored(np.asarray(result), out, {shape})"], functions
