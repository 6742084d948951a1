"""Cox's proportional-hazards model, by Newton's method, with standard errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import numkern as nk

from .job import Arrays, Job, jitted, on_jax

PEOPLE, COVARIATES = 20_000, 10


def data(rng: np.random.Generator) -> Arrays:
    """Each person's covariates and time, and 1 if that time is an event's or 0 if it is censored."""
    covariates = rng.standard_normal((PEOPLE, COVARIATES))
    event = rng.exponential(np.exp(-covariates @ rng.normal(0, 0.3, COVARIATES)))
    censoring = rng.exponential(2, PEOPLE)
    return covariates, np.minimum(event, censoring), (event < censoring).astype(float)


def newton(derivatives: Callable[..., Any], covariates: Any, events: Any) -> np.ndarray:
    """The coefficients and their errors. The latest time comes first, so that each risk set is a prefix."""
    coefficients, step = np.zeros(COVARIATES), np.ones(COVARIATES)
    while np.abs(step).max() > 1e-8:
        score, information = derivatives(coefficients, covariates, events)
        step = np.linalg.solve(information, score)
        coefficients = coefficients + step
    return np.array([coefficients, np.sqrt(np.diag(np.linalg.inv(information)))])


def numkern_derivatives(coefficients: np.ndarray, covariates: np.ndarray, events: np.ndarray) -> Any:
    risk_sets = nk.linearize(nk.logcumsumexp, covariates @ coefficients)
    score = (events - risk_sets.vjp(events)) @ covariates
    return score, risk_sets.hvp(events, covariates.T, stacked=True) @ covariates


def with_numkern(covariates: np.ndarray, times: np.ndarray, events: np.ndarray) -> Any:
    """Each covariate is a tangent, so it is kept in one run of memory."""
    order = np.argsort(-times)
    return newton(numkern_derivatives, np.asfortranarray(covariates[order]), events[order])


def with_lifelines(covariates: np.ndarray, times: np.ndarray, events: np.ndarray) -> Any:
    """It is quicker than statsmodels' PHReg."""
    import pandas as pd
    from lifelines import CoxPHFitter

    model = CoxPHFitter().fit(pd.DataFrame(covariates).assign(time=times, event=events), "time", "event")
    return model.params_, model.standard_errors_


@jitted
def jax_derivatives(jax: Any, coefficients: Any, covariates: Any, events: Any) -> Any:
    """The textbook's sums of plain exps, which are quicker than differentiating `cumlogsumexp`."""
    jnp = jax.numpy

    def cumsum(terms: Any, reverse: bool = False) -> Any:
        """On a CPU a scan is quicker than JAX's own cumsum."""
        start = jnp.zeros_like(terms[0])
        return jax.lax.scan(lambda total, term: (total + term,) * 2, start, terms, reverse=reverse)[1]

    risks = jnp.exp(covariates @ coefficients)
    totals = cumsum(risks)
    means = cumsum(risks[:, None] * covariates) / totals[:, None]
    expected = risks * cumsum(events / totals, reverse=True)
    information = (covariates.T * expected) @ covariates - (means.T * events) @ means
    return (events - expected) @ covariates, information


def with_jax(covariates: np.ndarray, times: np.ndarray, events: np.ndarray) -> Any:
    order = np.argsort(-times)
    return newton(jax_derivatives, *on_jax(covariates[order], events[order]))


JOB = Job(
    f"Coefficients and standard errors for {PEOPLE:,} people with {COVARIATES} covariates, "
    "censoring and no tied times.",
    data,
    {"numkern": with_numkern, "lifelines": with_lifelines, "jax": with_jax},
    tolerance=1e-5,
)
