"""Call a kernel on a batch of matrices like a generalised ufunc, on arrays that are already on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._ir.matrices import MatrixOperand, MatrixWork, packed_strides, parse_cores
from .._ir.slices import Axis, Launcher
from .arguments import PLANS_KEPT
from .axes import broadcast_strides, common_shape, merged
from .devices import Device
from .task import Layout, Shape


def _batch_strides(layout: Layout, core_ndim: int, ndim: int) -> Shape:
    split = len(layout.shape) - core_ndim
    return broadcast_strides(layout.shape[:split], layout.strides[:split], ndim)


class MatrixFunction:
    """The kernel called `kernel` in each back end. Its `signature` is like "(d,d),(d)->(d),()".

    Inputs are float32 or float64, and their shapes must fit: kernels check nothing. Results are new arrays
    in the precision of the work, which is the first input's unless it is `fixed`.
    """

    def __init__(self, kernel: str, signature: str, fixed: np.dtype | None = None) -> None:
        self._kernel, self._fixed = kernel, fixed
        self._inputs, self._results = map(parse_cores, signature.split("->"))
        self._plan = functools.lru_cache(PLANS_KEPT)(self._make_plan)

    def _make_plan(
        self, device: Device, constants: tuple[float, ...], *described: tuple[Any, ...]
    ) -> tuple[Launcher, list[Callable[[], Any]]]:
        inputs = [Layout(*each) for each in described]
        precision, batches = self._fixed or inputs[0].dtype, []
        sizes: dict[str, int] = {}
        for layout, core in zip(inputs, self._inputs, strict=True):
            split = len(layout.shape) - len(core)
            batches.append(layout.shape[:split])
            sizes.update(zip(core, layout.shape[split:], strict=True))
        batch = common_shape(*batches)
        shapes = [batch + tuple(sizes[axis] for axis in core) for core in self._results]
        results = [Layout(shape, packed_strides(shape, precision.itemsize), precision) for shape in shapes]
        makers = list(map(device.allocator, results))
        if 0 in batch:
            return lambda arrays: None, makers
        pairs = list(zip(inputs + results, map(len, self._inputs + self._results), strict=True))
        steps = zip(*(_batch_strides(layout, ndim, len(batch)) for layout, ndim in pairs), strict=True)
        axes = merged([Axis(n, False, each) for n, each in zip(batch, steps, strict=True)][::-1])[::-1]
        operands = []
        for k, (layout, ndim) in enumerate(pairs):
            last = slice(len(layout.shape) - ndim, None)
            strides = tuple(axis.strides[k] for axis in axes)
            operands.append(
                MatrixOperand(
                    layout.dtype, k >= len(inputs), layout.shape[last], layout.strides[last], strides
                )
            )
        extents = tuple(axis.extent for axis in axes)
        work = MatrixWork(self._kernel, precision, tuple(operands), extents, sizes, constants)
        return device.plan(work), makers

    def __call__(self, device: Device, *inputs: Any, constants: tuple[float, ...] = ()) -> Any:
        """The result, or a tuple if there are several."""
        inputs = tuple([x if x.shape else x[...] for x in inputs])  # NumPy's arithmetic may give a scalar
        launch, makers = self._plan(device, constants, *[(x.shape, x.strides, x.dtype) for x in inputs])
        results = tuple([make() for make in makers])
        launch(inputs + results)
        return results if len(results) > 1 else results[0]
