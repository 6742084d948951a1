"""Recessions as a hidden regime, whose chance of changing depends on the interest rate.

The data ship with statsmodels: quarterly real GDP and Treasury bill rates of the United States from 1959 to
2009, from the Federal Reserve Bank of St. Louis (FRED). Growth is normal, with a mean for each of 2 regimes.
The log-odds of each move are linear in the last quarter's rate.
"""

from __future__ import annotations

import sys
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad
from scipy.optimize import minimize
from statsmodels.datasets import macrodata
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import numkern as nk
import numkern.autograd as nka

# In statsmodels' order: intercepts and slopes of the log-odds of moving to regime 0, the means, the variance.
GUESS = np.array([1.0, -3.0, 0.0, 0.0, -0.3, 1.0, 0.5])


def scores(parameters: Any, growth: np.ndarray, covariates: np.ndarray) -> tuple[Any, Any, Any]:
    """The emission, a transition for each quarter after the first, and the start."""
    odds, means, variance = covariates @ parameters[:4].reshape(2, 2), parameters[4:6], parameters[6]
    emission = -((growth[:, None] - means) ** 2 / variance + anp.log(2 * np.pi * variance)) / 2
    moves = nka.log_softmax(odds[..., None] * np.array([1.0, 0.0]), -1)
    # The chain starts where the first quarter's moves would settle.
    return emission, moves[1:], nka.log_softmax(moves[0, [1, 0], [0, 1]])


def main() -> None:
    print("Regimes of US GDP growth, with moves that vary in time (the first run also compiles)", flush=True)
    table = macrodata.load_pandas().data
    growth, years = 100 * np.diff(np.log(table["realgdp"].to_numpy())), table["year"].to_numpy(int)[1:]
    covariates = np.column_stack([np.ones(len(growth)), table["tbilrate"].to_numpy()[:-1]])

    def loss(parameters: Any) -> Any:
        return -nka.chain_logsumexp(*scores(parameters, growth, covariates), time_varying=True)

    bounds = [(None, None)] * 6 + [(0.01, None)]
    fit = minimize(value_and_grad(loss), GUESS, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-14)
    model = scores(fit.x, growth, covariates)
    filtered = np.exp(nk.chain_filter(*model, time_varying=True))
    smoothed = nk.linearize(nk.chain_logsumexp, *model, time_varying=True).vjp()
    path, _ = nk.chain_viterbi(*model, time_varying=True)

    print(f"growth is {fit.x[4]:.2f}% a quarter in a recession, and otherwise {fit.x[5]:.2f}%")
    for rate in 2, 10:
        chance = 1 / (1 + np.exp(-fit.x[1] - rate * fit.x[3]))
        print(f"at an interest rate of {rate}%, one starts with probability {chance:.3f}")
    print("years with a recession, in hindsight:", *np.unique(years[path == 0]))
    print("and as it looked at the time:        ", *np.unique(years[filtered[:, 0] > 0.5]))

    peer = MarkovRegression(growth, 2, exog_tvtp=covariates)
    same, own = peer.smooth(fit.x), peer.fit(GUESS, disp=False)
    print(f"log-likelihood {-fit.fun:.6f}, and {own.llf:.6f} in statsmodels' own fit")
    pairs = (
        (-fit.fun, same.llf),
        (filtered, same.filtered_marginal_probabilities),
        (smoothed, same.smoothed_marginal_probabilities),
    )
    difference = np.max([np.abs(ours - theirs).max() for ours, theirs in pairs])
    print(f"at our fit, its likelihood and its two kinds of probability differ by at most {difference:.1e}")
    if not (difference < 1e-9 and -fit.fun > own.llf - 1e-6):
        sys.exit("numkern and statsmodels disagree")


if __name__ == "__main__":
    main()
