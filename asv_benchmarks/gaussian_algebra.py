"""Kalman filters and a large conditioning, beside the ways that users have without numkern."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numba
import numpy as np
import scipy.linalg

import numkern as nk

from .common import covariances
from .skipping import skips_what_is_missing

STATES, SEEN = 4, 2


def _installed(*names: str) -> list[str]:
    return [name for name in names if importlib.util.find_spec(name)]


def _jax() -> Any:
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    return jax


class Model(NamedTuple):
    move: Any
    drift: Any  # a covariance
    look: Any
    error: Any  # a covariance


def _model(rng: np.random.Generator) -> Model:
    move = 0.95 * np.linalg.qr(rng.standard_normal((STATES, STATES)))[0]
    drift, error = (covariances(rng, 1, d)[0] for d in (STATES, SEEN))
    return Model(move, drift, rng.standard_normal((SEEN, STATES)), error)


def _textbook_step(xp: Any, model: Model, state: tuple[Any, Any], value: Any) -> tuple[tuple[Any, Any], Any]:
    """An update and then a prediction, on covariances, in NumPy or JAX."""
    (mean, covariance), (move, drift, look, error) = state, model
    cross, surprise = look @ covariance, (value - mean @ look.T)[..., None]
    spread = cross @ look.T + error
    solved = xp.linalg.solve(spread, xp.concatenate([cross, surprise], -1))
    distance = (surprise * solved[..., -1:]).sum((-2, -1))
    evidence = -(distance + xp.linalg.slogdet(2 * np.pi * spread)[1]) / 2
    change = cross.mT @ solved
    mean, covariance = mean + change[..., -1], covariance - change[..., :-1]
    covariance = move @ covariance @ move.T + drift
    return (mean @ move.T, (covariance + covariance.mT) / 2), evidence  # or its asymmetry would grow


@numba.njit
def _filter(model: Model, values: np.ndarray) -> float:
    drift, error = (
        nk.MultivariateNormal(np.zeros(STATES), model.drift),
        nk.MultivariateNormal(np.zeros(SEEN), model.error),
    )
    state, total = nk.MultivariateNormal(np.zeros(STATES), np.eye(STATES)), 0.0
    for value in values:
        state, evidence = state.observe(model.look, error, value)
        state, total = state.transform(model.move, drift), total + evidence
    return total


class _Race:
    """Each library's call gives the same number, which `setup` checks against numkern's."""

    param_names: ClassVar = ["library"]
    prepare: Callable[..., Callable[[], Any]]

    @skips_what_is_missing
    def setup(self, *parameters: str) -> None:
        self.call = self.prepare(*parameters)
        np.testing.assert_allclose(self.call(), self.prepare(*parameters[:-1], "numkern")(), 1e-7, 1e-9)

    def time_call(self, *parameters: str) -> None:
        self.call()


class OneFilter(_Race):
    """The log-likelihood of 2,000 steps."""

    params: ClassVar = [["numkern", *_installed("jax", "statsmodels")]]

    def prepare(self, library: str) -> Callable[[], Any]:
        rng = np.random.default_rng(0)
        model, values, start = (
            _model(rng),
            rng.standard_normal((2000, SEEN)),
            (np.zeros(STATES), np.eye(STATES)),
        )
        if library == "jax":
            jax = _jax()
            scan = jax.jit(
                lambda model, values: jax.lax.scan(
                    functools.partial(_textbook_step, jax.numpy, model), start, values
                )[1].sum()
            )
            given = jax.device_put((model, values))
            return lambda: scan(*given).block_until_ready()
        if library == "statsmodels":
            peer = importlib.import_module("statsmodels.tsa.statespace.kalman_filter").KalmanFilter(
                SEEN, STATES
            )
            peer.bind(values)
            peer["transition"], peer["state_cov"], peer["design"], peer["obs_cov"] = model
            peer["selection"] = np.eye(STATES)
            peer.initialize_known(*start)
            return lambda: peer.loglike()
        return functools.partial(_filter, model, values)


class BankOfFilters(_Race):
    """Five steps of 10,000 filters, each with a covariance of its own, a step at a time from Python."""

    params: ClassVar = [["numkern", "numpy", *_installed("jax")]]

    def prepare(self, library: str) -> Callable[[], Any]:
        rng = np.random.default_rng(0)
        model, values = _model(rng), rng.standard_normal((5, 10_000, SEEN))
        start: Any = rng.standard_normal((10_000, STATES)), covariances(rng, 10_000, STATES)
        step: Callable[..., Any] = functools.partial(_textbook_step, np, model)
        if library == "jax":
            jax = _jax()
            step = functools.partial(
                jax.jit(functools.partial(_textbook_step, jax.numpy)), jax.device_put(model)
            )
            start, values = jax.device_put((start, list(values)))
        elif library == "numkern":
            drift, error = (nk.MultivariateNormal(np.zeros(len(x)), x) for x in (model.drift, model.error))
            start = nk.MultivariateNormal(*start)

            def step(state: nk.MultivariateNormal, value: np.ndarray) -> tuple[Any, Any]:
                state, evidence = state.observe(model.look, error, value)
                return state.transform(model.move, drift), evidence

        def run() -> Any:
            state = start
            for value in values:
                state, evidence = step(state, value)
            return np.asarray(evidence)

        return run


class Conditioning(_Race):
    """The mean and factor of 200 coordinates given 1,000 others, from the covariance or a built Gaussian.

    SciPy starts from the covariance in both cases, since it has no use for a factor of the whole.
    """

    param_names: ClassVar = ["given", "start", "library"]
    params: ClassVar = [["the first", "scattered"], ["covariance", "Gaussian"], ["numkern", "scipy"]]

    def prepare(self, given: str, start: str, library: str) -> Callable[[], Any]:
        rng = np.random.default_rng(0)
        matrix, value = covariances(rng, 1, 1200)[0], rng.standard_normal(1000)
        order = np.arange(1200) if given == "the first" else rng.permutation(1200)
        seen, free = np.sort(order[:1000]), np.sort(order[1000:])
        joint = nk.MultivariateNormal(np.zeros(1200), matrix)

        def ours() -> Any:
            whole = joint if start == "Gaussian" else nk.MultivariateNormal(np.zeros(1200), matrix)
            result = whole.condition(seen, value)
            return result.mean + result.scale_tril

        def theirs() -> Any:
            blocks = matrix if given == "the first" else matrix[np.r_[seen, free]][:, np.r_[seen, free]]
            tril = scipy.linalg.cholesky(blocks[:1000, :1000], True, check_finite=False)
            solve = functools.partial(scipy.linalg.solve_triangular, tril, lower=True, check_finite=False)
            gain = solve(blocks[:1000, 1000:]).T
            # SciPy's own product, so that NumPy's threads do not spin beside its own.
            rest = scipy.linalg.blas.dsyrk(-1.0, gain.T, 1.0, blocks[1000:, 1000:], trans=True, lower=True)
            return (gain * solve(value)).sum(1) + scipy.linalg.cholesky(rest, True, check_finite=False)

        return ours if library == "numkern" else theirs
