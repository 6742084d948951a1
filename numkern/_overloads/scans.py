"""A scan in `@njit` code. Kernels know only the inclusive scan from the front, so arrays may be reversed."""

from __future__ import annotations

from math import inf

import numpy as np
from llvmlite import ir

from .._cpu.engine.linked import Extents, Frame, NdArray, copy
from .._lanes import select
from .._lanes.statements import when
from .._lanes.values import Word
from .call import Arrays, Emitter
from .slices import LIKE_THE_VALUE, SliceCall, SliceEmitter


class ScanCall(SliceCall):
    varying_flags = "reverse", "exclusive"

    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Emitter:
        return _ScanEmitter(self, frame, values)


class _ScanEmitter(SliceEmitter):
    def __init__(self, call: SliceCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        super().__init__(call, frame, values)
        self._reverse, self._exclusive = self.flag("reverse"), self.flag("exclusive")
        self.in_place = self.value_in_place = ~self._exclusive

    def gradient_name(self, derivative: str, name: str) -> str:
        """`bias` is added to the input, so it has the same."""
        return f"{derivative}_x"

    def _turned(self, array: NdArray, length: Word) -> NdArray:
        return array.stretch(self.along, length - 1, length, -1)

    def fill(self, inputs: Arrays, results: Arrays, precision: np.dtype, shape: Extents) -> None:
        """An exclusive scan leaves out the last input and the first output, so that the rest line up."""
        frame, along, ((wanted, result),) = self.frame, self.along, results.items()
        whole = self.count(along, shape)
        skipped = select(self._exclusive, whole.minimum(1), 0)
        length = whole - skipped

        def in_order(array: NdArray, start: Word | int, count: Word) -> NdArray:
            first = select(self._reverse, whole - 1 - start, whole.like(start))
            return array.stretch(along, first, count, select(self._reverse, -1, whole.like(1)))

        def taking_part(name: str, array: NdArray) -> NdArray:
            return in_order(array, skipped if name in LIKE_THE_VALUE else 0, length)

        inputs = {name: taking_part(name, array) for name, array in inputs.items()}
        self._passes(inputs, wanted, taking_part(wanted, result), precision, length)
        with when(skipped > 0):
            edge = in_order(result, 0 if wanted in LIKE_THE_VALUE else length, skipped)
            copy(frame, frame.number(result.dtype, -inf if wanted == "value" else 0.0), edge)

    def _passes(
        self, inputs: Arrays, wanted: str, result: NdArray, precision: np.dtype, length: Word
    ) -> None:
        """A derivative starts from the state of every prefix, and a gradient runs from the end."""
        shape = result.shape
        if wanted != "value":
            earlier = [self.kernel.state] + [("means",)] * (wanted == "hvp_x")
            for names in earlier:
                made = {name: self.frame.temporary(shape, precision) for name in names}
                self.sweep(inputs, made, precision, shape)
                inputs = inputs | made
        if wanted not in LIKE_THE_VALUE:
            inputs = {name: self._turned(array, length) for name, array in inputs.items()}
            result = self._turned(result, length)
        self.sweep(inputs, {wanted: result}, precision, shape)
