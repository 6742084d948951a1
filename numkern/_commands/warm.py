"""`python -m numkern warm`: fill the cache of CPU code by making ordinary calls."""

from __future__ import annotations

import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

import numpy as np

from .._cpu.runtime.compiler import CACHE
from .._cpu.runtime.thread_limit import allowed_threads
from .case import Case, Shape
from .cases import WARMED, starting_with
from .places import CPU

# A shape and an axis for each way of tiling.
_LAYOUTS: tuple[tuple[Shape, int], ...] = (
    ((100,), 0),
    ((300_000,), 0),  # threads share one slice
    ((100, 1000), 1),
    ((3, 100_000), 1),  # slices of several tiles
    ((200, 5), 1),  # short slices are transposed
    ((20_000, 5), 1),  # and so many that their exps are kept
    ((5, 20_000), 0),
    ((100, 1024), 0),  # a strided axis of several tiles
    ((40_000, 6), 0),  # the same in half vectors of float64, and shared by threads
    ((40_000, 20), 0),  # and in those of float32
    ((20, 100, 40), 1),  # and whole slices in those
    ((100_000, 3), 0),  # too few slices to fill the lanes
)
_THREADED_NUMBERS = 2**20
# Few lookups and enough to be summed in chunks, at each width of vector.
_TABLES = tuple(itertools.product((70, 4096), (1, 3, 7, 12, 16, 24, 32, 48, 64)))


def _layouts(case: Case) -> list[tuple[Shape, int]]:
    if not case.shapes:
        return list(_LAYOUTS)
    if not case.timed:
        return [(shape, 1) for shape in case.shapes]
    shapes = _TABLES if "indices" in case.fixed else (*case.shapes, case.timed_shape(_THREADED_NUMBERS))
    return [(shape, 1) for shape in shapes]


def _exercise(name: str, precision: str) -> str:
    """Returns a line for the progress report."""
    (case,) = (each for each in WARMED if each.name == name)
    dtype, start = np.dtype(precision), time.perf_counter()
    for shape, axis in _layouts(case):
        arrays, g = case.inputs(shape, axis, dtype)
        settings = case.settings(shape, axis, CPU.put)
        for names in dict.fromkeys([tuple(arrays), *((name,) for name in arrays)]):
            moving = {name: arrays[name] for name in names}
            held = {name: array for name, array in arrays.items() if name not in names}
            for cotangent in (g, None):
                if case.order:  # a value that is read first may keep more, for the gradient to go on from
                    linear = case.linearize(moving, settings | held)
                    _ = linear.value, linear.vjp(cotangent)
                for call in case.calls(moving, cotangent, settings | held).values():
                    call()
    return f"{name:28}{precision:8}{time.perf_counter() - start:6.1f} s"


def warm(prefixes: tuple[str, ...] = ()) -> bool:
    """Whether the code could be kept."""
    cases = sorted(starting_with(prefixes, WARMED), key=lambda case: case.name)
    if (folder := CACHE.writable_folder()) is None:
        tried = " or ".join(map(str, CACHE.folders))
        print(f"Nothing was compiled, because {tried} cannot be written. Set NUMBA_CACHE_DIR to a folder.")
        return False
    jobs = list(itertools.product((case.name for case in cases), ("float32", "float64")))
    # LLVM compiles on one thread in each process.
    with ProcessPoolExecutor(allowed_threads(), multiprocessing.get_context("spawn")) as pool:
        for number, done in enumerate(as_completed([pool.submit(_exercise, *job) for job in jobs]), 1):
            print(f"[{number:2}/{len(jobs)}] {done.result()}", flush=True)
    print(f"The compiled code is in {folder}")
    return True
