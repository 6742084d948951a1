"""Cox's proportional-hazards model with strata and Efron's ties, fitted by Newton steps on `logcumsumexp`.

The data ship with lifelines: weeks until re-arrest for 432 people released from prison, from Rossi, Berk
and Lenihan, "Money, Work, and Crime" (1980). Those with and without work experience each have their own
baseline hazard.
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

    With the latest times first, those at risk in a stratum are a prefix of its group, so one scan gives every
    risk set. Efron's rule counts `d` tied events in `d` steps, each of which adds `1 / d` of them all. So the
    scan meets each of those people `d` times, with a bias of `-log(d)`.
    """

    def __init__(
        self, weeks: np.ndarray, arrested: np.ndarray, strata: np.ndarray, covariates: np.ndarray
    ) -> None:
        keys = np.column_stack([-weeks, arrested, strata])
        _, tie, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        steps = np.where(arrested, sizes[tie], 1)
        people = np.repeat(np.arange(len(weeks)), steps)
        step = np.concatenate([np.arange(count) for count in steps])
        order = np.lexsort([step, tie[people]])
        people, step = people[order], step[order]

        ends_step = np.r_[(np.diff(tie[people]) != 0) | (np.diff(step) != 0), True]
        self.events = arrested[people] * ends_step
        self.covariates, self.of_events = covariates[people], arrested @ covariates
        self.bias, self.strata = -np.log(steps[people]), nk.Groups(strata[people])

    def _risk_sets(self, coefficients: np.ndarray) -> nk.Linearization:
        return nk.linearize(
            nk.logcumsumexp, self.covariates @ coefficients, bias=self.bias, groups=self.strata
        )

    def value_and_gradient(self, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        risk_sets = self._risk_sets(coefficients)
        value = self.events @ risk_sets.value - self.of_events @ coefficients
        return value, risk_sets.vjp(self.events) @ self.covariates - self.of_events

    def hessian(self, coefficients: np.ndarray) -> np.ndarray:
        products = self._risk_sets(coefficients).hvp(self.events, self.covariates.T, stacked=True)
        return np.asarray(products @ self.covariates)


def fit(model: PartialLikelihood) -> tuple[np.ndarray, np.ndarray, float]:
    """The coefficients, their standard errors, and the log-likelihood."""
    start = np.zeros(model.covariates.shape[1])
    found = minimize(model.value_and_gradient, start, method="trust-ncg", jac=True, hess=model.hessian).x
    # The trust region stops once the objective no longer changes in float64; the gradient can still tell.
    hessian, (value, gradient) = model.hessian(found), model.value_and_gradient(found)
    found -= np.linalg.solve(hessian, gradient)
    return found, np.sqrt(np.diag(np.linalg.inv(model.hessian(found)))), -value


def main() -> None:
    print("Stratified Cox regression on the Rossi recidivism data (the first run also compiles)", flush=True)
    table = load_rossi().astype(float)
    weeks, arrested = table.pop("week").to_numpy(), table.pop("arrest").to_numpy()
    strata = table.pop("wexp").to_numpy(int)
    model = PartialLikelihood(weeks, arrested, strata, table.to_numpy())
    fit(model)

    start = time.perf_counter()
    coefficients, errors, log_likelihood = fit(model)
    seconds, start = time.perf_counter() - start, time.perf_counter()
    peer = PHReg(weeks, table.to_numpy(), arrested, strata=strata, ties="efron").fit()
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
