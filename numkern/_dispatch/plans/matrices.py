"""Call a kernel on a batch of matrices like a generalised ufunc, on arrays that are already on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._cpu.planning import SERIAL_BYTES
from ..._ir.matrices import MatrixKernel, MatrixOperand, MatrixWork, core_shape, packed_strides
from ..._ir.placeholders import OpenLauncher, Placeholder, filled_in, power_of_two_from, times
from ..._ir.slices import Axis, Launcher
from ..arrays.arguments import PLANS_KEPT
from ..arrays.axes import broadcast_strides, common_shape, merged
from ..devices import CPU, Device
from .recording import active
from .task import Layout, Shape

Described = tuple[Any, ...]  # each input's shape, strides and dtype in turn
Makers = list[Callable[[], Any]]
_SCALARS = frozenset(np.sctypeDict.values())  # which NumPy's arithmetic gives in place of 0-d arrays


def _batch_strides(layout: Layout, core_ndim: int, ndim: int) -> Shape:
    split = len(layout.shape) - core_ndim
    return broadcast_strides(layout.shape[:split], layout.strides[:split], ndim)


def _work(
    kernel: MatrixKernel, constants: tuple[float, ...], inputs: list[Layout]
) -> tuple[MatrixWork, list[Layout]]:
    """With the layouts of the results."""
    precision, batches = kernel.precision or inputs[0].dtype, []
    sizes: dict[str, int] = {}
    for layout, core in zip(inputs, kernel.inputs, strict=True):
        split = len(layout.shape) - len(core)
        batches.append(layout.shape[:split])
        sizes.update(zip(core, layout.shape[split:], strict=True))
    batch = common_shape(*batches)
    shapes = [batch + core_shape(core, sizes) for core in kernel.results]
    results = [Layout(shape, packed_strides(shape, precision.itemsize), precision) for shape in shapes]
    pairs = list(zip(inputs + results, map(len, kernel.inputs + kernel.results), strict=True))
    steps = zip(*(_batch_strides(layout, ndim, len(batch)) for layout, ndim in pairs), strict=True)
    axes = merged([Axis(n, False, each) for n, each in zip(batch, steps, strict=True)][::-1])[::-1]
    operands = []
    for k, (layout, ndim) in enumerate(pairs):
        last = slice(len(layout.shape) - ndim, None)
        strides = tuple(axis.strides[k] for axis in axes)
        operands.append(
            MatrixOperand(layout.dtype, k >= len(inputs), layout.shape[last], layout.strides[last], strides)
        )
    extents = tuple(axis.extent for axis in axes)
    return MatrixWork(kernel, precision, tuple(operands), extents, sizes, constants), results


def _layouts(described: Described) -> list[Layout]:
    return [Layout(*described[k : k + 3]) for k in range(0, len(described), 3)]


def _with_open_length(layout: Layout, core: tuple[str, ...], number: int, scaled: bool) -> Layout:
    """The core's first extent becomes the launch's `number`. If `scaled`, it multiplies batch strides."""
    shape, strides, split = list(layout.shape), list(layout.strides), len(layout.shape) - len(core)
    length = shape[split] = Placeholder(shape[split], number)
    if scaled:
        strides[:split] = [stride and times(length, stride) for stride in strides[:split]]
    return Layout(tuple(shape), tuple(strides), layout.dtype)


@functools.lru_cache(PLANS_KEPT)
def _open_plan(
    kernel: MatrixKernel,
    constants: tuple[float, ...],
    rounded: Described,
    most_items: int,
    opened: tuple[tuple[int, bool], ...],
) -> tuple[OpenLauncher, list[tuple[Shape, np.dtype]]] | None:
    """With the results' shapes and dtypes, if the work is small.

    A launch's numbers are the extent of the batch's first axis, and then a length for each input in `opened`.
    """
    inputs = _layouts(rounded)
    for number, (k, scaled) in enumerate(opened, 1):
        inputs[k] = _with_open_length(inputs[k], kernel.inputs[k], number, scaled)
    work, results = _work(kernel, constants, inputs)
    if not work.items or work.cost > SERIAL_BYTES:
        return None
    if most_items == 1:
        return CPU.plan(work), [(each.shape, each.dtype) for each in results]
    count = Placeholder(most_items, 0)
    first = Placeholder(most_items, 0, work.extents[0] // most_items)  # it may have been merged with the next
    launch = CPU.plan(work._replace(extents=(first, *work.extents[1:])))
    return launch, [((count, *each.shape[1:]), each.dtype) for each in results]


def _plan_any_size(
    kernel: MatrixKernel, constants: tuple[float, ...], described: Described
) -> tuple[Launcher, Makers] | None:
    """Small calls share a plan for each power of two, of the batch's first axis and of `kernel.lengths`."""
    splits = [len(shape) - len(core) for shape, core in zip(described[::3], kernel.inputs, strict=True)]
    rank, rounded, numbers, opened = max(splits), list(described), [1], []
    for k, (core, split) in enumerate(zip(kernel.inputs, splits, strict=True)):
        shape, strides = described[3 * k : 3 * k + 2]
        if split == rank > 0 and shape[0] > 1:
            numbers[0] = shape[0]
            shape = power_of_two_from(shape[0]), *shape[1:]
        if core and core[0] in kernel.lengths and (length := shape[split]) > 1:
            shape = *shape[:split], power_of_two_from(length), *shape[split + 1 :]
            if scaled := not any(stride % length for stride in strides[:split]):
                strides = *(stride // length for stride in strides[:split]), *strides[split:]
            numbers.append(length)
            opened.append((k, scaled))
        rounded[3 * k : 3 * k + 2] = shape, strides
    key = tuple(rounded), power_of_two_from(numbers[0]), tuple(opened)
    if numbers == [1] or not (plan := _open_plan(kernel, constants, *key)):
        return None
    launch, results = plan
    makers: Makers = [partial(np.empty, filled_in(shape, numbers), dtype) for shape, dtype in results]
    return partial(launch, *numbers), makers


@functools.lru_cache(PLANS_KEPT)
def _plan(
    device: Device, kernel: MatrixKernel, constants: tuple[float, ...], described: Described
) -> tuple[Launcher, Makers]:
    if device is CPU and (shared := _plan_any_size(kernel, constants, described)):
        return shared
    work, results = _work(kernel, constants, _layouts(described))
    return device.plan(work) if work.items else lambda arrays: None, list(map(device.allocator, results))


def run(device: Device, kernel: MatrixKernel, *inputs: Any, constants: tuple[float, ...] = ()) -> Any:
    """The kernel's result as a new array, or a tuple if there are several.

    Inputs are float32 or float64, and their shapes must fit: kernels check nothing.
    """
    described: Described = ()
    for x in inputs:
        if type(x) in _SCALARS:
            return run(device, kernel, *[x if x.shape else x[...] for x in inputs], constants=constants)
        described += x.shape, x.strides, x.dtype
    launch, makers = _plan(device, kernel, constants, described)
    results = (makers[0](),) if len(makers) == 1 else tuple([make() for make in makers])
    launch(inputs + results)
    if (recording := active()) is not None:
        recording.launched(launch, inputs + results, makers)
    return results if len(results) > 1 else results[0]
