"""Products of stacks of large matrices, plain or in log space: by the CPU's own tiles, or by a library."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from numkern._cpu.kernels import tiled_matmul as tiled
from numkern._dispatch import Arguments, Layouts, Operands, Slicing
from numkern._dispatch.arrays.arguments import PLANS_KEPT, layouts_from, layouts_key
from numkern._dispatch.arrays.axes import common_shape
from numkern._dispatch.devices import CPU, Device, empty
from numkern._dispatch.plans.rows import RowResult, RowTask, plan_rows
from numkern._dispatch.plans.task import Layout, Task
from numkern._formulas.matmul.large import FACTORS, Finish
from numkern._ir.rows import Constants
from numkern._ir.stages import Kernel
from numkern._ir.typing import Array

_MOST_TERMS = 2**13  # beyond these, the tiles' panels leave the cache
_LEAST_LINES = 9  # with fewer rows and columns, most of a tile would be padding


def in_tiles(device: Device, a: Array, b: Array) -> bool:
    return device is CPU and a.shape[-1] <= _MOST_TERMS and max(a.shape[-2], b.shape[-1]) >= _LEAST_LINES


def _described(x: Array) -> tuple[Any, ...]:
    return x.shape, x.strides, x.dtype


@functools.lru_cache(PLANS_KEPT)
def _tiling(left: tuple[Any, ...], right: tuple[Any, ...], in_logs: bool, lower: bool = False) -> Any:
    a, b = Layout(*left), Layout(*right)
    return tiled.plan(a, b, common_shape(a.shape[:-2], b.shape[:-2]), in_logs, lower)


def matmul(device: Device, a: Array, b: Array, lower: bool = False) -> Array:
    """`a @ b`, or only its `lower` triangle, for arrays of one precision that are not empty."""
    return _tiling(_described(a), _described(b), False, lower)(a, b)[0] if in_tiles(device, a, b) else a @ b


def _describe_stages(layouts: Layouts, kernel: Kernel, wanted: tuple[str, ...], axis: int | None) -> Task:
    shape, dtype = common_shape(*(x.shape for x in layouts.values())), next(iter(layouts.values())).dtype
    operands, axes = tuple((name, name) for name in layouts), () if axis is None else (axis % len(shape),)
    reduces = "value" in kernel.per_slice
    return Slicing(kernel, operands, shape, axes, dtype, dtype, reduces).task(layouts, wanted)


def staged(
    kernel: Kernel, wanted: tuple[str, ...], axis: int | None = None, /, **arrays: Array
) -> tuple[Array, ...]:
    """Some results of a kernel on slices along `axis`, for a device's arrays of one precision."""
    return Operands(Arguments(arrays, ())).run(_describe_stages, (kernel, wanted, axis))


@functools.lru_cache(PLANS_KEPT)
def _finishing(device: Device, described: tuple[Any, ...]) -> Any:
    layouts = layouts_from((), described)
    (*batch, n, m), dtype, k = layouts["out"].shape, layouts["out"].dtype, layouts["a"].shape[-1]
    shapes = {"a": (n, k), "b": (k, m), "row_shifts": (n,), "column_shifts": (m,)}
    task = RowTask(
        Finish,
        dtype,
        Constants(math.prod(batch) * n, m, length=k, rows=n),
        (RowResult("out", (*batch, n, m), dtype),),
        tuple((name, (*batch, *core)) for name, core in shapes.items() if name in layouts),
    )
    return plan_rows(device, task, layouts)


def _finish(device: Device, **arrays: Array) -> Array:
    launch, names, _ = _finishing(device, layouts_key(arrays))
    launch((*(arrays[name] for name in names), arrays["out"]))
    return arrays["out"]


def log_product(device: Device, a: Array, b: Array) -> Array:
    """`log(exp(a) @ exp(b))`, for arrays of one precision that are not empty."""
    if in_tiles(device, a, b):
        out, in_doubt = _tiling(_described(a), _described(b), True)(a, b)
        return _finish(device, a=a, b=np.ascontiguousarray(b), out=out) if in_doubt else out
    rows, row_shifts = staged(FACTORS, ("factor", "shift"), -1, x=a)
    columns, column_shifts = staged(FACTORS, ("factor", "shift"), -2, x=b)
    product = rows @ columns
    del rows, columns  # the result can then have their memory
    out = empty(device, product.shape, product.dtype)
    return _finish(
        device, a=a, b=b, row_shifts=row_shifts, column_shifts=column_shifts, product=product, out=out
    )
