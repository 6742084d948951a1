"""Groups of very different sizes, whose times should be alike, and stacks of directions."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

import numkern as nk

from .skipping import skips_what_is_missing

_SIZE = 1_000_000


def _labels(kind: str) -> np.ndarray:
    rng = np.random.default_rng(0)
    if kind == "groups of one":
        return np.arange(_SIZE)
    if kind == "one group":
        return np.zeros(_SIZE, int)
    labels = rng.zipf(1.3, _SIZE) % 100_000
    return labels if kind == "power law, shuffled" else np.sort(labels)


class Grouped:
    param_names: ClassVar = ["op", "groups"]
    params: ClassVar = [
        ["logsumexp", "softmax", "logcumsumexp"],
        ["groups of one", "one group", "power law", "power law, shuffled"],
    ]

    @skips_what_is_missing
    def setup(self, op: str, kind: str) -> None:
        self.x = np.random.default_rng(1).standard_normal(_SIZE, np.float32)
        self.groups = nk.Groups(_labels(kind))
        self.time_gradient(op, kind)
        self.time_value(op, kind)

    def time_value(self, op: str, kind: str) -> None:
        getattr(nk, op)(self.x, groups=self.groups)

    def time_gradient(self, op: str, kind: str) -> None:
        nk.linearize(getattr(nk, op), self.x, groups=self.groups).vjp()


class Stacked:
    @skips_what_is_missing
    def setup(self) -> None:
        rng = np.random.default_rng(0)
        self.linear = nk.linearize(nk.logsumexp, rng.standard_normal((1000, 7)), axis=1)
        self.directions = rng.standard_normal((36, 1000, 7))
        self.time_hvp()

    def time_hvp(self) -> None:
        self.linear.hvp(1.0, self.directions, stacked=True)
