"""The noise levels of a tracking model, by maximising a Kalman filter's likelihood."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from scipy.optimize import minimize

import numkern as nk

from .job import Arrays, Job, jitted

STEPS = 2000
# The state is a position in a plane and a velocity, and only the position is measured.
MOVE, LOOK = np.eye(4) + np.eye(4, k=2), np.eye(2, 4)


def data(rng: np.random.Generator) -> Arrays:
    velocities = np.cumsum(rng.normal(0, 0.2, (STEPS, 2)), axis=0)
    positions = np.cumsum(velocities + rng.normal(0, 0.2, (STEPS, 2)), axis=0)
    return (positions + rng.normal(0, 1.5, (STEPS, 2)),)


def fit(log_likelihood: Callable[..., Any], positions: np.ndarray) -> Any:
    """The variances of the state's drift and of the measurements' error, and the loss for each step."""

    def loss(logs: np.ndarray) -> float:
        return -float(log_likelihood(positions, *np.exp(logs)))

    found = minimize(loss, [-1.0, 1.0], method="Nelder-Mead", tol=1e-3)
    return *np.exp(found.x), found.fun / STEPS


@numba.njit
def numkern_likelihood(positions: np.ndarray, drift_variance: float, error_variance: float) -> float:
    drift = nk.DiagonalNormal(np.zeros(4), np.full(4, drift_variance))
    error = nk.DiagonalNormal(np.zeros(2), np.full(2, error_variance))
    state, total = nk.MultivariateNormal(np.zeros(4), np.eye(4)), 0.0
    for position in positions:
        state, log_evidence = state.observe(LOOK, error, position)
        state, total = state.transform(MOVE, drift), total + log_evidence
    return total


def with_numkern(positions: np.ndarray) -> Any:
    return fit(numkern_likelihood, positions)


def with_statsmodels(positions: np.ndarray) -> Any:
    """Its bare filter, which stops updating the covariance once that has settled."""
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    model = KalmanFilter(2, 4, transition=MOVE, design=LOOK, selection=np.eye(4))
    model.bind(positions)
    model.initialize_known(np.zeros(4), np.eye(4))

    def likelihood(_: np.ndarray, drift_variance: float, error_variance: float) -> Any:
        model["state_cov"], model["obs_cov"] = drift_variance * np.eye(4), error_variance * np.eye(2)
        return model.loglike()

    return fit(likelihood, positions)


@jitted
def jax_likelihood(jax: Any, positions: Any, drift_variance: Any, error_variance: Any) -> Any:
    """The textbook's update of the covariance. Inverting 2 x 2 by its formula is quicker than `linalg`."""
    jnp = jax.numpy

    def step(state: Any, position: Any) -> Any:
        mean, covariance = state
        cross, surprise = LOOK @ covariance, position - LOOK @ mean
        (a, b), (c, d) = cross @ LOOK.T + error_variance * jnp.eye(2)
        inverse = jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)
        gain = cross.T @ inverse
        mean, covariance = mean + gain @ surprise, covariance - gain @ cross
        log_evidence = -(surprise @ inverse @ surprise + jnp.log(a * d - b * c)) / 2 - np.log(2 * np.pi)
        return (MOVE @ mean, MOVE @ covariance @ MOVE.T + drift_variance * jnp.eye(4)), log_evidence

    return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), positions)[1].sum()


def with_jax(positions: np.ndarray) -> Any:
    return fit(jax_likelihood, positions)


JOB = Job(
    f"Two noise variances fitted by Nelder-Mead, for 4 states and 2 measurements over {STEPS:,} steps.",
    data,
    {"numkern": with_numkern, "statsmodels": with_statsmodels, "jax": with_jax},
    tolerance=1e-6,
)
