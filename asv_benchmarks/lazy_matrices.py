"""Ops on lazy matrices: their time over a range of shapes, and the memory that they do without."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import numkern as nk

from .common import OURS, _place, ready
from .skipping import skips_what_is_missing

# The rows of `x`, the rows of `y`, and their length.
_SHAPES = {
    "on a line": (8000, 8000, 1),
    "in space": (8000, 8000, 3),
    "features": (4096, 4096, 64),
    "embeddings": (1024, 4096, 1024),
    "two columns": (500_000, 2, 8),
    "a million columns": (64, 1_000_000, 4),
}


def _tables(n: int, m: int, d: int, dtype: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With a label for each row of the first."""
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((rows, d), np.float32).astype(dtype, copy=False) / d**0.25 for rows in (n, m))
    return x, y, rng.integers(m, size=n)


def _linearized(job: str, x: Any, y: Any, labels: Any) -> nk.Linearization:
    if job == "density":
        return nk.linearize(nk.logmeanexp, nk.SquaredDistances(x, y, scale=-0.5), 1, wrt=("a.x", "a.y"))
    if job == "classifier":
        return nk.linearize(nk.cross_entropy, nk.DotProducts(x, y), labels, wrt=("input.x", "input.y"))
    return nk.linearize(nk.softmax_matmul, nk.DotProducts(x, y), y, wrt=("x.x", "x.y", "values"))


def _call(job: str, result: str, x: Any, y: Any, labels: Any) -> Callable[[], object]:
    if result == "vjp":
        return lambda: _linearized(job, x, y, labels).vjp()
    if job == "classifier":  # whose linearization makes the gradient along with the value
        return lambda: nk.cross_entropy(nk.DotProducts(x, y), labels)
    return lambda: _linearized(job, x, y, labels).value


class Lazy:
    param_names: ClassVar = ["job", "shape", "result", "dtype", "library"]
    params: ClassVar = [
        ["density", "classifier", "attention"],
        list(_SHAPES),
        ["value", "vjp"],
        ["float32", "float64"],
        OURS,
    ]

    @skips_what_is_missing
    def setup(self, job: str, shape: str, result: str, dtype: str, library: str) -> None:
        self.call = ready(
            library, _call(job, result, *map(_place(library).put, _tables(*_SHAPES[shape], dtype)))
        )

    def time_call(self, *parameters: str) -> None:
        self.call()


class SmallHessian:
    """A multinomial logit of 6 classes and 6 features, along all 36 directions."""

    @skips_what_is_missing
    def setup(self) -> None:
        self.x, self.y, self.labels = _tables(1000, 6, 6, "float64")
        self.directions = np.eye(36).reshape(36, 6, 6)
        self.time_hessian()

    def time_hessian(self) -> None:
        linear = nk.linearize(nk.cross_entropy, nk.DotProducts(self.x, self.y), self.labels, wrt="input.y")
        linear.hvp(1.0, self.directions, stacked=True)


# The whole matrices would take 80 GB and 1.6 GB.
_LARGE = {
    "density of 100,000 points at 100,000": ("density", "value", (100_000, 100_000, 2, "float64")),
    "gradient for 8,192 tokens over 50,257 words": ("classifier", "vjp", (8192, 50_257, 256, "float32")),
}


class Memory:
    """The whole process's peak."""

    param_names: ClassVar = ["case"]
    params: ClassVar = [list(_LARGE)]
    timeout = 300

    @skips_what_is_missing
    def setup(self, case: str) -> None:
        job, result, sizes = _LARGE[case]
        x, y, labels = _tables(*sizes)
        _call(job, result, x[:8], y, labels[:8])()
        self.call = _call(job, result, x, y, labels)

    def peakmem_call(self, case: str) -> None:
        self.call()
