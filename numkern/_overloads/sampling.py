"""An op that draws at random in `@njit` code: a `Generator` gives the numbers, and a batched op the rest."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .._cpu.engine.linked import BadValue, Frame, NdArray
from .._dispatch import Layouts
from .._op_types.batched.sampling import SamplingOp
from .batched import BatchedCall
from .call import Emitter, TypedCall, jit, known


@jit
def _uniform(rng: Any, count: int) -> Any:
    return rng.random(count)


class SamplingCall(TypedCall):
    op: SamplingOp

    def examine(self, layouts: Layouts) -> None:
        rng, shape = self.kinds["rng"], self.kinds["sample_shape"]
        if not isinstance(rng, types.NumPyRandomGeneratorType):
            raise TypeError(f"rng must be a numpy.random.Generator, not {known(rng)}")
        extents = (
            ()
            if isinstance(shape, types.Omitted)
            else shape
            if isinstance(shape, types.BaseTuple)
            else [shape]
        )
        if not all(isinstance(each, types.Integer) for each in extents):
            raise TypeError(f"sample_shape must be an integer or a tuple of integers, not {shape}")
        self.undrawn = self._given(types.none)
        self.drawn = self._given(types.Array(types.float64, len(extents) + self.undrawn.results[0].ndim, "C"))
        self.results = self.drawn.results

    def _given(self, uniform: Any) -> BatchedCall:
        return BatchedCall(self.op.drawn, self.kinds | {"uniform": uniform}, self.tolerant)

    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Emitter:
        return _SamplingEmitter(self, frame, values)


class _SamplingEmitter(Emitter):
    may_fail = True

    def __init__(self, call: SamplingCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        super().__init__(call, frame, values)
        self._call, kind = call, call.kinds["sample_shape"]
        extents = [] if isinstance(kind, types.Omitted) else frame.integers(kind, values["sample_shape"])
        for extent in extents:
            frame.misfit(extent < 0, BadValue, "sample_shape must not be negative, but holds {}", extent)
        self.shapes = [(*extents, *call.undrawn.at(frame, values).shapes[0])]

    def value(self, results: list[NdArray]) -> None:
        frame, call = self.frame, self._call
        arguments = (call.kinds["rng"], self._values["rng"]), (types.int64, results[0].size.llvm)
        numbers = frame.array(*frame.call_compiled(_uniform, *arguments))
        uniform = NdArray.packed(numbers.address, self.shapes[0], numbers.dtype)
        call.drawn.at(frame, self._values | {"uniform": uniform}).value(results)
