"""Checks on `axis`, flags and shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from ..._ir.slices import Axis
from ..._ir.typing import Array
from ..plans.task import Layouts, Shape

AxisLike = int | tuple[int, ...] | None


def _as_integer(axis: Any) -> int:
    if isinstance(axis, bool | np.bool_) or not hasattr(axis, "__index__") or np.ndim(axis):
        raise TypeError(f"axis must be None, an integer or a tuple of integers, not {axis!r}")
    return operator.index(axis)


def as_axis(axis: Any) -> AxisLike:
    """`axis` in plain integers. Plans are looked up by it, where `True` and `1.0` would pass for 1."""
    if axis is None or type(axis) is int:
        return axis
    return tuple(map(_as_integer, axis)) if isinstance(axis, tuple) else _as_integer(axis)


def as_flag(name: str, flag: Any) -> bool:
    if flag is True or flag is False:
        return flag
    if isinstance(flag, int | np.integer | np.bool_):
        return bool(flag)
    raise ValueError(f"{name} must be True or False, not {flag!r}")


def as_choice(name: str, choice: Any, allowed: tuple[str, ...]) -> str:
    if isinstance(choice, str) and choice in allowed:
        return choice
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {choice!r}")


def reduced_axes(axis: AxisLike, ndim: int) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    if ndim == 0 and axis in (0, -1):  # as NumPy's and SciPy's reductions allow
        return ()
    given = axis if isinstance(axis, tuple) else (axis,)
    for each in given:
        if not -ndim <= each < ndim:
            raise AxisError(each, ndim)
    axes = sorted(each % ndim for each in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis names the same axis twice: {axis}")
    return tuple(axes)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent in (1, wanted) for extent, wanted in pairs)


def padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def broadcast_strides(shape: Shape, strides: Shape, ndim: int) -> Shape:
    """An array's strides along the `ndim` axes that it broadcasts to."""
    own = tuple(stride if extent > 1 else 0 for extent, stride in zip(shape, strides, strict=True))
    return (0,) * (ndim - len(own)) + own


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Of axes listed closest in memory first, join neighbours where every operand allows."""
    joined: list[Axis] = []
    for axis in (each for each in axes if each.extent != 1):
        inner = joined[-1] if joined else None
        if inner and (axis.reduced, axis.strides) == (
            inner.reduced,
            tuple(s * inner.extent for s in inner.strides),
        ):
            joined[-1] = inner._replace(extent=inner.extent * axis.extent)
        else:
            joined.append(axis)
    return joined


@functools.lru_cache(1024)
def common_shape(*shapes: Shape) -> Shape:
    """What shapes broadcast to, if they do. Unlike `numpy.broadcast_shapes`, this takes 64 dimensions."""
    ndim = max(map(len, shapes))
    aligned = [padded(shape, ndim) for shape in shapes]
    return tuple(0 if 0 in extents else max(extents) for extents in zip(*aligned, strict=True))


def broadcast_shape(layouts: Layouts, names: list[str]) -> Shape:
    shapes = [layouts[name].shape for name in names]
    common = common_shape(*shapes)
    if not all(broadcasts_to(shape, common) for shape in shapes):
        found = " and ".join(f"{name} of shape {shape}" for name, shape in zip(names, shapes, strict=True))
        raise ValueError(f"{found} do not broadcast together")
    return common


def before_last(array: Array, count: int, index: slice | None) -> Array:
    """Index the axis that comes before the last `count`."""
    whole: Any = ..., index, *(slice(None),) * count
    return array[whole]
