"""A Gaussian mixture of a photograph's pixels, by EM, beside scikit-learn from the same start.

It is fitted twice: with full covariances, and with diagonal ones.

The photograph ships with scikit-learn: china.jpg, by danielbuechele on Flickr, under CC BY 2.0.
"""

from __future__ import annotations

import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_sample_image
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

import numkern as nk

COMPONENTS, STEPS = 8, 15
RIDGE = 1e-6  # scikit-learn adds this to each variance


class Mixture(NamedTuple):
    weights: np.ndarray
    components: nk.MultivariateNormal | nk.DiagonalNormal

    def log_joint(self, pixels: np.ndarray) -> np.ndarray:
        """Of each pixel and each component."""
        joint: np.ndarray = self.components.log_prob(pixels[:, None])
        joint += np.log(self.weights)
        return joint


def fit(mixture: Mixture, pixels: np.ndarray, steps: int) -> Mixture:
    for _ in range(steps):
        responsibilities = nk.softmax(mixture.log_joint(pixels), axis=1)
        components = mixture.components.fit(pixels[:, None], responsibilities, ridge=RIDGE)
        mixture = Mixture(responsibilities.mean(axis=0), components)
    return mixture


def compare(covariance_type: str, first: Mixture, pixels: np.ndarray) -> None:
    fit(first, pixels, 1)
    start = time.perf_counter()
    mixture = fit(first, pixels, STEPS)
    seconds, start = time.perf_counter() - start, time.perf_counter()
    components = first.components
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # it is stopped early on purpose
        peer = GaussianMixture(
            COMPONENTS,
            covariance_type=covariance_type,
            tol=0,
            reg_covar=RIDGE,
            max_iter=STEPS,
            init_params="random_from_data",
            weights_init=first.weights,
            means_init=components.mean,
            precisions_init=components.precision_matrix
            if covariance_type == "full"
            else 1 / components.variance,
        ).fit(pixels)
    peer_seconds = time.perf_counter() - start

    ours, theirs = nk.logsumexp(mixture.log_joint(pixels), axis=1).mean(), peer.score(pixels)
    print(f"{covariance_type} covariances")
    print(f"  numkern       {seconds:.2f} s, mean log-likelihood {ours:.10f}")
    print(f"  scikit-learn  {peer_seconds:.2f} s, mean log-likelihood {theirs:.10f}")
    print(f"  the means differ by at most {np.abs(mixture.components.mean - peer.means_).max():.1e}")
    if not abs(ours - theirs) < 1e-7:
        sys.exit("numkern and scikit-learn disagree")


def main() -> None:
    pixels = load_sample_image("china.jpg").reshape(-1, 3) / 255
    print(f"{STEPS} steps of EM on {len(pixels):,} pixels (the first run also compiles)", flush=True)
    means = np.random.default_rng(0).choice(pixels, COMPONENTS, replace=False)
    weights = np.full(COMPONENTS, 1 / COMPONENTS)
    compare("full", Mixture(weights, nk.MultivariateNormal(means, np.cov(pixels.T))), pixels)
    compare("diag", Mixture(weights, nk.DiagonalNormal(means, pixels.var(axis=0))), pixels)


if __name__ == "__main__":
    main()
