"""A loss in `@njit` code: its labels are checked and weighed, and then its kernel runs on each slice."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from .._cpu.engine.linked import (
    INDEX,
    BadValue,
    Extents,
    Frame,
    NdArray,
    converted,
    most_positions,
    packed,
    refuse_index,
    run_rows,
)
from .._dispatch import Layouts
from .._dispatch.arrays.dtypes import FLOAT64
from .._formulas.slices.labels import WeighLabels
from .._ir.rows import Constants
from .._lanes import select
from .._lanes.statements import when
from .._op_types.slices.loss import LossOptions, reads
from .call import Arrays, Emitter
from .slices import SliceCall, SliceEmitter, add_up


class LossCall(SliceCall):
    def examine(self, layouts: Layouts) -> None:
        super().examine(layouts)
        self.differentiable = ("input",) if reads(self.slicing, "label") else ("input", "target")

    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Emitter:
        return _LossEmitter(self, frame, values)


class _LossEmitter(SliceEmitter):
    def __init__(self, call: SliceCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        super().__init__(call, frame, values)
        self._is_mean = LossOptions(*call.options.values()).reduction == "mean"
        self._classes, arrays = self.count(self.along, self.shape), self.arrays
        if reads(self.slicing, "label"):
            frame.check_shape("target", arrays["target"].shape, "labels need", self.reduced_shape())
        else:
            frame.check_shape("target", arrays["target"].shape, "probabilities need input's", self.shape)
        if "weight" in arrays:
            frame.check_shape("weight", arrays["weight"].shape, "the classes need", (self._classes,))
        if self.slicing.constants:
            self.constants["floor"] = self.over(self.real_option("label_smoothing"), self._classes)
        else:
            self.constants.clear()
        if self.slicing.total is not None:
            self.shapes = [()]

    def broadcast_shape(self) -> Extents:
        return self.arrays["input"].shape

    def may_broadcast(self, name: str) -> bool:
        return False

    def operands(self, precision: np.dtype) -> Arrays:
        frame, operands = self.frame, super().operands(precision)
        weight = self.arrays.get("weight")
        if weight is not None and "weight" in operands:  # then the kernel weighs each class itself
            extents = [select(chosen, self._classes, 1) for chosen in self.along]
            operands["weight"] = weight.viewed(extents, weight.strides * len(extents))
        if "label" in operands:
            labels = packed(frame, operands["label"], operands["label"].dtype)
            operands["share"] = self._label_shares(labels, "weight" in operands, precision)
            too_many = self._classes > most_positions(precision)
            frame.refuse(too_many, BadValue, f"input has too many classes for {precision}")
            integers = converted(frame, labels, np.dtype(f"i{precision.itemsize}"))
            operands["label"] = integers._replace(dtype=precision)
        else:
            operands["share"] = self._equal_shares(precision)
        return operands

    def _equal_shares(self, precision: np.dtype) -> NdArray:
        slices = self.count([~chosen for chosen in self.along] if self._is_mean else [], self.shape)
        return self.frame.number(precision, self.over(ir.DoubleType()(1), slices))

    def _weigh(self, labels: NdArray, **operands: NdArray | None) -> None:
        frame, fault, n = self.frame, self.frame.number(INDEX, 0), Constants(labels.size, rows=self._classes)
        if given := self.integers("ignore_index"):
            is_held = (given[0] > -1) | self.in_place.like(labels.dtype.kind == "i")
            n = n._replace(padding=given[0], ignores=select(is_held, 1, frame.zero))
        run_rows(frame, WeighLabels, FLOAT64, n, labels=labels, fault=fault, **operands)
        with when(fault.integer(frame.zero) > 0, likely=False):
            ignored = select(frame.zero.like(n.ignores) > 0, frame.zero.like(n.padding), 0)
            refuse_index(frame, "target", labels, self._classes, "the {} classes", ignored)

    def _label_shares(self, labels: NdArray, kernel_weighs: bool, precision: np.dtype) -> NdArray:
        frame, weights, total = self.frame, self.arrays.get("weight"), None
        if weights is None and not self.call.has("ignore_index"):
            self._weigh(labels)
            return self._equal_shares(precision)
        if self._is_mean:
            self._weigh(labels, weights=weights, out=(each := frame.temporary(labels.shape, FLOAT64)))
            add_up(frame, each.flat(), total := frame.number(FLOAT64))
        shares = frame.temporary(labels.shape, precision)
        self._weigh(labels, weights=None if kernel_weighs else weights, total=total, out=shares)
        return shares

    def like_the_value(self, directions: Arrays, results: Arrays) -> None:
        if self.slicing.total is None:
            return super().like_the_value(directions, results)
        (name, total), frame = next(iter(results.items())), self.frame
        terms: NdArray = frame.temporary(self.reduced_shape(), self.slicing.precision)
        super().like_the_value(directions, results | {name: terms})
        return add_up(frame, terms.flat(), total)
