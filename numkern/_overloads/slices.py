"""An op on slices in `@njit` code. Its value, and each derivative, is one sweep from the arguments."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numpy.exceptions import AxisError

from .._cpu.engine.linked import BadValue, Extents, Frame, NdArray, bits_of, converted, differ, run_sweep
from .._dispatch import Layouts
from .._dispatch.arrays.dtypes import FLOAT64
from .._formulas.slices.inputs import COPY
from .._lanes import Mask, select
from .._lanes.statements import when
from .._lanes.values import INT64, Word, branch
from .._op_types.options import NumberOption
from .._op_types.slices.op import SliceOp
from .call import Arrays, Emitter, ResultType, TypedCall, known
from .grouped import fill_by_group
from .groups import as_grouping, check_groups

LIKE_THE_VALUE = "value", "jvp", "g", "log_size", "sign"
_DOUBLE = ir.DoubleType()
_INFINITY, _NAN = (int(np.float64(x).view(np.int64)) for x in (math.inf, math.nan))


@functools.cache
def _compiled(number: NumberOption) -> Any:
    return numba.njit(number.derive, fastmath=False, error_model="numpy")


def add_up(frame: Frame, terms: NdArray, total: NdArray) -> None:
    """Sum `terms` along the axes that `total` broadcasts on."""
    extents = (frame.zero.like(1),) * (terms.ndim - total.ndim) + total.shape
    along = bits_of([extent.equals(1) for extent in extents], frame.zero)
    results = {"value": total.broadcast_to(terms.shape)}
    run_sweep(frame, COPY, terms.dtype, {"x": terms}, results, ["value"], terms.shape, along)


class SliceCall(TypedCall):
    op: SliceOp

    def examine(self, layouts: Layouts) -> None:
        slicing = self.op.examine(layouts, *self.options.values())
        if self.has("groups"):
            check_groups(self.kinds["groups"])
            if isinstance(self.options["axis"], tuple) or len(slicing.axes) != 1:
                raise ValueError("groups splits one axis, so axis must be an integer, or None for 1-D input")
            slicing = slicing._replace(keepdims=True)
        self.slicing = slicing
        self.results = [ResultType(slicing.value_dtype, len(slicing.value_shape))] * len(slicing.results)

    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Emitter:
        return SliceEmitter(self, frame, values)


class SliceEmitter(Emitter):
    """An *aligned* array has a stride for each axis of the inputs' broadcast shape."""

    def __init__(self, call: SliceCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        super().__init__(call, frame, values)
        self.call, self.slicing, self.kernel = call, call.slicing, call.slicing.kernel
        self.names = {name: own for name, own in self.slicing.operands if name in self.arrays}
        self.shape = self.broadcast_shape()
        self.along = self._slice_axes()
        self._grouping = None
        if call.has("groups"):
            self._grouping = as_grouping(frame, call.kinds["groups"], values["groups"])
            self._grouping.check_size(frame, "groups", self.count(self.along, self.shape))
        self.constants = {number.constant: self._derived(number) for number in call.op.numbers}
        self.shapes = [self.reduced_shape() if self.slicing.reduces else self.shape] * len(call.results)
        self.in_place = frame.zero.equals(0)
        self.value_in_place = self.in_place.like(not self.slicing.reduces)
        self._state: Arrays = {}
        self._has_state = ~self.in_place

    def broadcast_shape(self) -> Extents:
        shapes = {name: array.shape for name, array in self.arrays.items()}
        where = shapes.pop("where", ())
        shape = self.frame.broadcast_shape(shapes)
        self.frame.check_broadcast("where", where, "the input's", shape)
        return shape

    def _slice_axes(self) -> list[Mask]:
        """For each axis, whether the slices run along it."""
        frame, ndim = self.frame, len(self.shape)
        axes = self.integers("axis") if "axis" in self.call.options else None
        if axes is None:
            return [frame.zero.equals(0).like(k in self.slicing.axes) for k in range(ndim)]
        chosen, bound = frame.zero, max(ndim, 1)
        for k, axis in enumerate(axes):
            frame.misfit((axis < -bound) | (axis > bound - 1), AxisError, axis, ndim)
            bit = axis.like(1) << select(axis < 0, axis + bound, axis)
            if k:
                frame.misfit((chosen & bit) > 0, BadValue, "axis names the same axis twice")
            chosen |= bit
        return [(chosen >> k & 1) > 0 for k in range(ndim)]

    def count(self, axes: list[Mask], shape: Extents) -> Word:
        """The entries along the chosen axes."""
        extents = (select(chosen, extent, 1) for chosen, extent in zip(axes, shape, strict=False))
        return functools.reduce(operator.mul, extents, self.frame.zero.like(1))

    def real_option(self, name: str) -> ir.Value:
        kind = self.call.kinds[name]
        if isinstance(kind, types.Omitted):
            return _DOUBLE(known(kind))
        return self.frame.context.cast(self.frame.builder, self._values[name], kind, types.float64)

    def _derived(self, number: NumberOption) -> ir.Value:
        frame, precision = self.frame, self.slicing.precision
        if isinstance(kind := self.call.kinds[number.option], types.Omitted):
            return _DOUBLE(number.constant_for(known(kind), precision)[1])
        arguments = self.real_option(number.option), _DOUBLE(float(np.finfo(precision).tiny))
        _, constant = frame.call_compiled(_compiled(number), *((types.float64, each) for each in arguments))
        # By its bits, because the caller's fastmath would delete a comparison of floats.
        is_nan = Word(frame.builder, frame.builder.bitcast(constant, INT64)) & (2**63 - 1) > _INFINITY
        frame.misfit(is_nan, BadValue, f"{number.option} must be {number.requirement}")
        return constant

    def over(self, numerator: ir.Value, count: Word) -> ir.Value:
        """A finite float64 over a count, or over 1 if that is 0."""
        builder = self.frame.builder
        return builder.fdiv(numerator, builder.sitofp(select(count > 0, count, 1).llvm, _DOUBLE))

    def _mean_constants(self) -> dict[str, ir.Value]:
        averaged, builder = self.slicing.averaged, self.frame.builder
        if averaged is None:
            return {}
        fixed = [self.in_place.like(k in averaged) for k in range(len(self.shape))]
        count = self.count(self.along if averaged == self.slicing.axes else fixed, self.shape)
        constants = {"share": self.over(_DOUBLE(1), count)}
        if self.slicing.reduces:
            constants["mean_of_nothing"] = builder.bitcast(
                select(count > 0, count.like(0), _NAN).llvm, _DOUBLE
            )
        return constants

    def reduced_shape(self) -> Extents:
        pairs = list(zip(self.along, self.shape, strict=True))
        if self.slicing.keepdims:
            return tuple(
                select(chosen, self._grouping.count if self._grouping else 1, n) for chosen, n in pairs
            )
        kept = [self.frame.zero] * (len(self.shape) - len(self.slicing.axes))
        for chosen, extent in pairs:  # each axis that is kept pushes the others towards the front
            kept = [select(chosen, *pair) for pair in zip(kept, [*kept[1:], extent], strict=False)]
        return tuple(kept)

    def for_each_slice(self, array: NdArray) -> NdArray:
        """An array that broadcasts to the reduced shape, aligned."""
        strides = list(array.broadcast_to(self.reduced_shape()).strides)
        if self.slicing.keepdims:
            return array.viewed(self.shape, strides)
        aligned, zero = [], self.frame.zero
        for chosen in self.along:  # each axis that is kept takes the first stride that is left
            aligned.append(select(chosen, 0, [*strides, zero][0]))
            strides = [select(chosen, *pair) for pair in zip(strides, [*strides[1:], zero], strict=False)]
        return array.viewed(self.shape, aligned)

    def is_per_slice(self, name: str) -> bool:
        return self.slicing.reduces if name in LIKE_THE_VALUE else name in self.kernel.per_slice

    def _aligned(self, name: str, array: NdArray) -> NdArray:
        return self.for_each_slice(array) if self.is_per_slice(name) else array.broadcast_to(self.shape)

    def operands(self, precision: np.dtype) -> Arrays:
        """What the kernel reads of the arguments, by its own names."""
        return {own: self.arrays[name] for name, own in self.names.items()}

    def sweep(self, inputs: Arrays, results: Arrays, precision: np.dtype, shape: Extents) -> None:
        """One pass over aligned arrays."""
        frame, constants = self.frame, self.constants | self._mean_constants()
        per_slice = [name for name in inputs | results if self.is_per_slice(name)]
        along: Word | None = bits_of(self.along, frame.zero)
        if not self.kernel.has_slices and set(per_slice).isdisjoint(results):
            per_slice, along = [], None
        numbers = {name: frame.number(precision, x).broadcast_to(shape) for name, x in constants.items()}
        run_sweep(
            frame,
            self.kernel,
            precision,
            inputs | numbers,
            results,
            [*per_slice, *numbers],
            shape,
            along,
            along is None or len(self.slicing.axes) == len(shape),
        )

    def fill(self, inputs: Arrays, results: Arrays, precision: np.dtype, shape: Extents) -> None:
        """Find the results from aligned arrays, in as many passes as that takes."""
        self.sweep(inputs, results, precision, shape)

    def compute(self, directions: Arrays, results: Arrays, precision: np.dtype) -> None:
        """`directions` and `results` have the kernel's names, and their own shapes."""
        inputs = self.operands(precision) | directions
        inputs |= {name: converted(self.frame, x, precision) for name, x in inputs.items() if not x.ndim}
        inputs, results = (
            {name: self._aligned(name, x) for name, x in each.items()} for each in (inputs, results)
        )

        def fill(state: Arrays) -> None:
            self.fill(
                inputs | {name: self.for_each_slice(x) for name, x in state.items()},
                results,
                precision,
                self.shape,
            )

        if self._grouping is not None:
            groups = self.frame, self._grouping, self.along, self.is_per_slice
            fill_by_group(*groups, self.fill, inputs, results, precision, self.shape)
        elif self._state and directions.keys() == {"g"} and precision == self.slicing.precision:
            branch(self._has_state, lambda: fill(self._state), lambda: fill({}))
        else:
            fill({})

    def like_the_value(self, directions: Arrays, results: Arrays) -> None:
        self.compute(directions, results, self.slicing.precision)

    def _state_names(self) -> tuple[str, ...]:
        """A reduction's state is a few numbers for each slice, and saves `vjp` half its exps."""
        return self.kernel.state if self.slicing.reduces and self._grouping is None else ()

    def state_bytes(self) -> Word:
        slices = self.count([~chosen for chosen in self.along], self.shape)
        return slices * (len(self._state_names()) * self.slicing.precision.itemsize)

    def use_state(self, address: Word, is_there: Mask) -> None:
        self._has_state = is_there
        for name in self._state_names():
            self._state[name] = array = NdArray.packed(address, self.reduced_shape(), self.slicing.precision)
            address += array.size * array.dtype.itemsize

    def _tangents(self, v: Arrays) -> Arrays:
        return {f"v_{self.names[name]}": tangent for name, tangent in v.items()}

    def value(self, results: list[NdArray]) -> None:
        self.like_the_value({}, dict(zip(self.slicing.results, results, strict=True)) | self._state)

    def jvp(self, v: Arrays, result: NdArray) -> None:
        self.like_the_value(self._tangents(v), {"jvp": result})

    def gradient_name(self, derivative: str, name: str) -> str:
        return f"{derivative}_{self.names[name]}"

    def gradients(self, g: NdArray, v: Arrays | None, results: Arrays) -> None:
        frame, directions = self.frame, {"g": g} | self._tangents(v or {})
        for name, result in results.items():
            # A gradient has its own dtype's accuracy, which for integers may be more than the value's.
            precision = FLOAT64 if result.dtype == FLOAT64 else self.slicing.precision
            wanted = self.gradient_name("hvp" if v else "vjp", name)
            with frame.scope():
                if not self.may_broadcast(name):
                    self.compute(directions, {wanted: result}, precision)
                else:
                    self._summed_gradient(directions, wanted, result, precision)

    def may_broadcast(self, name: str) -> bool:
        return any(array.ndim for other, array in self.arrays.items() if other not in (name, "where"))

    def _summed_gradient(self, directions: Arrays, wanted: str, result: NdArray, precision: np.dtype) -> None:
        """Where the argument turns out to be broadcast, the terms go through a temporary."""
        frame, shape = self.frame, self.shape
        if result.ndim < len(shape) or result.dtype != precision:
            self.compute(directions, {wanted: (terms := frame.temporary(shape, precision))}, precision)
            add_up(frame, terms, result)
            return
        is_broadcast = differ(result.shape, shape, frame.zero)
        terms = frame.temporary(shape, precision, is_broadcast)
        self.compute(directions, {wanted: terms.if_else(is_broadcast, result)}, precision)
        with when(is_broadcast):
            add_up(frame, terms, result)
