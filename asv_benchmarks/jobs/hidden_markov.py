"""A hidden Markov model with diagonal Gaussian emissions, by Baum-Welch."""

from __future__ import annotations

from typing import Any

import numpy as np

import numkern as nk

from .job import Arrays, Job, jitted

SEQUENCES, LENGTH, DIMENSIONS, STATES, ROUNDS = 200, 250, 4, 8, 20
FIRST_START, FIRST_MOVES = np.full(STATES, 1 / STATES), (np.eye(STATES) + 1 / STATES) / 2


def data(rng: np.random.Generator) -> Arrays:
    """The sequences, whose state is drawn anew at one step in ten, and the means to start from."""
    centres = rng.normal(0, 1.5, (STATES, DIMENSIONS))
    visits = np.cumsum(rng.random((SEQUENCES, LENGTH)) < 0.1).reshape(SEQUENCES, LENGTH)
    points = rng.choice(centres, visits.size)[visits] + rng.standard_normal((*visits.shape, DIMENSIONS))
    return points, centres + rng.normal(0, 0.5, centres.shape)


def with_numkern(sequences: np.ndarray, means: np.ndarray) -> Any:
    start, moves, states = FIRST_START, FIRST_MOVES, nk.DiagonalNormal(means, np.ones(DIMENSIONS))
    for _ in range(ROUNDS):
        scores = states.log_prob(sequences[:, :, None]), np.log(moves), np.log(start)
        posterior, counts = nk.linearize(nk.chain_logsumexp, *scores, wrt=("emission", "transition")).vjp()
        start, moves = posterior[:, 0].mean(0), counts / counts.sum(1, keepdims=True)
        states = nk.DiagonalNormal.fit(sequences.reshape(-1, 1, DIMENSIONS), posterior.reshape(-1, STATES))
    return np.hstack([moves, states.mean, states.variance])


def with_hmmlearn(sequences: np.ndarray, means: np.ndarray) -> Any:
    """Its "scaling" implementation is the quicker of the two."""
    from hmmlearn.hmm import GaussianHMM

    model = GaussianHMM(
        STATES, covars_prior=0, n_iter=ROUNDS, tol=-np.inf, init_params="", implementation="scaling"
    )
    model.startprob_, model.transmat_ = FIRST_START, FIRST_MOVES
    model.means_, model.covars_ = means, np.ones_like(means)
    model.fit(sequences.reshape(-1, DIMENSIONS), [LENGTH] * SEQUENCES)
    return np.hstack([model.transmat_, model.means_, np.diagonal(model.covars_, axis1=1, axis2=2)])


@jitted
def with_jax(jax: Any, sequences: Any, means: Any) -> Any:
    """Forward-backward on rescaled probabilities, so that a step takes no exp or log."""
    jnp = jax.numpy
    points = sequences.swapaxes(0, 1).reshape(-1, DIMENSIONS)

    def one_round(_: int, model: Any) -> Any:
        start, moves, means, variances = model
        constants = (means**2 / variances + jnp.log(variances)).sum(1)
        emission = points @ (means / variances).T - (points**2 @ (1 / variances).T + constants) / 2
        likelihoods = jnp.exp(emission - emission.max(1, keepdims=True)).reshape(LENGTH, SEQUENCES, STATES)

        def forward(predicted: Any, likelihood: Any) -> Any:
            scaled = likelihood / (predicted * likelihood).sum(1, keepdims=True)
            return (predicted * scaled) @ moves, (predicted * scaled, scaled)

        def backward(beta: Any, scaled: Any) -> Any:
            return (scaled * beta) @ moves.T, beta

        alpha, scaled = jax.lax.scan(forward, jnp.tile(start, (SEQUENCES, 1)), likelihoods)[1]
        beta = jax.lax.scan(backward, jnp.ones((SEQUENCES, STATES)), scaled, reverse=True)[1]
        counts = moves * jnp.einsum("tsi,tsj->ij", alpha[:-1], (scaled * beta)[1:])
        posterior = (alpha * beta).reshape(-1, STATES)
        totals = posterior.sum(0)[:, None]
        means = posterior.T @ points / totals
        variances = posterior.T @ points**2 / totals - means**2
        return posterior[:SEQUENCES].mean(0), counts / counts.sum(1, keepdims=True), means, variances

    first = FIRST_START, FIRST_MOVES, means, jnp.ones_like(means)
    return jnp.hstack(jax.lax.fori_loop(0, ROUNDS, one_round, first)[1:])


JOB = Job(
    f"{ROUNDS} rounds of Baum-Welch for {STATES} states with Gaussian emissions, "
    f"on {SEQUENCES} sequences of {LENGTH} points in {DIMENSIONS} dimensions.",
    data,
    {"numkern": with_numkern, "hmmlearn": with_hmmlearn, "jax": with_jax},
    tolerance=1e-9,
)
