"""Cox's proportional-hazards model with Breslow's ties, fitted by Newton steps on `logcumsumexp`.

The data ship with lifelines: weeks until re-arrest for 432 people released from prison, from Rossi, Berk
and Lenihan, "Money, Work, and Crime" (1980).
"""

from __future__ import annotations

import sys
import time

import numpy as np
from lifelines.datasets import load_rossi
from scipy.optimize import minimize
from statsmodels.duration.hazard_regression import PHReg

import numkern as nk


class PartialLikelihood:
    """The negative log partial likelihood.

    With the latest times first, those at risk at any time are a prefix, so one scan gives every risk set.
    """

    def __init__(self, weeks: np.ndarray, arrested: np.ndarray, covariates: np.ndarray) -> None:
        order = np.argsort(-weeks)
        self.covariates, self.arrested = covariates[order], arrested[order]
        # Everyone with the same time shares the risk set that ends at the last of them.
        last_tied = np.searchsorted(-weeks[order], -weeks[order], side="right") - 1
        self.events = np.bincount(last_tied, self.arrested, len(weeks))

    def _linearize(self, coefficients: np.ndarray) -> nk.Linearization:
        return nk.linearize(nk.logcumsumexp, self.covariates @ coefficients)

    def value_and_gradient(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        linear = self._linearize(coefficients)
        value = self.events @ linear.value - self.arrested @ self.covariates @ coefficients
        return value, (linear.vjp(self.events) - self.arrested) @ self.covariates

    def hessian(self, coefficients: np.ndarray) -> np.ndarray:
        linear = self._linearize(coefficients)
        return np.array([linear.hvp(self.events, column) @ self.covariates for column in self.covariates.T])


def fit(model: PartialLikelihood) -> tuple[np.ndarray, np.ndarray, float]:
    """The coefficients, their standard errors, and the log-likelihood."""
    start = np.zeros(model.covariates.shape[1])
    found = minimize(model.value_and_gradient, start, method="trust-ncg", jac=True, hess=model.hessian).x
    # The trust region stops once the objective no longer changes in float64; the gradient can still tell.
    hessian, (value, gradient) = model.hessian(found), model.value_and_gradient(found)
    found -= np.linalg.solve(hessian, gradient)
    return found, np.sqrt(np.diag(np.linalg.inv(model.hessian(found)))), -value


def main() -> None:
    print("Cox regression on the Rossi recidivism data (the first run also compiles)", flush=True)
    table = load_rossi().astype(float)
    weeks, arrested = table.pop("week").to_numpy(), table.pop("arrest").to_numpy()
    model = PartialLikelihood(weeks, arrested, table.to_numpy())
    fit(model)

    start = time.perf_counter()
    coefficients, errors, log_likelihood = fit(model)
    seconds, start = time.perf_counter() - start, time.perf_counter()
    peer = PHReg(weeks, table.to_numpy(), arrested, ties="breslow").fit()
    peer_seconds = time.perf_counter() - start

    print(f"  {'':6}{'coefficient':>12}{'error':>10}")
    for name, coefficient, error in zip(table.columns, coefficients, errors, strict=True):
        print(f"  {name:6}{coefficient:12.6f}{error:10.6f}")
    print(f"numkern      {seconds:.3f} s, log-likelihood {log_likelihood:.4f}")
    print(f"statsmodels  {peer_seconds:.3f} s, log-likelihood {peer.llf:.4f}")
    difference = np.abs([coefficients - peer.params, errors - peer.bse]).max()
    print(f"coefficients and errors differ by at most {difference:.1e}")
    if not difference < 1e-8:
        sys.exit("numkern and statsmodels disagree")


if __name__ == "__main__":
    main()
