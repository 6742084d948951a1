"""Regression by a Gaussian process: fit its hyperparameters, and then predict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

import numkern as nk

from .job import Arrays, Job, jitted, on_jax

SEEN, PREDICTED = 600, 200
START = np.zeros(3)  # the logs of the signal's variance, of its length scale and of the noise's variance
BOUNDS = [np.log([1e-5, 1e5])] * 3


def data(rng: np.random.Generator) -> Arrays:
    """Places in a plane, and noisy values at the first of them."""
    places = rng.uniform(0, 10, (SEEN + PREDICTED, 2))
    return places, np.sin(places[:SEEN]).prod(1) + rng.normal(0, 0.3, SEEN)


def covariances(xp: Any, logs: Any, squares: Any) -> tuple[Any, Any]:
    """The signal's and the noise's, from the squared distances."""
    variance, length, noise = xp.exp(logs)
    return variance * xp.exp(squares / (-2 * length**2)), noise * xp.eye(len(squares))


def fit(loss_and_gradient: Callable[..., Any], *data: Any) -> Any:
    """As scikit-learn does it."""
    return minimize(loss_and_gradient, START, data, "L-BFGS-B", jac=True, bounds=BOUNDS).x


def numkern_loss(logs: np.ndarray, squares: np.ndarray, values: np.ndarray) -> Any:
    signal, noise = covariances(np, logs, squares)
    prior = nk.MultivariateNormal(np.zeros(SEEN), signal + noise)
    likelihood = nk.linearize(prior.log_prob, values, wrt="covariance_matrix")
    by_matrix = likelihood.vjp()
    by_logs = by_matrix * signal
    slopes = by_logs.sum(), (by_logs * squares).sum() / np.exp(2 * logs[1]), by_matrix.trace() * noise[0, 0]
    return -likelihood.value, -np.array(slopes)


def with_numkern(places: np.ndarray, values: np.ndarray) -> Any:
    squares = cdist(places, places, "sqeuclidean")
    signal, noise = covariances(np, fit(numkern_loss, squares[:SEEN, :SEEN], values), squares)
    prediction = nk.MultivariateNormal(np.zeros(len(places)), signal + noise).condition(range(SEEN), values)
    return prediction.mean, prediction.stddev


def with_scikit_learn(places: np.ndarray, values: np.ndarray) -> Any:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    model = GaussianProcessRegressor(
        kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel(), alpha=0
    )
    return model.fit(places[:SEEN], values).predict(places[SEEN:], return_std=True)


@jitted
def jax_loss(jax: Any, logs: Any, squares: Any, values: Any) -> Any:
    """The textbook's gradient for the matrix, which is quicker than differentiating the factorisation."""
    jnp, linalg = jax.numpy, jax.scipy.linalg
    matrix, chain_rule = jax.vjp(lambda logs: jnp.add(*covariances(jnp, logs, squares)), logs)
    factor = linalg.cholesky(matrix, lower=True)
    inverse = linalg.cho_solve((factor, True), jnp.eye(SEEN))
    pull = inverse @ values
    loss = (values @ pull + SEEN * np.log(2 * np.pi)) / 2 + jnp.log(factor.diagonal()).sum()
    return loss, chain_rule((inverse - jnp.outer(pull, pull)) / 2)[0]


@jitted
def jax_prediction(jax: Any, logs: Any, squares: Any, values: Any) -> Any:
    jnp, solve = jax.numpy, jax.scipy.linalg.solve_triangular
    matrix = jnp.add(*covariances(jnp, logs, squares))
    factor = jnp.linalg.cholesky(matrix[:SEEN, :SEEN])
    gain = solve(factor, matrix[:SEEN, SEEN:], lower=True)
    return solve(factor, values, lower=True) @ gain, jnp.sqrt(matrix.diagonal()[SEEN:] - (gain**2).sum(0))


def with_jax(places: np.ndarray, values: np.ndarray) -> Any:
    squares = cdist(places, places, "sqeuclidean")
    return jax_prediction(fit(jax_loss, *on_jax(squares[:SEEN, :SEEN], values)), squares, values)


JOB = Job(
    f"Three hyperparameters fitted to {SEEN} points by L-BFGS, and predictions with their errors "
    f"at {PREDICTED} more.",
    data,
    {"numkern": with_numkern, "scikit-learn": with_scikit_learn, "jax": with_jax},
    tolerance=1e-5,
)
