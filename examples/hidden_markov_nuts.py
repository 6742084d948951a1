"""A Bayesian hidden Markov model in PyMC, whose hidden states `chain_logsumexp` sums out for NUTS.

The data ship with statsmodels: quarterly real GDP of the United States from 1959 to 2009, from the
Federal Reserve Bank of St. Louis (FRED). Growth is normal, and is either calm or turbulent. The same model
is sampled again with a PyTensor `scan`, and the two posteriors must agree.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from statsmodels.datasets import macrodata

import numkern.pytensor as nkp

PARAMETERS = "mean", "spread", "stay"


def by_scan(emission: Any, transition: Any) -> Any:
    def step(scores: Any, alpha: Any, transition: Any) -> Any:
        return pt.logsumexp(alpha[:, None] + transition, 0) + scores

    return pt.logsumexp(pytensor.scan(step, emission[1:], emission[0], transition, return_updates=False)[-1])


def sample(growth: np.ndarray, sum_over_paths: Callable[[Any, Any], Any]) -> tuple[np.ndarray, float]:
    """The draws, with a column for each number, and the seconds that sampling took."""
    with pm.Model() as model:
        mean, stay = pm.Normal("mean", 1, 1, shape=2), pm.Beta("stay", 9, 1, shape=2)
        # The second state is the turbulent one, so that the two cannot swap their labels.
        spread = pm.Deterministic("spread", pt.cumsum(pm.HalfNormal("steps", 1, shape=2)))
        emission = pm.logp(pm.Normal.dist(mean, spread), growth[:, None])
        transition = pt.log(pt.where(np.eye(2), stay[:, None], 1 - stay[:, None]))
        pm.Potential("likelihood", sum_over_paths(emission, transition))
    compiled, start = nutpie.compile_pymc_model(model), time.perf_counter()
    posterior = nutpie.sample(compiled, draws=2000, chains=2, seed=0, progress_bar=False).posterior
    draws = np.hstack([posterior[name].to_numpy().reshape(-1, 2) for name in PARAMETERS])
    return draws, time.perf_counter() - start


def main() -> None:
    growth = 100 * np.diff(np.log(macrodata.load_pandas().data["realgdp"].to_numpy()))
    (ours, our_seconds), (theirs, their_seconds) = (sample(growth, f) for f in (nkp.chain_logsumexp, by_scan))
    names = [f"{name}, {state}" for name in PARAMETERS for state in ("calm", "turbulent")]
    for name, a, b in zip(names, ours.T, theirs.T, strict=True):
        print(f"{name:18} {a.mean():6.3f} +- {a.std():.3f}   with a scan {b.mean():6.3f} +- {b.std():.3f}")
    print(f"Sampling took {our_seconds:.1f} s with numkern, and {their_seconds:.1f} s with a scan.")
    if (abs(ours.mean(0) - theirs.mean(0)) > 0.2 * theirs.std(0)).any():
        sys.exit("The posteriors differ.")


if __name__ == "__main__":
    main()
