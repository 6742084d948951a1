"""What the tools that time things share."""

from __future__ import annotations

import importlib
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from pages import ROOT

Result = TypeVar("Result")


def benchmarks(module: str) -> Any:
    """A module of `asv_benchmarks`, which is not installed."""
    if str(ROOT) not in sys.path:
        sys.path.append(str(ROOT))
    return importlib.import_module(f"asv_benchmarks.{module}")


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """A library's idle threads spin for a while, and would slow whichever library was timed next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_seconds(call: Callable[[], object], budget: float, fewest: int = 3) -> float:
    """The shortest of at least `fewest` calls, and of as many as fit in `budget` seconds."""
    deadline, times = time.perf_counter() + budget, [seconds(call) for _ in range(fewest)]
    while time.perf_counter() < deadline:
        times.append(seconds(call))
    return min(times)
