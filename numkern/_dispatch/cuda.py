"""Arrays on a GPU: recognising them, and the GPU as a device. CuPy is loaded at the first such array."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._ir.matrices import packed_strides
from .._ir.slices import Launcher
from .._ir.typing import Array, ArrayOrScalar
from .._runtime.first_use import undisturbed
from .._runtime.numpy_warnings import NoWarnings
from .arrays.dtypes import floating
from .arrays.peers import is_a, is_jax_array
from .devices import AnyWork, copy_by_kernel
from .plans.task import Layout, Shape

_DLPACK_CUDA = 2, 13  # device memory, and managed memory
_DEFAULT_STREAM = 1  # the handle of the legacy default stream
_ADAPTER = "numkern._cuda.runtime.adapter"


class MissingExtraError(ImportError):
    """The GPU's packages are absent, as opposed to present and broken."""


@contextlib.contextmanager
def _importing_extra() -> Iterator[None]:
    try:
        with undisturbed():
            yield
    except Exception as error:  # a missing shared library comes as any of several kinds
        if isinstance(error, ModuleNotFoundError) and error.name in ("cupy", "numba_cuda"):
            raise MissingExtraError(
                f"arrays on a GPU need numkern's cuda12 or cuda13 extra, which is not installed: {error}"
            ) from error
        raise ImportError(
            "the GPU's packages are installed but do not load; install numkern's cuda12 or cuda13 extra "
            f"again, whichever fits the driver. {type(error).__name__}: {error}"
        ) from error


def adapter() -> Any:
    if _ADAPTER in sys.modules:
        return importlib.import_module(_ADAPTER)  # which waits, if another thread is still loading it
    with _importing_extra():
        return importlib.import_module(_ADAPTER)


def planner() -> Callable[[AnyWork, Any], Launcher]:
    """The back end's entry, which loads the CUDA compiler."""
    with _importing_extra():
        from .._cuda import planning
    return planning.plan


@dataclass(frozen=True)
class ForeignArray:
    """Memory of a library other than CuPy, which has its own stream."""

    owner: Any
    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype
    writable: bool
    acquire: Callable[[], object]  # before a launch: queue our stream behind the owner's
    release: Callable[[], object]  # after it: the reverse, or the owner might change or free it under us


@dataclass(frozen=True)
class Gpu:
    number: int

    def __str__(self) -> str:
        return f"GPU {self.number}"

    def plan(self, work: AnyWork) -> Launcher:
        if work.precision.kind == "c":
            raise TypeError("complex input is supported only on the CPU")
        launch = planner()(work, self)

        def in_stream_order(arrays: tuple[Any, ...]) -> None:
            foreign = [array for array in arrays if type(array) is ForeignArray]
            for array in foreign:
                array.acquire()
            launch(arrays)
            for array in foreign:
                array.release()

        return in_stream_order

    def allocator(self, layout: Layout) -> Callable[[], Any]:
        return lambda: adapter().empty(self.number, layout.shape, layout.strides, layout.dtype)

    def zeros(self, layout: Layout) -> Callable[[], Any]:
        return lambda: adapter().zeros(self.number, layout.shape, layout.dtype)

    def download(self, array: ArrayOrScalar) -> np.ndarray:
        return np.asarray(adapter().download(array))

    def upload(self, array: np.ndarray) -> Any:
        return adapter().upload(self.number, array)

    def address(self, array: Array | ForeignArray) -> int:
        return array.address if isinstance(array, ForeignArray) else int(adapter().address(array))

    def _bounds(self, array: Array) -> tuple[int, int]:
        reaches = [stride * (extent - 1) for extent, stride in zip(array.shape, array.strides, strict=True)]
        start = self.address(array)
        return start + sum(min(r, 0) for r in reaches), start + sum(
            max(r, 0) for r in reaches
        ) + array.dtype.itemsize

    def may_overlap(self, first: Any, second: Any) -> bool:
        (start, stop), (other_start, other_stop) = self._bounds(first), self._bounds(second)
        return start < other_stop and other_start < stop

    def copy(self, source: Any, target: Array) -> None:
        if 0 not in source.shape:
            copy_by_kernel(self, source, target)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with adapter().selected(self.number), NoWarnings():  # NumPy computes on what is read back
            yield

    def convert(self, array: Array | ForeignArray, dtype: np.dtype) -> Array:
        if not isinstance(array, ForeignArray):
            return converted(array, dtype)
        own = adapter().zeros(self.number, array.shape, floating(array.dtype))
        self.copy(array, own)
        return converted(own, dtype)

    def snapshot(self, array: Array | ForeignArray) -> Array:
        return self.convert(array, array.dtype) if isinstance(array, ForeignArray) else array.copy(order="C")

    def standard_normal(self, rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> Any:
        return adapter().standard_normal(self.number, int(rng.integers(2**64, dtype=np.uint64)), shape, dtype)

    def cholesky(self, matrices: Any) -> Any:
        return adapter().cholesky(self.number, matrices)

    def solve_triangular(self, tril: Any, rows: Any, transposed: bool = False) -> Any:
        return rows if 0 in rows.shape else adapter().solve_triangular(self.number, tril, rows, transposed)

    def export(self, namespace: Any, array: Array) -> Array:
        """One of our arrays as another library's. JAX takes only C order, so broadcasting comes after."""
        if array.strides == packed_strides(array.shape, array.dtype.itemsize):
            return adapter().export(self.number, array, namespace.from_dlpack)
        with self.computing():
            distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            if namespace is not sys.modules.get("torch"):  # PyTorch takes any strides
                distinct = distinct.copy(order="C")
        exported = adapter().export(self.number, distinct, namespace.from_dlpack)
        return exported if distinct.shape == array.shape else namespace.broadcast_to(exported, array.shape)

    # What the back end asks of a GPU.

    def capability(self) -> Any:
        return adapter().capability(self.number)

    def load(self, binary: Any) -> Any:
        return adapter().load(self.number, binary)

    def scratch(self, count: int, dtype: np.dtype) -> Any:
        return adapter().empty(self.number, (count,), (dtype.itemsize,), dtype)

    def zeroed(self, count: int, dtype: np.dtype) -> Any:
        return adapter().zeros(self.number, (count,), dtype)

    def argsort(self, array: Array) -> Array:
        return adapter().argsort(self.number, array)

    def cumsum(self, array: Array) -> Array:
        return adapter().cumsum(self.number, array)

    def launch(self, function: Any, blocks: int, threads: int, arguments: tuple[int | float, ...]) -> None:
        adapter().launch(self.number, function, blocks, threads, arguments)


def converted(array: Array, dtype: np.dtype | type) -> Array:
    """`astype` for NumPy's or CuPy's array. CuPy's own would widen a float32 subnormal to 0."""
    if isinstance(array, np.ndarray | np.generic) or (array.dtype, dtype) != (np.float32, np.float64):
        return array.astype(dtype, copy=False)
    return adapter().widen(array)


def _stream_order(gpu: int, stream: int | None, ours_waits: bool) -> Callable[[], object]:
    return lambda: None if stream is None else adapter().order_streams(gpu, stream, ours_waits)


def _from_interface(value: Any) -> tuple[ForeignArray, int]:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it is a masked array; give the masked entries a value first")
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    strides = tuple(map(int, interface.get("strides") or packed_strides(shape, dtype.itemsize)))
    address, read_only = int(interface["data"][0] or 0), interface["data"][1]
    gpu = adapter().gpu_at(address)
    orders = (_stream_order(gpu, interface.get("stream"), ours_waits) for ours_waits in (True, False))
    return ForeignArray(value, address, shape, strides, dtype, not read_only, *orders), gpu


def _from_dlpack(value: Any, gpu: int, namespace: Any) -> ForeignArray:
    acquire = functools.partial(adapter().from_dlpack, gpu, value)
    view, interface = acquire(), {}
    with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError):  # it lacks some dtypes
        interface = value.__cuda_array_interface__
    # DLPack names neither the owner's stream nor, as CuPy reads it, whether the array may be written.
    writable = not interface.get("data", (0, False))[1]
    release = _stream_order(gpu, interface.get("stream") or _DEFAULT_STREAM, ours_waits=False)
    if is_jax_array(value):
        # JAX's from_dlpack holds back only the users of the array that it makes, and JAX names no stream
        # that we could. It might give the memory to its next op while our kernel still reads it.
        release = functools.partial(adapter().synchronize, gpu)
    elif namespace is not None:
        release = functools.partial(adapter().export, gpu, view, namespace.from_dlpack)
    return ForeignArray(
        view, adapter().address(view), view.shape, view.strides, view.dtype, writable, acquire, release
    )


def _dlpack_gpu(value: Any) -> int | None:
    kind, number = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return int(number) if kind in _DLPACK_CUDA else None


def _is_native(value: Any) -> bool:
    """CuPy may have been imported by anything, and a call on the CPU must not load the adapter for that."""
    return is_a(value, "cupy", "ndarray") or (_ADAPTER in sys.modules and adapter().is_array(value))


def on_gpu(name: str, value: Any, namespace: Any) -> tuple[Any, Gpu] | None:
    """The array that kernels can take and its GPU, or None if `value` does not live on one."""
    try:
        if _is_native(value):
            array, number = value, adapter().gpu_of(value)
        elif (number := _dlpack_gpu(value)) is not None:
            array = _from_dlpack(value, number, namespace)
        elif hasattr(value, "__cuda_array_interface__"):
            array, number = _from_interface(value)
        else:
            return None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be read from its device: {error}") from error
    gpu = Gpu(number)
    steps = (stride for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1)
    if not array.dtype.isnative or any(
        n % max(array.dtype.itemsize, 1) for n in (gpu.address(array), *steps)
    ):
        raise ValueError(f"{name} is unaligned or byte-swapped, which a GPU cannot read")
    return array, gpu
