"""A hidden Markov model's forward pass in `@njit` code on `logsumexp`, fitted to the business cycle.

The data ship with statsmodels: quarterly real GDP of the United States from 1959 to 2009, from the
Federal Reserve Bank of St. Louis (FRED). Growth is normal, with a mean and a spread for each of three states.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import numba
import numpy as np
import scipy.special
from scipy.optimize import minimize
from statsmodels.datasets import macrodata

import numkern as nk

STATES = 3
Forward = Callable[[np.ndarray, np.ndarray], np.ndarray]


@numba.njit(cache=True)
def forward(log_moves: np.ndarray, log_emissions: np.ndarray) -> np.ndarray:
    """`log p(observations up to t, state at t)`. `log_moves[j, i]` is for a move from `i` to `j`."""
    alpha, paths = np.empty_like(log_emissions), np.empty(STATES)
    for j in range(STATES):
        alpha[0, j] = log_emissions[0, j] - np.log(STATES)
    for t in range(1, len(alpha)):
        for j in range(STATES):
            for i in range(STATES):
                paths[i] = alpha[t - 1, i] + log_moves[j, i]
            alpha[t, j] = nk.logsumexp(paths) + log_emissions[t, j]
    return alpha


def forward_in_scipy(log_moves: np.ndarray, log_emissions: np.ndarray) -> np.ndarray:
    alpha = [log_emissions[0] - np.log(STATES)]
    for emission in log_emissions[1:]:
        alpha.append(scipy.special.logsumexp(alpha[-1] + log_moves, axis=1) + emission)
    return np.array(alpha)


def model(parameters: np.ndarray, growth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The arguments of `forward`, from the means, the spreads' logarithms and the moves' logits."""
    table = parameters.reshape(-1, STATES)
    means, log_spreads, logits = table[0], table[1], table[2:]
    scores = (growth[:, None] - means) / np.exp(log_spreads)
    return nk.log_softmax(logits, axis=0), -(scores**2 + np.log(2 * np.pi)) / 2 - log_spreads


def fit(growth: np.ndarray) -> np.ndarray:
    start = np.concatenate([[-0.5, 0.8, 1.2], np.log([0.8, 0.4, 0.8]), 3 * np.eye(STATES).ravel()])
    found = minimize(lambda at: -nk.logsumexp(forward(*model(at, growth))[-1]), start, method="L-BFGS-B")
    return np.asarray(found.x)


def timed(run: Forward, arguments: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    return run(*arguments), time.perf_counter() - start


def main() -> None:
    print("A hidden Markov model of US GDP growth (the first run also compiles)", flush=True)
    table = macrodata.load_pandas().data
    growth, years = 100 * np.diff(np.log(table["realgdp"].to_numpy())), table["year"].to_numpy(int)[1:]
    parameters = fit(growth)
    arguments = model(parameters, growth)
    (alpha, seconds), (peer, peer_seconds) = timed(forward, arguments), timed(forward_in_scipy, arguments)

    means, spreads = parameters[:STATES], np.exp(parameters[STATES : 2 * STATES])
    print(f"  {'growth, %':>10}{'spread':>8}{'stays':>8}")
    for mean, spread, stays in zip(means, spreads, np.exp(np.diag(arguments[0])), strict=True):
        print(f"  {mean:10.2f}{spread:8.2f}{stays:8.2f}")
    print("years that saw the slowest state:", *np.unique(years[alpha.argmax(axis=1) == means.argmin()]))
    likelihood, peer_likelihood = nk.logsumexp(alpha[-1]), scipy.special.logsumexp(peer[-1])
    print(f"numkern  {1e3 * seconds:7.3f} ms a pass, log-likelihood {likelihood:.10f}")
    print(f"SciPy    {1e3 * peer_seconds:7.3f} ms a pass, log-likelihood {peer_likelihood:.10f}")
    difference = np.abs(alpha - peer).max()
    print(f"the forward variables differ by at most {difference:.1e}")
    if not difference < 1e-10:
        sys.exit("numkern and SciPy disagree")


if __name__ == "__main__":
    main()
