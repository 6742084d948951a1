"""A Bayesian structural time series in JAX, whose hidden states `kalman_log_prob` integrates out for NUTS.

The data ship with statsmodels: the monthly sea surface temperature off Peru from 1950 to 2010, from the US
National Oceanic and Atmospheric Administration. It is a level and a yearly cycle, which both drift, and
noise. BlackJAX samples the three standard deviations, once with numkern and once with a filter written as a
JAX `scan`, and the two posteriors must agree.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import elnino

import numkern.jax as nkj

COS, SIN = np.cos(2 * np.pi / 12), np.sin(2 * np.pi / 12)
TRANSITION, OBSERVATION = np.array([[1, 0, 0], [0, COS, SIN], [0, -SIN, COS]]), np.array([1.0, 1.0, 0.0])
START = np.array([23.0, 0.0, 0.0]), 25 * np.eye(3)
NAMES, PRIOR_MEDIANS = ("level", "cycle", "noise"), np.array([0.3, 0.03, 0.1])


def by_scan(y: Any, transition: Any, drift: Any, observation: Any, noise: Any, *start: Any) -> Any:
    def step(state: Any, seen: Any) -> tuple[Any, Any]:
        mean, cov = state
        residual, variance = seen - observation @ mean, observation @ cov @ observation + noise
        gain = cov @ observation / variance
        cov = transition @ (cov - variance * jnp.outer(gain, gain)) @ transition.T + drift
        return (transition @ (mean + gain * residual), cov), jax.scipy.stats.norm.logpdf(
            residual, 0, variance**0.5
        )

    return jax.lax.scan(step, start, y)[1]


def sample(y: np.ndarray, log_densities: Callable[..., Any]) -> tuple[np.ndarray, float]:
    """Draws of the standard deviations, and the seconds that they took once everything was compiled."""

    def log_posterior(logs: Any) -> Any:
        variances = jnp.exp(2 * logs)
        drift = jnp.diag(variances[np.array([0, 1, 1])])
        steps = log_densities(y, TRANSITION, drift, OBSERVATION, variances[2], *START)
        return steps.sum() + jax.scipy.stats.norm.logpdf(logs, np.log(PRIOR_MEDIANS)).sum()

    warm_up = blackjax.window_adaptation(blackjax.nuts, log_posterior)
    (first, tuning), _ = warm_up.run(jax.random.key(0), jnp.log(PRIOR_MEDIANS), 300)
    nuts = blackjax.nuts(log_posterior, **tuning)

    def step(state: Any, key: Any) -> tuple[Any, Any]:
        state, _ = nuts.step(key, state)
        return state, state.position

    keys = jax.random.split(jax.random.key(1), 1500)
    run = jax.jit(lambda keys: jax.lax.scan(step, first, keys)[1]).lower(keys).compile()
    start = time.perf_counter()
    return np.exp(np.asarray(run(keys))), time.perf_counter() - start


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    y = elnino.load_pandas().data.drop(columns="YEAR").to_numpy().ravel()
    (ours, our_seconds), (theirs, their_seconds) = (sample(y, f) for f in (nkj.kalman_log_prob, by_scan))
    for name, a, b in zip(NAMES, ours.T, theirs.T, strict=True):
        print(f"{name:6} {a.mean():6.3f} +- {a.std():.3f}   with a scan {b.mean():6.3f} +- {b.std():.3f}")
    print(f"Sampling took {our_seconds:.1f} s with numkern, and {their_seconds:.1f} s with a scan.")
    if (abs(ours.mean(0) - theirs.mean(0)) > 0.2 * theirs.std(0)).any():
        sys.exit("The posteriors differ.")


if __name__ == "__main__":
    main()
