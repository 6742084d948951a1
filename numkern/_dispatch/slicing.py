"""The shapes and dtypes of an op that works on slices of its broadcast arguments."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .axes import AxisLike, broadcast_shape, broadcasts_to, reduced_axes
from .dtypes import check_numeric, check_real, floating, precision_for, promote
from .task import Input, Layout, Layouts, Result, Shape, Task


@functools.lru_cache
def _reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if k in axes else extent for k, extent in enumerate(shape) if keepdims or k not in axes)


class Slicing(NamedTuple):
    shape: Shape
    axes: Shape
    keepdims: bool
    dtype: np.dtype
    constants: tuple[tuple[str, float], ...] = ()

    @property
    def precision(self) -> np.dtype:
        return precision_for(self.dtype)

    @property
    def reduced_shape(self) -> Shape:
        return _reduced_shape(self.shape, self.axes, self.keepdims)

    def per_slice(self, *names: str) -> tuple[Input, ...]:
        """Inputs with one number for each slice."""
        return tuple(Input(name, name, () if self.keepdims else self.axes, True) for name in names)

    def entry_result(self) -> Result:
        return Result("out", self.shape, self.dtype)

    def slice_result(self, name: str = "out") -> Result:
        return Result(name, self.reduced_shape, self.dtype, () if self.keepdims else self.axes, True)

    def state(self, *names: str) -> tuple[Result, ...]:
        """Results for each slice that later kernels read back, so in full precision."""
        return tuple(self.slice_result(name)._replace(dtype=self.precision) for name in names)

    def task(self, kernel: str, inputs: tuple[Input, ...], *results: Result) -> Task:
        return Task(kernel, self.shape, self.axes, self.precision, inputs, results, self.constants)

    def gradient_task(self, kernel: str, inputs: tuple[Input, ...], argument: Layout) -> Task:
        """An entrywise kernel's result in an argument's shape, summed over the axes it was broadcast on."""
        padded = (1,) * (len(self.shape) - len(argument.shape)) + argument.shape
        summed = tuple(k for k, extent in enumerate(self.shape) if padded[k] != extent)
        result = Result("out", argument.shape, floating(argument.dtype), per_slice=bool(summed))
        if not summed and any(each.per_slice for each in inputs):
            return self.task(kernel, inputs, result)
        entries = tuple(each._replace(per_slice=False) for each in inputs)
        return self.task(kernel, entries, result)._replace(axes=summed or None)


def slicing_of(
    layouts: Layouts, names: tuple[str, ...], axis: AxisLike, keepdims: bool = False, real: bool = False
) -> Slicing:
    """Check and broadcast those of the arguments `names` that were given, and `where`."""
    given = [name for name in names if name in layouts]
    for name in given:
        (check_real if real else check_numeric)(name, layouts[name].dtype)
    shape = broadcast_shape(layouts, given)
    if (where := layouts.get("where")) is not None:
        if where.dtype.kind != "b" and 0 not in where.shape:
            raise TypeError(f"where must be boolean, not {where.dtype}")
        if not broadcasts_to(where.shape, shape):
            raise ValueError(f"where of shape {where.shape} does not broadcast to the input's shape {shape}")
    return Slicing(
        shape, reduced_axes(axis, len(shape)), keepdims, promote([layouts[name] for name in given])
    )
