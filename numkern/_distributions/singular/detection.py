"""Whether a matrix is positive definite only by luck of rounding.

That is judged by the smallest eigenvalue of its correlation matrix. The factorisation raises a cheap doubt,
with a wide margin, and only doubtful matrices get a closer look.
"""

from __future__ import annotations

import functools

import numpy as np

from ..._dispatch.arrays.dtypes import epsilon, precision_for
from ..._dispatch.devices import CPU, Device
from ..._ir.typing import Array
from ..factors import cholesky
from ..factors.batches import diagonal, row_sums

MARGIN = 30  # an estimate within this factor of the least eigenvalue allowed raises the doubt
_LOST_EPS = 26  # rank-deficient sample covariances were measured at up to 22, and 30 is promised to pass
_ITERATIONS = 6


@functools.cache
def least_eigenvalue(stored: np.dtype, precision: np.dtype) -> float:
    """Half precision is rounded only once, from sums that were taken in more."""
    return max(_LOST_EPS * max(epsilon(precision_for(stored)), epsilon(precision)), epsilon(stored))


def _precise_product(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """In about 18 bits more than float64 has, for entries of at most 2. Many machines have no long double.

    The leading parts are multiples of one power of two, so their products and sums are exact.
    """
    grid, vectors = 2.0**18, vectors[..., None, :]
    leading_matrices, leading_vectors = (np.rint(each * grid) / grid for each in (matrices, vectors))
    rest = row_sums(matrices - leading_matrices, leading_vectors) + row_sums(
        matrices, vectors - leading_vectors
    )
    return np.asarray(row_sums(leading_matrices, leading_vectors) + rest)


def _smallest_eigenvalues(matrices: np.ndarray, tril: np.ndarray) -> np.ndarray:
    """Of the correlation matrices, by inverse iteration. No estimate is too low."""
    scales = np.sqrt(diagonal(matrices))
    unit = tril / scales[..., None]
    vectors, origin = unit.sum(-1), np.zeros(unit.shape[-1], unit.dtype)
    for _ in range(_ITERATIONS):
        vectors = cholesky.solve(CPU, unit, vectors, origin)
        vectors /= abs(vectors).max(-1, keepdims=True)
    # The Rayleigh quotient is of the matrix itself, in more digits, so the factor's rounding does not count.
    powers = np.ldexp(1.0, np.frexp(scales)[1])  # dividing by them is exact, and leaves no entry above 1
    scaled, weights = matrices / powers[..., None] / powers[..., None, :], vectors * (powers / scales)
    return np.asarray(row_sums(weights, _precise_product(scaled, weights)) / row_sums(vectors, vectors))


def are_singular(device: Device, matrices: Array, tril: Array, doubtful: Array, least: float) -> Array:
    """Which of the `doubtful` matrices have an eigenvalue under `least`."""
    chosen = np.asarray(device.download(doubtful))
    singular = np.zeros_like(chosen)
    if chosen.any():
        singular[chosen] = ~(
            _smallest_eigenvalues(device.download(matrices)[chosen], device.download(tril)[chosen]) >= least
        )
    return device.upload(singular)


def judged_cholesky(device: Device, matrices: Array, tolerance: float, least: float) -> tuple[Array, Array]:
    """The factors, and which of them are singular or otherwise not valid."""
    tril, half_logdet = cholesky.factorise(device, matrices, tolerance, MARGIN * least, amid_products=True)
    return tril, np.isnan(half_logdet) | are_singular(device, matrices, tril, np.isinf(half_logdet), least)
