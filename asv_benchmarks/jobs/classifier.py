"""Multinomial logistic regression with a ridge penalty, by L-BFGS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

import numkern as nk

from .job import Arrays, Job, jitted, on_jax

CASES, FEATURES, CLASSES = 20_000, 50, 40
GRADIENT_TOLERANCE = 1e-7


def data(rng: np.random.Generator) -> Arrays:
    features = rng.standard_normal((CASES, FEATURES))
    logits = features @ rng.normal(0, 0.3, (FEATURES, CLASSES))
    return features, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def fit(loss_and_gradient: Callable[..., Any], features: Any, labels: Any) -> Any:
    """With scikit-learn's penalty and its rule for stopping."""

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = loss_and_gradient(point.reshape(FEATURES, CLASSES), features, labels)
        return float(loss) + np.sum(point**2) / (2 * CASES), np.asarray(gradient).ravel() + point / CASES

    options = {"gtol": GRADIENT_TOLERANCE, "ftol": 64 * np.finfo(float).eps}
    found = minimize(objective, np.zeros(FEATURES * CLASSES), method="L-BFGS-B", jac=True, options=options)
    return found.x.reshape(FEATURES, CLASSES)


def numkern_loss(weights: np.ndarray, features: np.ndarray, labels: np.ndarray) -> Any:
    loss = nk.linearize(nk.cross_entropy, nk.DotProducts(features, weights.T), labels, wrt="input.y")
    return loss.value, loss.vjp().T


def with_numkern(features: np.ndarray, labels: np.ndarray) -> Any:
    return fit(numkern_loss, features, labels)


def with_scikit_learn(features: np.ndarray, labels: np.ndarray) -> Any:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(fit_intercept=False, tol=GRADIENT_TOLERANCE, max_iter=1000)
    return model.fit(features, labels).coef_.T


@jitted
def jax_loss(jax: Any, weights: Any, features: Any, labels: Any) -> Any:
    def loss(weights: Any) -> Any:
        logits = features @ weights
        return (jax.nn.logsumexp(logits, axis=1) - logits[jax.numpy.arange(CASES), labels]).mean()

    return jax.value_and_grad(loss)(weights)


def with_jax(features: np.ndarray, labels: np.ndarray) -> Any:
    return fit(jax_loss, *on_jax(features, labels))


JOB = Job(
    f"Multinomial logistic regression by L-BFGS, on {CASES:,} cases with {FEATURES} features "
    f"and {CLASSES} classes.",
    data,
    {"numkern": with_numkern, "scikit-learn": with_scikit_learn, "jax": with_jax},
    tolerance=1e-4,
)
