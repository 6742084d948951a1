"""log_matmul and chain_logsumexp."""

from __future__ import annotations

from typing import Any

import numpy as np

import numkern as nk

from .common import FRAMEWORKS, OURS, _place, framework_call, ready
from .skipping import skips_what_is_missing

# The shape of both operands, and the spread of their entries.
_PRODUCTS = {"large": ((512, 512), 3), "many small": ((4096, 16, 16), 3), "wide range": ((256, 256), 300)}
# The emissions' shape, and their spread.
_CHAINS = {
    "one long": ((50_000, 8), 3),
    "batch": ((256, 200, 32), 3),
    "unequal runs": ((50_000, 8), 3),
    "many states": ((100, 500), 3),
    "in logs": ((64, 200, 16), 1000),
}


def _shifted_product(module: Any, a: Any, b: Any) -> Any:
    """The usual trick, in PyTorch or JAX. It is wrong where the entries have a wide range."""
    xp = getattr(module, "numpy", module)
    row, column = xp.amax(a, -1, keepdims=True), xp.amax(b, -2, keepdims=True)
    return xp.log(xp.exp(a - row) @ xp.exp(b - column)) + row + column


class LogMatmul:
    param_names = ("case", "result", "dtype", "library")
    params = list(_PRODUCTS), ["value", "vjp"], ["float32", "float64"], OURS + FRAMEWORKS

    @skips_what_is_missing
    def setup(self, case: str, result: str, dtype: str, library: str) -> None:
        (shape, spread), rng = _PRODUCTS[case], np.random.default_rng(0)
        a, b = (_place(library).put(rng.normal(0, spread, shape).astype(dtype)) for _ in range(2))
        if library in FRAMEWORKS:
            if result == "vjp" or case == "wide range":
                raise NotImplementedError  # asv's way to skip
            self.call = ready(library, framework_call(library, _shifted_product, a, b))
            return
        calls = {
            "value": lambda: nk.log_matmul(a, b),
            "vjp": lambda: nk.linearize(nk.log_matmul, a, b, wrt=("a", "b")).vjp(),
        }
        self.call = ready(library, calls[result])

    def time_call(self, *parameters: str) -> None:
        self.call()


class Chain:
    param_names = ("case", "result", "library")
    params = list(_CHAINS), ["value", "vjp"], OURS

    @skips_what_is_missing
    def setup(self, case: str, result: str, library: str) -> None:
        (shape, spread), rng = _CHAINS[case], np.random.default_rng(0)
        arrays = [_place(library).put(rng.normal(0, spread, each)) for each in (shape, shape[-1:] * 2)]
        groups = nk.Groups(np.sort(rng.integers(5000, size=shape[0]))) if case == "unequal runs" else None
        wrt = "emission", "transition"
        calls = {
            "value": lambda: nk.chain_logsumexp(*arrays, groups=groups),
            "vjp": lambda: nk.linearize(nk.chain_logsumexp, *arrays, groups=groups, wrt=wrt).vjp(),
        }
        self.call = ready(library, calls[result])

    def time_call(self, *parameters: str) -> None:
        self.call()
