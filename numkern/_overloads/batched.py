"""An op on batches of matrices in `@njit` code. It runs the op's `Kernels`, and nothing else."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from .._cpu.engine.linked import (
    INDEX,
    BadIndex,
    BadValue,
    Extents,
    Frame,
    NdArray,
    ResultUse,
    Target,
    converted,
    copy,
    differ,
    larger,
    result_cores,
    run_matrices,
    shape_template,
    unravelled,
)
from .._cpu.engine.matrices.storage import ENTRY_BYTES
from .._dispatch import Layout, Layouts
from .._dispatch.arrays.dtypes import FLOAT64
from .._ir.matrices import MatrixKernel
from .._lanes import Mask, select
from .._lanes.statements import rolled, when
from .._lanes.values import Word
from .._op_types.batched.op import BatchedOp
from .._op_types.batched.signature import Core, CoreAxis
from .._op_types.groups import Groups
from .call import Arrays, Emitter, ResultType, TypedCall
from .groups import as_grouping, check_groups

# A large item is cut along its separable axes, so that its tiles fill the lanes and stay in the cache.
_LEAST_TILED, _MOST_IN_TILE, _MOST_IN_STRIP = 24, 16, 128
_RUN = "run number"  # the name of the axis along which a result has an entry for each run


def _ceil_div(numerator: Word, denominator: Word | int) -> Word:
    return divmod(numerator + denominator - 1, denominator)[0]


def _fitted(name: str, layout: Layout, core: Core) -> Layout:
    """The stand-in for an array, in a call in which every size is 1."""
    ndim, sizes = len(layout.shape), {axis.name: 1 for axis in core.axes}
    if len(axes := core.kept(ndim, sizes)) > ndim:
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, core.axes))}), but is {ndim}-D")
    return layout._replace(shape=(1,) * (ndim - len(axes)) + tuple(axis.extent(sizes) for axis in axes))


class BatchedCall(TypedCall):
    op: BatchedOp

    def examine(self, layouts: Layouts) -> None:
        runs = None
        if self.has("groups") and self.op.runs:
            check_groups(self.kinds["groups"])
            runs = self.op.runs, 1
        stand_ins = layouts | self.options | {"groups": runs and Groups([0])}
        self.op.sort(tuple(map(stand_ins.get, self.op.places)))  # it may refuse a combination of them
        cores = self.op.cores(*self.options.values()).inputs
        fitted = {name: _fitted(name, layout, cores[name]) for name, layout in layouts.items()}
        self.batching = self.op.examine(fitted, *self.options.values())
        self.kernels = self.op.kernels(*self.options.values())
        self.results = [ResultType(each.dtype, len(each.shape)) for each in self.batching.results(runs)]

    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Emitter:
        return _BatchedEmitter(self, frame, values)


class _Labelled(NamedTuple):
    """An array that ends in all the `axes` of its core."""

    array: NdArray
    axes: tuple[CoreAxis, ...]

    def place(self, name: str) -> int | None:
        places = [
            k for k, axis in enumerate(self.axes, self.array.ndim - len(self.axes)) if axis.name == name
        ]
        return places[0] if places else None

    def cut(self, name: str, start: Word, length: Word) -> _Labelled:
        """The part for `length` places from `start` on, along the axis of this name if it has one."""
        if (k := self.place(name)) is None:
            return self
        array, extent = self.array, larger(length - self.axes[k - self.array.ndim].fewer, 0)
        shape = *array.shape[:k], extent, *array.shape[k + 1 :]
        return self._replace(array=array.viewed(shape, array.strides, start * array.strides[k]))

    def at(self, name: str, index: Word) -> _Labelled:
        """Without the axis of this name, if it has one."""
        if (k := self.place(name)) is None:
            return self
        array, axes = self.array, tuple(axis for axis in self.axes if axis.name != name)
        shape, strides = ((*each[:k], *each[k + 1 :]) for each in (array.shape, array.strides))
        return _Labelled(array.viewed(shape, strides, index * array.strides[k]), axes)

    def tiled(self, name: str, start: Word, width: Word, count: Word) -> _Labelled:
        """With `count` such parts as the last axis of its batch. One that lacks the axis broadcasts there."""
        array, split = self.cut(name, start, width).array, self.array.ndim - len(self.axes)
        if (k := self.place(name)) is None:
            return self._replace(array=array.with_axis(split) if split else array)
        shape = *array.shape[:split], count, *array.shape[split:]
        strides = *array.strides[:split], width * array.strides[k], *array.strides[split:]
        return self._replace(array=array.viewed(shape, strides))


class _LaunchArgs(NamedTuple):
    """One launch's operands. `results` are those that are wanted, by their places among the kernel's."""

    inputs: list[_Labelled]
    results: dict[int, _Labelled]
    batch: Extents

    def each(self, change: Callable[..., _Labelled], *arguments: object) -> _LaunchArgs:
        inputs = [change(each, *arguments) for each in self.inputs]
        return _LaunchArgs(inputs, {k: change(x, *arguments) for k, x in self.results.items()}, self.batch)


class _BatchedEmitter(Emitter):
    def __init__(self, call: BatchedCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        super().__init__(call, frame, values)
        self._call, self._op, self._batching = call, call.op, call.batching
        self._cores, self._sizes = self._batching.signature.inputs, dict[str, Word]()
        self._lanes = ENTRY_BYTES // self._batching.precision.itemsize
        self._sources: dict[str, str] = {}  # the array that gave each size
        self._left_out: dict[str, list[Mask]] = {}
        batches = {
            name: self._check_core(name, core) for name, core in self._cores.items() if name in self.arrays
        }
        self._batch = frame.broadcast_shape(batches, "batches")
        self._grouping = None
        if call.has("groups") and (runs := self._op.runs):
            self._grouping = as_grouping(frame, call.kinds["groups"], values["groups"])
            self._grouping.check_runs(frame, "groups", self._sizes[runs])
        self.shapes = [self._result_shape(core) for core in self._batching.signature.results]
        self.may_fail = bool(call.kernels.faults)

    def _extent(self, axis: CoreAxis) -> Word:
        return larger(self._sizes.get(axis.name, self.frame.zero + 1) - axis.fewer, 0)

    def _check_core(self, name: str, core: Core) -> Extents:
        """Learn or check the sizes of an argument's axes, and give its batch's shape."""
        frame, shape, kept = self.frame, self.arrays[name].shape, len(self._batching.kept[name])
        missing, self._left_out[name] = frame.zero + (len(core.axes) - kept), []
        optional = sum(axis.optional for axis in core.axes)
        # An array that lacks optional axes lacks the first that can have length 1, or else the last.
        for axis in core.axes:
            may = self._extent(axis).equals(1) | ~(missing < optional)
            self._left_out[name].append(left_out := may & (missing > 0) & may.like(axis.optional))
            missing, optional = missing - select(left_out, 1, frame.zero), optional - axis.optional
        whole = self._whole(name, self.arrays[name]).array
        extents = whole.shape[whole.ndim - len(core.axes) :]
        for axis, extent in zip(core.axes, extents, strict=True):
            self._sizes.setdefault(axis.name, extent + axis.fewer)
        wanted = tuple(map(self._extent, core.axes))
        for axis, extent, own in zip(core.axes, extents, wanted, strict=True):
            if axis.name in self._sources:
                source, hint = self._sources[axis.name], self._op.hints.get(name)
                message = f"{source} has {{}} {axis.name}, so {name} must end in {shape_template(wanted)}"
                message += f", but has shape {shape_template(shape)}{f'; {hint}' if hint else ''}"
                frame.misfit(~extent.equals(own), BadValue, message, self._sizes[axis.name], *wanted, *shape)
            self._sources.setdefault(axis.name, name)
        return shape[: len(shape) - kept]

    def _whole(self, name: str, array: NdArray) -> _Labelled:
        """An array like the argument of this name, with the axes that it leaves out."""
        axes, zero = self._cores[name].axes, self.frame.zero
        split = array.ndim - len(self._batching.kept[name])
        if array.ndim - split == len(axes):
            return _Labelled(array, axes)
        shape, strides = list(array.shape[:split]), list(array.strides[:split])
        for found, own, filler in (
            (shape, array.shape[split:], zero + 1),
            (strides, array.strides[split:], zero),
        ):
            left = [*own, filler]
            for left_out in self._left_out[name]:  # each axis that is present takes the first that is left
                found.append(select(left_out, filler, left[0]))
                left = [select(left_out, *pair) for pair in zip(left, [*left[1:], filler], strict=True)]
        return _Labelled(array.viewed(shape, strides), axes)

    def _is_by_run(self, core: Core) -> bool:
        return self._grouping is not None and all(axis.name != self._op.runs for axis in core.axes)

    def _result_shape(self, core: Core) -> Extents:
        by_run = (self._grouping.count,) if self._grouping and self._is_by_run(core) else ()
        return *self._batch, *by_run, *map(self._extent, self._batching.result_axes(core))

    def _like_result(self, core: Core, array: NdArray) -> _Labelled:
        """With the axes that the result leaves out. An axis over the runs counts as the core's first."""
        axes = (CoreAxis(_RUN),) * self._is_by_run(core) + core.axes
        for k, axis in enumerate(axes, len(self._batch)):
            if axis.name != _RUN and axis not in self._batching.result_axes(core):
                array = array.with_axis(k)
        return _Labelled(array, axes)

    def _input(self, name: str, array: NdArray | None, fill: float, precision: np.dtype) -> _Labelled:
        """An argument or its tangent. One that was not given is its `fill` everywhere."""
        precision = FLOAT64 if self._cores[name].integers else precision
        if array is None:
            axes = self._cores[name].axes
            return _Labelled(
                self.frame.number(precision, fill).broadcast_to(tuple(map(self._extent, axes))), axes
            )
        is_read_in_place = array.dtype.kind == "f" and name in self._op.judged
        return self._whole(name, array if is_read_in_place else converted(self.frame, array, precision))

    def _inputs(self, g: NdArray | None, v: Arrays | None, precision: np.dtype) -> list[_Labelled]:
        op, first = self._op, self._batching.signature.results[0]
        inputs = [
            self._input(name, self.arrays.get(name), op.fills.get(name, 0), precision) for name in op.arrays
        ]
        if g is not None:
            inputs.append(
                self._like_result(first, converted(self.frame, g, precision).broadcast_to(self.shapes[0]))
            )
        return inputs + [self._input(name, v.get(name), 0, precision) for name in op.differentiable if v]

    @functools.cached_property
    def _separable(self) -> list[str]:
        present = {axis.name for axis in self._batching.result_axes(self._batching.signature.results[0])}
        return [name for name in self._op.separable if name in present]

    def _is_tiled(self) -> Mask:
        """Whether the lanes are better filled by tiles of one item than by the batch."""
        if not self._separable:
            return self.frame.zero > 0
        items = functools.reduce(larger, self._batch, self.frame.zero)
        least = select(items < self._lanes // 2, _LEAST_TILED, items.like(self._lanes * _MOST_IN_TILE))
        return ~(self._sizes[self._separable[-1]] < least)

    def _in_runs(self, work: _LaunchArgs) -> Iterator[_LaunchArgs]:
        if self._grouping is None or self._op.runs is None:
            yield work
            return
        for group, start, length in self._grouping.runs():
            yield work.each(_Labelled.cut, self._op.runs, start, length).each(_Labelled.at, _RUN, group)

    def _in_strips(self, work: _LaunchArgs, names: list[str]) -> Iterator[_LaunchArgs]:
        if not names:
            yield work
            return
        size = self._sizes[names[0]]
        most = select(self._is_tiled(), _MOST_IN_STRIP, larger(size, 1))
        for k in rolled(larger(_ceil_div(size, most), 1)):
            yield from self._in_strips(
                work.each(_Labelled.cut, names[0], k * most, (size - k * most).minimum(most)), names[1:]
            )

    def _in_tiles(self, work: _LaunchArgs) -> Iterator[_LaunchArgs]:
        """Tiles of one width, and then what is left over as tiles of width 1."""
        if not self._separable:
            yield work
            return
        *others, name = self._separable
        size, is_tiled = self._sizes[name], self._is_tiled()
        vectors = larger(_ceil_div(size, self._lanes * _MOST_IN_TILE), 1)
        width = select(is_tiled, _ceil_div(size, vectors * self._lanes), size)
        count = select(is_tiled, divmod(size, larger(width, 1))[0], 1)
        rest = size - count * width
        for strip in self._in_strips(work, others):
            for turn in rolled(select(rest > 0, 2, rest.like(1))):
                tiles = select(turn > 0, rest, count)
                tiled = strip.each(
                    _Labelled.tiled, name, turn * count * width, select(turn > 0, 1, width), tiles
                )
                yield tiled._replace(batch=(*strip.batch, tiles))

    def _raise_first_fault(self, codes: NdArray) -> None:
        frame, faults = self.frame, self._call.kernels.faults
        place = ", at batch index (" + "".join(f"{{{k + 1}}}, " for k in range(len(self._batch)))
        place = (place[:-2] + "," * (len(self._batch) == 1) + ")") * bool(self._batch)
        templates = tuple(fault.message.format(step="{0}") + place for fault in faults)
        for item in rolled(codes.size):
            with when((code := codes.integer(item)) > 0, likely=False):
                step, kind = divmod(code - 1, len(faults))
                index = unravelled(item, codes.shape)
                for error in BadValue, BadIndex:
                    raised = sum(
                        1 << k
                        for k, fault in enumerate(faults)
                        if issubclass(error, fault.error) and not (self._call.tolerant and fault.is_numerical)
                    )
                    if raised:
                        frame.refuse(
                            (kind.like(raised) >> kind & 1) > 0, error, templates, kind, step, *index
                        )

    def _launch(
        self,
        kernel: MatrixKernel | None,
        whole: _LaunchArgs,
        precision: np.dtype,
        roles: dict[int, Word] | None = None,
        constants: tuple[NdArray, ...] = (),
    ) -> None:
        assert kernel is not None
        frame, signature, has_faults = self.frame, self._batching.signature, bool(self._call.kernels.faults)
        # One item may be too long for float32 to count its steps, and is no slower in float64.
        counts = any(core.integers for core in (*signature.inputs.values(), *signature.results))
        for run in self._in_runs(whole):
            for work in self._in_tiles(run):
                with frame.scope():
                    inputs = [each.array for each in work.inputs]
                    nowhere = frame.number(precision)
                    targets = [
                        Target(nowhere.broadcast_to(core), ResultUse.DROPPED.value)
                        for core in result_cores(kernel, inputs)
                    ]
                    for k, result in work.results.items():
                        targets[k] = Target(result.array, roles[k] if roles else ResultUse.WRITTEN.value)
                    if has_faults:
                        targets[-1] = Target(frame.temporary(work.batch, INDEX))
                    inputs += constants
                    run_matrices(
                        frame, kernel, precision, inputs, targets, work.batch, FLOAT64 if counts else None
                    )
                    if has_faults:
                        self._raise_first_fault(targets[-1].array)

    def value(self, results: list[NdArray]) -> None:
        self._like_the_value(self._call.kernels.value, None, results)

    def jvp(self, v: Arrays, result: NdArray) -> None:
        self._like_the_value(self._call.kernels.jvp, v, [result])

    def _like_the_value(self, kernel: MatrixKernel | None, v: Arrays | None, results: list[NdArray]) -> None:
        precision, wholes = (
            self._batching.precision,
            map(self._like_result, self._batching.signature.results, results),
        )
        self._launch(
            kernel,
            _LaunchArgs(self._inputs(None, v, precision), dict(enumerate(wholes)), self._batch),
            precision,
        )

    def _is_summed(self, gradient: _Labelled) -> Mask:
        """Whether several items, runs or tiles have a part in each of its entries."""
        zero, own = self.frame.zero, gradient.array.shape[: gradient.array.ndim - len(gradient.axes)]
        summed = differ((zero + 1,) * (len(self._batch) - len(own)) + own, self._batch, zero)
        lacks_an_axis = any(gradient.place(name) is None for name in self._separable)
        return (
            summed | summed.like(self._grouping is not None) | self._is_tiled() & summed.like(lacks_an_axis)
        )

    def gradients(self, g: NdArray, v: Arrays | None, results: Arrays) -> None:
        frame, kernels = self.frame, self._call.kernels
        # A gradient has its own dtype's accuracy, which for integers may be more than the value's.
        precision = np.result_type(self._batching.precision, *(result.dtype for result in results.values()))
        wholes, roles, sums = {}, {}, []
        for name, result in results.items():
            k, is_summed = self._op.differentiable.index(name), self._is_summed(self._whole(name, result))
            total = frame.temporary(result.shape, FLOAT64, is_summed)
            with when(is_summed):
                copy(frame, frame.number(FLOAT64, 0.0), total)
            wholes[k] = self._whole(name, total.if_else(is_summed, result)._replace(dtype=result.dtype))
            roles[k] = select(is_summed, ResultUse.ADDED.value, frame.zero + ResultUse.WRITTEN.value)
            sums.append((is_summed, total, result))
        wanted = (
            () if v else tuple(frame.number(precision, float(name in results)) for name in kernels.optional)
        )
        work = _LaunchArgs(self._inputs(g, v, precision), wholes, self._batch)
        self._launch(kernels.hvp if v else kernels.vjp, work, precision, roles, wanted)
        for is_summed, total, result in sums:
            with when(is_summed):
                copy(frame, total, result)
