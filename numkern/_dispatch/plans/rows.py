"""How an op describes a launch on the rows of tables, and how that becomes a back end's work."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._cpu import planning
from ..._formulas.tables.embedding import Clear
from ..._ir.matrices import packed_strides
from ..._ir.placeholders import OpenLauncher
from ..._ir.rows import Constants, RowKernel, RowOperand, RowWork
from ..._ir.slices import Axis, Launcher
from ..arrays.axes import broadcast_strides, merged
from ..devices import CPU, Device
from .lowering import check_out
from .task import Layout, Layouts, Shape

# glibc hands out used memory at these sizes, and clears it on one thread. Larger blocks are fresh pages.
_RECYCLED_BYTES = range(2**18, 2**25)
_FAULT = Layout((1,), (8,), np.dtype(np.int64))


class FaultError(Exception):
    """A kernel met a bad index or offset. The op finds out which, and raises the user's error."""


class RowResult(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    zeroed: bool = False  # the kernel writes only part of it


_NO_RESULT = RowResult("", (), _FAULT.dtype)  # the result of a task that only checks


class RowTask(NamedTuple):
    """One launch of a `RowKernel`.

    Every array that the task is run on is an operand of the kernel, by default under its own name.
    """

    kernel: type[RowKernel]
    precision: np.dtype
    n: Constants
    results: tuple[RowResult, ...]  # `out=` stands for the first
    broadcast: tuple[tuple[str, Shape], ...] = ()  # operands that stand for a larger shape
    renamed: tuple[tuple[str, str], ...] = ()  # arrays, and the kernel's names for them
    checks: bool = False  # whether the kernel gets the operand `fault`, and so may raise `FaultError`


def _operand(task: RowTask, name: str, layout: Layout) -> RowOperand:
    shape, size = dict(task.broadcast).get(name, layout.shape), layout.dtype.itemsize
    has_rows = task.kernel.operands()[name]
    if shape == layout.shape and len(shape) == 1 + has_rows and min(shape) > 1:  # nothing to merge
        return RowOperand(name, layout.dtype, layout.strides[1] if has_rows else size, layout.strides[:1], ())
    strides = broadcast_strides(layout.shape, layout.strides, len(shape))
    axes = [Axis(extent, False, (stride,)) for extent, stride in zip(shape, strides, strict=True)]
    columns = axes.pop() if has_rows else Axis(1, False, ())
    # Any stride serves one item or none, so take the usual one.
    items = merged(axis for axis in reversed(axes) if axis.extent) or [Axis(1, False, (size,))]
    steps, extents = tuple(axis.strides[0] for axis in items), tuple(axis.extent for axis in items[:-1])
    return RowOperand(name, layout.dtype, columns.strides[0] if columns.extent > 1 else size, steps, extents)


def _packed(result: RowResult) -> Layout:
    extents = tuple(max(extent, 1) for extent in result.shape)
    return Layout(result.shape, packed_strides(extents, result.dtype.itemsize), result.dtype)


def _named(task: RowTask, layouts: Layouts) -> Layouts:
    """The kernel's operands, in the order of a launch's arrays."""
    renamed = dict(task.renamed)
    named = {renamed.get(name, name): layout for name, layout in layouts.items() if name != "out"}
    named |= {result.name: _packed(result) for result in task.results}
    if "out" in layouts:
        check_out(layouts["out"], task.results[0].shape, task.results[0].dtype)
        named[task.results[0].name] = layouts["out"]
    return named | {"fault": _FAULT} if task.checks else named


def _work(task: RowTask, named: Layouts) -> RowWork:
    task.kernel.check_operands([*named, *dict(task.broadcast)])
    return RowWork(
        task.kernel, task.precision, tuple([_operand(task, *each) for each in named.items()]), task.n
    )


def _launcher(device: Device, work: RowWork) -> Launcher:
    return device.plan(work) if work.n.items and work.n.columns else lambda arrays: None


def _after_clearing(device: Device, work: RowWork, shape: Shape, place: int) -> Launcher:
    n = Constants(math.prod(shape[:-1]), shape[-1])
    clear = _launcher(device, RowWork(Clear, work.precision, (work.operands[place],), n))
    launch = _launcher(device, work)

    def both(arrays: tuple[Any, ...]) -> None:
        clear((arrays[place],))
        launch(arrays)

    return both


def _raising_faults(device: Device, launch: OpenLauncher) -> Callable[..., None]:
    """Numbers for the plan's placeholders come after the arrays."""
    new_flag = device.zeros(_FAULT)

    def checked(arrays: tuple[Any, ...], *numbers: int) -> None:
        launch(*numbers, (*arrays, fault := new_flag()))
        if device.download(fault)[0]:
            raise FaultError

    return checked


def plan_rows(
    device: Device, task: RowTask, layouts: Layouts
) -> tuple[Launcher, tuple[str, ...], list[Callable[[], Any]]]:
    """The launcher, the arrays to pass it first, and makers of the results apart from `out`."""
    inputs, has_out = tuple(name for name in layouts if name != "out"), "out" in layouts
    first, named = task.results[0] if task.results else _NO_RESULT, _named(task, layouts)
    work = _work(task, named)
    cleared = first.zeroed and (has_out or math.prod(first.shape) * first.dtype.itemsize in _RECYCLED_BYTES)
    launch = _after_clearing(device, work, first.shape, len(inputs)) if cleared else _launcher(device, work)
    makers = [
        (device.zeros if each.zeroed and not (cleared and each is first) else device.allocator)(
            named[each.name]
        )
        for each in task.results[has_out:]
    ]
    return _raising_faults(device, launch) if task.checks else launch, inputs, makers


def plan_any_count(task: RowTask, layouts: Layouts) -> Callable[..., None]:
    """A function `(arrays, *n)` on one CPU thread, for a task that checks and any `n` of the same columns.

    The arrays must be laid out as these are, apart from their number of items.
    """
    return _raising_faults(CPU, planning.plan_any_count(_work(task, _named(task, layouts))))
