"""kl_div and kl_div_logits."""

from __future__ import annotations

import functools
import importlib

import numba
import numpy as np

import numkern as nk

from .common import PEERS
from .skipping import skips_what_is_missing
from .slice_ops import CASES

_CASES = ["kl_div", "kl_div log_target", "kl_div_logits"]


class DirichletRows:
    """d by d float32 terms on one thread, with no reduction."""

    param_names = ("d", "log_target", "library")
    params = [5, 10, 20, 50, 100, 1000], [False, True], ["numkern"] + ["torch"] * ("torch" in PEERS)

    @skips_what_is_missing
    def setup(self, d: int, log_target: bool, library: str) -> None:
        arrays = list(CASES[_CASES[log_target]].build((d, d), np.float32).values())
        kl_div = nk.kl_div
        numba.set_num_threads(1)
        if library == "torch":
            torch = importlib.import_module("torch")
            torch.set_num_threads(1)
            kl_div, arrays = torch.nn.functional.kl_div, list(map(torch.from_numpy, arrays))
        self.call = functools.partial(kl_div, *arrays, reduction="none", log_target=log_target)
        self.call()

    def time_call(self, *parameters: object) -> None:
        self.call()
