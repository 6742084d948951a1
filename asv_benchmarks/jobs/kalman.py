"""A state-space model's variances by maximum likelihood, from a series with gaps, and then its states."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

import numkern as nk

from .job import Arrays, Job, jitted, on_jax

VAGUE = 1e6


class Model(NamedTuple):
    """Its parameters are the variances of each measurement's error and of the first `noisy` states."""

    move: np.ndarray
    look: np.ndarray
    noisy: int

    @property
    def states(self) -> int:
        return len(self.move)

    def split(self, variances: Any) -> tuple[Any, Any]:
        """The variances of the errors, and of every state's noise."""
        return variances[: len(self.look)], np.eye(self.states, self.noisy) @ variances[len(self.look) :]

    def counted(self, series: Any) -> np.ndarray:
        """The first steps only say where the state starts."""
        return np.arange(len(series)) >= self.states

    def simulate(self, steps: int, deviations: list[float], rng: np.random.Generator) -> Arrays:
        (errors, noise), state = self.split(np.array(deviations)), rng.normal(0, 3, self.states)
        series = np.empty((steps, len(self.look)))
        for t in range(steps):
            series[t], state = rng.normal(self.look @ state, errors), rng.normal(self.move @ state, noise)
        return (np.where(rng.random(series.shape) < 0.05, np.nan, series),)

    def fit(self, steps: int, likelihood_and_gradient: Callable[[np.ndarray], Any]) -> Any:
        """Like statsmodels, it runs L-BFGS on the deviations, with the mean loss of a step."""

        def loss(deviations: np.ndarray) -> tuple[float, np.ndarray]:
            likelihood, gradient = likelihood_and_gradient(deviations**2)
            return -float(likelihood) / steps, -2 * deviations * np.asarray(gradient) / steps

        return minimize(loss, np.ones(len(self.look) + self.noisy), method="L-BFGS-B", jac=True).x ** 2

    def answer(self, mean: Any, cov: Any) -> Any:
        """The last coordinate of the smoothed state, and its deviation."""
        counted = self.counted(mean)
        return np.asarray(mean)[counted, -1], np.sqrt(np.asarray(cov)[counted, -1, -1])


def with_numkern(model: Model, series: np.ndarray) -> Any:
    counted, start = model.counted(series), (np.zeros(model.states), VAGUE * np.eye(model.states))

    def arrays(variances: np.ndarray) -> Arrays:
        errors, noise = model.split(variances)
        return series, model.move, np.diag(noise), model.look, np.diag(errors), *start

    def likelihood_and_gradient(variances: np.ndarray) -> Any:
        linear = nk.linearize(
            nk.kalman_log_prob, *arrays(variances), wrt=("observation_cov", "transition_cov")
        )
        likelihood, (by_errors, by_noise) = linear.value @ counted, linear.vjp(counted)
        return likelihood, np.append(by_errors.diagonal(), by_noise.diagonal()[: model.noisy])

    return model.answer(*nk.kalman_smooth(*arrays(model.fit(len(series), likelihood_and_gradient))))


def with_statsmodels(model: Model, series: np.ndarray) -> Any:
    """It takes its gradient by differences, and is spared the standard errors."""
    from statsmodels.tsa.statespace.mlemodel import MLEModel

    class Variances(MLEModel):
        def update(self, deviations: np.ndarray, **options: Any) -> None:
            self["obs_cov"], self["state_cov"] = map(np.diag, model.split(deviations**2))

    peer = Variances(series, model.states, loglikelihood_burn=model.states)
    peer["transition"], peer["design"], peer["selection"] = model.move, model.look, np.eye(model.states)
    peer.initialize_approximate_diffuse(VAGUE)
    deviations = peer.fit(np.ones(len(model.look) + model.noisy), disp=False, return_params=True)
    found = peer.smooth(deviations, return_ssm=True)
    return model.answer(found.smoothed_state.T, found.smoothed_state_cov.T)


def jax_filter(model: Model, jax: Any, series: Any, variances: Any) -> Any:
    """The textbook's update of the covariance, for one measurement at a time, which inverts no matrix."""
    jnp, (errors, noise) = jax.numpy, model.split(variances)

    def step(predicted: Any, values: Any) -> Any:
        (mean, cov), log_prob, updates = predicted, 0.0, []
        for row, error, y in zip(model.look, errors, values, strict=True):
            seen, cross = ~jnp.isnan(y), cov @ row
            gap, variance = jnp.where(seen, y, 0) - row @ mean, row @ cross + error
            precision = seen / variance
            log_prob -= (gap * gap * precision + seen * jnp.log(2 * np.pi * variance)) / 2
            mean, cov = mean + cross * precision * gap, cov - jnp.outer(cross, cross) * precision
            updates.append((cross * precision, gap, precision))
        moved = model.move @ mean, model.move @ cov @ model.move.T + jnp.diag(noise)
        return moved, (log_prob, (mean, cov, updates))

    log_probs, steps = jax.lax.scan(step, (jnp.zeros(model.states), VAGUE * jnp.eye(model.states)), series)[1]
    return log_probs @ model.counted(series), steps


def jax_likelihood_and_gradient(model: Model, jax: Any, series: Any, variances: Any) -> Any:
    return jax.value_and_grad(lambda each: jax_filter(model, jax, series, each)[0])(variances)


def jax_smoother(model: Model, jax: Any, series: Any, variances: Any) -> Any:
    """Bryson and Frazier's, which inverts no matrix either."""
    jnp = jax.numpy

    def step(later: Any, filtered: Any) -> Any:
        (score, information), (mean, cov, updates) = later, filtered
        smoothed = mean + cov @ score, cov - cov @ information @ cov
        for row, (gain, gap, precision) in zip(model.look[::-1], updates[::-1], strict=True):
            kept = jnp.eye(model.states) - jnp.outer(gain, row)
            score = row * precision * gap + score @ kept
            information = np.outer(row, row) * precision + kept.T @ information @ kept
        return (score @ model.move, model.move.T @ information @ model.move), smoothed

    nothing = jnp.zeros(model.states), jnp.zeros(model.move.shape)
    return jax.lax.scan(step, nothing, jax_filter(model, jax, series, variances)[1], reverse=True)[1]


def job(subject: str, model: Model, steps: int, deviations: list[float]) -> Job:
    slopes, smoother = (
        jitted(functools.partial(f, model)) for f in (jax_likelihood_and_gradient, jax_smoother)
    )

    def with_jax(series: np.ndarray) -> Any:
        (series,) = on_jax(series)
        return model.answer(*smoother(series, model.fit(steps, functools.partial(slopes, series))))

    programs = {"numkern": with_numkern, "statsmodels": with_statsmodels}
    return Job(
        f"{len(deviations)} variances of {subject}, fitted by L-BFGS to {steps:,} steps with gaps, "
        f"and then its {model.states} smoothed states.",
        functools.partial(model.simulate, steps, deviations),
        {name: functools.partial(program, model) for name, program in programs.items()} | {"jax": with_jax},
        tolerance=1e-3,
    )


def _seasonal(period: int) -> Model:
    """The state is a level, its slope, and the season's latest effects, of which a whole period cancels."""
    move = np.eye(period + 1, k=-1)
    move[:3], move[:2, :2], move[2, 2:] = 0, [[1, 1], [0, 1]], -1
    return Model(move, np.eye(1, period + 1) + np.eye(1, period + 1, 2), noisy=3)


# The state is a position in a plane and a velocity, and only the position is measured.
_TRACK = Model(np.eye(4) + np.eye(4, k=2), np.eye(2, 4), noisy=4)
TRACKING = job("a body that moves in a plane", _TRACK, 2000, [1.5, 1, 0.5, 0.7, 0.2, 0.1])
SEASONAL = job("a trend with a monthly season", _seasonal(12), 1000, [1, 0.5, 0.1, 0.3])
