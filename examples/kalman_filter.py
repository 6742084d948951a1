"""A structural model of the carbon dioxide at Mauna Loa: fit it by its gradient, smooth it, and forecast.

The data ship with statsmodels: weekly measurements from 1958 to 2001, by C. D. Keeling and T. P. Whorf of the
Scripps Institution of Oceanography. Some weeks are missing. A measurement is a smooth trend, plus a yearly
cycle that changes slowly, plus weather that lingers for some weeks, plus an error.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import statsmodels.api as sm
from matplotlib.figure import Figure

import numkern as nk

YEAR, HARMONICS, YEARS_AHEAD = 365.25 / 7, 3, 8
# The state is the level, its slope, a pair that rotates for each harmonic, and the weather.
STATES = 2 * HARMONICS + 3
VAGUE = 1e6  # the variance of each at the start
# A first guess, with the parameters in statsmodels' order.
GUESS = {
    "variance of the error": 0.1,
    "variance of the slope's step": 1e-6,
    "variance of the cycle's step": 1e-4,
    "variance of the weather's step": 0.01,
    "share of weather that lingers": 0.8,
}
FITTED = "observation_cov", "transition_cov", "transition"
PICTURE = Path("output/kalman_filter.png")


def fitted_parts(parameters: np.ndarray) -> tuple[np.ndarray, ...]:
    """What the parameters put into the arrays `FITTED`. It is linear, so it also gives their tangents."""
    error, slope, cycle, weather, lingering = parameters
    noise = np.diag([0, slope, *[cycle] * 2 * HARMONICS, weather])
    return np.asarray(error), noise, np.diag([*[0] * (STATES - 1), lingering])


TANGENTS = tuple(map(np.stack, zip(*map(fitted_parts, np.eye(len(GUESS))), strict=True)))


def model(parameters: np.ndarray) -> dict[str, Any]:
    error, noise, lingering = fitted_parts(parameters)
    angles = 2 * np.pi / YEAR * np.arange(1, HARMONICS + 1)
    turns = ([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] for angle in angles)
    return {
        "transition": scipy.linalg.block_diag([[1, 1], [0, 1]], *turns, 0) + lingering,
        "transition_cov": noise,
        "observation": [*[1, 0] * (HARMONICS + 1), 1],
        "observation_cov": error,
        "initial_mean": np.zeros(STATES),
        "initial_cov": VAGUE * np.eye(STATES),
    }


def loss(logs: np.ndarray, ppm: np.ndarray, counted: np.ndarray) -> tuple[float, np.ndarray]:
    """The negative log-likelihood of the `counted` weeks, and its gradient by the chain rule."""
    linear = nk.linearize(nk.kalman_log_prob, ppm, **model(np.exp(logs)), wrt=FITTED)
    pairs = zip(TANGENTS, linear.vjp(counted), strict=True)
    gradient = sum(np.tensordot(tangents, by_array, np.ndim(by_array)) for tangents, by_array in pairs)
    return -linear.value @ counted, -np.exp(logs) * gradient


def plot(
    years: np.ndarray, ppm: np.ndarray, arrays: dict[str, Any], mean: np.ndarray, cov: np.ndarray
) -> None:
    figure, row, ahead = Figure((8, 6), layout="constrained"), arrays["observation"], slice(len(ppm), None)
    upper, lower = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    forecast, spread = mean[ahead] @ row, 2 * np.sqrt(cov[ahead] @ row @ row + arrays["observation_cov"])
    upper.plot(years[: len(ppm)], ppm, ".", color="black", markersize=1, label="weekly measurement")
    upper.plot(years, mean[:, 0], color="tab:red", linewidth=1, label="smoothed trend")
    upper.plot(years[ahead], forecast, linewidth=1, label="forecast")
    upper.fill_between(years[ahead], forecast - spread, forecast + spread, alpha=0.3, label="two deviations")
    upper.set(ylabel="carbon dioxide at Mauna Loa, ppm")
    upper.legend()
    growth, spread = YEAR * mean[:, 1], 2 * YEAR * np.sqrt(cov[:, 1, 1])
    lower.plot(years, growth, color="tab:red", linewidth=1)
    lower.fill_between(years, growth - spread, growth + spread, color="tab:red", alpha=0.2)
    lower.set(xlabel="year", ylabel="growth, ppm a year")
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=130)


def in_statsmodels(ppm: np.ndarray, parameters: np.ndarray, burn_in: int) -> Any:
    cycle = [{"period": YEAR, "harmonics": HARMONICS}]
    peer = sm.tsa.UnobservedComponents(ppm, "smooth trend", freq_seasonal=cycle, autoregressive=1)
    peer.ssm.initialize_known(np.zeros(STATES), VAGUE * np.eye(STATES))
    peer.ssm.loglikelihood_burn, peer.ssm.tolerance = burn_in, 0  # it never takes the filter to have settled
    return peer.smooth(parameters, cov_type="opg")


def main() -> None:
    print("A structural model of the carbon dioxide at Mauna Loa (the first run also compiles)", flush=True)
    weekly = sm.datasets.co2.load_pandas().data["co2"]
    ppm, burn_in = weekly.to_numpy(), round(YEAR)  # the first year only says where the state starts
    counted = np.arange(len(ppm)) >= burn_in
    print(f"{len(ppm)} weeks, of which {np.isnan(ppm).sum()} are missing")
    start, bounds = np.log(list(GUESS.values())), scipy.optimize.Bounds(-30, 0)
    best = scipy.optimize.minimize(loss, start, (ppm, counted), "L-BFGS-B", True, bounds=bounds)
    parameters = np.exp(best.x)
    arrays = model(parameters)

    # The outer products of the weeks' scores estimate the information.
    scores = nk.linearize(nk.kalman_log_prob, ppm, **arrays, wrt=FITTED).jvp(TANGENTS, stacked=True)[
        :, counted
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(scores @ scores.T)))
    for name, value, error in zip(GUESS, parameters, errors, strict=True):
        print(f"  {name:32}{value:10.3g} +- {error:.2g}")

    extended = np.append(ppm, np.full(round(YEARS_AHEAD * YEAR), np.nan))
    mean, cov = nk.kalman_smooth(extended, **arrays)
    years = weekly.index[0].year + (weekly.index[0].dayofyear / 7 + np.arange(len(extended))) / YEAR
    plot(years, ppm, arrays, mean, cov)
    print(f"saved {PICTURE}")

    peer = in_statsmodels(extended, parameters, burn_in)
    print(f"log-likelihood {-best.fun:.5f}, and {peer.llf:.5f} in statsmodels")
    # statsmodels subtracts covariances, so soon after a vague start it has fewer digits.
    trend_gap = abs(mean[burn_in:, 0] - peer.smoothed_state[0, burn_in:]).max()
    error_gap = abs(errors / peer.bse - 1).max()
    print(f"the trends differ by {trend_gap:.0e} ppm, and the standard errors by a share of {error_gap:.0e}")
    least, theirs = cov[:, 0, 0].min(), peer.smoothed_state_cov[0, 0].min()
    print(f"the trend's least smoothed variance is {least:.3g}, and {theirs:.3g} in statsmodels")
    if not (best.success and abs(best.fun + peer.llf) < 1e-3 and trend_gap < 1e-4 and error_gap < 1e-3):
        sys.exit("numkern and statsmodels disagree")


if __name__ == "__main__":
    main()
