"""The Plackett-Luce model of rankings of unequal length, by maximum likelihood."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

import numkern as nk

from .job import Arrays, Job, jitted, on_jax

RANKINGS, ITEMS, LONGEST = 5000, 200, 20


def data(rng: np.random.Generator) -> Arrays:
    """The rankings end to end, each with its winner first, and their lengths."""
    strengths, lengths = rng.standard_normal(ITEMS), rng.integers(2, LONGEST + 1, RANKINGS)
    fields = [rng.choice(ITEMS, length, replace=False) for length in lengths]
    rankings = [field[np.argsort(-strengths[field] - rng.gumbel(size=len(field)))] for field in fields]
    return np.concatenate(rankings), lengths


def fit(loss_and_gradient: Callable[..., Any], *data: Any) -> Any:
    found = minimize(loss_and_gradient, np.zeros(ITEMS), data, "L-BFGS-B", jac=True, tol=1e-12).x
    return found - found.mean()


def numkern_loss(strengths: np.ndarray, items: np.ndarray, rankings: nk.Groups) -> Any:
    scores = strengths[items]
    normalisers = nk.linearize(nk.logcumsumexp, scores, reverse=True, groups=rankings)
    return np.sum(normalisers.value - scores), np.bincount(items, normalisers.vjp() - 1, ITEMS)


def with_numkern(items: np.ndarray, lengths: np.ndarray) -> Any:
    return fit(numkern_loss, items, nk.Groups.from_lengths(lengths))


def with_choix(items: np.ndarray, lengths: np.ndarray) -> Any:
    """Its spectral method is the quickest of its ways to the maximum."""
    import choix

    rankings = [each.tolist() for each in np.split(items, np.cumsum(lengths)[:-1])]
    return choix.ilsr_rankings(ITEMS, rankings, tol=1e-4)


@jitted
def jax_loss(jax: Any, strengths: Any, items: Any, kept: Any) -> Any:
    """The rankings are padded to one length. Sums of plain exps are quicker than `cumlogsumexp`."""
    jnp = jax.numpy

    def loss(strengths: Any) -> Any:
        weights = jnp.where(kept, jnp.exp(strengths)[items], 0)
        totals = weights @ jnp.tri(LONGEST)
        return jnp.log(jnp.where(kept, totals, 1) / jnp.where(kept, weights, 1)).sum()

    return jax.value_and_grad(loss)(strengths)


def with_jax(items: np.ndarray, lengths: np.ndarray) -> Any:
    kept, padded = np.arange(LONGEST) < lengths[:, None], np.zeros((RANKINGS, LONGEST), int)
    padded[kept] = items
    return fit(jax_loss, *on_jax(padded, kept))


JOB = Job(
    f"The Plackett-Luce strengths of {ITEMS} items, from {RANKINGS:,} rankings of 2 to {LONGEST} of them.",
    data,
    {"numkern": with_numkern, "choix": with_choix, "jax": with_jax},
    tolerance=1e-4,
)
