"""Time each op on a large array beside its two floors, and write that table of docs/performance.rst.

One floor is the time to stream its bytes. The other is the time of its exps and logs alone, on numbers that
stay in the first-level cache. Both use all threads.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from pages import fill, grid, measured_on

from numkern import _lanes as simd
from numkern._commands.cases import CASES
from numkern._cpu.runtime import memory, parallel
from numkern._cpu.runtime.compiler import traced_task
from numkern._cpu.runtime.native import Table, array_data
from numkern._lanes import values
from numkern._lanes.statements import Variable, steps
from numkern._lanes.target import VECTOR_BYTES

SHAPE, ROUNDS = (4096, 4096), 30
CACHED_BYTES = 8192


class Needs(NamedTuple):
    """For each element."""

    reads: int
    writes: int
    exps: int
    logs: int


NEEDS = {
    "logsumexp": Needs(1, 0, 1, 0),
    "softmax": Needs(1, 1, 1, 0),
    "log_softmax": Needs(1, 1, 1, 0),
    "logcumsumexp": Needs(1, 1, 1, 1),
    "kl_div": Needs(2, 0, 0, 1),
    "kl_div_logits": Needs(2, 0, 2, 0),
}


def summing(function: Callable[..., Any], x: np.ndarray, span: int) -> Callable[[], object]:
    """Adds up `function` of as many numbers as `x` has, going round and round the first `span` bytes."""

    def add_up(job: values.Word, arrays: values.Word, start: values.Word, stop: values.Word) -> None:
        address, total = array_data(arrays, 0), Variable(values.zeros(job.builder, x.dtype))
        for offset in steps(start * CACHED_BYTES, stop * CACHED_BYTES, VECTOR_BYTES):
            numbers = memory.read(address + (offset & (span - 1)), total.value.llvm.type)
            total.value += function(simd.Vector(job.builder, numbers))
        memory.write(array_data(arrays, 1), total.value.llvm)  # or the compiler would drop the loop

    task = traced_task(add_up, "", function, x.dtype, span)
    launch = parallel.launcher(task, Table([[0]]), x.nbytes // CACHED_BYTES, x.nbytes)
    return functools.partial(launch, (x, np.empty(VECTOR_BYTES, np.uint8)))


@numba.njit(parallel=True)
def copy(source: np.ndarray, target: np.ndarray) -> None:
    for k in numba.prange(len(source)):
        target[k] = source[k]


def best_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """In turn, so that a slow spell of the machine hits them all."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def rows(dtype: str) -> list[list[str]]:
    x, out = np.random.default_rng(0).uniform(0.5, 2, SHAPE).astype(dtype), np.empty(SHAPE, dtype)
    calls: dict[str, Callable[[], object]] = {
        "read": summing(abs, x, x.nbytes),
        "copy": functools.partial(copy, x.ravel(), out.ravel()),
        "exp": summing(simd.exp_nonpositive, x, CACHED_BYTES),
        "log": summing(simd.log1p_moderate, x, CACHED_BYTES),
    }
    for name, needs in NEEDS.items():
        case, target = CASES[name], out if needs.writes else None
        calls[name] = functools.partial(
            case.op, **case.build(SHAPE, dtype), axis=1, **case.options, out=target
        )
    seconds, table = best_seconds(calls), []
    for name, (reads, writes, exps, logs) in NEEDS.items():
        stream = writes * seconds["copy"] + (reads - writes) * seconds["read"]
        arithmetic = exps * seconds["exp"] + logs * seconds["log"]
        milliseconds = (f"{each * 1e3:.1f}" for each in (seconds[name], stream, arithmetic))
        table.append([f"``{name}``", dtype, *milliseconds, f"{seconds[name] / max(stream, arithmetic):.2f}"])
    return table


if __name__ == "__main__":
    heading = ["Op", "dtype", "numkern", "Streaming", "exp and log", "Over the higher floor"]
    fill("performance.rst", "floors", grid([heading, *rows("float32"), *rows("float64")]), measured_on())
