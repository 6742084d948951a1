"""Matrix products: by a kernel for many small matrices, and by the device's library for others."""

from __future__ import annotations

import math

import numpy as np

from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.devices import Device, transposed
from ..._dispatch.plans.matrices import run
from ..._dispatch.plans.task import Shape
from ..._formulas.gaussians import dense_products as kernels
from ..._ir.typing import Array
from ..._op_types.batched.matmul.multiplying import matmul
from . import crossovers
from .batches import SHORT_SUM, by_matrix, mirrored, outer_sum


def _by_kernel(device: Device, a: Array, b: Array) -> bool:
    matrices = math.prod(common_shape(a.shape[:-2], b.shape[:-2]))
    rows, inner = a.shape[-2:]
    return a.dtype == b.dtype and crossovers.kernel_multiplies(device, rows, inner, b.shape[-1], matrices)


def _is_transposed(matrices: Array) -> bool:
    return bool(matrices.strides[-2] < matrices.strides[-1]) and matrices.shape[-1] > 1


def _scaled(matrices: Array, scale: float) -> Array:
    return matrices if scale == 1 else scale * matrices


def large_product(device: Device, a: Array, b: Array, lower: bool = False) -> Array:
    """`a @ b`, or only its `lower` triangle, one matrix after another."""
    rows, inner = a.shape[-2:]
    in_tiles = a.dtype == b.dtype and crossovers.tiles_multiply(device, rows, inner, b.shape[-1])
    return matmul(device, a, b, lower) if in_tiles and a.size and b.size else a @ b


def product(device: Device, a: Array, b: Array, scale: float = 1.0) -> Array:
    """`scale * a @ b`."""
    if not _by_kernel(device, a, b):
        return _scaled(large_product(device, a, b), scale)
    if _is_transposed(a):
        return run(device, kernels.of_columns, transposed(a), b, constants=(scale,))
    return run(device, kernels.product, a, b, constants=(scale,))


def _triangle(device: Device, a: Array, b: Array, scale: float, mirrors: bool) -> Array:
    if not _by_kernel(device, a, b):
        return (mirrored if mirrors else np.tril)(_scaled(large_product(device, a, b, lower=True), scale))
    constants = scale, float(mirrors)
    if _is_transposed(a):
        return run(device, kernels.lower_of_columns, transposed(a), b, constants=constants)
    if _is_transposed(b):
        return run(device, kernels.lower_of_rows, a, transposed(b), constants=constants)
    return run(device, kernels.lower, a, b, constants=constants)


def lower(device: Device, a: Array, b: Array, scale: float = 1.0) -> Array:
    """`tril(scale * a @ b)`."""
    return _triangle(device, a, b, scale, mirrors=False)


def symmetric(device: Device, a: Array, b: Array, scale: float = 1.0) -> Array:
    """`mirrored(scale * a @ b)`."""
    return _triangle(device, a, b, scale, mirrors=True)


def outer_products(device: Device, first: Array, second: Array, batch: Shape, tril: bool = False) -> Array:
    """`outer_sum`, or its lower triangle."""
    full = common_shape(batch, first.shape[:-1], second.shape[:-1])
    if math.prod(full) <= SHORT_SUM * math.prod(batch) and first.shape[:-1] == second.shape[:-1] == full:
        left, right = transposed(by_matrix(first, batch, full)), by_matrix(second, batch, full)
        if _by_kernel(device, left, right):
            return (lower if tril else product)(device, left, right)
    sums = outer_sum(first, second, batch)
    return np.tril(sums) if tril else sums
