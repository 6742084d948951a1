"""A Kalman filter for the level of the Nile, as a plain `@njit` loop over `transform` and `observe`.

The data ship with statsmodels: the river's yearly flow at Aswan from 1871 to 1970, from Cobb (1978).
The level takes a random step each year, and each year's flow is the level plus an error.
"""

from __future__ import annotations

import sys

import numba
import numpy as np
import scipy.optimize
import statsmodels.api as sm

import numkern as nk

VAGUE = 1e6  # the variance of the level before any flow is seen, as in statsmodels


@numba.njit
def run_filter(flows: np.ndarray, error_variance: float, step_variance: float) -> tuple[float, np.ndarray]:
    """The log-likelihood, and each year's level given the flows so far."""
    identity, levels, total = np.eye(1), np.empty(len(flows)), 0.0
    error, step = nk.DiagonalNormal(0.0, error_variance), nk.DiagonalNormal(0.0, step_variance)
    state = nk.MultivariateNormal(0.0, VAGUE)
    for year in range(len(flows)):
        state, log_evidence = state.observe(identity, error, flows[year : year + 1])
        levels[year] = state.mean[0]
        if year > 0:  # the first flow only says where the level starts
            total += log_evidence
        state = state.transform(identity, step)
    return total, levels


def main() -> None:
    print("A local level model of the Nile's flow (the filter compiles first)", flush=True)
    table = sm.datasets.nile.load_pandas().data
    flows, years = table["volume"].to_numpy(float), table["year"].to_numpy(int)
    guess = np.log(np.full(2, flows.var()))
    best = scipy.optimize.minimize(
        lambda logs: -run_filter(flows, *np.exp(logs))[0], guess, method="Nelder-Mead"
    )
    variances = np.exp(best.x)
    likelihood, levels = run_filter(flows, *variances)
    print(f"variance of the error {variances[0]:.0f}, and of the level's step {variances[1]:.0f}")
    print(f"the level fell most in {years[1:][np.diff(levels).argmin()]}, and ended at {levels[-1]:.0f}")

    model = sm.tsa.UnobservedComponents(flows, "local level")
    peer, peer_best = model.filter(variances), model.fit(disp=False)
    print(f"numkern     log-likelihood {likelihood:.10f}")
    print(f"statsmodels log-likelihood {peer.llf:.10f} there, and {peer_best.llf:.10f} at its own fit")
    agrees = abs(likelihood - peer.llf) < 1e-8 and np.allclose(levels, peer.filtered_state[0], 1e-10)
    if not (agrees and likelihood > peer_best.llf - 1e-4):
        sys.exit("numkern and statsmodels disagree")


if __name__ == "__main__":
    main()
