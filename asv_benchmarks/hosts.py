"""A value and its gradient inside JAX and PyTensor: with numkern's op, and in the host's own way."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from .common import covariances
from .skipping import skips_what_is_missing

STEPS, STATES = 2000, 4
_RNG = np.random.default_rng(0)
_Y, _SEEN, _NOISE = _RNG.standard_normal(STEPS), _RNG.standard_normal(STATES), 1.5
_START = np.zeros(STATES), np.eye(STATES)
POINTS = {
    "logcumsumexp": [_RNG.standard_normal(20_000)],
    "small softmax": [_RNG.standard_normal(10)],
    "chain": [_RNG.standard_normal((STEPS, STATES)), np.log(_RNG.dirichlet(np.ones(STATES), STATES))],
    "kalman": [
        0.9 * np.linalg.qr(_RNG.standard_normal((STATES, STATES)))[0],
        covariances(_RNG, 1, STATES)[0],
    ],
    "long chain": [_RNG.standard_normal((20_000, 8)), np.log(_RNG.dirichlet(np.ones(8), 8))],
}
Losses = dict[str, Callable[..., Any]]


def _with_numkern(ops: Any) -> Losses:
    return {
        "logcumsumexp": lambda x: (ops.logcumsumexp(x) ** 2).sum(),
        "small softmax": lambda x: (ops.softmax(x) ** 2).sum(),
        "chain": ops.chain_logsumexp,
        "long chain": ops.chain_logsumexp,
        "kalman": lambda moves, drift: ops.kalman_log_prob(_Y, moves, drift, _SEEN, _NOISE, *_START).sum(),
    }


def _kalman_step(xp: Any, y: Any, mean: Any, cov: Any, moves: Any, drift: Any) -> tuple[Any, Any, Any]:
    """On covariances, which is the quickest form and not the accurate one."""
    residual, crossed = y - xp.dot(_SEEN, mean), xp.dot(cov, _SEEN)
    variance = xp.dot(_SEEN, crossed) + _NOISE
    gain, term = crossed / variance, residual**2 / variance + xp.log(2 * np.pi * variance)
    return (
        moves @ (mean + gain * residual),
        moves @ (cov - xp.outer(gain, crossed)) @ moves.T + drift,
        -term / 2,
    )


def _with_jax(jax: Any) -> Losses:
    def chain(emission: Any, moves: Any) -> Any:
        def step(alpha: Any, scores: Any) -> tuple[Any, None]:
            return jax.nn.logsumexp(alpha[:, None] + moves, 0) + scores, None

        return jax.nn.logsumexp(jax.lax.scan(step, emission[0], emission[1:])[0])

    def kalman(moves: Any, drift: Any) -> Any:
        def step(state: Any, y: Any) -> tuple[Any, Any]:
            *state, term = _kalman_step(jax.numpy, y, state[0], state[1], moves, drift)
            return tuple(state), term

        return jax.lax.scan(step, _START, _Y)[1].sum()

    return {
        "logcumsumexp": lambda x: (jax.lax.cumlogsumexp(x) ** 2).sum(),
        "small softmax": lambda x: (jax.nn.softmax(x) ** 2).sum(),
        "chain": chain,
        "long chain": chain,
        "kalman": kalman,
    }


def _with_pytensor(pytensor: Any, pt: Any) -> Losses:
    def chain(emission: Any, moves: Any) -> Any:
        def step(scores: Any, alpha: Any, moves: Any) -> Any:
            return pt.logsumexp(alpha[:, None] + moves, 0) + scores

        return pt.logsumexp(pytensor.scan(step, emission[1:], emission[0], moves, return_updates=False)[-1])

    def kalman(moves: Any, drift: Any) -> Any:
        def step(*arguments: Any) -> Any:
            return _kalman_step(pt, *arguments)

        start = [*map(pt.as_tensor, _START), None]
        return pytensor.scan(step, pt.as_tensor(_Y), start, [moves, drift], return_updates=False)[2].sum()

    return {
        "small softmax": lambda x: (pt.special.softmax(x, axis=0) ** 2).sum(),
        "chain": chain,
        "kalman": kalman,
    }


def _imported(name: str) -> Any:
    if not importlib.util.find_spec(name):
        raise NotImplementedError(f"there is no {name}")
    return importlib.import_module(name)


class UnderJax:
    param_names = "case", "way"
    params = list(POINTS), ["numkern", "own"]

    @skips_what_is_missing
    def setup(self, case: str, way: str) -> None:
        (jax := _imported("jax")).config.update("jax_enable_x64", True)
        loss = (_with_jax(jax) if way == "own" else _with_numkern(_imported("numkern.jax")))[case]
        point = list(map(jax.numpy.asarray, POINTS[case]))
        both = jax.jit(jax.value_and_grad(loss, tuple(range(len(point)))))
        self.call = lambda: jax.block_until_ready(both(*point))
        self.call()

    def time_value_and_gradient(self, case: str, way: str) -> None:
        self.call()


class UnderPyTensor:
    param_names = "case", "way"
    params = ["small softmax", "chain", "kalman"], ["numkern", "own"]

    @skips_what_is_missing
    def setup(self, case: str, way: str) -> None:
        pytensor, pt = _imported("pytensor"), _imported("pytensor.tensor")
        loss = (
            _with_pytensor(pytensor, pt) if way == "own" else _with_numkern(_imported("numkern.pytensor"))
        )[case]
        inputs = [pt.tensor(shape=x.shape) for x in POINTS[case]]
        total = loss(*inputs)
        both = pytensor.function(
            inputs, [total, *pytensor.grad(total, inputs)], mode="NUMBA", trust_input=True
        )
        self.call = lambda: both(*POINTS[case])
        self.call()

    def time_value_and_gradient(self, case: str, way: str) -> None:
        self.call()
