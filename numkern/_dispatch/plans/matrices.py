"""Call a kernel on a batch of matrices like a generalised ufunc, on arrays that are already on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._cpu.planning import SERIAL_BYTES
from ..._ir.matrices import MatrixKernel, MatrixOperand, MatrixWork, packed_strides
from ..._ir.placeholders import OpenLauncher, Placeholder, power_of_two_from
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
    shapes = [batch + tuple(int(sizes.get(axis, axis)) for axis in core) for core in kernel.results]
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


@functools.lru_cache(PLANS_KEPT)
def _open_plan(
    kernel: MatrixKernel, constants: tuple[float, ...], described: Described, stand_in: int
) -> tuple[OpenLauncher, list[tuple[Shape, np.dtype]]] | None:
    """For up to `stand_in` items along the batch's first axis, with the results' other axes, if small."""
    work, results = _work(kernel, constants, _layouts(described))
    if not work.items or work.cost > SERIAL_BYTES:
        return None
    first = Placeholder(stand_in, 0, work.extents[0] // stand_in)  # it may have been merged with the next
    launch = CPU.plan(work._replace(extents=(first, *work.extents[1:])))
    return launch, [(each.shape[1:], each.dtype) for each in results]


def _plan_any_count(
    kernel: MatrixKernel, constants: tuple[float, ...], described: Described
) -> tuple[Launcher, Makers] | None:
    """Small batches share a plan for each power of two, so that a new number of points costs little."""
    ranks = [len(shape) - len(core) for shape, core in zip(described[::3], kernel.inputs, strict=True)]
    rank, rounded, count = max(ranks), list(described), 0
    for k, shape in enumerate(described[::3] if rank else ()):
        if ranks[k] == rank and shape[0] > 1:
            count = shape[0]
            rounded[3 * k] = power_of_two_from(count), *shape[1:]
    if not count or not (plan := _open_plan(kernel, constants, tuple(rounded), power_of_two_from(count))):
        return None
    launch, results = plan
    return partial(launch, count), [partial(np.empty, (count, *rest), dtype) for rest, dtype in results]


@functools.lru_cache(PLANS_KEPT)
def _plan(
    device: Device, kernel: MatrixKernel, constants: tuple[float, ...], described: Described
) -> tuple[Launcher, Makers]:
    if device is CPU and (shared := _plan_any_count(kernel, constants, described)):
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
