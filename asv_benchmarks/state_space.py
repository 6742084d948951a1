"""The Kalman likelihood with its derivatives, the filter and the smoother."""

from __future__ import annotations

import numpy as np

import numkern as nk

from .common import OURS, _place, ready
from .skipping import skips_what_is_missing

# The numbers of series, steps, states and measurements.
_SIZES = {
    "one state": (1, 20_000, 1, 1),
    "4 states": (1, 5000, 4, 2),
    "13 states": (1, 1000, 13, 1),
    "weekly season": (1, 1000, 53, 1),
    "100 measurements": (1, 500, 4, 100),
    "many series": (10_000, 20, 4, 1),
}


def _model(case: str) -> tuple[np.ndarray, ...]:
    """A tenth of the measurements are missing."""
    (series, steps, d, m), rng = _SIZES[case], np.random.default_rng(0)
    y = np.where(rng.random((series, steps, m)) < 0.1, np.nan, rng.standard_normal((series, steps, m)))
    transition = 0.9 * np.linalg.qr(rng.standard_normal((d, d)))[0]
    noise, observation = np.eye(d) + 0.5, rng.standard_normal((m, d))
    if case == "weekly season":
        transition, noise = np.eye(d, k=-1), np.diag(np.arange(d) < 3).astype(float)
        transition[:3], transition[:2, :2], transition[2, 2:] = 0, [[1, 1], [0, 1]], -1
        observation = np.eye(1, d) + np.eye(1, d, 2)
    return y, transition, noise, observation, np.eye(m), np.zeros(d), np.eye(d)


class Kalman:
    param_names = ("case", "result", "library")
    params = list(_SIZES), ["value", "vjp for the noise", "vjp for all", "jvp", "filter", "smooth"], OURS

    @skips_what_is_missing
    def setup(self, case: str, result: str, library: str) -> None:
        if not hasattr(nk, "kalman_log_prob"):
            raise NotImplementedError  # asv's way to skip
        model = [_place(library).put(array) for array in _model(case)]

        def by(*names: str) -> nk.Linearization:
            return nk.linearize(nk.kalman_log_prob, *model, wrt=names)

        calls = {
            "value": lambda: nk.kalman_log_prob(*model),
            "vjp for the noise": lambda: by("transition_cov").vjp(),
            "vjp for all": lambda: by("transition", "transition_cov", "observation", "observation_cov").vjp(),
            "jvp": lambda: by("transition").jvp((model[1],)),
            "filter": lambda: nk.kalman_filter(*model),
            "smooth": lambda: nk.kalman_smooth(*model),
        }
        self.call = ready(library, calls[result])

    def time_call(self, *parameters: str) -> None:
        self.call()
