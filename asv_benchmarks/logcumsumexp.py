"""logcumsumexp."""

from __future__ import annotations

import numpy as np

import numkern as nk

from .skipping import skips_what_is_missing


class Spread:
    """Values that keep passing the running maximum take the slower of the two vector paths."""

    param_names = ("values",)
    params = (["normal", "spread", "ramp"],)

    @skips_what_is_missing
    def setup(self, values: str) -> None:
        noise = np.random.default_rng(0).standard_normal((256, 4096), np.float32)
        self.x = {"normal": noise, "spread": 1000 * noise, "ramp": np.cumsum(np.abs(noise), 1)}[values]
        nk.logcumsumexp(self.x, 1)

    def time_call(self, values: str) -> None:
        nk.logcumsumexp(self.x, 1)
