"""Random Gaussians in each form, and references that share nothing with the kernels."""

import functools

import mpmath
import numpy as np

import numkern as nk

FORMS = "covariance_matrix", "precision_matrix", "scale_tril", "low_rank", "diagonal"
MATRIX_PROPERTIES = "covariance_matrix", "precision_matrix", "scale_tril"


def random_parameters(rng, form, d, batch=(), loc_batch=None, dtype=float, rank=3):
    """The constructor's keyword arguments."""
    given = {"loc": rng.standard_normal((*(batch if loc_batch is None else loc_batch), d))}
    if form == "low_rank":
        given["cov_factor"] = rng.standard_normal((*batch, d, rank))
        given["cov_diag"] = rng.uniform(0.5, 2, (*batch, d))
    elif form == "diagonal":
        given["cov_diag"] = rng.uniform(0.5, 2, (*batch, d))
    else:
        a = rng.standard_normal((*batch, d, d))
        matrix = a @ a.mT / max(d, 1) + np.eye(d)
        given[form] = np.linalg.cholesky(matrix) if form == "scale_tril" else (matrix + matrix.mT) / 2
    return {name: array.astype(dtype) for name, array in given.items()}


def rescaled(given, power):
    """The same arguments, exactly, with every length multiplied by `2**power`."""
    degrees = {"covariance_matrix": 2, "cov_diag": 2, "precision_matrix": -2}
    return {name: np.ldexp(x, power * degrees.get(name.split(".")[-1], 1)) for name, x in given.items()}


def class_for(given, module=nk):
    if "cov_diag" not in given:
        return module.MultivariateNormal
    return module.LowRankMultivariateNormal if "cov_factor" in given else module.DiagonalNormal


def build(prefix="", **given):
    own = {name.removeprefix(prefix): array for name, array in given.items() if name.startswith(prefix)}
    return class_for(own)(**own)


def pair(p, q):
    """Two sets of arguments, under the names that `wrt` has for them."""
    return {f"{side}.{name}": array for side, given in (("p", p), ("q", q)) for name, array in given.items()}


def sides(both):
    return [{name[2:]: x for name, x in both.items() if name.startswith(side)} for side in "pq"]


def allowed(name, direction):
    """A direction that keeps a parameter valid. A gradient must be one too."""
    if name.endswith("_matrix"):
        return (direction + direction.mT) / 2
    return np.tril(direction) if name.endswith("tril") else direction


def divergence(**both):
    return nk.kl_divergence(build("p.", **both), build("q.", **both))


def covariance(given):
    wide = {name: np.asarray(array, float) for name, array in given.items()}
    if "cov_diag" in wide:
        diagonal = wide["cov_diag"]
        factor = wide.get("cov_factor", 0 * diagonal[..., None])
        return factor @ factor.mT + diagonal[..., None] * np.eye(diagonal.shape[-1])
    if "scale_tril" in wide:
        return wide["scale_tril"] @ wide["scale_tril"].mT
    return (
        wide["covariance_matrix"] if "covariance_matrix" in wide else np.linalg.inv(wide["precision_matrix"])
    )


def log_prob(given, x):
    """In float64, by LU factors."""
    matrix, gap = covariance(given), np.asarray(x, float) - np.asarray(given["loc"], float)
    distance = np.einsum("...i,...ij,...j->...", gap, np.linalg.inv(matrix), gap)
    return -(distance + np.linalg.slogdet(2 * np.pi * matrix)[1]) / 2


def kl(p, q):
    first, second = covariance(p), covariance(q)
    ratio = np.linalg.solve(second, first)
    terms = np.trace(ratio, axis1=-2, axis2=-1) - ratio.shape[-1] - np.linalg.slogdet(ratio)[1]
    return terms / 2 + log_prob(q, q["loc"]) - log_prob(q, p["loc"])


# One Gaussian at a time, in as many digits as any float64 input can need.

precisely = mpmath.workdps(700)


def _exact(array):
    return array if isinstance(array, mpmath.matrix) else mpmath.matrix(np.asarray(array, float).tolist())


def exact_covariance(given):
    given = {name: _exact(array) for name, array in given.items()}
    if "cov_factor" in given:
        return given["cov_factor"] * given["cov_factor"].T + mpmath.diag(given["cov_diag"])
    if "cov_diag" in given:
        return mpmath.diag(given["cov_diag"])
    if "scale_tril" in given:
        return given["scale_tril"] * given["scale_tril"].T
    return given["covariance_matrix"] if "covariance_matrix" in given else given["precision_matrix"] ** -1


def exact_log_prob(x, **given):
    matrix, gap = exact_covariance(given), _exact(x) - _exact(given["loc"])
    return -((gap.T * matrix**-1 * gap)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * matrix))) / 2


def exact_kl(**both):
    p, q = sides(both)
    ratio = exact_covariance(q) ** -1 * exact_covariance(p)
    terms = sum(ratio[k, k] - 1 for k in range(ratio.rows)) - mpmath.log(mpmath.det(ratio))
    return terms / 2 + exact_log_prob(q["loc"], **q) - exact_log_prob(p["loc"], **q)


def exact_gradient(f, given, name):
    """By differences, with a step far below any float64."""
    step, gradient = mpmath.mpf(10) ** -340, np.empty(given[name].shape)
    at = functools.partial(f, **given)
    base = at()
    for index in np.ndindex(gradient.shape):
        moved = _exact(given[name])
        moved[index if len(index) > 1 else index[0]] += step
        gradient[index] = (at(**{name: moved}) - base) / step
    return gradient


def correlation_condition(given):
    matrix = exact_covariance(given)
    scales = mpmath.diag([matrix[k, k] ** -0.5 for k in range(matrix.rows)])
    eigenvalues = mpmath.eigsy(scales * matrix * scales, eigvals_only=True)
    return float(max(eigenvalues) / min(eigenvalues))
