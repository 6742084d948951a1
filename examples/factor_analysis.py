"""Factor analysis of handwritten digits, fitted through the gradient of the low-rank log density.

The data ship with scikit-learn: E. Alpaydin and C. Kaynak's digits, from the UCI repository.
"""

from __future__ import annotations

import sys
import time

import numpy as np
from scipy.optimize import minimize
from sklearn.datasets import load_digits
from sklearn.decomposition import FactorAnalysis

import numkern as nk

RANK = 10
LEAST_NOISE = 1e-12  # scikit-learn's floor, which the pixels that never change reach


class Objective:
    """Minus the mean log-likelihood, of loadings and log noise variances in units of each pixel's spread."""

    def __init__(self, images: np.ndarray) -> None:
        self.images, self.mean, self.spread = images, images.mean(0), images.std(0)

    def gaussian(self, point: np.ndarray) -> nk.LowRankMultivariateNormal:
        parts = point.reshape(-1, RANK + 1)
        noise = LEAST_NOISE + self.spread**2 * np.exp(parts[:, RANK])
        return nk.LowRankMultivariateNormal(self.mean, self.spread[:, None] * parts[:, :RANK], noise)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        gaussian = self.gaussian(point)
        linear = nk.linearize(gaussian.log_prob, self.images, wrt=("cov_factor", "cov_diag"))
        by_factor, by_noise = linear.vjp(-1 / len(self.images))
        gradient = self.spread[:, None] * by_factor, by_noise * (gaussian.cov_diag - LEAST_NOISE)
        return -linear.value.mean(), np.column_stack(gradient).ravel()

    def start(self) -> np.ndarray:
        """The principal components."""
        scaled = (self.images - self.mean) / np.where(self.spread > 0, self.spread, 1)
        values, vectors = np.linalg.eigh(scaled.T @ scaled / len(scaled))
        return np.column_stack([vectors[:, -RANK:] * np.sqrt(values[-RANK:]), np.zeros(len(values))]).ravel()


def main() -> None:
    print(f"Factor analysis of the digits, with {RANK} factors (the first run also compiles)", flush=True)
    images = load_digits().data
    objective = Objective(images)
    objective(objective.start())

    start = time.perf_counter()
    fit = minimize(objective, objective.start(), jac=True, method="L-BFGS-B", options={"ftol": 1e-13})
    seconds, start = time.perf_counter() - start, time.perf_counter()
    peer = FactorAnalysis(RANK, tol=1e-4, svd_method="lapack").fit(images)
    peer_seconds, score = time.perf_counter() - start, peer.score(images)
    print(f"numkern       {seconds:.2f} s, mean log-likelihood {-fit.fun:.6f}")
    print(f"scikit-learn  {peer_seconds:.2f} s, mean log-likelihood {score:.6f}")

    theirs = nk.LowRankMultivariateNormal(peer.mean_, peer.components_.T, peer.noise_variance_)
    gap = abs(theirs.log_prob(images).mean() - score)
    print(f"scikit-learn's fit has noise variances down to {peer.noise_variance_.min():.0e};")
    print(f"numkern's density reproduces its score to {gap:.1e}")
    if not (gap < 1e-9 and -fit.fun > score - 1e-4):
        sys.exit("numkern and scikit-learn disagree")


if __name__ == "__main__":
    main()
