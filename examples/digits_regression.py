"""Multinomial regression on handwritten digits, by Newton steps on `cross_entropy`, with standard errors.

The data ship with scikit-learn: E. Alpaydin and C. Kaynak's digits, from the UCI repository.
"""

from __future__ import annotations

import sys
import time

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from statsmodels.discrete.discrete_model import MNLogit

import numkern as nk

CLASSES = 10


class Objective:
    """scikit-learn's: the summed cross-entropy, plus half the squared weights apart from the intercepts."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.features = np.column_stack([images, np.ones(len(images))])
        self.labels = labels
        self.penalised = np.r_[np.ones(images.shape[1]), 0]
        self._point = np.empty(0)

    def _move_to(self, point: np.ndarray) -> np.ndarray:
        """Linearize once for each point: the Hessian products there all share it."""
        if not np.array_equal(point, self._point):
            self._point = point.copy()
            logits = nk.DotProducts(self.features, self._point.reshape(CLASSES, -1))
            self._loss = nk.linearize(nk.cross_entropy, logits, self.labels, reduction="sum", wrt="input.y")
        return point.reshape(CLASSES, -1)

    def value_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = self.penalised * self._move_to(point)
        return self._loss.value + np.sum(weights**2) / 2, np.ravel(self._loss.vjp() + weights)

    def hessian_product(self, point: np.ndarray, direction: np.ndarray) -> np.ndarray:
        step = direction.reshape(self._move_to(point).shape)
        return np.ravel(self._loss.hvp(1.0, step) + self.penalised * step)

    def loss_hessian(self, point: np.ndarray) -> np.ndarray:
        """One direction for each weight, all in one call."""
        directions = np.eye(point.size).reshape(-1, *self._move_to(point).shape)
        return np.reshape(self._loss.hvp(1.0, directions, stacked=True), (point.size, point.size))

    def peer_loss_hessian(self, point: np.ndarray) -> np.ndarray:
        """The same from statsmodels, whose weights are differences from the first class's."""
        differences = np.column_stack([-np.ones(CLASSES - 1), np.eye(CLASSES - 1)])
        weights = differences @ point.reshape(CLASSES, -1)
        hessian = -MNLogit(self.labels, self.features, check_rank=False).hessian(weights.ravel())
        expand = np.kron(differences, np.eye(weights.shape[1]))
        return np.asarray(expand.T @ hessian @ expand)

    def standard_errors(self, loss_hessian: np.ndarray) -> np.ndarray:
        """Of the pixels' weights, from the curvature at the optimum."""
        penalty = np.diag(np.tile(self.penalised, CLASSES))
        # Adding one number to every intercept changes nothing, so the Hessian is singular.
        covariance = np.linalg.pinv(loss_hessian + penalty, 1e-10, hermitian=True)
        return np.asarray(np.sqrt(np.diag(covariance))).reshape(CLASSES, -1)[:, :-1]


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

    weights = fit.x.reshape(CLASSES, -1)
    peer_optimum = objective.value_and_gradient(np.column_stack([peer.coef_, peer.intercept_]).ravel())[0]
    print(f"numkern       {seconds:.3f} s, objective {fit.fun:.10f}")
    print(f"scikit-learn  {peer_seconds:.3f} s, objective {peer_optimum:.10f}")
    print(f"the weights differ by at most {np.abs(weights[:, :-1] - peer.coef_).max():.1e}")
    print(f"training accuracy {np.mean((objective.features @ weights.T).argmax(1) == labels):.1%}")
    if not abs(fit.fun - peer_optimum) < 1e-7:
        sys.exit("numkern and scikit-learn disagree")

    errors = objective.standard_errors(objective.loss_hessian(fit.x))
    difference = np.abs(errors - objective.standard_errors(objective.peer_loss_hessian(fit.x))).max()
    clear = np.abs(weights[:, :-1]) > 2 * errors
    print(f"{clear.sum()} of {clear.size} weights are over two standard errors")
    print(f"the errors differ from those of statsmodels' Hessian by at most {difference:.1e}")
    if not difference < 1e-8:
        sys.exit("numkern and statsmodels disagree")


if __name__ == "__main__":
    main()
