"""Run a contraction or a plain sum on a device's arrays, all of which have the same number of axes."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._cpu.kernels import contractions as tiled
from ..._cpu.kernels.contractions import ContractionOperand, Extents, Indexing, Strides
from ..._dispatch import Arguments, Input, Layouts, Operands, Result, Task
from ..._dispatch.arrays.arguments import PLANS_KEPT, layouts_from, layouts_key
from ..._dispatch.arrays.axes import broadcast_strides, common_shape
from ..._dispatch.devices import CPU, Device, transposed
from ..._dispatch.plans.task import Shape
from ..._formulas.lazy.contractions import (
    LEFT,
    LIKE_OUT,
    RIGHT,
    SQUARED_DIFFERENCES,
    Contraction,
    finish,
    kernel_of,
    unrolled_kernel_of,
)
from ..._ir.matrices import packed_strides
from ..._ir.slices import ceil_div
from ..._ir.typing import Array

Arrays = dict[str, Array]

# With fewer coordinates, the passes around a GPU's product cost more than taking differences.
_FEWEST_EXPANDED = 32
# An entry can bear this many times the rounding of a product of its own size.
_MOST_CANCELLING = 3
_MOST_UNROLLED = 8  # numbers of a row of `right` and of its tangent, which a GPU's thread then holds


class Along(enum.IntEnum):
    """An axis of a contraction."""

    LEFT, RIGHT, TERMS = range(3)


def on_device(device: Device, arrays: Arrays) -> Operands:
    arguments = Arguments.of_numpy(arrays)
    arguments.device = device
    return Operands(arguments)


def _given(arrays: dict[str, Array | None]) -> Arrays:
    return {name: x for name, x in arrays.items() if x is not None}


def _describe_sum(layouts: Layouts, contraction: Contraction | None) -> Task:
    out, names = layouts["out"], [name for name in layouts if name != "out"]
    shape = common_shape(*(layout.shape for layout in layouts.values()))
    axes = tuple(k for k, extent in enumerate(shape) if out.shape[k] != extent)
    inputs = tuple(Input(name, name, per_slice=bool(axes) and name in LIKE_OUT) for name in names)
    result = Result("value", out.shape, out.dtype, per_slice=bool(axes))
    return Task(kernel_of(contraction, bool(axes)), shape, axes or None, out.dtype, inputs, (result,))


def sum_into(device: Device, out: Array, a: Array, **others: Array | None) -> None:
    """`out = sum(a * b) * scale + bias + earlier`, over the axes that `out` has one entry on.

    Only `a` must be given, and a 0 in it drops its term.
    """
    on_device(device, {"a": a} | _given(others)).fill(_describe_sum, (None,), out)


def _expanded_distances(device: Device, x: Array, y: Array, scale: Array | None) -> Array | None:
    """By a library's product, unless the expansion of the square cancels too much in some entry."""
    centre = y.sum(-2, keepdims=True) / y.shape[-2]
    x, y = x - centre, y - centre
    norms = (x * x).sum(-1, keepdims=True) + transposed((y * y).sum(-1, keepdims=True))
    distances = norms - 2 * (x @ transposed(y))
    size = distances if scale is None else np.maximum(distances, 1 / abs(scale))
    return np.maximum(distances, 0) if device.download((norms < _MOST_CANCELLING * size).all()) else None


def _by_library(device: Device, contraction: Contraction, arrays: Arrays) -> Array | None:
    """The sums, if a matrix product can be trusted with them."""
    if contraction is SQUARED_DIFFERENCES and arrays["left"].shape[-1] >= _FEWEST_EXPANDED:
        return _expanded_distances(device, arrays["left"], arrays["right"], arrays.get("scale"))
    if not contraction.is_product:
        return None
    product = arrays["left"] @ transposed(arrays["right"])
    # Only NaN shows that a weight of 0 had something to drop.
    return None if contraction.weighted and device.download(np.isnan(product).any()) else product


def _describe_unrolled(layouts: Layouts, contraction: Contraction, terms: int) -> Task:
    out = layouts["out"]
    inputs = tuple(
        Input(name, name, per_slice=x.shape[-1] == 1) for name, x in layouts.items() if name != "out"
    )
    result = Result("value", out.shape, out.dtype)
    return Task(
        unrolled_kernel_of(contraction, terms), out.shape, (len(out.shape) - 1,), out.dtype, inputs, (result,)
    )


def _unrolled(device: Device, contraction: Contraction, out: Array, arrays: Arrays) -> None:
    """A sum of a few terms is too short to be a slice. So each row of `out` is one."""
    terms, apart = arrays["left"].shape[-1], {name: x for name, x in arrays.items() if name in LIKE_OUT}
    for name in (name for name in LEFT if name in arrays):
        apart |= {f"{name}{k}": arrays[name][..., k : k + 1] for k in range(terms)}
    for name in (name for name in RIGHT if name in arrays):
        columns = transposed(arrays[name]).copy()
        apart |= {f"{name}{k}": columns[..., k : k + 1, :] for k in range(terms)}
    on_device(device, apart).fill(_describe_unrolled, (contraction, terms), out)


def _on_gpu(device: Device, contraction: Contraction, out: Array, arrays: Arrays) -> None:
    if (sums := _by_library(device, contraction, arrays)) is not None:
        return sum_into(device, out, sums, **{name: arrays.get(name) for name in LIKE_OUT})
    held = arrays["left"].shape[-1] * len(arrays.keys() & RIGHT)
    if not contraction.weighted and 0 < held <= _MOST_UNROLLED and out.shape[-1] >= 32:
        return _unrolled(device, contraction, out, arrays)
    spread = {
        name: x[..., None, :] if name in LEFT else x[..., None, :, :] if name in RIGHT else x[..., None]
        for name, x in arrays.items()
    }
    on_device(device, spread).fill(_describe_sum, (contraction,), out[..., None])


def _cost(contraction: Contraction, layouts: Layouts, whole: Extents, axis: int) -> int:
    """In vectors' multiply-adds, if the lanes run along this one of the result's last two axes."""
    out, height = layouts["out"], tiled.height_for(contraction, whole.rows)
    panels = ceil_div(whole.columns * out.dtype.itemsize, tiled.PANEL_BYTES)
    filling = (
        2 if layouts.get("left" if axis == -2 else "right", out).strides[-2] == out.dtype.itemsize else 6
    )
    copying = 0 if _is_adjacent(layouts, "out", axis) else 3 * whole.rows * whole.columns
    return panels * whole.terms * (ceil_div(whole.rows, height) * height + filling) + copying


def _is_adjacent(layouts: Layouts, name: str, axis: int) -> bool:
    shape, strides, dtype, _ = layouts[name]
    return shape[axis] == 1 or strides[axis] == dtype.itemsize


def _operand(layouts: Layouts, name: str, axis: int) -> ContractionOperand:
    """With the lanes along `axis` of the result."""
    shape, strides, _, _ = layouts[name]
    *batch, first, second = broadcast_strides(shape, strides, len(shape))
    if name in (LEFT if axis == -2 else RIGHT):
        return ContractionOperand(name, Indexing.COLUMNS, Strides(0, first, second), tuple(batch))
    if name in LEFT + RIGHT:
        return ContractionOperand(name, Indexing.ROWS, Strides(first, 0, second), tuple(batch))
    row, column = (second, first) if axis == -2 else (first, second)
    role = Indexing.ENTRIES if column else Indexing.REPEATED
    return ContractionOperand(name, role, Strides(row, column, 0), tuple(batch))


def adjacent_along(x: Array, axis: int) -> Array:
    """The same numbers, adjacent along this one of the last two axes."""
    return np.ascontiguousarray(x) if axis == -1 else transposed(np.ascontiguousarray(transposed(x)))


def _with_rows_joined(layouts: Layouts) -> dict[str, Shape] | None:
    """Shapes for views in which a batch that shares `right` is one tall matrix, if there are such views."""
    *batch, rows, _ = layouts["out"].shape
    if (axis := max((k for k, extent in enumerate(batch) if extent > 1), default=None)) is None:
        return None
    shapes = {}
    for name, (shape, strides, _, _) in layouts.items():
        is_shared = shape[axis] == 1 and (name in RIGHT or shape[-2] == 1)
        is_even = (shape[axis], shape[-2]) == (batch[axis], rows) and (
            rows == 1 or strides[axis] == rows * strides[-2]
        )
        if not is_shared and (name in RIGHT or not is_even):
            return None
        shapes[name] = (*shape[:axis], 1, *shape[axis + 1 : -2], shape[axis] * shape[-2], shape[-1])
    return shapes


@functools.lru_cache(PLANS_KEPT)
def _cpu_plan(
    contraction: Contraction, slices: Along, described: tuple[Any, ...]
) -> Callable[[Arrays], None]:
    layouts = layouts_from((), described)
    if shapes := _with_rows_joined(layouts):
        return lambda arrays: _on_cpu(
            contraction, slices, {name: x.reshape(shapes[name]) for name, x in arrays.items()}
        )
    (*batch, n, m), precision = layouts["out"].shape, layouts["out"].dtype
    terms = layouts["left"].shape[-1]
    ways = {-1: Extents(n, m, terms), -2: Extents(m, n, terms)}
    axis = min(ways, key=lambda axis: _cost(contraction, layouts, ways[axis], axis))
    whole = ways[axis]
    shared = slices.value if axis == -1 or slices is Along.TERMS else 1 - slices.value
    spans = ceil_div(
        max(terms, 1), tiled.piece_for(contraction, precision, math.prod(batch), whole, shared).terms
    )
    direct = spans == 1 and _is_adjacent(layouts, "out", axis)
    last = () if direct else tuple(name for name in layouts if name in finish.takes)
    names = [name for name in layouts if name not in (*last, "out")]

    if awkward := [name for name in names if name in LIKE_OUT and not _is_adjacent(layouts, name, axis)]:
        return lambda arrays: _on_cpu(
            contraction, slices, arrays | {k: adjacent_along(arrays[k], axis) for k in awkward}
        )
    operands = [_operand(layouts, name, axis) for name in names]
    if direct:
        result = _operand(layouts, "out", axis)._replace(role=Indexing.RESULT)
        launch = tiled.plan(contraction, precision, tuple(batch), whole, shared, [*operands, result])
        return lambda arrays: launch(tuple(arrays.values()))

    shape = (spans, *batch, whole.rows, whole.columns)
    strides = packed_strides(shape, precision.itemsize)
    result = ContractionOperand(
        "out", Indexing.RESULT, Strides(strides[-2], strides[-1], strides[0]), strides[1:-2]
    )
    launch = tiled.plan(contraction, precision, tuple(batch), whole, shared, [*operands, result])

    def through_sums(arrays: Arrays) -> None:
        sums = np.empty(shape, precision)
        launch((*(arrays[name] for name in names), sums))
        others = {name: arrays[name][None] for name in last}
        sum_into(CPU, arrays["out"][None], sums if axis == -1 else transposed(sums), **others)

    return through_sums


def _on_cpu(contraction: Contraction, slices: Along, arrays: Arrays) -> None:
    _cpu_plan(contraction, slices, layouts_key(arrays))(arrays)


def contract(
    device: Device, contraction: Contraction, slices: Along, out: Array, **operands: Array | None
) -> None:
    """All are in one precision and broadcast against `out`, but `left` has all the terms.

    `earlier` may be `out` itself. `slices` says which way a block's slices follow each other.
    """
    if 0 in out.shape:
        return
    if device is CPU:
        _on_cpu(contraction, slices, _given(operands) | {"out": out})
    else:
        _on_gpu(device, contraction, out, _given(operands))
