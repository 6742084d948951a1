"""Bayesian linear regression by variational inference, with a low-rank Gaussian and `numkern.autograd`.

The data ship with scikit-learn: ten measurements of 442 patients with diabetes and their progress a year
later, from Efron, Hastie, Johnstone and Tibshirani, "Least Angle Regression" (2004). The model's posterior
and evidence are known exactly, which shows what each rank leaves out.
"""

from __future__ import annotations

import sys
from typing import Any

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.misc import flatten
from scipy.optimize import minimize
from scipy.stats import multivariate_normal, zscore
from sklearn.datasets import load_diabetes

import numkern.autograd as nk

NOISE_VARIANCE = 0.5  # about what least squares leaves of the standardised outcome
RANKS = 1, 3, 9


def balanced_draws(width: int, rng: np.random.Generator) -> np.ndarray:
    """Normal draws with exactly the right mean and covariance, which average a quadratic without error."""
    half = np.linalg.qr(rng.standard_normal((2 * width, width)))[0] * np.sqrt(2 * width)
    return np.concatenate([half, -half])


def fit(features: np.ndarray, outcome: np.ndarray, rank: int) -> tuple[nk.LowRankMultivariateNormal, float]:
    """The best Gaussian of this rank, and its lower bound on the log evidence."""
    (n, d), rng = features.shape, np.random.default_rng(0)
    noise, prior = balanced_draws(rank + d, rng), nk.MultivariateNormal(np.zeros(d), np.eye(d))
    start, unflatten = flatten([np.zeros(d), 0.01 * rng.standard_normal((d, rank)), np.full(d, 0.03)])

    def gaussian(parameters: Any) -> nk.LowRankMultivariateNormal:
        loc, factor, spread = unflatten(parameters)
        return nk.LowRankMultivariateNormal(loc, factor, spread**2)

    def loss(parameters: Any) -> Any:
        q = gaussian(parameters)
        residuals = outcome - q.rsample((len(noise),), noise=noise) @ features.T
        surprise = n * (anp.mean(residuals**2) / NOISE_VARIANCE + np.log(2 * np.pi * NOISE_VARIANCE)) / 2
        return surprise + nk.kl_divergence(q, prior)

    found = minimize(autograd.value_and_grad(loss), start, jac=True, method="BFGS")
    return gaussian(found.x), -found.fun


def main() -> None:
    print("A variational posterior for the diabetes data (the first run also compiles)", flush=True)
    features, outcome = map(zscore, load_diabetes(return_X_y=True))
    n, d = features.shape
    covariance = np.linalg.inv(np.eye(d) + features.T @ features / NOISE_VARIANCE)
    mean, spread = covariance @ features.T @ outcome / NOISE_VARIANCE, np.sqrt(np.diag(covariance))
    evidence = multivariate_normal(cov=features @ features.T + NOISE_VARIANCE * np.eye(n)).logpdf(outcome)

    print(f"{'rank':>5}{'lower bound':>14}{'error in means':>16}{'in spreads, %':>15}")
    for rank in RANKS:
        q, bound = fit(features, outcome, rank)
        mean_error, spread_error = np.abs(q.mean - mean).max(), np.abs(q.stddev / spread - 1).max()
        print(f"{rank:5}{bound:14.6f}{mean_error:16.1e}{100 * spread_error:15.3f}", flush=True)
    print(f"exact{evidence:14.6f}, from SciPy; rank {d - 1} can hold any covariance")
    if not (abs(bound - evidence) < 1e-6 and mean_error < 1e-5 and spread_error < 1e-4):
        sys.exit("the fit and the exact posterior disagree")


if __name__ == "__main__":
    main()
