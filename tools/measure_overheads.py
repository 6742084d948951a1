"""Time what a call costs however small its arrays are, and write that table of docs/performance.rst."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable

import numpy as np
import scipy.special
import scipy.stats
from pages import figure, fill, grid, measured_on
from timing import best_seconds, seconds

import numkern as nk

REPEATS = 100  # between two readings of the clock
NEW_LENGTHS = range(100, 400)


def microseconds(call: Callable[[], object]) -> str:
    call()
    return f"{figure(1e6 * best_seconds(lambda: [call() for _ in range(REPEATS)], 0.2) / REPEATS)} µs"


def with_new_lengths(logsumexp: Callable[[np.ndarray], object]) -> str:
    times = [seconds(functools.partial(logsumexp, np.zeros(length))) for length in NEW_LENGTHS]
    return f"{figure(1e6 * statistics.median(times))} µs"


def first_result(module: str, cache: str) -> str:
    command = [sys.executable, "-c", f"import {module}; {module}.logsumexp([0.0, 1.0])"]
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return f"{seconds(lambda: subprocess.run(command, env=environment, check=True)):.1f} s"


def main() -> None:
    x, indices, table = np.arange(8.0), np.arange(4), np.ones((8, 8))
    point, covariance = np.zeros(2), np.eye(2)
    ours, theirs = (
        nk.MultivariateNormal(point, covariance),
        scipy.stats.multivariate_normal(point, covariance),
    )
    calls: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "``logsumexp`` of 8 numbers": (lambda: nk.logsumexp(x), lambda: scipy.special.logsumexp(x)),
        "Its gradient, which is ``softmax``": (
            lambda: nk.linearize(nk.logsumexp, x).vjp(),
            lambda: scipy.special.softmax(x),
        ),
        "``embedding`` of 4 rows": (lambda: nk.embedding(indices, table), lambda: table.take(indices, 0)),
        "A Gaussian's ``log_prob`` of one 2-D point": (
            lambda: ours.log_prob(point),
            lambda: theirs.logpdf(point),
        ),
        "Building that Gaussian too": (
            lambda: nk.MultivariateNormal(point, covariance).log_prob(point),
            lambda: scipy.stats.multivariate_normal.logpdf(point, point, covariance),
        ),
    }
    cells = [["Work", "numkern", "SciPy, NumPy"]]
    cells += [[name, *map(microseconds, pair)] for name, pair in calls.items()]
    cells.append(
        [
            "``logsumexp`` of a length not seen before",
            *map(with_new_lengths, (nk.logsumexp, scipy.special.logsumexp)),
        ]
    )
    with tempfile.TemporaryDirectory() as cache:
        for name in "Import and a first ``logsumexp``, with nothing compiled", "The same in a later process":
            cells.append([name, first_result("numkern", cache), first_result("scipy.special", cache)])
    fill("performance.rst", "overheads", grid(cells), measured_on("scipy"))


if __name__ == "__main__":
    main()
