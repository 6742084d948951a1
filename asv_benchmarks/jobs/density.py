"""A kernel density, whose bandwidth maximises the leave-one-out likelihood."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

import numkern as nk

from .job import Arrays, Job, jitted, on_jax

POINTS, DIMENSIONS = 2000, 3
START = [-1.0]  # the log of the bandwidth


def data(rng: np.random.Generator) -> Arrays:
    """Points from a few clusters, and as many more at which to find the density."""
    points = rng.choice(rng.normal(0, 2, (6, DIMENSIONS)), 2 * POINTS)
    return tuple(np.split(points + rng.standard_normal(points.shape), 2))


def log_volume(log_bandwidth: Any) -> Any:
    """Of one Gaussian kernel."""
    return DIMENSIONS * (log_bandwidth + np.log(2 * np.pi) / 2)


def fit(loss_and_slope: Callable[..., Any], points: Any) -> float:
    found = minimize(lambda x: loss_and_slope(x[0], points), START, jac=True, options={"gtol": 1e-5})
    return float(found.x[0])


def numkern_loss(log_bandwidth: float, points: np.ndarray) -> Any:
    scale = -0.5 * np.exp(-2 * log_bandwidth)
    exponents = nk.SquaredDistances(points, points, scale=scale, skip_diagonal=True)
    others = nk.linearize(nk.logmeanexp, exponents, axis=1, wrt="a.scale")
    slope = DIMENSIONS + 2 * scale * others.vjp(1 / POINTS)
    return log_volume(log_bandwidth) - others.value.mean(), slope


def with_numkern(points: np.ndarray, new: np.ndarray) -> Any:
    log_bandwidth = fit(numkern_loss, points)
    exponents = nk.SquaredDistances(new, points, scale=-0.5 * np.exp(-2 * log_bandwidth))
    return nk.logmeanexp(exponents, axis=1) - log_volume(log_bandwidth)


def with_scikit_learn(points: np.ndarray, new: np.ndarray) -> Any:
    """It has no gradient and no leave-one-out, so the loss takes each point's own kernel off again."""
    from scipy.optimize import minimize_scalar
    from sklearn.neighbors import KernelDensity

    def log_density(log_bandwidth: float, places: np.ndarray) -> Any:
        model = KernelDensity(bandwidth=np.exp(log_bandwidth), rtol=1e-9, leaf_size=200, breadth_first=False)
        return model.fit(points).score_samples(places)

    def loss(log_bandwidth: float) -> float:
        totals = POINTS * np.exp(log_density(log_bandwidth, points)) - np.exp(-log_volume(log_bandwidth))
        return float(-np.log(totals).mean())

    return log_density(minimize_scalar(loss, bounds=(-1.1, 0), options={"xatol": 1e-4}).x, new)


def jax_exponents(log_bandwidth: Any, places: Any, points: Any, jnp: Any) -> Any:
    squares = sum((places[:, None, k] - points[:, k]) ** 2 for k in range(DIMENSIONS))
    return -0.5 * jnp.exp(-2 * log_bandwidth) * squares


@jitted
def jax_loss(jax: Any, log_bandwidth: Any, points: Any) -> Any:
    """Sums of plain exps, and a forward derivative, which are quicker than `logsumexp` and `grad`."""
    jnp = jax.numpy

    def loss(log_bandwidth: Any) -> Any:
        kernels = jnp.exp(jax_exponents(log_bandwidth, points, points, jnp))
        totals = jnp.where(jnp.eye(POINTS, dtype=bool), 0, kernels).sum(1)
        return log_volume(log_bandwidth) - jnp.log(totals / (POINTS - 1)).mean()

    return jax.jvp(loss, (log_bandwidth,), (jnp.ones_like(log_bandwidth),))


@jitted
def jax_density(jax: Any, log_bandwidth: Any, points: Any, new: Any) -> Any:
    jnp = jax.numpy
    return jnp.log(jnp.exp(jax_exponents(log_bandwidth, new, points, jnp)).mean(1)) - log_volume(
        log_bandwidth
    )


def with_jax(points: np.ndarray, new: np.ndarray) -> Any:
    return jax_density(fit(jax_loss, *on_jax(points)), points, new)


JOB = Job(
    f"The bandwidth that maximises the leave-one-out likelihood of {POINTS:,} points in {DIMENSIONS} "
    "dimensions, and then the density at as many others.",
    data,
    {"numkern": with_numkern, "scikit-learn": with_scikit_learn, "jax": with_jax},
    tolerance=1e-3,
)
