"""Every call into CuPy, and through it the driver. Tests without a GPU replace this module alone.

A GPU is named by its number. All work is queued on CuPy's current stream for that GPU, and nothing here
waits for it except `download`, `synchronize`, `cholesky` and `seconds`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import cupy
import cupyx.scipy.linalg
import numpy as np

# CuPy compiles with float32 subnormals flushed to zero, in conversions too, but leaves assembly alone.
WIDEN = 'asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(narrow))'
_widen = cupy.ElementwiseKernel("float32 narrow", "float64 wide", WIDEN, "numkern_widen")


def gpus() -> dict[int, str]:
    """The name of each GPU. Without a device, or a driver new enough, a `RuntimeError` says so."""
    count = cupy.cuda.runtime.getDeviceCount()
    return {gpu: cupy.cuda.runtime.getDeviceProperties(gpu)["name"].decode() for gpu in range(count)}


def free_bytes(gpu: int) -> int:
    return int(cupy.cuda.Device(gpu).mem_info[0])


def capability(gpu: int) -> tuple[int, int]:
    major, minor = divmod(int(cupy.cuda.Device(gpu).compute_capability), 10)
    return major, minor


def is_array(value: Any) -> bool:
    return isinstance(value, cupy.ndarray)


def gpu_of(array: Any) -> int:
    return int(array.device.id)


def address(array: Any) -> int:
    return int(array.data.ptr)


def gpu_at(address: int) -> int:
    """The GPU that owns some memory. An empty array has the address 0, and goes to the current GPU."""
    runtime = cupy.cuda.runtime
    return int(runtime.pointerGetAttributes(address).device if address else runtime.getDevice())


def from_dlpack(gpu: int, value: Any) -> Any:
    """The exchange also queues the current stream behind the producer's."""
    with cupy.cuda.Device(gpu):
        return cupy.from_dlpack(value)


def export(gpu: int, array: Any, consume: Callable[[Any], Any]) -> Any:
    """Hand an array to another library's `from_dlpack`, which queues its stream behind the current one."""
    with cupy.cuda.Device(gpu):
        return consume(array)


def empty(gpu: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> Any:
    """An array from CuPy's memory pool. `strides` must leave no gaps."""
    with cupy.cuda.Device(gpu):
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize), strides)


def zeros(gpu: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    with cupy.cuda.Device(gpu):
        return cupy.zeros(shape, dtype)


def argsort(gpu: int, array: Any) -> Any:
    """As int64. Equal numbers keep their order."""
    with cupy.cuda.Device(gpu):
        return cupy.argsort(array, kind="stable")


def cumsum(gpu: int, array: Any) -> Any:
    with cupy.cuda.Device(gpu):
        return cupy.cumsum(array)


def selected(gpu: int) -> Any:
    """A context in which CuPy's own functions and operators run on this GPU."""
    return cupy.cuda.Device(gpu)


def widen(array: Any) -> Any:
    """float32 as float64, exactly."""
    with array.device:
        return _widen(array)


def standard_normal(gpu: int, seed: int, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """`RandomState` keeps all 64 bits of a seed. `default_rng` keeps 32, so calls would soon repeat."""
    with cupy.cuda.Device(gpu):
        if 0 in shape:
            return cupy.zeros(shape, dtype)
        philox = cupy.cuda.curand.CURAND_RNG_PSEUDO_PHILOX4_32_10  # which has no state to set up
        return cupy.random.RandomState(seed, philox).standard_normal(shape, dtype)


def cholesky(gpu: int, matrices: Any) -> Any:
    """NaN for a matrix that is not positive definite. CuPy does not say which, so then each is tried."""
    with cupy.cuda.Device(gpu), cupyx.errstate(linalg="raise"):
        with contextlib.suppress(np.linalg.LinAlgError):
            return cupy.linalg.cholesky(matrices)
        if matrices.ndim == 2:
            return cupy.full_like(matrices, np.nan)
        return cupy.stack([cholesky(gpu, each) for each in matrices])


def solve_triangular(gpu: int, tril: Any, rows: Any, transposed: bool) -> Any:
    with cupy.cuda.Device(gpu):
        trans = "T" if transposed else "N"
        return cupyx.scipy.linalg.solve_triangular(tril, rows.swapaxes(-1, -2), trans, True).swapaxes(-1, -2)


def upload(gpu: int, array: np.ndarray) -> Any:
    with cupy.cuda.Device(gpu):
        return cupy.asarray(array)


def download(array: Any) -> np.ndarray:
    with array.device:
        return np.asarray(array.get())


def synchronize(gpu: int) -> None:
    with cupy.cuda.Device(gpu):
        cupy.cuda.get_current_stream().synchronize()


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def order_streams(gpu: int, other: int, ours_waits: bool) -> None:
    """Queue the current stream behind the stream with the handle `other`, or that one behind it."""
    with cupy.cuda.Device(gpu):
        streams = cupy.cuda.get_current_stream(), cupy.cuda.Stream.from_external(_ForeignStream(other))
        waiting, awaited = streams if ours_waits else streams[::-1]
        waiting.wait_event(awaited.record(cupy.cuda.Event(disable_timing=True)))


def load(gpu: int, binary: Any) -> Any:
    with cupy.cuda.Device(gpu):
        module = cupy.cuda.Module()
        module.load(binary.cubin)
        return module.get_function(binary.name)


def launch(gpu: int, function: Any, blocks: int, threads: int, arguments: tuple[int | float, ...]) -> None:
    """CuPy passes an `int` as 64 bits and a `float` as a double."""
    with cupy.cuda.Device(gpu):
        function((blocks,), (threads,), arguments)


def seconds(gpu: int, work: Callable[[], object]) -> float:
    """How long the GPU takes over what `work` queues on the current stream."""
    with cupy.cuda.Device(gpu):
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        work()
        stop.record()
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) / 1000
