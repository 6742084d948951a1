"""cross_entropy as a training step uses it."""

from __future__ import annotations

import numpy as np

import numkern as nk

from .skipping import skips_what_is_missing


class LossAndGradient:
    """The mean loss of float32 logits under integer labels, and its gradient."""

    param_names = ("classes", "label_smoothing")
    params = [10, 1000, 50_000], [0.0, 0.1]

    @skips_what_is_missing
    def setup(self, classes: int, label_smoothing: float) -> None:
        rng, rows = np.random.default_rng(0), 2**23 // classes
        self.logits = rng.standard_normal((rows, classes), np.float32)
        self.labels, self.gradient = rng.integers(classes, size=rows), np.empty_like(self.logits)
        self.time_value_first(classes, label_smoothing)
        self.time_one_pass(classes, label_smoothing)

    def _linearize(self, label_smoothing: float) -> nk.Linearization:
        return nk.linearize(nk.cross_entropy, self.logits, self.labels, label_smoothing=label_smoothing)

    def time_value_first(self, classes: int, label_smoothing: float) -> None:
        loss = self._linearize(label_smoothing)
        _ = loss.value, loss.vjp(out=self.gradient)

    def time_one_pass(self, classes: int, label_smoothing: float) -> None:
        loss = self._linearize(label_smoothing)
        _ = loss.vjp(out=self.gradient), loss.value
