"""A loss in `@njit` code: its labels are checked and weighed, and then its kernel runs on each slice."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from .._cpu.engine.linked import Extents, Frame, NdArray, weigh_labels
from .._dispatch import Layouts
from .._lanes import select
from .._op_types.slices.loss import LossOptions, reads
from .call import Arrays, Point
from .slices import SliceCall, SlicePoint, add_up


class LossCall(SliceCall):
    def examine(self, layouts: Layouts) -> None:
        super().examine(layouts)
        self.differentiable = ("input",) if reads(self.slicing, "label") else ("input", "target")

    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Point:
        return _LossPoint(self, frame, values)


class _LossPoint(SlicePoint):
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
            (ignored,) = self.integers("ignore_index") or [None]
            operands["label"], operands["share"] = weigh_labels(
                frame,
                operands["label"],
                self._classes,
                ignored,
                weight,
                "weight" in operands,
                self._is_mean,
                precision,
            )
        else:
            slices = self.count([~chosen for chosen in self.along] if self._is_mean else [], self.shape)
            operands["share"] = frame.number(precision, self.over(ir.DoubleType()(1), slices))
        return operands

    def like_the_value(self, directions: Arrays, results: Arrays) -> None:
        if self.slicing.total is None:
            return super().like_the_value(directions, results)
        ((name, total),), frame = results.items(), self.frame
        terms: NdArray = frame.temporary(self.reduced_shape(), self.slicing.precision)
        super().like_the_value(directions, {name: terms})
        return add_up(frame, terms.flat(), total)
