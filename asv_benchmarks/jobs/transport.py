"""Entropic optimal transport, by Sinkhorn's iteration."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

import numkern as nk

from .job import Arrays, Job, jitted

POINTS, ITERATIONS = 1000, 100


def data(blur: float, rng: np.random.Generator) -> Arrays:
    """The squared distances between two clouds of points, and the strength of the regularisation."""
    source, target = rng.standard_normal((POINTS, 3)), rng.uniform(-1, 1, (POINTS, 3))
    return cdist(source, target, "sqeuclidean"), np.array(blur)


def with_numkern(costs: np.ndarray, blur: np.ndarray) -> Any:
    scores, rows = costs / -blur, np.zeros(POINTS)
    for _ in range(ITERATIONS):
        columns = -nk.logsumexp(scores, axis=0, bias=rows[:, None])
        rows = -nk.logsumexp(scores, axis=1, bias=columns)
    return nk.softmax(scores, axis=1, bias=columns)


def with_pot(method: str, costs: np.ndarray, blur: np.ndarray) -> Any:
    import ot

    mass = np.ones(POINTS)
    return ot.sinkhorn(mass, mass, costs, float(blur), method, numItermax=ITERATIONS, stopThr=0, warn=False)


@jitted
def with_jax(jax: Any, costs: Any, blur: Any) -> Any:
    scores = costs / -blur
    transposed = scores.T  # JAX is quicker along rows

    def iteration(_: int, potentials: Any) -> Any:
        columns = -jax.nn.logsumexp(transposed + potentials[0], axis=1)
        return -jax.nn.logsumexp(scores + columns, axis=1), columns

    columns = jax.lax.fori_loop(0, ITERATIONS, iteration, (jax.numpy.zeros(POINTS),) * 2)[1]
    return jax.nn.softmax(scores + columns, axis=1)


def job(blur: float, method: str, remark: str) -> Job:
    return Job(
        f"{ITERATIONS} Sinkhorn iterations between two clouds of {POINTS:,} points, "
        f"with a regularisation of {blur}. {remark}",
        functools.partial(data, blur),
        {"numkern": with_numkern, "POT": functools.partial(with_pot, method), "jax": with_jax},
        tolerance=1e-9,
    )


SHARP = job(0.01, "sinkhorn_log", "POT's plain and stabilised methods underflow, so it too works in logs.")
BLURRED = job(0.1, "sinkhorn", "Nothing underflows, so POT needs no logs and only multiplies by a matrix.")
