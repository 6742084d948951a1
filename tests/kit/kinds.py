"""Ways to hold the same numbers. Each must give the result of a clean copy."""

from collections.abc import Callable
from typing import NamedTuple

import array_api_strict
import numpy as np

from .devices import Gpu


def _strided(x):
    return np.repeat(x, 2, axis=-1)[..., ::2]


def _unaligned(x):
    return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def _offset(x):
    """Aligned for its dtype, but not for a wide load."""
    return np.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape)


LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "rolled": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
    "strided": _strided,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "offset": _offset,
    "read-only": _read_only,
}
HOST_LAYOUTS = {"unaligned": _unaligned, "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder())}


class Kind(NamedTuple):
    put: Callable
    get: Callable  # also checks that the result is of the right kind


def _from_numpy(result):
    assert type(result) is np.ndarray or isinstance(result, np.generic)
    return result


def _from_strict(result):
    assert result.__array_namespace__() is array_api_strict
    return np.from_dlpack(result)


def _on_gpu(layout):
    gpu = Gpu()
    return Kind(lambda x: gpu.put(layout(x)), gpu.get)


KINDS = {
    **{
        name: lambda layout=layout: Kind(layout, _from_numpy)
        for name, layout in (LAYOUTS | HOST_LAYOUTS).items()
    },
    "list": lambda: Kind(np.ndarray.tolist, _from_numpy),
    "array-api": lambda: Kind(array_api_strict.asarray, _from_strict),
    **{f"gpu-{name}": lambda layout=layout: _on_gpu(layout) for name, layout in LAYOUTS.items()},
}
