"""A kernel density of a photograph's colours, whose bandwidth maximises the leave-one-out likelihood.

The photograph ships with scikit-learn, by danielbuechele on Flickr, under CC BY 2.0.
"""

from __future__ import annotations

import sys
import time

import numpy as np
import scipy.special
from scipy.optimize import minimize, minimize_scalar
from scipy.spatial.distance import cdist
from scipy.stats import gaussian_kde
from sklearn.datasets import load_sample_image

import numkern as nk

POINTS, DIMENSIONS = 3000, 3


def log_volume(log_bandwidth: float) -> float:
    """Of one Gaussian kernel."""
    return float(DIMENSIONS * (log_bandwidth + np.log(2 * np.pi) / 2))


def loss_and_slope(parameters: np.ndarray, data: np.ndarray) -> tuple[float, float]:
    """Minus the mean log-density of each point among the others, by the bandwidth's logarithm."""
    (log_bandwidth,) = parameters
    scale = -0.5 * np.exp(-2 * log_bandwidth)
    exponents = nk.SquaredDistances(data, data, scale=scale, skip_diagonal=True)
    linear = nk.linearize(nk.logmeanexp, exponents, axis=1, wrt="a.scale")
    by_scale = linear.vjp(1 / len(data))
    return log_volume(log_bandwidth) - linear.value.mean(), DIMENSIONS + 2 * scale * by_scale


def scipy_loss(log_bandwidth: float, distances: np.ndarray) -> float:
    totals = scipy.special.logsumexp(-0.5 * np.exp(-2 * log_bandwidth) * distances, axis=1)
    return float(log_volume(log_bandwidth) + np.log(len(distances) - 1) - totals.mean())


def main() -> None:
    print("A kernel density with a fitted bandwidth (the first run also compiles)", flush=True)
    rng = np.random.default_rng(0)
    # The noise undoes the rounding to whole numbers, which would give equal points an infinite density.
    colours = rng.choice(load_sample_image("china.jpg").reshape(-1, 3), 2 * POINTS, replace=False)
    colours = colours + rng.random(colours.shape)
    # SciPy shapes its kernel like the data's covariance, so that is made the identity.
    data, new = np.split(colours @ np.linalg.cholesky(np.linalg.inv(np.cov(colours[:POINTS].T))), 2)

    loss_and_slope(np.zeros(1), data)
    start = time.perf_counter()
    fit = minimize(loss_and_slope, [-2.0], args=(data,), jac=True, options={"gtol": 1e-7})
    seconds, start = time.perf_counter() - start, time.perf_counter()
    distances = cdist(data, data, "sqeuclidean") + np.diag(np.full(POINTS, np.inf))
    peer = minimize_scalar(scipy_loss, bounds=(-5, 0), args=(distances,))
    peer_seconds, bandwidth = time.perf_counter() - start, np.exp(fit.x[0])
    print(f"numkern  {seconds:.2f} s, bandwidth {bandwidth:.5f}, loss {fit.fun:.8f}")
    print(f"SciPy    {peer_seconds:.2f} s, bandwidth {np.exp(peer.x):.5f}, loss {peer.fun:.8f}")

    exponents = nk.SquaredDistances(new, data, scale=-0.5 / bandwidth**2)
    log_density = nk.logmeanexp(exponents, axis=1) - log_volume(fit.x[0])
    difference = np.abs(log_density - gaussian_kde(data.T, bandwidth).logpdf(new.T)).max()
    print(
        f"at {len(new):,} new points the log-densities differ from gaussian_kde's by at most {difference:.1e}"
    )
    if not (abs(fit.x[0] - peer.x) < 1e-4 and difference < 1e-8):
        sys.exit("numkern and SciPy disagree")


if __name__ == "__main__":
    main()
