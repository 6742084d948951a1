"""What the dispatcher needs from a device, and the CPU's answer."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from .._cpu import planning
from .._formulas.slices.inputs import COPY
from .._ir.matrices import MatrixWork, packed_strides
from .._ir.rows import RowWork
from .._ir.slices import Launcher, Work
from .._ir.typing import Array, ArrayOrScalar
from .._runtime.numpy_warnings import NoWarnings
from . import lapack
from .arrays.axes import padded
from .plans.lowering import lower
from .plans.recording import constant, step
from .plans.task import Input, Layout, Result, Shape, Task

AnyWork = Work | RowWork | MatrixWork

_SURELY_AVAILABLE_BYTES = 2**28

# glibc returns freed memory to the system once it has twice the largest block that it ever freed. So a loop
# that makes a value and a gradient of one size would wait for new pages each time, which takes longer than
# the kernels do. Freeing this block, which is never touched, raises that limit to its greatest.
np.empty(2**25 - 2**16, np.uint8)


class Device(Protocol):
    """The CPU, or one GPU.

    Its arrays have `shape`, `strides` in bytes and a NumPy `dtype`. Its `str` is for messages.
    """

    def __hash__(self) -> int: ...

    def plan(self, work: AnyWork) -> Launcher: ...

    def allocator(self, layout: Layout) -> Callable[[], Any]: ...

    def zeros(self, layout: Layout) -> Callable[[], Any]: ...

    def upload(self, array: np.ndarray) -> Any: ...

    def download(self, array: ArrayOrScalar) -> np.ndarray: ...

    def address(self, array: Array) -> int: ...

    def may_overlap(self, first: Any, second: Any) -> bool: ...

    def copy(self, source: Array, target: Array) -> None: ...

    # These give arrays that some of NumPy's functions take. tests/cuda/array_functions.py lists which.

    def computing(self) -> AbstractContextManager[Any]:
        """Where arithmetic on those arrays runs on this device, and does not warn of infinities or NaN."""

    def convert(self, array: Array, dtype: np.dtype) -> Array:
        """An argument in `dtype`, copied only if it must be."""

    def snapshot(self, array: Array) -> Array:
        """A copy of an argument, in C order."""

    def standard_normal(self, rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> Any: ...

    def cholesky(self, matrices: Any) -> Any:
        """From the lower triangles, by a library. NaN in the first that is not positive definite."""

    def solve_triangular(self, tril: Any, rows: Any, transposed: bool = False) -> Any:
        """`inv(tril) @ row` or `inv(tril.T) @ row` for each row, by a library. Both have one batch."""


@functools.lru_cache
def _copier(device: Device, source: Layout, target: Layout) -> Launcher:
    precision = np.dtype(np.float64 if max(source.dtype.itemsize, target.dtype.itemsize) == 8 else np.float32)
    result = Result("value", target.shape, target.dtype)
    task = Task(COPY, target.shape, None, precision, (Input("x", "x"),), (result,))
    return device.plan(lower(task, {"x": source, "out": target}).work)


def empty(device: Device, shape: Shape, dtype: np.dtype) -> Array:
    """In C order."""
    strides = packed_strides(tuple(max(extent, 1) for extent in shape), dtype.itemsize)
    return step(device.allocator(Layout(shape, strides, dtype)))


@functools.lru_cache(1024)
def _repeated(number: float, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Read-only, so all calls can share it."""
    return np.ndarray(shape, dtype, dtype.type(number).tobytes(), 0, (0,) * len(shape))


def filled(device: Device, number: float, shape: Shape, dtype: np.dtype) -> Array:
    """A constant array that takes no memory."""
    if device is CPU:
        return constant(_repeated(number, shape, dtype))
    return np.broadcast_to(device.upload(np.full((), number, dtype)), shape)


def refuse_impossible(device: Device, shape: Shape, dtype: np.dtype) -> None:
    """Raise before any work is done on a result that there is no memory for."""
    if (size := math.prod(shape) * dtype.itemsize) > _SURELY_AVAILABLE_BYTES:
        try:
            empty(device, shape, dtype)  # its pages are never touched
        except (MemoryError, ValueError, OverflowError):
            raise MemoryError(f"a result of shape {shape} would take {size / 1e9:.3g} GB") from None


def _summed(axes: Shape, array: Array) -> Array:
    return array.sum(axes, dtype=np.float64, keepdims=True).astype(array.dtype, copy=False)


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def sum_to(array: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`. NumPy adds along such axes one by one, hence float64."""
    if array.shape == shape:
        return array
    axes = tuple(k for k, extent in enumerate(padded(shape, array.ndim)) if extent != array.shape[k])
    if axes:
        array = step(functools.partial(_summed, axes), array)
    return array.reshape(shape)


def copy_by_kernel(device: Device, source: Array, target: Array) -> None:
    """Into a floating array that is not empty."""
    _copier(device, *(Layout(each.shape, each.strides, each.dtype) for each in (source, target)))(
        (source, target)
    )


class _Cpu:
    def __str__(self) -> str:
        return "the CPU"

    def plan(self, work: AnyWork) -> Launcher:
        return planning.plan(work)

    def allocator(self, layout: Layout) -> Callable[[], np.ndarray]:
        if list(layout.strides) == sorted(layout.strides, reverse=True):  # C order, the quicker call
            return functools.partial(np.empty, layout.shape, layout.dtype)
        construct: Callable[..., np.ndarray] = np.ndarray
        return functools.partial(construct, layout.shape, layout.dtype, None, 0, layout.strides)

    def zeros(self, layout: Layout) -> Callable[[], np.ndarray]:
        """In C order. A large array's pages cost nothing until they are touched."""
        return functools.partial(np.zeros, layout.shape, layout.dtype)

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def download(self, array: Any) -> np.ndarray:
        return array

    def address(self, array: np.ndarray) -> int:
        return int(array.__array_interface__["data"][0])

    def may_overlap(self, first: np.ndarray, second: np.ndarray) -> bool:
        return np.may_share_memory(first, second)

    def copy(self, source: np.ndarray, target: np.ndarray) -> None:
        step(np.copyto, target, source)

    def computing(self) -> AbstractContextManager[Any]:
        return NoWarnings()

    def convert(self, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return array if array.dtype == dtype else step(operator.methodcaller("astype", dtype), array)

    def snapshot(self, array: np.ndarray) -> np.ndarray:
        return array.copy() if array.dtype.isnative else array.astype(array.dtype.type, order="C")

    def standard_normal(self, rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return np.asarray(rng.standard_normal(shape, dtype))

    cholesky = staticmethod(lapack.cholesky)
    solve_triangular = staticmethod(lapack.solve_triangular)


CPU: Device = _Cpu()
