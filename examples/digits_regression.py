"""Multinomial regression on handwritten digits, by Newton steps from `vjp` and `hvp`.

The data ship with scikit-learn: E. Alpaydin and C. Kaynak's digits, from the UCI repository.
"""

from __future__ import annotations

import sys
import time

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import numkern as nk

CLASSES = 10


class Objective:
    """scikit-learn's: the summed cross-entropy, plus half the squared weights apart from the intercepts."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.features = np.column_stack([images, np.ones(len(images))])
        self.truth = np.eye(CLASSES)[labels]
        self.penalised = np.r_[np.ones(images.shape[1]), 0][:, None]
        self._point = np.empty(0)

    def _move_to(self, point: np.ndarray) -> np.ndarray:
        """Linearize once for each point: the Hessian products there all share it."""
        weights = point.reshape(-1, CLASSES)
        if not np.array_equal(point, self._point):
            self._point, self._logits = point.copy(), self.features @ weights
            self._linear = nk.linearize(nk.logsumexp, self._logits, axis=1)
        return weights

    def value_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = self.penalised * self._move_to(point)
        value = self._linear.value.sum() - np.vdot(self.truth, self._logits) + np.vdot(weights, weights) / 2
        return value, np.ravel(self.features.T @ (self._linear.vjp() - self.truth) + weights)

    def hessian_product(self, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
        self._move_to(point)
        step = direction.reshape(-1, CLASSES)
        return np.ravel(self.features.T @ self._linear.hvp(1.0, self.features @ step) + self.penalised * step)


def show(intermediate_result: OptimizeResult) -> None:
    print(f"  objective {intermediate_result.fun:.8f}", flush=True)


def main() -> None:
    print("Multinomial regression on the digits (the first run also compiles)", flush=True)
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    objective = Objective(images, labels)
    origin = np.zeros((images.shape[1] + 1) * CLASSES)
    objective.value_and_gradient(origin)
    objective.hessian_product(origin, origin)

    start = time.perf_counter()
    fit = minimize(
        objective.value_and_gradient,
        origin,
        method="trust-ncg",
        jac=True,
        hessp=objective.hessian_product,
        callback=show,
        options={"gtol": 1e-6},
    )
    seconds, start = time.perf_counter() - start, time.perf_counter()
    peer = LogisticRegression(solver="newton-cg", tol=1e-9).fit(images, labels)
    peer_seconds = time.perf_counter() - start

    weights = fit.x.reshape(-1, CLASSES)
    peer_optimum = objective.value_and_gradient(np.vstack([peer.coef_.T, peer.intercept_]).ravel())[0]
    print(f"numkern       {seconds:.3f} s, objective {fit.fun:.10f}")
    print(f"scikit-learn  {peer_seconds:.3f} s, objective {peer_optimum:.10f}")
    print(f"the weights differ by at most {np.abs(weights[:-1] - peer.coef_.T).max():.1e}")
    print(f"training accuracy {np.mean((objective.features @ weights).argmax(1) == labels):.1%}")
    if not abs(fit.fun - peer_optimum) < 1e-7:
        sys.exit("numkern and scikit-learn disagree")


if __name__ == "__main__":
    # These matrix products are too small for threads, and BLAS's idle ones would spin on the kernels' cores.
    with threadpool_limits(1, "blas"):
        main()
