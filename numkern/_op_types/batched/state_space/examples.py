"""Typical calls of the Kalman ops, for a `y` of any shape."""

from __future__ import annotations

import numpy as np

from ...._dispatch.plans.task import Shape
from ...examples import Build, Example

_STATES = 5


def _series(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """With gaps, which are whole or in part."""
    return np.where(rng.random(shape) < 0.1, np.nan, rng.standard_normal(shape))


def _covariance(rng: np.random.Generator, size: int) -> np.ndarray:
    points = rng.standard_normal((size, 4 * size))
    return np.asarray(points @ points.T / (4 * size))


_ARRAYS: dict[str, Build] = {
    "y": _series,
    "transition": lambda rng, shape: 0.9 * np.linalg.qr(rng.standard_normal((_STATES, _STATES)))[0],
    "transition_cov": lambda rng, shape: _covariance(rng, _STATES),
    "observation": lambda rng, shape: rng.standard_normal((shape[-1], _STATES)),
    "observation_cov": lambda rng, shape: _covariance(rng, shape[-1]),
    "initial_mean": lambda rng, shape: rng.standard_normal(_STATES),
    "initial_cov": lambda rng, shape: _covariance(rng, _STATES),
}

# A batch that fills the lanes, and one series.
FIXED = Example(_ARRAYS, shapes=((20, 9, 2), (30, 2)), timed_core=(64, 8))

# A regression whose coefficients drift.
VARYING = Example(
    _ARRAYS | {"observation": lambda rng, shape: rng.standard_normal((*shape[-2:], _STATES))},
    {"time_varying": "observation"},
    "time_varying",
    shapes=((30, 1),),
    warm_only=True,
    timed_core=(64, 8),
)
