"""A stand-in for `numkern._cuda.adapter`: GPUs that run on the emulator, in the host's memory."""

import time
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .emulator import Program, Region

GPUS = {0: "emulated 0", 1: "emulated 1"}
events = []  # launches and stream waits, as they are queued
loaded = {}  # every kernel so far, by name
_arrays = weakref.WeakSet()


class Array:
    """Has what the dispatcher may use of a CuPy array and no more, so a slip onto the CPU fails."""

    def __init__(self, host, gpu=0):
        self.host, self.gpu = host, gpu
        self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
        _arrays.add(self)

    def __array__(self, *args, **kwargs):
        raise TypeError("an array on a GPU does not convert implicitly")


def gpus():
    return GPUS


def capability(gpu):
    return 9, 0


def is_array(value):
    return isinstance(value, Array)


def gpu_of(array):
    return array.gpu


def address(array):
    return array.host.__array_interface__["data"][0]


def gpu_at(address):
    return next((array.gpu for array in _arrays if address in range(*byte_bounds(array.host))), 0)


def from_dlpack(gpu, value):
    events.append(("import", gpu))
    return value.__dlpack__()


def export(gpu, array, consume):
    events.append(("export", gpu))
    return consume(array)


def empty(gpu, shape, strides, dtype):
    host = np.ndarray(shape, dtype, None, 0, strides)
    host[...] = -(2**40) if dtype.kind == "i" else np.nan  # so that an entry nobody wrote shows
    return Array(host, gpu)


def zeros(gpu, shape, dtype):
    return Array(np.zeros(shape, dtype), gpu)


def argsort(gpu, array):
    return Array(np.argsort(array.host, kind="stable"), gpu)


def cumsum(gpu, array):
    return Array(np.cumsum(array.host), gpu)


def upload(gpu, array):
    return Array(np.array(array), gpu)


def download(array):
    events.append(("download",))
    return array.host.copy()


def order_streams(gpu, other, ours_waits):
    events.append(("wait for" if ours_waits else "hold back", other))


def load(gpu, binary):
    loaded[binary.name] = binary
    return binary.name, Program(binary.ptx)


def launch(gpu, function, blocks, threads, arguments):
    """Run in both thread orders, which must agree to the bit. Only arrays that are passed may be touched."""
    name, program = function
    events.append(("launch", name, gpu, blocks, threads))
    assert all(type(argument) in (int, float) for argument in arguments)
    bounds = [(array.host, *byte_bounds(array.host)) for array in list(_arrays) if array.gpu == gpu]
    passed = [each for each in bounds if any(each[1] <= argument < each[2] for argument in arguments)]
    memory = [Region(start, stop - start, host.flags.writeable) for host, start, stop in passed]
    hosts = [host for host, _, _ in passed if host.flags.writeable]
    before, outcomes = [host.copy() for host in hosts], []
    for reverse in (True, False):
        for host, saved in zip(hosts, before, strict=True):
            host[...] = saved
        program.launch(blocks, threads, arguments, memory, reverse)
        outcomes.append([host.tobytes() for host in hosts])
    assert outcomes[0] == outcomes[1], f"{name} depends on the order of its threads"


def seconds(gpu, work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
