"""The Gaussians. Building the distribution is part of each call, as it is of a step of EM or of a filter."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, ClassVar

import numba
import numpy as np

import numkern as nk

from .common import FRAMEWORKS, OURS, PEERS, _Benchmark, _place, covariances, framework_call, ready
from .skipping import skips_what_is_missing

_LIBRARIES = [*OURS, *(name for name in PEERS if name == "torch")]

# Points under each distribution, distributions, d, and the rank: 0 if it is full, and None for a diagonal.
_SIZES: dict[str, tuple[int, int, int, int | None]] = {
    "one point": (1, 1, 4, 0),
    "mixture": (65_536, 16, 8, 0),
    "wide mixture": (16_384, 10, 64, 0),
    "small matrices": (1, 20_000, 4, 0),
    "medium matrices": (1, 1000, 32, 0),
    "large matrix": (1000, 1, 1000, 0),
    "large matrix, one point": (1, 1, 1000, 0),
    "diagonal mixture": (30_000, 32, 64, None),
    "low-rank batch": (1, 256, 512, 8),
    "low-rank batch, rank 64": (1, 48, 1024, 64),
    "low-rank batch, rank 128": (1, 16, 1536, 128),
    "low-rank batch, few coordinates": (1, 50_000, 10, 3),
    "low-rank points": (4096, 1, 512, 8),
}


def _arrays(case: str, dtype: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    (points, count, d, rank), rng = _SIZES[case], np.random.default_rng(0)
    given = {"loc": rng.standard_normal((count, d))}
    if rank is None:
        given["cov_diag"] = rng.uniform(1, 2, (count, d))
    elif rank:
        given |= {
            "cov_factor": rng.standard_normal((count, d, rank)),
            "cov_diag": rng.uniform(1, 2, (count, d)),
        }
    else:
        given["covariance_matrix"] = covariances(rng, count, d)
    x = rng.standard_normal((points, 1, d) if points > 1 else (count, d))
    return x.astype(dtype), {name: array.astype(dtype) for name, array in given.items()}


def _build(module: Any, given: dict[str, Any], **options: bool) -> Any:
    if given.keys() == {"loc", "cov_diag"}:
        if module is nk:
            return nk.DiagonalNormal(**given)
        return module.Independent(module.Normal(given["loc"], given["cov_diag"].sqrt(), **options), 1)
    kind = module.LowRankMultivariateNormal if "cov_diag" in given else module.MultivariateNormal
    return kind(**given, **options)


def _ours(work: str, x: Any, given: dict[str, Any]) -> object:
    p = _build(nk, given)
    if work == "gradient":
        linear = nk.linearize(p.log_prob, x, wrt=tuple(given))
        return linear.value, linear.vjp()
    return p.log_prob(x) if work == "log_prob" else nk.kl_divergence(p, _build(nk, given))


def _torchs(library: str, work: str, x: np.ndarray, given: dict[str, np.ndarray]) -> Callable[[], object]:
    torch = importlib.import_module("torch")
    leaves = {name: torch.tensor(array, requires_grad=work == "gradient") for name, array in given.items()}

    def forward(torch: Any, x: Any) -> Any:
        p = _build(torch.distributions, leaves, validate_args=False)
        if work == "kl":
            return torch.distributions.kl_divergence(
                p, _build(torch.distributions, leaves, validate_args=False)
            )
        return p.log_prob(x) if work == "log_prob" else p.log_prob(x).sum()

    call = framework_call(library, forward, x)
    return (lambda: torch.autograd.grad(call(), list(leaves.values()))) if work == "gradient" else call


def _jaxs(work: str, x: np.ndarray, given: dict[str, np.ndarray]) -> Callable[[], object]:
    if work == "kl" or "covariance_matrix" not in given:
        raise NotImplementedError  # asv's way to skip: JAX has only the full Gaussian's density

    def form(jax: Any, x: Any, *parameters: Any) -> Any:
        # Mapping over the distributions gives each matrix all its points in one solve.
        density = jax.vmap(jax.scipy.stats.multivariate_normal.logpdf, (0 if x.ndim == 2 else None, 0, 0), -1)
        points = x.reshape(-1, x.shape[-1])
        if work == "log_prob":
            return density(points, *parameters)
        return jax.value_and_grad(lambda both: density(points, *both).sum())(parameters)

    return framework_call("jax", form, x, *given.values())


def _putter(library: str) -> Any:
    return importlib.import_module("torch").from_numpy if library == "torch" else _place(library).put


def _call(case: str, work: str, dtype: str, library: str) -> Callable[[], object]:
    x, given = _arrays(case, dtype)
    if library in FRAMEWORKS:
        return ready(library, _jaxs(work, x, given) if library == "jax" else _torchs(library, work, x, given))
    put = _putter(library)
    placed = {name: put(array) for name, array in given.items()}
    return ready(library, functools.partial(_ours, work, put(x), placed))


class Time(_Benchmark):
    cases: ClassVar = list(_SIZES)
    others: ClassVar = {
        "work": ["log_prob", "gradient", "kl"],
        "dtype": ["float32", "float64"],
        "library": OURS + FRAMEWORKS,
    }

    @skips_what_is_missing
    def setup(self, *parameters: str) -> None:
        self.call = _call(*parameters)

    def time_call(self, *parameters: str) -> None:
        self.call()


def _log_prob(gaussian: Any, x: np.ndarray) -> Any:
    return gaussian.log_prob(x)


def _step_by_products(x: Any, weights: Any, full: bool) -> object:
    """A mixture's M step as it is written for NumPy or PyTorch."""
    shares = weights / weights.sum(0)
    means = shares.T @ x
    if not full:
        return shares.T @ (x * x) - means * means
    return [(shares[:, k] * (x - mean).T) @ (x - mean) for k, mean in enumerate(means)]


# Points, components and d.
_FITS = {
    "full": (30_000, 16, 16),
    "diagonal": (30_000, 16, 16),
    "wide full": (5000, 8, 90),
    "wide diagonal": (30_000, 32, 64),
}


class Fit(_Benchmark):
    """The M step of a mixture."""

    cases: ClassVar = list(_FITS)
    others: ClassVar = {"dtype": ["float32", "float64"], "library": _LIBRARIES}

    @skips_what_is_missing
    def setup(self, case: str, dtype: str, library: str) -> None:
        rng = np.random.default_rng(0)
        (points, count, d), full = _FITS[case], "full" in case
        arrays = rng.standard_normal((points, d)), rng.dirichlet(np.ones(count), points)
        x, weights = (_putter(library)(array.astype(dtype)) for array in arrays)
        if library == "torch":
            self.call = ready(library, lambda: _step_by_products(x, weights, full))
        else:
            fit = nk.MultivariateNormal.fit if full else nk.DiagonalNormal.fit
            self.call = ready(library, lambda: fit(x[:, None], weights).variance)

    def time_call(self, *parameters: str) -> None:
        self.call()


def _diagonal_step(jax: Any, x: Any, loc: Any, variance: Any) -> Any:
    """By expanded squares, which is quickest and cancels far from the origin."""
    constant = 0.5 * (loc**2 / variance + jax.numpy.log(variance)).sum(1)
    weights = jax.nn.softmax(x @ (loc / variance).T - (x * x) @ (0.5 / variance).T - constant, axis=1)
    totals = weights.sum(0)[:, None]
    means = weights.T @ x / totals
    return means, weights.T @ (x * x) / totals - means**2


class DiagonalMixtureStep:
    """One step of EM."""

    param_names: ClassVar = ["dtype", "library"]
    params: ClassVar = [["float32", "float64"], ["numkern", "jax"]]

    @skips_what_is_missing
    def setup(self, dtype: str, library: str) -> None:
        x, given = _arrays("diagonal mixture", dtype)

        def step() -> object:
            return nk.DiagonalNormal.fit(x, nk.softmax(nk.DiagonalNormal(**given).log_prob(x), axis=1))

        self.call = (
            framework_call("jax", _diagonal_step, x[:, 0], *given.values()) if library == "jax" else step
        )
        self.call()

    def time_step(self, dtype: str, library: str) -> None:
        self.call()


class CompiledLogProb:
    """100,000 points under one Gaussian in 4 dimensions, from `@njit` code and from Python."""

    param_names: ClassVar = ["caller"]
    params: ClassVar = [["njit", "python"]]

    @skips_what_is_missing
    def setup(self, caller: str) -> None:
        rng = np.random.default_rng(0)
        gaussian, x = (
            nk.MultivariateNormal(np.zeros(4), covariances(rng, 1, 4)[0]),
            rng.standard_normal((100_000, 4)),
        )
        log_prob = numba.njit(_log_prob) if caller == "njit" else _log_prob
        self.call = lambda: log_prob(gaussian, x)
        self.call()

    def time_call(self, caller: str) -> None:
        self.call()


class Crossovers:
    """A mixture's density and gradient on both sides of each size at which a library takes over."""

    param_names: ClassVar = ["d", "work"]
    params: ClassVar = [[64, 65, 160, 161, 256, 257], ["log_prob", "gradient"]]

    @skips_what_is_missing
    def setup(self, d: int, work: str) -> None:
        rng = np.random.default_rng(0)
        given = {"loc": rng.standard_normal((16, d)), "covariance_matrix": covariances(rng, 16, d)}
        self.call = functools.partial(_ours, work, rng.standard_normal((4000, 1, d)), given)
        self.call()

    def time_call(self, d: int, work: str) -> None:
        self.call()

    peakmem_call = time_call


class Expanded:
    """One 64 x 64 covariance, expanded. Only the results of one number a member may grow with the batch."""

    param_names: ClassVar = ["batch"]
    params: ClassVar = [1, 1000, 1_000_000]

    @skips_what_is_missing
    def setup(self, batch: int) -> None:
        self.p = nk.MultivariateNormal(np.zeros(64), np.eye(64))
        self.time_entropy_and_kl(batch)

    def time_expand(self, batch: int) -> object:
        return self.p.expand((batch,)).precision_matrix

    def time_entropy_and_kl(self, batch: int) -> object:
        wide = self.p.expand((batch,))
        return wide.entropy(), nk.kl_divergence(wide, wide)

    peakmem_entropy_and_kl = time_entropy_and_kl
