"""The public API on NumPy arrays, with the work done on any device."""

import functools
import importlib.util
import os
import sys

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import numkern as nk
from numkern._commands import places


def usable_gpus():
    found = places.survey()
    if found.broken:
        raise RuntimeError(f"the emulator does not stand in for a broken install: {found.why_none}")
    return found.gpus


def where_gpu_tests_run():
    found = places.survey()
    if found.gpus:
        return f"GPU tests run on: {found.gpus[0].name}."
    return f"GPU tests are emulated or skipped, and run NOT on a GPU, because {found.why_none}"


@functools.cache
def cuda_adapter():
    """CuPy's adapter if there is a GPU, and otherwise the emulated one, put in its place."""
    if not importlib.util.find_spec("numba_cuda"):
        reason = "numba-cuda is not installed: it needs Linux or Windows and the test-cuda extra"
        if os.environ.get("NUMKERN_REQUIRE_CUDA"):
            raise RuntimeError(reason)
        pytest.skip(reason)
    if not usable_gpus():
        from ..cuda import emulated

        sys.modules["numkern._cuda.runtime.adapter"] = emulated
    return sys.modules["numkern._cuda.runtime.adapter"]


class Cpu:
    def put(self, array):
        return array

    def get(self, array):
        assert isinstance(array, np.ndarray | np.generic)
        return array

    def _in(self, value):
        if isinstance(value, tuple):
            return tuple(map(self._in, value))
        return self.put(value) if isinstance(value, np.ndarray) else value

    def _out(self, value):
        return tuple(map(self.get, value)) if isinstance(value, tuple) else self.get(value)

    def _apply(self, f, *args, **options):
        return f(*self._in(args), **{name: self._in(value) for name, value in options.items()})

    def call(self, f, *args, **options):
        """`f` with its NumPy arrays moved to the device, and its results moved back."""
        return self._out(self._apply(f, *args, **options))

    def linearize(self, *args, **options):
        return self.linearized(nk.linearize, *args, **options)

    def linearized(self, make, *args, **options):
        """For any function that gives a `Linearization`."""
        return _Linearization(self, self._apply(make, *args, **options))


class Gpu(Cpu):
    def __init__(self):
        self.adapter = cuda_adapter()

    def put(self, array):
        """A copy with the same strides."""
        if hasattr(self.adapter, "Array"):
            return self.adapter.Array(array)
        import cupy

        start, stop = byte_bounds(array)
        first = array.__array_interface__["data"][0] - start
        memory = cupy.cuda.alloc(max(stop - start, 1))
        memory.copy_from_host(start, max(stop - start, 0))
        return cupy.ndarray(array.shape, array.dtype, memory + first, array.strides)

    def get(self, array):
        assert self.adapter.is_array(array)
        return self.adapter.download(array)


class _Linearization:
    def __init__(self, device, linear):
        self._device, self._linear = device, linear
        for name in ("vjp", "jvp", "hvp"):
            setattr(self, name, functools.partial(device.call, getattr(linear, name)))

    @property
    def value(self):
        return self._device.get(self._linear.value)
