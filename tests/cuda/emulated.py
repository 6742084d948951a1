"""A stand-in for `numkern._cuda.runtime.adapter`: GPUs that run on the emulator, in the host's memory."""

import contextlib
import functools
import time
import weakref

import numpy as np
import scipy.linalg
from numpy.lib.array_utils import byte_bounds
from numpy.lib.mixins import NDArrayOperatorsMixin

from .array_functions import FUNCTIONS, KEEP_SUBNORMALS, METHODS, UFUNCS
from .emulator import Program, Region

GPUS = {0: "emulated 0", 1: "emulated 1"}
events = []  # launches and stream waits, as they are queued
loaded = {}  # every kernel so far, by name
_arrays = weakref.WeakValueDictionary()
_selected = []


def _flushed(value):
    if not isinstance(value, np.ndarray | np.generic) or value.dtype != np.float32:
        return value
    subnormal = (value != 0) & (np.abs(value) < np.finfo(np.float32).tiny)
    return np.where(subnormal, np.copysign(np.float32(0), value), value) if subnormal.any() else value


def _on_host(function, *args, **options):
    """As CuPy does, this refuses NumPy's arrays. It also insists that the arrays' GPU is selected."""
    assert not any(isinstance(each, np.ndarray) for each in args), "a NumPy array beside one on a GPU"
    (gpu,) = {each.gpu for each in args if isinstance(each, Array)}
    assert _selected[-1:] == [gpu], "arithmetic on a GPU that is not the selected one"
    converts = function.__name__ == "astype"
    exact = args[0].dtype == args[1] if converts else function.__name__ in KEEP_SUBNORMALS
    flush = (lambda value: value) if exact else _flushed
    result = function(*(flush(each.host) if isinstance(each, Array) else each for each in args), **options)
    if isinstance(result, tuple):
        return tuple(Array(np.asarray(flush(each)), gpu) for each in result)
    return Array(np.asarray(flush(result)), gpu)


def _require_listed(name, listed, args, options):
    try:
        listed(*args, **options)
    except TypeError:
        raise TypeError(f"{name} is not listed in array_functions.py, or not with these arguments") from None


class Array(NDArrayOperatorsMixin):
    """Has what numkern may use of a CuPy array and no more, so a slip onto the CPU fails."""

    __hash__ = object.__hash__

    def __init__(self, host, gpu=0):
        self.host, self.gpu = host, gpu
        self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
        self.ndim, self.size = host.ndim, host.size
        _arrays[id(self)] = self

    def __reduce__(self):
        return Array, (self.host, self.gpu)

    def __array__(self, *args, **kwargs):
        raise TypeError("an array on a GPU does not convert implicitly")

    def __bool__(self):
        raise TypeError("a truth value would wait for the GPU unseen")

    def __array_ufunc__(self, ufunc, method, *args, out=(), **options):
        if ufunc not in UFUNCS or method != "__call__" or options:
            raise TypeError(f"{ufunc.__name__}.{method} with {options} is not listed in array_functions.py")
        result = _on_host(ufunc, *args)
        for target in out:  # as in `a += b`
            np.copyto(target.host, result.host)
        return out[0] if out else result

    def __array_function__(self, function, types, args, options):
        _require_listed(function.__name__, FUNCTIONS.get(function), args, options)
        if function in (np.concatenate, np.stack):
            return _on_host(lambda *arrays: function(arrays, *args[1:], **options), *args[0])
        assert function is not np.broadcast_to or isinstance(args[1], tuple)
        return _on_host(function, *args, **options)

    def _method(self, name, *args, **options):
        _require_listed(name, METHODS[name], (self, *args), options)
        if name == "__setitem__" and isinstance(args[0], tuple):
            args = tuple(each.host if isinstance(each, Array) else each for each in args[0]), *args[1:]
        return _on_host(getattr(np.ndarray, name), self, *args, **options)


for _name in METHODS:
    setattr(Array, _name, functools.partialmethod(Array._method, _name))


def gpus():
    return GPUS


def free_bytes(gpu):
    return 2**33


def capability(gpu):
    return 9, 0


def is_array(value):
    return isinstance(value, Array)


def gpu_of(array):
    return array.gpu


def address(array):
    return array.host.__array_interface__["data"][0]


def gpu_at(address):
    return next((array.gpu for array in _arrays.values() if address in range(*byte_bounds(array.host))), 0)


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


@contextlib.contextmanager
def selected(gpu):
    _selected.append(gpu)
    try:
        yield
    finally:
        _selected.pop()


def widen(array):
    assert array.dtype == np.float32
    return Array(array.host.astype(np.float64), array.gpu)


def standard_normal(gpu, seed, shape, dtype):
    assert type(seed) is int
    assert 0 <= seed < 2**64
    events.append(("seed", seed))
    return Array(np.random.default_rng(seed).standard_normal(shape, dtype), gpu)


def cholesky(gpu, matrices):
    events.append(("cholesky", matrices.shape))
    tril = np.full(matrices.shape, np.nan, matrices.dtype)
    for index in np.ndindex(tril.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            tril[index] = np.linalg.cholesky(matrices.host[index])
    return Array(tril, gpu)


def solve_triangular(gpu, tril, rows, transposed):
    assert tril.shape[:-2] == rows.shape[:-2]
    solved = np.empty(rows.shape, tril.dtype)
    for index in np.ndindex(tril.shape[:-2]):
        solved[index] = scipy.linalg.solve_triangular(
            tril.host[index], rows.host[index].T, int(transposed), True, check_finite=False
        ).T
    return Array(solved, gpu)


def upload(gpu, array):
    return Array(np.array(array), gpu)


def download(array):
    events.append(("download",))
    return array.host.copy()


def synchronize(gpu):
    events.append(("synchronize", gpu))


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
    bounds = [(array.host, *byte_bounds(array.host)) for array in list(_arrays.values()) if array.gpu == gpu]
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
