"""A hidden Markov model of the business cycle, fitted by Baum-Welch and then decoded by Viterbi.

The data ship with statsmodels: quarterly real GDP of the United States from 1959 to 2009, from the
Federal Reserve Bank of St. Louis (FRED). Growth is normal, with a mean and a variance in each of 3 states.
"""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

import numpy as np
from hmmlearn.hmm import GaussianHMM
from statsmodels.datasets import macrodata

import numkern as nk

ROUNDS = 100


class Model(NamedTuple):
    start: np.ndarray
    moves: np.ndarray  # from the row's state to the column's
    means: np.ndarray
    variances: np.ndarray


GUESS = Model(
    np.full(3, 1 / 3), 0.05 + 0.85 * np.eye(3), np.array([-0.5, 0.8, 1.2]), np.array([0.6, 0.2, 0.6])
)


def scores(model: Model, growth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    squares = (growth[:, None] - model.means) ** 2 / model.variances
    emission = -(squares + np.log(2 * np.pi * model.variances)) / 2
    with np.errstate(divide="ignore"):  # a probability may reach 0
        return emission, np.log(model.moves), np.log(model.start)


def likelihood(model: Model, growth: np.ndarray) -> nk.Linearization:
    return nk.linearize(nk.chain_logsumexp, *scores(model, growth), wrt=("emission", "transition"))


def fit(growth: np.ndarray, rounds: int) -> Model:
    model = GUESS
    for _ in range(rounds):
        # The E step is the gradient: each quarter's posterior, and how often each move is expected.
        posterior, counts = likelihood(model, growth).vjp()
        shares = posterior / posterior.sum(0)
        means = growth @ shares
        variances = (shares * (growth[:, None] - means) ** 2).sum(0)
        model = Model(posterior[0], counts / counts.sum(1, keepdims=True), means, variances)
    return model


def fit_in_hmmlearn(growth: np.ndarray) -> GaussianHMM:
    peer = GaussianHMM(
        3, covars_prior=0, n_iter=ROUNDS, tol=-np.inf, init_params="", implementation="scaling"
    )
    peer.startprob_, peer.transmat_ = GUESS.start, GUESS.moves
    peer.means_, peer.covars_ = GUESS.means[:, None], GUESS.variances[:, None]
    return peer.fit(growth[:, None])


def main() -> None:
    print("A hidden Markov model of US GDP growth (the first run also compiles)", flush=True)
    table = macrodata.load_pandas().data
    growth, years = 100 * np.diff(np.log(table["realgdp"].to_numpy())), table["year"].to_numpy(int)[1:]
    fit(growth, 1)
    start = time.perf_counter()
    model, middle = fit(growth, ROUNDS), time.perf_counter()
    peer, end = fit_in_hmmlearn(growth), time.perf_counter()

    print(f"  {'growth, %':>10}{'spread':>8}{'stays':>8}")
    for mean, variance, stays in zip(model.means, model.variances, np.diag(model.moves), strict=True):
        print(f"  {mean:10.2f}{variance**0.5:8.2f}{stays:8.2f}")
    linear = likelihood(model, growth)
    posterior, (peer_value, peer_posterior) = linear.vjp()[0], peer.score_samples(growth[:, None])
    path, _ = nk.chain_viterbi(*scores(model, growth))
    print("years in the slowest state, on the best path:", *np.unique(years[path == model.means.argmin()]))
    print(
        f"numkern  {1e3 * (middle - start):6.1f} ms for {ROUNDS} rounds, log-likelihood {linear.value:.10f}"
    )
    print(f"hmmlearn {1e3 * (end - middle):6.1f} ms for {ROUNDS} rounds, log-likelihood {peer_value:.10f}")
    pairs = (posterior, peer_posterior), (model.moves, peer.transmat_), (model.means, peer.means_[:, 0])
    difference = np.max([np.abs(ours - theirs).max() for ours, theirs in pairs])
    print(f"the posteriors, moves and means differ by at most {difference:.1e}")
    if not (difference < 1e-9 and (path == peer.predict(growth[:, None])).all()):
        sys.exit("numkern and hmmlearn disagree")


if __name__ == "__main__":
    main()
