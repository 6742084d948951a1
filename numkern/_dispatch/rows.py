"""How an op describes a launch on the rows of tables, and how that becomes a back end's work."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._ir.matrices import packed_strides
from .._ir.rows import RowOperand, RowWork, Sizes
from .._ir.slices import Axis, Launcher
from .axes import broadcast_strides, merged
from .devices import Device
from .lowering import check_out
from .task import Layout, Layouts, Shape

# glibc hands out used memory at these sizes, and clears it on one thread. Larger blocks are fresh pages.
_RECYCLED_BYTES = range(2**18, 2**25)


class RowInput(NamedTuple):
    name: str  # the kernel's name for it
    argument: str  # the user's; if there is no such argument, the kernel goes without
    shape: Shape | None = None  # for rows, what it broadcasts to, columns last; None for single numbers


class RowResult(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    has_columns: bool = False
    zeroed: bool = False  # the kernel writes only part of it


class RowTask(NamedTuple):
    kernel: str  # "family.name", the same in each back end
    precision: np.dtype
    sizes: Sizes
    inputs: tuple[RowInput, ...]
    results: tuple[RowResult, ...]  # `out=` stands for the first


def _operand(name: str, layout: Layout, rows_shape: Shape | None) -> RowOperand:
    shape = layout.shape if rows_shape is None else rows_shape
    strides, size = broadcast_strides(layout.shape, layout.strides, len(shape)), layout.dtype.itemsize
    axes = [Axis(extent, False, (stride,)) for extent, stride in zip(shape, strides, strict=True)]
    columns = Axis(1, False, ()) if rows_shape is None else axes.pop()
    # Any stride serves one item or none, so take the usual one.
    items = merged(axis for axis in reversed(axes) if axis.extent) or [Axis(1, False, (size,))]
    steps, extents = tuple(axis.strides[0] for axis in items), tuple(axis.extent for axis in items[:-1])
    column_stride = columns.strides[0] if columns.extent > 1 else size
    return RowOperand(name, layout.dtype, column_stride, steps, extents, rows_shape is not None)


def _packed(result: RowResult) -> Layout:
    extents = tuple(max(extent, 1) for extent in result.shape)
    return Layout(result.shape, packed_strides(extents, result.dtype.itemsize), result.dtype)


def _launcher(device: Device, work: RowWork) -> Launcher:
    return device.plan(work) if work.sizes.items and work.sizes.columns else lambda arrays: None


def _after_clearing(device: Device, work: RowWork, out: RowResult, place: int) -> Launcher:
    sizes = (
        Sizes(math.prod(out.shape[:-1]), out.shape[-1]) if out.has_columns else Sizes(math.prod(out.shape))
    )
    clear = _launcher(device, RowWork("embedding.clear", work.precision, (work.operands[place],), sizes))
    launch = _launcher(device, work)

    def both(arrays: tuple[Any, ...]) -> None:
        clear((arrays[place],))
        launch(arrays)

    return both


def plan_rows(
    device: Device, task: RowTask, layouts: Layouts
) -> tuple[Launcher, tuple[str, ...], list[Callable[[], Any]]]:
    """The launcher, the arguments to pass it first, and makers of the results apart from `out`."""
    inputs = [each for each in task.inputs if each.argument in layouts]
    results, first, has_out = list(map(_packed, task.results)), task.results[0], "out" in layouts
    if has_out:
        check_out(layouts["out"], first.shape, first.dtype)
        results[0] = layouts["out"]
    operands = [_operand(each.name, layouts[each.argument], each.shape) for each in inputs]
    cleared = first.zeroed and (has_out or math.prod(first.shape) * first.dtype.itemsize in _RECYCLED_BYTES)
    makers = []
    for result, layout in zip(task.results, results, strict=True):
        operands.append(_operand(result.name, layout, result.shape if result.has_columns else None))
        lazily = result.zeroed and not (cleared and result is first)
        makers.append(device.zeros(layout) if lazily else device.allocator(layout))
    work = RowWork(task.kernel, task.precision, tuple(operands), task.sizes)
    launch = _after_clearing(device, work, first, len(inputs)) if cleared else _launcher(device, work)
    return launch, tuple(each.argument for each in inputs), makers[has_out:]
