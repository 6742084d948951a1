"""What kind of array something is: where it lives, how to read it, and how to give a result in kind."""

from __future__ import annotations

import functools
import importlib
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .cuda import on_gpu
from .devices import CPU, Device

Restore = Callable[[Any], Any]


class Found(NamedTuple):
    array: Any
    device: Device | None  # None for numbers and lists, which go wherever the arrays are
    restore: Restore | None = None  # from the device's own kind of array to the user's
    is_view: bool = False  # whether writing to `array` reaches the user's
    writable: bool = True
    home: Any = None  # its library's own device, where that library has several on the CPU


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing an optional package."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_traced(name: str, value: Any) -> None:
    if _is_a(value, "autograd.tracer", "Box"):
        raise TypeError(
            f"{name} is being traced by autograd; use the functions in numkern.autograd"
        ) from None
    for item in value if isinstance(value, list | tuple) else ():
        _refuse_traced(name, item)


def _numpy_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        _refuse_traced(name, value)
        raise ValueError(f"{name} is not a regular array: {error}") from None
    if array.dtype.kind != "O":
        return array
    for item in array.flat:
        if not isinstance(item, numbers.Number | np.bool_):
            _refuse_traced(name, item)
            raise TypeError(f"{name} must hold numbers, not {type(item).__name__}")
    if all(isinstance(item, int | np.integer) and abs(int(item)) < 2**63 for item in array.flat):
        return array.astype(np.int64)  # they may be indices
    is_complex = any(isinstance(item, complex | np.complexfloating) for item in array.flat)
    try:
        return array.astype(complex if is_complex else float)
    except OverflowError:
        raise ValueError(f"{name} holds a number too large for float64") from None


def _namespace_of(name: str, value: Any) -> Any:
    if _is_a(value, "jax.core", "Tracer"):
        raise TypeError(f"{name} is being traced by JAX; numkern takes only arrays that have values")
    if not _is_a(value, "torch", "Tensor"):
        return value.__array_namespace__() if hasattr(value, "__array_namespace__") else None
    if value.requires_grad:
        raise TypeError(f"{name} is a tensor that requires grad, which would be lost; detach it first")
    return sys.modules["torch"]


def _tensor_from(result: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if result.dtype.name == "bfloat16":
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def _from_tensor(name: str, tensor: Any) -> Found:
    torch, resolved = sys.modules["torch"], tensor.resolve_conj().resolve_neg()  # flags that DLPack drops
    try:
        if tensor.dtype == torch.bfloat16:
            array = resolved.view(torch.int16).numpy().view(importlib.import_module("ml_dtypes").bfloat16)
        else:
            array = resolved.numpy()
    except (ImportError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be read as an array on the CPU: {error}") from None
    return Found(array, CPU, _tensor_from, is_view=resolved is tensor)


def _in_namespace(name: str, value: Any, namespace: Any) -> Found:
    if _is_a(value, "torch", "Tensor"):
        return _from_tensor(name, value)
    restore, home = functools.partial(namespace.asarray, device=value.device), (namespace, value.device)
    try:
        return Found(np.from_dlpack(value), CPU, restore, is_view=True, home=home)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):  # DLPack lacks some dtypes
        try:
            return Found(_numpy_array(name, value), CPU, restore, home=home)
        except (RuntimeError, TypeError) as error:
            raise TypeError(f"{name} cannot be read as an array on the CPU: {error}") from None


def _refuse_dask(name: str, value: Any) -> None:
    while type(value) in (list, tuple) and value:  # NumPy would compute a list of them
        value = value[0]
    if _is_a(value, "dask.array", "Array"):
        raise TypeError(f"{name} is a Dask array; use the functions in numkern.dask")


def identify(name: str, value: Any) -> Found:
    _refuse_dask(name, value)
    if type(value) in (float, int, bool, complex, list, tuple, range) or isinstance(value, np.generic):
        return Found(_numpy_array(name, value), None)
    if _is_a(value, "numpy.ma", "MaskedArray"):
        raise TypeError(f"{name} is a masked array; pass its data, and the entries to keep as where=")
    if isinstance(value, np.ndarray):
        return Found(_numpy_array(name, value), CPU, is_view=value.dtype.kind != "O")
    _refuse_traced(name, value)
    namespace = _namespace_of(name, value)
    if (found := on_gpu(name, value, namespace)) is not None:
        array, gpu = found
        # An array of CuPy's is used as it is, and needs no way back.
        foreign = namespace is not None and array is not value
        restore = functools.partial(gpu.export, namespace.from_dlpack) if foreign else None
        return Found(array, gpu, restore, is_view=True, writable=getattr(array, "writable", True))
    if namespace is not None:
        return _in_namespace(name, value, namespace)
    return Found(_numpy_array(name, value), CPU)
