"""A Plackett-Luce model of rankings of unequal length, by Newton steps on a grouped `logcumsumexp`.

Each Canadian prime minister's senators are ranked by how long they went on to serve, and each province has a
strength. The data ship with lifelines, as its history of Canadian senators.
"""

from __future__ import annotations

import sys
import time

import numpy as np
from lifelines.datasets import load_canadian_senators
from statsmodels.duration.hazard_regression import PHReg

import numkern as nk

MINISTER, PROVINCE = "Appointed on the advice of", "Province / Territory"
FEWEST_SENATORS = 10  # of a province that gets a strength
MOST_STEPS = 50


def fit(features: np.ndarray, rankings: nk.Groups) -> tuple[np.ndarray, np.ndarray, float]:
    """The strengths, their standard errors, and the log-likelihood. Each ranking has its winner first.

    Each place is won among those not yet placed, so the normalisers are a scan from the end of each ranking.
    """
    strengths = np.zeros(features.shape[1])
    for _ in range(MOST_STEPS):
        scores = features @ strengths
        normalisers = nk.linearize(nk.logcumsumexp, scores, reverse=True, groups=rankings)
        information = normalisers.hvp(1.0, features.T, stacked=True) @ features
        step = np.linalg.solve(information, (1 - normalisers.vjp()) @ features)
        if np.abs(step).max() < 1e-12:
            return strengths, np.sqrt(np.diag(np.linalg.inv(information))), np.sum(scores - normalisers.value)
        strengths += step
    sys.exit("Newton's method did not converge")


def main() -> None:
    print("Plackett-Luce on the terms of Canadian senators (the first run also compiles)", flush=True)
    table = load_canadian_senators()
    table[PROVINCE] = table[PROVINCE].str.strip()
    # A ranking is known only once all its senators have left. Equal terms keep the table's order.
    table = table[table.groupby(MINISTER)["observed"].transform("all")]
    table = table[table.groupby(PROVINCE)[PROVINCE].transform("size") >= FEWEST_SENATORS]
    table = table.sort_values([MINISTER, "diff_days"], ascending=[True, False])
    rankings = nk.Groups.from_lengths(table.groupby(MINISTER).size())
    print(f"{rankings.count} rankings, of {rankings.lengths.min()} to {rankings.lengths.max()} senators")

    # Only differences matter, so the province with the most senators has a strength of 0.
    reference, *provinces = table[PROVINCE].value_counts().index
    features = np.column_stack([table[PROVINCE] == name for name in provinces]).astype(float)
    fit(features, rankings)

    start = time.perf_counter()
    strengths, errors, log_likelihood = fit(features, rankings)
    seconds, start = time.perf_counter() - start, time.perf_counter()
    # The same likelihood is Cox's, with a stratum for each ranking and the places as times.
    places = table.groupby(MINISTER).cumcount().to_numpy() + 1
    peer = PHReg(places, features, strata=table[MINISTER].factorize()[0]).fit()
    peer_seconds = time.perf_counter() - start

    print(f"  {'beside ' + reference:28}{'strength':>10}{'error':>10}")
    for name, strength, error in zip(provinces, strengths, errors, strict=True):
        print(f"  {name:28}{strength:10.6f}{error:10.6f}")
    print(f"numkern      {seconds:.3f} s, log-likelihood {log_likelihood:.4f}")
    print(f"statsmodels  {peer_seconds:.3f} s, log-likelihood {peer.llf:.4f}")
    difference = np.abs([strengths - peer.params, errors - peer.bse]).max()
    print(f"strengths and errors differ by at most {difference:.1e}")
    if not difference < 1e-8:
        sys.exit("numkern and statsmodels disagree")


if __name__ == "__main__":
    main()
