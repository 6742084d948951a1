"""Reduce and scan an array several times larger than the memory of the Dask workers that hold it.

The array is Zipf's law over 500 million ranks, as log-weights. Its running sums have a closed form in the
Hurwitz zeta function, so the reference needs no copy of it.
"""

from __future__ import annotations

import resource
import sys
import tempfile
import time

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster
from scipy.special import zeta

import numkern.dask as nkd

EXPONENT = 1.1
RANKS, CHUNK = 500_000_000, 1_000_000
WORKERS, MEMORY_LIMIT = 2, 700_000_000


def exact_log_sum(ranks: np.ndarray | int) -> np.ndarray:
    """The logarithm of the sum of the first `ranks` weights."""
    return np.asarray(np.log(zeta(EXPONENT) - zeta(EXPONENT, ranks + 1)))


def peak_memory() -> int:
    """The most bytes that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    log_weights = -EXPONENT * np.log(da.arange(1, RANKS + 1, chunks=CHUNK, dtype=float))
    print(
        f"{log_weights.nbytes / 1e9:.1f} GB of log-weights on {WORKERS} workers"
        f" of {MEMORY_LIMIT / 1e6:.0f} MB each (the first run also compiles)",
        flush=True,
    )
    step = CHUNK // 4  # the whole scan is computed, but only these entries would fit in the client
    total, running = nkd.logsumexp(log_weights), nkd.logcumsumexp(log_weights)[::step]

    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            local_directory=scratch,
            env={"NUMBA_NUM_THREADS": "1"},  # the workers already fill the cores
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # the scheduler takes a port even with no dashboard
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        Client(cluster) as client,
    ):
        errors = []
        for name, result, exact in [
            ("logsumexp", total, exact_log_sum(RANKS)),
            ("logcumsumexp", running, exact_log_sum(np.arange(1, RANKS + 1, step))),
        ]:
            start = time.perf_counter()
            found = result.compute()
            errors.append(np.abs(found - exact).max())
            print(
                f"  {name:13}{time.perf_counter() - start:5.1f} s, ends at {found.flat[-1]:.12f};"
                f" differs from the closed form by at most {errors[-1]:.1e}",
                flush=True,
            )
        peak = max(client.run(peak_memory).values())

    print(f"peak memory of a worker: {peak / 1e6:.0f} MB, {peak / log_weights.nbytes:.0%} of the array")
    if not np.max(errors) < 1e-13:
        sys.exit("numkern and the closed form disagree")


if __name__ == "__main__":
    main()
