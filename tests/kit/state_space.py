"""State-space models for tests, and the textbook's filter and smoother on them in 100 digits.

A model is a dict of the ops' arrays for one series, with all their axes.
"""

import mpmath
import numpy as np

DIGITS = 100
OWN_AXES = {
    "y": 2,
    "transition": 2,
    "transition_cov": 2,
    "observation": 2,
    "observation_cov": 2,
    "initial_mean": 1,
    "initial_cov": 2,
    "transition_offset": 1,
    "observation_offset": 1,
}
MAY_VARY = tuple(name for name in OWN_AXES if name.startswith(("transition", "observation")))


def covariance(rng, size, rank=None, batch=()):
    root = rng.standard_normal((*batch, size, 2 * size if rank is None else rank))
    return root @ root.swapaxes(-1, -2) / size


def random_model(rng, steps, d, m, varying=()):
    """A third of the measurements are missing, and so is all of the third step."""
    y = np.where(rng.random((steps, m)) < 1 / 3, np.nan, rng.standard_normal((steps, m)))
    y[2:3] = np.nan

    def time(name):
        return (steps - name.startswith("transition"),) * (name in varying)

    return {
        "y": y,
        "transition": rng.standard_normal((*time("transition"), d, d)) / np.sqrt(d),
        "transition_cov": covariance(rng, d, batch=time("transition_cov")),
        "observation": rng.standard_normal((*time("observation"), m, d)),
        "observation_cov": covariance(rng, m, batch=time("observation_cov")),
        "initial_mean": rng.standard_normal(d),
        "initial_cov": covariance(rng, d),
        "transition_offset": rng.standard_normal((*time("transition_offset"), d)),
        "observation_offset": rng.standard_normal((*time("observation_offset"), m)),
    }


def structural_model(rng, steps, period):
    """A level, a slope and a fixed season."""
    d = period + 1
    transition = np.eye(d, k=-1)
    transition[:3], transition[:2, :2], transition[2, 2:] = 0, [[1, 1], [0, 1]], -1
    return random_model(rng, steps, d, 1) | {
        "transition": transition,
        "transition_cov": np.diag([0.5, 0.1] + [0] * (d - 2)),
        "observation": np.eye(d)[:1] + np.eye(d)[2],
    }


def arma_model(rng, steps):
    """ARMA(2, 2), whose noise has rank 1 and which is measured without error."""
    loading = np.array([1, 0.5, -0.25])
    return random_model(rng, steps, 3, 1) | {
        "transition": np.array([[0.6, 1, 0], [-0.3, 0, 1], [0, 0, 0]]),
        "transition_cov": np.outer(loading, loading),
        "observation": np.eye(1, 3),
        "observation_cov": np.zeros((1, 1)),
    }


def _precise(model):
    return {name: np.vectorize(mpmath.mpf, "O")(np.nan_to_num(x).astype(float)) for name, x in model.items()}


def _forward(model, seen):
    """Each step's log-density, and what the smoother needs of it."""

    def at(name, t):
        return model[name][t] if model[name].ndim > OWN_AXES[name] else model[name]

    mean, cov, steps = model["initial_mean"], model["initial_cov"], []
    for t, mask in enumerate(seen):
        if t:
            move = at("transition", t - 1)
            mean, cov = (
                move @ mean + at("transition_offset", t - 1),
                move @ cov @ move.T + at("transition_cov", t - 1),
            )
        step = {"move": move if t else None, "log_prob": 0, "score": 0 * mean, "information": 0 * cov}
        step["predicted_cov"] = cov
        if mask.any():
            rows = at("observation", t)[mask]
            gap = (model["y"][t] - at("observation_offset", t))[mask] - rows @ mean
            spread = mpmath.matrix(
                (rows @ cov @ rows.T + at("observation_cov", t)[np.ix_(mask, mask)]).tolist()
            )
            inverse = np.array((spread**-1).tolist())
            step["log_prob"] = -(gap @ inverse @ gap + mpmath.log(mpmath.det(2 * mpmath.pi * spread))) / 2
            step["score"], step["information"] = rows.T @ inverse @ gap, rows.T @ inverse @ rows
            mean, cov = mean + cov @ step["score"], cov - cov @ step["information"] @ cov
        steps.append(step | {"mean": mean, "cov": cov})
    return steps


@mpmath.workdps(DIGITS)
def exact_results(model):
    """The log-densities, the filter's means and covariances, and those of Bryson and Frazier's smoother."""
    steps = _forward(_precise(model), ~np.isnan(model["y"]))
    score, information, smoothed = 0 * steps[0]["mean"], 0 * steps[0]["cov"], []
    for step in steps[::-1]:
        mean, cov = step["mean"], step["cov"]
        smoothed.insert(0, (mean + cov @ score, cov - cov @ information @ cov))
        if (move := step["move"]) is not None:
            kept = np.eye(len(mean)) - step["predicted_cov"] @ step["information"]
            score = move.T @ (step["score"] + kept.T @ score)
            information = move.T @ (step["information"] + kept.T @ information @ kept) @ move
    filtered = ([step[key] for step in steps] for key in ("log_prob", "mean", "cov"))
    return tuple(np.array(each, float) for each in (*filtered, *zip(*smoothed, strict=True)))


@mpmath.workdps(DIGITS)
def exact_slopes(model, name, direction):
    """Of each step's log-density, as one array moves. A covariance moves symmetrically."""
    point, step, seen = _precise(model), mpmath.mpf(10) ** (-DIGITS // 3), ~np.isnan(model["y"])
    if name.endswith("cov"):
        direction = (direction + direction.swapaxes(-1, -2)) / 2
    before, after = (
        np.array(
            [each["log_prob"] for each in _forward(point | {name: point[name] + direction * side}, seen)]
        )
        for side in (-step, step)
    )
    return np.array((after - before) / (2 * step), float)
