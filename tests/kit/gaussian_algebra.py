"""The textbook formulas for conditioning and updating a Gaussian, in many digits."""

import mpmath
import numpy as np

from . import gaussians
from .gaussians import pair, random_parameters, sides


def described(gaussian):
    return gaussian.mean, gaussian.covariance_matrix


def exactly(array):
    return np.frompyfunc(mpmath.mpf, 1, 1)(np.asarray(array, float))


def moments(given):
    return exactly(given["loc"]), np.array(gaussians.exact_covariance(given).tolist())


def inverse(matrix):
    return np.array((mpmath.matrix(matrix.tolist()) ** -1).tolist())


@gaussians.precisely
def exact_conditional(indices, value, **given):
    mean, covariance = moments(given)
    free = np.delete(np.arange(len(mean)), indices)
    gain = covariance[free][:, indices] @ inverse(covariance[indices][:, indices])
    shrunk = covariance[free][:, free] - gain @ covariance[indices][:, free]
    return mean[free] + gain @ (exactly(value) - mean[indices]), shrunk


@gaussians.precisely
def exact_transformed(matrix, **both):
    (mean, covariance), (offset, noise), matrix = *map(moments, sides(both)), exactly(matrix)
    return matrix @ mean + offset, matrix @ covariance @ matrix.T + noise


@gaussians.precisely
def exact_observed(matrix, value, **both):
    (mean, covariance), (expected, spread) = moments(sides(both)[0]), exact_transformed(matrix, **both)
    surprise, cross = exactly(value) - expected, covariance @ exactly(matrix).T
    gain, log_volume = cross @ inverse(spread), mpmath.log(mpmath.det(mpmath.matrix(2 * mpmath.pi * spread)))
    evidence = -(surprise @ inverse(spread) @ surprise + log_volume) / 2
    return mean + gain @ surprise, covariance - gain @ cross.T, evidence


def assert_agree(got, wanted, eps=64):
    for each, want in zip(got, wanted, strict=True):
        want = np.asarray(want).astype(float)
        assert each.shape == want.shape
        assert abs(each - want).max(initial=0) <= eps * np.finfo(each.dtype).eps * abs(want).max(initial=0)


def linear_problem(rng, form="scale_tril", error_form="covariance_matrix", d=5, m=3, dtype=float):
    both = pair(
        random_parameters(rng, form, d, dtype=dtype), random_parameters(rng, error_form, m, dtype=dtype)
    )
    return rng.standard_normal((m, d)).astype(dtype), rng.standard_normal(m).astype(dtype), both
