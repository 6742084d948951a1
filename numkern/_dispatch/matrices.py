"""Call a kernel on a batch of matrices like a generalised ufunc, on arrays that are already on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._ir.matrices import MatrixKernel, MatrixOperand, MatrixWork, packed_strides
from .._ir.slices import Axis, Launcher
from .arguments import PLANS_KEPT
from .axes import broadcast_strides, common_shape, merged
from .devices import Device
from .task import Layout, Shape


def _batch_strides(layout: Layout, core_ndim: int, ndim: int) -> Shape:
    split = len(layout.shape) - core_ndim
    return broadcast_strides(layout.shape[:split], layout.strides[:split], ndim)


@functools.lru_cache(PLANS_KEPT)
def _plan(
    device: Device, kernel: MatrixKernel, constants: tuple[float, ...], *described: tuple[Any, ...]
) -> tuple[Launcher, list[Callable[[], Any]]]:
    inputs = [Layout(*each) for each in described]
    precision, batches = kernel.precision or inputs[0].dtype, []
    sizes: dict[str, int] = {}
    for layout, core in zip(inputs, kernel.inputs, strict=True):
        split = len(layout.shape) - len(core)
        batches.append(layout.shape[:split])
        sizes.update(zip(core, layout.shape[split:], strict=True))
    batch = common_shape(*batches)
    shapes = [batch + tuple(sizes[axis] for axis in core) for core in kernel.results]
    results = [Layout(shape, packed_strides(shape, precision.itemsize), precision) for shape in shapes]
    makers = list(map(device.allocator, results))
    if 0 in batch:
        return lambda arrays: None, makers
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
    work = MatrixWork(kernel, precision, tuple(operands), extents, sizes, constants)
    return device.plan(work), makers


def run(device: Device, kernel: MatrixKernel, *inputs: Any, constants: tuple[float, ...] = ()) -> Any:
    """The kernel's result as a new array, or a tuple if there are several.

    Inputs are float32 or float64, and their shapes must fit: kernels check nothing.
    """
    inputs = tuple([x if x.shape else x[...] for x in inputs])  # NumPy's arithmetic may give a scalar
    launch, makers = _plan(device, kernel, constants, *[(x.shape, x.strides, x.dtype) for x in inputs])
    results = tuple([make() for make in makers])
    launch(inputs + results)
    return results if len(results) > 1 else results[0]
