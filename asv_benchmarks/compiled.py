"""numkern inside `@njit` code, beside the loops that one would write by hand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

import numkern as nk

from .skipping import skips_what_is_missing

_CALLS = 100  # in one compiled loop, so that the call from Python counts for nothing


def _loss_by_numkern(logits: np.ndarray, labels: np.ndarray, gradient: np.ndarray) -> float:
    linear = nk.linearize(nk.cross_entropy, logits, labels)
    loss: float = linear.value
    linear.vjp(out=gradient)
    return loss


def _loss_by_hand(logits: np.ndarray, labels: np.ndarray, gradient: np.ndarray) -> float:
    """It takes each exp once, and allocates nothing."""
    (rows, classes), loss = logits.shape, 0.0
    for i in range(rows):
        top, total = logits[i, 0], 0.0
        for j in range(1, classes):
            top = max(top, logits[i, j])
        for j in range(classes):
            gradient[i, j] = math.exp(logits[i, j] - top)
            total += gradient[i, j]
        scale = 1 / (total * rows)
        for j in range(classes):
            gradient[i, j] *= scale
        gradient[i, labels[i]] -= 1 / rows
        loss += top + math.log(total) - logits[i, labels[i]]
    return float(loss / rows)


def _repeated(function: Callable[..., float]) -> Any:
    step = numba.njit(function)

    def loop(*arguments: np.ndarray) -> float:
        total = 0.0
        for _ in range(_CALLS):
            total += step(*arguments)
        return total

    return numba.njit(loop)


class LossAndGradient:
    params, param_names = (["numkern", "loop"], [(200, 3), (200, 30)]), ("library", "shape")

    @skips_what_is_missing
    def setup(self, library: str, shape: tuple[int, int]) -> None:
        rng = np.random.default_rng(0)
        self.arguments = rng.standard_normal(shape), rng.integers(shape[1], size=shape[0]), np.empty(shape)
        self.loop = _repeated(_loss_by_numkern if library == "numkern" else _loss_by_hand)
        self.loop(*self.arguments)

    def time_100_calls(self, library: str, shape: tuple[int, int]) -> None:
        self.loop(*self.arguments)


_SMALL: dict[str, Callable[[np.ndarray], float]] = {
    "logsumexp of a row": lambda x: nk.logsumexp(x[0]),
    "softmax of rows": lambda x: nk.softmax(x, 1)[0, 0],
    "log_matmul": lambda x: nk.log_matmul(x, x)[0, 0],
    "chain_logsumexp": lambda x: nk.chain_logsumexp(x, x),
    "chain_logsumexp vjp": lambda x: nk.linearize(nk.chain_logsumexp, x, x).vjp()[0, 0],
}


class SquareMatrix:
    params, param_names = (list(_SMALL), [4, 128]), ("call", "side")

    @skips_what_is_missing
    def setup(self, name: str, side: int) -> None:
        self.x, self.loop = np.random.default_rng(0).standard_normal((side, side)), _repeated(_SMALL[name])
        self.loop(self.x)

    def time_100_calls(self, name: str, side: int) -> None:
        self.loop(self.x)


class Compiling:
    """In a new process, once numkern's own cache has the kernels."""

    @skips_what_is_missing
    def setup(self) -> None:
        numba.njit(lambda x: nk.softmax(x, 1))(np.zeros((2, 2)))

    def timeraw_softmax(self) -> tuple[str, str]:
        setup = "import numba, numpy, numkern"
        return "numba.njit(lambda x: numkern.softmax(x, 1))(numpy.zeros((2, 2)))", setup
