"""A Gaussian process for the carbon dioxide at Mauna Loa: fit it, and then `condition` on the data.

The data ship with statsmodels: weekly measurements from 1958 to 2001, by C. D. Keeling and T. P. Whorf of the
Scripps Institution of Oceanography. The last years are held back, to see how good the forecast is.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.datasets import co2

import numkern as nk

HELD_BACK_FROM = 1994
PICTURE = Path("output/gaussian_process.png")
GUESS = {
    "trend, ppm": 50.0,
    "trend, years": 50.0,
    "seasons, ppm": 2.0,
    "seasons, years to change": 100.0,
    "seasons, smoothness": 1.0,
    "wobble, ppm": 0.5,
    "wobble, years": 1.0,
    "noise, ppm": 0.2,
}


def covariance(logs: np.ndarray, years: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """A trend, a yearly cycle, wobbles and noise. Also its derivative by the log of each hyperparameter."""
    trend_size, trend_time, season_size, season_time, smoothness, wobble_size, wobble_time, noise_size = (
        np.exp(logs)
    )
    gaps = years[:, None] - years
    long, slow, short = ((gaps / time) ** 2 for time in (trend_time, season_time, wobble_time))
    phase = (2 * np.sin(np.pi * gaps) / smoothness) ** 2
    trend, seasons = trend_size**2 * np.exp(-long / 2), season_size**2 * np.exp(-(slow + phase) / 2)
    wobble, noise = wobble_size**2 * np.exp(-short / 2), noise_size**2 * np.eye(len(years))
    slopes = [
        2 * trend,
        trend * long,
        2 * seasons,
        seasons * slow,
        seasons * phase,
        2 * wobble,
        wobble * short,
    ]
    return trend + seasons + wobble + noise, [*slopes, 2 * noise]


def loss(logs: np.ndarray, years: np.ndarray, ppm: np.ndarray) -> tuple[float, np.ndarray]:
    """The negative log marginal likelihood, and its gradient by the chain rule."""
    matrix, slopes = covariance(logs, years)
    prior = nk.MultivariateNormal(np.zeros(len(years)), matrix)
    linear = nk.linearize(prior.log_prob, ppm, wrt="covariance_matrix")
    by_matrix = linear.vjp()
    return -linear.value, -np.array([np.vdot(by_matrix, slope) for slope in slopes])


def in_scikit_learn(logs: np.ndarray) -> GaussianProcessRegressor:
    trend_size, trend_time, season_size, season_time, smoothness, wobble_size, wobble_time, noise_size = (
        np.exp(logs)
    )
    kernel = trend_size**2 * kernels.RBF(trend_time) + wobble_size**2 * kernels.RBF(wobble_time)
    kernel += season_size**2 * kernels.RBF(season_time) * kernels.ExpSineSquared(smoothness, 1.0)
    return GaussianProcessRegressor(kernel + kernels.WhiteKernel(noise_size**2), alpha=0, optimizer=None)


def plot(
    years: np.ndarray, ppm: np.ndarray, future: np.ndarray, mean: np.ndarray, stddev: np.ndarray
) -> None:
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(years, ppm, ".", color="black", markersize=2, label="monthly mean")
    axes.plot(future, mean, linewidth=1, label=f"forecast from {HELD_BACK_FROM}")
    axes.fill_between(
        future, mean - 2 * stddev, mean + 2 * stddev, alpha=0.3, label="two standard deviations"
    )
    axes.set(xlabel="year", ylabel="carbon dioxide at Mauna Loa, ppm")
    axes.legend()
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=130)


def main() -> None:
    print("A Gaussian process for the carbon dioxide at Mauna Loa (the first run also compiles)", flush=True)
    monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    years, ppm = (monthly.index.year + (monthly.index.month - 1) / 12).to_numpy(), monthly.to_numpy()
    seen = np.flatnonzero(years < HELD_BACK_FROM)
    level, start = ppm[seen].mean(), np.log(list(GUESS.values()))
    bounds = scipy.optimize.Bounds(start - 3, start + 3)
    best = scipy.optimize.minimize(
        loss, start, (years[seen], ppm[seen] - level), "L-BFGS-B", True, bounds=bounds
    )
    for name, value in zip(GUESS, np.exp(best.x), strict=True):
        print(f"  {name:26}{value:8.2f}")

    future = np.arange(HELD_BACK_FROM * 12, 2010 * 12) / 12
    every_year = np.concatenate([years[seen], future])
    joint = nk.MultivariateNormal(np.full(len(every_year), level), covariance(best.x, every_year)[0])
    forecast = joint.condition(seen, ppm[seen])
    held_back = forecast.marginal(np.arange(len(ppm) - len(seen)))
    error = np.sqrt(np.mean((held_back.mean - ppm[len(seen) :]) ** 2))
    print(f"the forecast is off by {error:.2f} ppm (root mean square) over the years held back")
    plot(years, ppm, future, forecast.mean, forecast.stddev)
    print(f"saved {PICTURE}")

    peer = in_scikit_learn(best.x).fit(years[seen, None], ppm[seen] - level)
    peer_mean, peer_stddev = peer.predict(future[:, None], return_std=True)
    print(
        f"log marginal likelihood {-best.fun:.6f}, and {peer.log_marginal_likelihood():.6f} in scikit-learn"
    )
    difference = max(abs(forecast.mean - level - peer_mean).max(), abs(forecast.stddev - peer_stddev).max())
    print(f"the two forecasts and their standard deviations differ by at most {difference:.1e} ppm")
    if not (difference < 1e-5 and abs(best.fun + peer.log_marginal_likelihood()) < 1e-5):
        sys.exit("numkern and scikit-learn disagree")


if __name__ == "__main__":
    main()
