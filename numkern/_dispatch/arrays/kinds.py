"""What kind of array something is: where it lives, how to read it, and how to give a result in kind."""

from __future__ import annotations

import collections
import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..cuda import on_gpu
from ..devices import CPU, Device
from . import peers
from .peers import is_a

Restore = Callable[[Any], Any]

PYTHON_NUMBERS = float, int, bool, complex
_NESTED = list, tuple, collections.deque
MOST_AXES = 64  # NumPy's limit


class Found(NamedTuple):
    array: Any
    device: Device | None  # None for numbers and lists, which go wherever the arrays are
    restore: Restore | None = None  # from the device's own kind of array to the user's
    is_view: bool = False  # whether writing to `array` reaches the user's
    writable: bool = True
    home: Any = None  # its library's own device, where that library has several on the CPU


def _refuse_special(name: str, value: Any, has_where: bool = False, depth: int = 0) -> None:
    """Refuse an array that would lose something in being read as plain numbers, also inside a list."""
    if isinstance(value, _NESTED):
        if depth == MOST_AXES:
            raise ValueError(f"{name} is not a regular array: it is nested more than {MOST_AXES} deep")
        # Looking at the types first keeps a long list of numbers quick.
        if not all(issubclass(kind, (*PYTHON_NUMBERS, np.generic)) for kind in set(map(type, value))):
            for item in value:
                _refuse_special(name, item, has_where, depth + 1)
    elif is_a(value, "numpy.ma", "MaskedArray"):
        raise _masked(name, has_where)
    elif is_a(value, "scipy.sparse", "sparray") or is_a(value, "scipy.sparse", "spmatrix"):
        other_way = ", or pass its rows as groups" if has_where else ""  # only ops on slices have either
        raise TypeError(f"{name} is a sparse matrix; make it dense with toarray(){other_way}")
    elif is_a(value, "dask.array", "Array"):
        raise TypeError(f"{name} is a Dask array; use the functions in numkern.dask")
    elif is_a(value, "autograd.tracer", "Box"):
        raise TypeError(f"{name} is being traced by autograd; use the functions in numkern.autograd")
    elif is_a(value, "jax.core", "Tracer"):
        raise TypeError(f"{name} is being traced by JAX; use numkern.jax")
    elif peers.is_tensor(value):
        peers.check_tensor(name, value)
    elif peers.is_jax_array(value):
        peers.check_jax_array(name, value)


def _masked(name: str, has_where: bool) -> TypeError:
    if has_where and name != "where":
        return TypeError(f"{name} is a masked array; pass its data, and the entries to keep as where=")
    return TypeError(
        f"{name} is a masked array; give the masked entries a value first, with its filled method"
    )


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    for item in array.flat:
        if not isinstance(item, numbers.Number | np.bool_):
            _refuse_special(name, item)
            raise TypeError(f"{name} must hold numbers, not {type(item).__name__}")
    if array.size and all(isinstance(item, bool | np.bool_) for item in array.flat):
        return array.astype(bool)  # these can serve as `where`, but not as indices
    if all(isinstance(item, int | np.integer) and abs(int(item)) < 2**63 for item in array.flat):
        return array.astype(np.int64)  # these can serve as indices
    is_complex = any(isinstance(item, complex | np.complexfloating) for item in array.flat)
    try:
        return array.astype(complex if is_complex else float)
    except OverflowError:
        raise ValueError(f"{name} holds a number too large for float64") from None


def _unreadable(name: str, error: Exception) -> TypeError:
    return TypeError(f"{name} cannot be read as an array on the CPU: {error}")


def _numpy_array(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None
    except (RuntimeError, TypeError) as error:
        raise _unreadable(name, error) from None
    if array.dtype.kind == "O" and is_a(value, "pandas", "DataFrame"):  # as a Series does with its gaps
        array = value.to_numpy(object, na_value=np.nan)
    return _from_objects(name, array) if array.dtype.kind == "O" else array


def _from_gpu(name: str, value: Any, namespace: Any) -> Found | None:
    if (found := on_gpu(name, value, namespace)) is None:
        return None
    array, gpu = found
    # An array of CuPy's is used as it is, and needs no way back.
    foreign = namespace is not None and array is not value
    restore = functools.partial(gpu.export, namespace) if foreign else None
    return Found(array, gpu, restore, is_view=True, writable=getattr(array, "writable", True))


def _from_tensor(name: str, tensor: Any) -> Found:
    resolved = tensor.resolve_conj().resolve_neg()  # lazy flags, which the memory does not show
    found = _from_gpu(name, resolved, sys.modules["torch"]) if tensor.is_cuda else None
    try:
        found = found or Found(peers.tensor_as_numpy(resolved), CPU, peers.numpy_as_tensor)
    except (ImportError, RuntimeError, TypeError) as error:
        raise _unreadable(name, error) from None
    return found._replace(is_view=resolved is tensor)


def _in_namespace(name: str, value: Any, namespace: Any) -> Found:
    if (found := _from_gpu(name, value, namespace)) is not None:
        return found
    restore, home = functools.partial(namespace.asarray, device=value.device), (namespace, value.device)
    try:
        return Found(np.from_dlpack(value), CPU, restore, is_view=True, home=home)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):  # DLPack lacks some dtypes
        return Found(_numpy_array(name, value), CPU, restore, home=home)


def _from_jax(name: str, array: Any) -> Found:
    found = _in_namespace(name, array, array.__array_namespace__())
    if (restore := found.restore) is None or getattr(array, "committed", True):
        return found
    return found._replace(restore=lambda result: peers.uncommitted(restore(result)))


class Portable(NamedTuple):
    """An array of our own that goes to whichever device the others are on, as a list does."""

    array: np.ndarray


def identify(name: str, value: Any, has_where: bool = False) -> Found:
    """`has_where` says whether the op has that argument, for a message to point to."""
    if type(value) is np.ndarray and value.dtype.kind == "f":  # the commonest, which needs no probing
        return Found(value, CPU, is_view=True)
    if type(value) in (*PYTHON_NUMBERS, range) or isinstance(value, np.generic):
        return Found(_numpy_array(name, value), None)
    if type(value) is Portable:
        return Found(value.array, None)
    _refuse_special(name, value, has_where)
    if type(value) in (list, tuple):
        return Found(_numpy_array(name, value), None)
    if isinstance(value, np.ndarray):
        return Found(_numpy_array(name, value), CPU, is_view=value.dtype.kind != "O")
    if peers.is_tensor(value):
        return _from_tensor(name, value)
    if peers.is_jax_array(value):
        return _from_jax(name, value)
    if hasattr(value, "__array_namespace__"):
        return _in_namespace(name, value, value.__array_namespace__())
    return _from_gpu(name, value, None) or Found(_numpy_array(name, value), CPU)


def stand_in(shape: Sequence[int], dtype: np.dtype | str) -> np.ndarray:
    """An array that takes no memory, for the checks on shapes and dtypes."""
    return np.broadcast_to(np.zeros((), dtype), shape)
