"""A Gaussian mixture of a photograph's pixels, by EM, beside scikit-learn from the same start.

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
from threadpoolctl import threadpool_limits

import numkern as nk

COMPONENTS, STEPS = 8, 15
RIDGE = 1e-6  # scikit-learn adds this to each variance


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def log_joint(self, pixels: np.ndarray) -> np.ndarray:
        """Of each pixel and each component."""
        joint: np.ndarray = nk.MultivariateNormal(self.means, self.covariances).log_prob(pixels[:, None])
        joint += np.log(self.weights)
        return joint


def fit(mixture: Mixture, pixels: np.ndarray, steps: int) -> Mixture:
    squares = (pixels[:, :, None] * pixels[:, None, :]).reshape(-1, 9)
    features = np.column_stack([np.ones(len(pixels)), pixels, squares])
    for _ in range(steps):
        joint = mixture.log_joint(pixels)
        sums = nk.softmax(joint, axis=1, out=joint).T @ features
        counts, moments = sums[:, 0], sums[:, 1:] / sums[:, :1]
        means = moments[:, :3]
        covariances = moments[:, 3:].reshape(-1, 3, 3) - means[:, :, None] * means[:, None, :]
        mixture = Mixture(counts / len(pixels), means, covariances + RIDGE * np.eye(3))
    return mixture


def main() -> None:
    pixels = load_sample_image("china.jpg").reshape(-1, 3) / 255
    print(f"{STEPS} steps of EM on {len(pixels):,} pixels (the first run also compiles)", flush=True)
    means = np.random.default_rng(0).choice(pixels, COMPONENTS, replace=False)
    first = Mixture(np.full(COMPONENTS, 1 / COMPONENTS), means, np.tile(np.cov(pixels.T), (COMPONENTS, 1, 1)))
    fit(first, pixels, 1)

    start = time.perf_counter()
    # This matrix product is too thin for threads, and BLAS's idle ones would spin on the kernels' cores.
    with threadpool_limits(1, "blas"):
        mixture = fit(first, pixels, STEPS)
    seconds, start = time.perf_counter() - start, time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # it is stopped early on purpose
        peer = GaussianMixture(
            COMPONENTS,
            tol=0,
            reg_covar=RIDGE,
            max_iter=STEPS,
            init_params="random_from_data",
            weights_init=first.weights,
            means_init=first.means,
            precisions_init=np.linalg.inv(first.covariances),
        ).fit(pixels)
    peer_seconds = time.perf_counter() - start

    ours, theirs = nk.logsumexp(mixture.log_joint(pixels), axis=1).mean(), peer.score(pixels)
    print(f"numkern       {seconds:.2f} s, mean log-likelihood {ours:.10f}")
    print(f"scikit-learn  {peer_seconds:.2f} s, mean log-likelihood {theirs:.10f}")
    print(f"the means differ by at most {np.abs(mixture.means - peer.means_).max():.1e}")
    if not abs(ours - theirs) < 1e-7:
        sys.exit("numkern and scikit-learn disagree")


if __name__ == "__main__":
    main()
