"""A Gaussian mixture with full covariances, by EM."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

import numkern as nk

from .job import Arrays, Job, jitted

POINTS, DIMENSIONS, COMPONENTS, STEPS = 50_000, 8, 12, 20
RIDGE = 1e-6


def data(rng: np.random.Generator) -> Arrays:
    """The points, and the means to start from."""
    centres = rng.normal(0, 2, (COMPONENTS, DIMENSIONS))
    points = rng.choice(centres, POINTS) + rng.standard_normal((POINTS, DIMENSIONS))
    return points, points[:COMPONENTS]


def with_numkern(points: np.ndarray, means: np.ndarray) -> Any:
    weights = np.full(COMPONENTS, 1 / COMPONENTS)
    components = nk.MultivariateNormal(means, np.eye(DIMENSIONS))
    for _ in range(STEPS):
        responsibilities = nk.softmax(components.log_prob(points[:, None]), axis=1, bias=np.log(weights))
        components = nk.MultivariateNormal.fit(points[:, None], responsibilities, ridge=RIDGE)
        weights = responsibilities.mean(axis=0)
    return components.mean


def with_scikit_learn(points: np.ndarray, means: np.ndarray) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    model = GaussianMixture(
        COMPONENTS,
        tol=0,
        reg_covar=RIDGE,
        max_iter=STEPS,
        init_params="random_from_data",  # the cheapest, since the next three replace it
        weights_init=np.full(COMPONENTS, 1 / COMPONENTS),
        means_init=means,
        precisions_init=np.tile(np.eye(DIMENSIONS), (COMPONENTS, 1, 1)),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # it is stopped early on purpose
        return model.fit(points).means_


@jitted
def with_jax(jax: Any, points: Any, means: Any) -> Any:
    """Both steps are matrix products with the points' outer products, which is quicker than `logpdf`."""
    jnp = jax.numpy
    squares = (points[:, :, None] * points[:, None]).reshape(POINTS, -1)

    def step(_: int, mixture: Any) -> Any:
        weights, means, covariances = mixture
        precisions = jnp.linalg.inv(covariances)
        pulls = jnp.einsum("kij,kj->ki", precisions, means)
        constants = jnp.log(weights) - (jnp.linalg.slogdet(covariances)[1] + (pulls * means).sum(1)) / 2
        joint = constants + points @ pulls.T - squares @ precisions.reshape(COMPONENTS, -1).T / 2
        responsibilities = jax.nn.softmax(joint, axis=1)
        totals = responsibilities.sum(0)[:, None]
        means = responsibilities.T @ points / totals
        moments = (responsibilities.T @ squares / totals).reshape(covariances.shape)
        covariances = moments - means[:, :, None] * means[:, None] + RIDGE * jnp.eye(DIMENSIONS)
        return totals[:, 0] / POINTS, means, covariances

    start = jnp.full(COMPONENTS, 1 / COMPONENTS), means, jnp.tile(jnp.eye(DIMENSIONS), (COMPONENTS, 1, 1))
    return jax.lax.fori_loop(0, STEPS, step, start)[1]


JOB = Job(
    f"{STEPS} steps of EM for {COMPONENTS} Gaussians with full covariances, "
    f"on {POINTS:,} points in {DIMENSIONS} dimensions.",
    data,
    {"numkern": with_numkern, "scikit-learn": with_scikit_learn, "jax": with_jax},
    tolerance=1e-9,
)
