"""Algebra on broadcast batches that never copies a shared matrix.

Arrays are NumPy's or CuPy's. NumPy's functions hand CuPy's arrays on to CuPy, so this code serves both.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._dispatch.arrays.axes import common_shape, padded
from ..._dispatch.cuda import converted
from ..._dispatch.devices import transposed
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array

SHORT_SUM = 64  # the most terms that BLAS adds up accurately enough in float32


def wide(array: Array) -> Array:
    return converted(array, np.float64)


def diagonal(matrices: Array) -> Array:
    return np.diagonal(matrices, 0, -2, -1)


def symmetric(matrices: Array) -> Array:
    return 0.5 * matrices + 0.5 * transposed(matrices)


def averaged(matrices: Array) -> Array:
    """As `symmetric` for finite matrices, but it leaves equal entries exactly alone, subnormal ones too."""
    return mirrored(matrices + 0.5 * (transposed(matrices) - matrices))


def mirrored(matrices: Array) -> Array:
    """The symmetric matrices that have these lower triangles."""
    return np.tril(matrices) + transposed(np.tril(matrices, -1))


def row_sums(first: Array, second: Array) -> Array:
    """`sum(first * second, -1)`, without the products' array."""
    return np.einsum("...i,...i->...", first, second)


def split_sum_of_logs(x: Array) -> tuple[Array, Array]:
    """Along the last axis: the sum of the mantissas' logs, and that of the exponents, which is exact."""
    mantissas, exponents = np.frexp(x)
    return np.log(mantissas).sum(-1, dtype=np.float64), exponents.sum(-1)


def sum_of_logs(x: Array) -> Array:
    """Along the last axis. Mixed scales cancel without loss."""
    logs, power = split_sum_of_logs(x)
    return (logs + power * math.log(2)).astype(x.dtype)


def _order(batch: Shape, full: Shape) -> list[int]:
    """The axes of `full`: first those that tell the matrices of `batch` apart, then those that share one."""
    extents = padded(batch, len(full))
    return sorted(range(len(full)), key=lambda k: extents[k] == 1)


def _grouped(points: Array, batch: Shape, full: Shape) -> Array:
    """`by_matrix`, except that points which several matrices share are not repeated for each."""
    extents, own = padded(batch, len(full)), padded(points.shape[:-1], len(full))
    shape = [n if extent == 1 else mine for n, extent, mine in zip(full, extents, own, strict=True)]
    outer = [1 if extent == 1 else mine for extent, mine in zip(extents, own, strict=True)]
    count = math.prod(n for n, extent in zip(full, extents, strict=True) if extent == 1)
    points = np.broadcast_to(points, (*shape, points.shape[-1])).transpose(*_order(batch, full), len(full))
    return points.reshape(*outer[len(full) - len(batch) :], count, points.shape[-1])


def by_matrix(points: Array, batch: Shape, full: Shape) -> Array:
    """As `(*batch, points under one matrix, d)`."""
    if points.shape[:-1] == batch == full:
        return points[..., None, :]
    rows = _grouped(points, batch, full)
    return rows if rows.shape[:-2] == batch else np.broadcast_to(rows, batch + rows.shape[-2:])


def per_matrix(function: Callable[[Array, Array], Array], matrices: Array, points: Array) -> Array:
    """`function(matrices, rows)` maps all the points under each matrix at once, as the rows of a matrix."""
    batch = matrices.shape[:-2]
    full = common_shape(batch, points.shape[:-1])
    rows, order = function(matrices, by_matrix(points, batch, full)), _order(batch, full)
    rows = rows.reshape(*(full[k] for k in order), rows.shape[-1])
    return rows.transpose(*map(order.index, range(len(full))), len(full))


def apply(matrices: Array, points: Array) -> Array:
    """`matrix @ point`."""
    return per_matrix(lambda matrices, rows: rows @ transposed(matrices), matrices, points)


def outer_sum(first: Array, second: Array, batch: Shape) -> Array:
    """The sum of `outer(first, second)` over the points under each matrix of `batch`."""
    full = common_shape(batch, first.shape[:-1], second.shape[:-1])
    left, right = transposed(_grouped(first, batch, full)), _grouped(second, batch, full)
    if right.shape[-2] > SHORT_SUM:
        sums = wide(left) @ wide(right)
    else:
        sums = left * right if right.shape[-2] == 1 else left @ right
    return sums if sums.shape[:-2] == batch else np.broadcast_to(sums, batch + sums.shape[-2:]).copy()


def weighted_sum(g: Array, vectors: Array, shape: Shape) -> Array:
    """`sum_to(g[..., None] * vectors, shape)`, without the products' array."""
    if vectors.shape == shape and g.shape == shape[:-1]:
        return g[..., None] * vectors
    return outer_sum(g[..., None], vectors, shape[:-1]).reshape(shape)


def columns(matrices: Array, ndim: int) -> Array:
    """Each column as a point, along a new first axis that lies outside any batch of `ndim` axes."""
    return matrices.reshape(padded(matrices.shape, ndim + 2)).transpose(-1, *range(ndim + 1))


def from_columns(points: Array) -> Array:
    return points.transpose(*range(1, points.ndim), 0)


def qr_triangle(matrices: Array) -> Array:
    """`R` alone. NumPy's types know only the pair."""
    triangle: Any = np.linalg.qr(matrices, "r")
    return triangle
