"""The Gaussians. Building the distribution is part of each call, as it is of a step of EM or of a filter."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import numkern as nk
from numkern._commands.gaussians import covariances

from .common import OURS, PEERS, _Benchmark, _place, ready

_LIBRARIES = [*OURS, *(name for name in PEERS if name == "torch")]

# Points under each distribution, distributions, d, and the rank if it is low.
_SIZES = {
    "one point": (1, 1, 4, 0),
    "mixture": (65_536, 16, 8, 0),
    "wide mixture": (16_384, 10, 64, 0),
    "small matrices": (1, 20_000, 4, 0),
    "medium matrices": (1, 1000, 32, 0),
    "large matrix": (1000, 1, 1000, 0),
    "low-rank batch": (1, 256, 512, 8),
    "low-rank points": (4096, 1, 512, 8),
}


def _arrays(case: str, dtype: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    (points, count, d, rank), rng = _SIZES[case], np.random.default_rng(0)
    given = {"loc": rng.standard_normal((count, d))}
    if rank:
        given |= {
            "cov_factor": rng.standard_normal((count, d, rank)),
            "cov_diag": rng.uniform(1, 2, (count, d)),
        }
    else:
        given["covariance_matrix"] = covariances(rng, (points, count, d))
    x = rng.standard_normal((points, 1, d) if points > 1 else (count, d))
    return x.astype(dtype), {name: array.astype(dtype) for name, array in given.items()}


def _build(module: Any, given: dict[str, Any], **options: bool) -> Any:
    kind = module.LowRankMultivariateNormal if "cov_diag" in given else module.MultivariateNormal
    return kind(**given, **options)


def _ours(work: str, x: Any, given: dict[str, Any]) -> object:
    p = _build(nk, given)
    if work == "gradient":
        linear = nk.linearize(p.log_prob, x, wrt=tuple(given))
        return linear.value, linear.vjp()
    return p.log_prob(x) if work == "log_prob" else nk.kl_divergence(p, _build(nk, given))


def _torchs(work: str, x: Any, given: dict[str, Any]) -> object:
    torch = importlib.import_module("torch")
    given = {name: array.detach().requires_grad_(work == "gradient") for name, array in given.items()}
    p = _build(torch.distributions, given, validate_args=False)
    if work == "gradient":
        return torch.autograd.grad(p.log_prob(x).sum(), list(given.values()))
    if work == "log_prob":
        return p.log_prob(x)
    return torch.distributions.kl_divergence(p, _build(torch.distributions, given, validate_args=False))


def _call(case: str, work: str, dtype: str, library: str) -> Callable[[], object]:
    put: Any = importlib.import_module("torch").from_numpy if library == "torch" else _place(library).put
    x, given = _arrays(case, dtype)
    placed = {name: put(array) for name, array in given.items()}
    return ready(library, functools.partial(_torchs if library == "torch" else _ours, work, put(x), placed))


class Time(_Benchmark):
    cases: ClassVar = list(_SIZES)
    others: ClassVar = {
        "work": ["log_prob", "gradient", "kl"],
        "dtype": ["float32", "float64"],
        "library": _LIBRARIES,
    }

    def setup(self, *parameters: str) -> None:
        self.call = _call(*parameters)

    def time_call(self, *parameters: str) -> None:
        self.call()


class Expanded:
    """One 64 x 64 covariance, expanded. Only the results of one number a member may grow with the batch."""

    param_names: ClassVar = ["batch"]
    params: ClassVar = [1, 1000, 1_000_000]

    def setup(self, batch: int) -> None:
        self.p = nk.MultivariateNormal(np.zeros(64), np.eye(64))
        self.time_entropy_and_kl(batch)

    def time_expand(self, batch: int) -> object:
        return self.p.expand((batch,)).precision_matrix

    def time_entropy_and_kl(self, batch: int) -> object:
        wide = self.p.expand((batch,))
        return wide.entropy(), nk.kl_divergence(wide, wide)

    peakmem_entropy_and_kl = time_entropy_and_kl
