"""A Gaussian process for the carbon dioxide at Mauna Loa: fit it, and then `condition` on the data.

The data ship with statsmodels: weekly measurements from 1958 to 2001, by C. D. Keeling and T. P. Whorf of the
Scripps Institution of Oceanography. The last years are held back from the fit.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.datasets import co2

import numkern as nk

HELD_BACK_FROM = 1994
MIDDLE, SPAN = 1980, 20  # the origin and the unit of time for the trend
PICTURE = Path("output/gaussian_process.png")


class Hyperparameters(NamedTuple):
    """The defaults are the first guess."""

    trend_ppm: float = 10
    season_ppm: float = 2
    season_years: float = 100  # for the shape of the cycle to change
    smoothness: float = 1
    wobble_ppm: float = 0.5
    wobble_years: float = 1
    wobble_decay: float = 1  # the power of time by which their correlation fades
    noise_ppm: float = 0.2


def covariance(logs: np.ndarray, years: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """A quadratic trend, a yearly cycle, wobbles and noise, and the derivatives by each of `logs`."""
    h, gaps = Hyperparameters(*np.exp(logs)), years[:, None] - years
    slow, short = (gaps / h.season_years) ** 2, (gaps / h.wobble_years) ** 2
    phase, base = (2 * np.sin(np.pi * gaps) / h.smoothness) ** 2, 1 + short / (2 * h.wobble_decay)
    trend = (h.trend_ppm * (1 + np.outer(years - MIDDLE, years - MIDDLE) / SPAN**2)) ** 2
    seasons = h.season_ppm**2 * np.exp(-(slow + phase) / 2)
    wobble, noise = h.wobble_ppm**2 * base**-h.wobble_decay, h.noise_ppm**2 * np.eye(len(years))
    by_decay = wobble * (short / (2 * base) - h.wobble_decay * np.log(base))
    slopes = [2 * trend, 2 * seasons, seasons * slow, seasons * phase]
    slopes += [2 * wobble, wobble * short / base, by_decay, 2 * noise]
    return trend + seasons + wobble + noise, slopes


def loss(logs: np.ndarray, years: np.ndarray, ppm: np.ndarray) -> tuple[float, np.ndarray]:
    """The negative log marginal likelihood, and its gradient by the chain rule."""
    matrix, slopes = covariance(logs, years)
    prior = nk.MultivariateNormal(np.zeros(len(years)), matrix)
    linear = nk.linearize(prior.log_prob, ppm, wrt="covariance_matrix")
    by_matrix = linear.vjp()
    return -linear.value, -np.array([np.vdot(by_matrix, slope) for slope in slopes])


def in_scikit_learn(h: Hyperparameters) -> GaussianProcessRegressor:
    kernel = (h.trend_ppm / SPAN**2) ** 2 * kernels.DotProduct(SPAN) ** 2
    kernel += h.season_ppm**2 * kernels.RBF(h.season_years) * kernels.ExpSineSquared(h.smoothness, 1.0)
    kernel += h.wobble_ppm**2 * kernels.RationalQuadratic(h.wobble_years, h.wobble_decay)
    return GaussianProcessRegressor(kernel + kernels.WhiteKernel(h.noise_ppm**2), alpha=0, optimizer=None)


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
    level, start = ppm[seen].mean(), np.log(Hyperparameters())
    bounds = scipy.optimize.Bounds(start - 5, start + 5)
    best = scipy.optimize.minimize(
        loss, start, (years[seen], ppm[seen] - level), "L-BFGS-B", True, bounds=bounds
    )
    fitted = Hyperparameters(*np.exp(best.x))
    for name, value in fitted._asdict().items():
        print(f"  {name:14}{value:8.2f}")

    future = np.arange(HELD_BACK_FROM * 12, 2010 * 12) / 12
    every_year = np.concatenate([years[seen], future])
    joint = nk.MultivariateNormal(np.full(len(every_year), level), covariance(best.x, every_year)[0])
    forecast = joint.condition(seen, ppm[seen])
    held_back = forecast.marginal(np.arange(len(ppm) - len(seen)))
    error = np.sqrt(np.mean((held_back.mean - ppm[len(seen) :]) ** 2))
    print(f"the forecast is off by {error:.2f} ppm (root mean square) over the years held back")
    plot(years, ppm, future, forecast.mean, forecast.stddev)
    print(f"saved {PICTURE}")

    peer = in_scikit_learn(fitted).fit(years[seen, None] - MIDDLE, ppm[seen] - level)
    peer_mean, peer_stddev = peer.predict(future[:, None] - MIDDLE, return_std=True)
    print(
        f"log marginal likelihood {-best.fun:.6f}, and {peer.log_marginal_likelihood():.6f} in scikit-learn"
    )
    difference = max(abs(forecast.mean - level - peer_mean).max(), abs(forecast.stddev - peer_stddev).max())
    print(f"the two forecasts and their standard deviations differ by at most {difference:.1e} ppm")
    if not (difference < 1e-5 and abs(best.fun + peer.log_marginal_likelihood()) < 1e-5):
        sys.exit("numkern and scikit-learn disagree")


if __name__ == "__main__":
    main()
