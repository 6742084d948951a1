"""From a task on the user's shapes to a back end's work: broadcast as strides, then sort and merge axes."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..._ir.slices import Axis, Operand, Work
from ..arrays.axes import merged
from .task import Layout, Layouts, Result, Shape, Span, Task


class Lowered(NamedTuple):
    work: Work
    inputs: tuple[str, ...]  # the arguments to pass, before the results
    results: tuple[Layout, ...]
    order: list[int]  # the task's axes, closest in memory first


@functools.lru_cache(1024)
def _positions(ndim: int, lacks: Shape, rank: int) -> Shape:
    """Which axes of the task the axes of an operand stand for. They are too few if it has too many."""
    present = tuple(k for k in range(ndim) if k not in lacks)
    return present[max(len(present) - rank, 0) :]


def _aligned_strides(name: str, layout: Layout, lacks: Shape, shape: Shape) -> Shape:
    strides, positions = [0] * len(shape), _positions(len(shape), lacks, len(layout.shape))
    fits = len(positions) == len(layout.shape)
    for k, extent, stride in zip(positions, layout.shape, layout.strides, strict=False):
        fits &= extent in (1, shape[k])
        strides[k] = stride if extent > 1 else 0
    if not fits:
        target = tuple(extent for k, extent in enumerate(shape) if k not in lacks)
        raise ValueError(f"{name} of shape {layout.shape} does not broadcast to shape {target}")
    return tuple(strides)


def _memory_order(shape: Shape, inputs: list[Shape]) -> list[int]:
    """The axes from closest to farthest in the first input that is not broadcast, or else in C order."""
    order = list(reversed(range(len(shape))))
    for strides in inputs:
        if all(stride or extent <= 1 for stride, extent in zip(strides, shape, strict=True)):
            return sorted(order, key=lambda k: abs(strides[k]))
    return order


def in_order(shape: Shape, dtype: np.dtype, closest_first: list[int]) -> Layout:
    """Of an array without gaps."""
    strides, stride = [0] * len(shape), dtype.itemsize
    for axis in closest_first:
        strides[axis] = stride
        stride *= shape[axis] or 1
    return Layout(shape, tuple(strides), dtype)


def _fresh_layout(result: Result, ndim: int, order: list[int]) -> Layout:
    """A result keeps its input's order in memory, as NumPy's do."""
    positions = _positions(ndim, result.lacks, len(result.shape))
    return in_order(result.shape, result.dtype, [positions.index(k) for k in order if k in positions])


def check_out(out: Layout, shape: Shape, dtype: np.dtype) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    if out.dtype.type is not dtype.type:
        raise ValueError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
    if 0 not in shape and any(
        extent > 1 and not stride for extent, stride in zip(shape, out.strides, strict=True)
    ):
        raise ValueError("out is a broadcast view, whose entries share memory")


def _merged(axes: list[Axis], operands: int, any_slices: bool) -> tuple[Axis, ...]:
    """With `any_slices`, the closest axis is the slices'."""
    empty = {axis.reduced for axis in axes if axis.extent == 0}
    axes = merged(axis for axis in axes if axis.reduced not in empty)
    if any_slices and axes:
        axes[0] = axes[0]._replace(reduced=True)
    missing = [reduced for reduced in (True, False) if all(axis.reduced != reduced for axis in axes)]
    return (*axes, *(Axis(int(reduced not in empty), reduced, (0,) * operands) for reduced in missing))


def _spanned(axis: Axis, span: Span, starts: list[int]) -> tuple[Axis, Shape]:
    """The part of an axis that a span covers, and each operand's offset to where it begins."""
    lead, sign = (span.length - 1, -1) if span.backward and span.length else (0, 1)
    offsets = tuple((start + lead) * stride for start, stride in zip(starts, axis.strides, strict=True))
    return Axis(span.length, True, tuple(sign * stride for stride in axis.strides)), offsets


def lower(task: Task, layouts: Layouts) -> Lowered:
    inputs = task.inputs
    strides = [
        _aligned_strides(each.argument, layouts[each.argument], each.lacks, task.shape) for each in inputs
    ]
    order = _memory_order(task.shape, strides)
    results = [_fresh_layout(result, len(task.shape), order) for result in task.results]
    if "out" in layouts:
        check_out(layouts["out"], results[0].shape, results[0].dtype)
        results[0] = layouts["out"]
    operands = [Operand(each.name, layouts[each.argument].dtype, each.per_slice, False) for each in inputs]
    for result, layout in zip(task.results, results, strict=True):
        strides.append(_aligned_strides(result.name, layout, result.lacks, task.shape))
        operands.append(Operand(result.name, layout.dtype, result.per_slice, True))
    across = list(zip(*strides, strict=True))
    axes = [Axis(task.shape[k], k in (task.axes or ()), across[k]) for k in order]
    offsets = (0,) * len(operands)
    if task.span is not None:
        if not task.axes:  # a single number is a slice of one
            axes = [Axis(1, True, offsets)]
        along = [axis.reduced for axis in axes].index(True)
        starts = [each.start for each in inputs] + [each.start for each in task.results]
        axes[along], offsets = _spanned(axes[along], task.span, starts)
    joined = _merged(axes, len(operands), any_slices=task.axes is None)
    work = Work(task.kernel, task.precision, tuple(operands), joined, offsets, task.constants)
    return Lowered(work, tuple(each.argument for each in inputs), tuple(results), order)
