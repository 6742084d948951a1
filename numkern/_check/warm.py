"""`python -m numkern warm`: fill the cache of CPU code by making ordinary calls."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import numkern as nk

from .._cpu.compiler import CACHE
from .cases import CASES, Build, Case, Shape
from .places import CPU
from .run import _calls, _inputs

# A shape and an axis for each way of tiling.
_LAYOUTS: tuple[tuple[Shape, int], ...] = (
    ((100,), 0),
    ((300_000,), 0),  # threads share one slice
    ((100, 1000), 1),
    ((3, 100_000), 1),  # slices of several tiles
    ((2000, 5), 1),  # short slices are transposed
    ((5, 2000), 0),
    ((3000, 100), 0),  # a strided axis of several tiles
    ((100, 1024), 0),  # a stride that crowds the cache
    ((100_000, 3), 0),  # too few slices to fill the lanes
)
_LARGE_TABLE = 4096, 64


def _long_bags(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(shape[0], size=(4, shape[0] // 4))


def _cases() -> Iterator[Case]:
    """The registry's, and the common options that it lacks."""
    yield from CASES.values()
    yield replace(CASES["embedding"], name="embedding plain", options={})
    ragged = CASES["embedding_bag max"]
    equal: dict[str, Build] = {"indices": _long_bags}
    for mode in ("sum", "mean", "max"):
        yield replace(ragged, name=f"embedding_bag {mode} 1-D", options={"mode": mode})
        yield replace(ragged, name=f"embedding_bag {mode} 2-D", options={"mode": mode}, indexing=equal)
    yield replace(CASES["logcumsumexp"], name="logcumsumexp reverse", options={"reverse": True})
    yield replace(CASES["kl_div"], name="kl_div none", options={"reduction": "none", "axis": None})


def _exercise(case: Case, dtype: np.dtype) -> None:
    for shape, axis in [(table, 1) for table in (*case.tables, _LARGE_TABLE)] if case.tables else _LAYOUTS:
        arrays, g = _inputs(case, shape, axis, dtype)
        settings = case.settings(shape, axis, CPU.put)
        _ = nk.linearize(case.op, wrt=None, **arrays, **settings).value  # may keep more than the plain op
        for names in dict.fromkeys([tuple(arrays), *((name,) for name in arrays)]):
            moving = {name: arrays[name] for name in names}
            held = {name: array for name, array in arrays.items() if name not in names}
            for cotangent in (g, None):
                for call in _calls(case, moving, cotangent, settings | held).values():
                    call()


def warm(prefixes: tuple[str, ...] = ()) -> bool:
    """Whether the code could be kept."""
    cases = sorted((case for case in _cases() if case.name.startswith(prefixes or "")), key=lambda c: c.name)
    if not cases:
        raise LookupError(f"no op starts with {' or '.join(prefixes)}; there are {', '.join(CASES)}")
    if (folder := CACHE.writable_folder()) is None:
        tried = " or ".join(map(str, CACHE.folders))
        print(f"Nothing was compiled, because {tried} cannot be written. Set NUMBA_CACHE_DIR to a folder.")
        return False
    jobs = list(itertools.product(cases, map(np.dtype, ("float32", "float64"))))
    for number, (case, dtype) in enumerate(jobs, 1):
        print(f"[{number:2}/{len(jobs)}] {case.name:28}{dtype.name:8}", end="", flush=True)
        start = time.perf_counter()
        _exercise(case, dtype)
        print(f"{time.perf_counter() - start:6.1f} s")
    print(f"The compiled code is in {folder}")
    return True
