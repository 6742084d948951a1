"""Gaussians whose covariance is `tril @ tril.T`. An invalid matrix has no finite `half_logdet`."""

from __future__ import annotations

import math
from typing import Any

from ..engine.matrices import matrix_kernel
from ..engine.scalars import HALF, INF, NAN, ZERO, like
from ..runtime.toolkit import device

Array = Any
_LOG_2 = math.log(2)


@device
def dot(x: Array, y: Array, count: int) -> float:
    total = ZERO
    for k in range(count):
        total += x[k] * y[k]
    return total


@device
def add_log(sums: tuple[float, float], x: float) -> tuple[float, float]:
    """Sum the mantissas' logs and, exactly, the exponents, so that mixed scales cancel without loss."""
    mantissa, exponent = math.frexp(x)
    return sums[0] + math.log(mantissa), sums[1] + like(mantissa, exponent)


@device
def total_log(sums: tuple[float, float]) -> float:
    log_2: float = like(sums[0], _LOG_2)
    return sums[0] + sums[1] * log_2


@device
def log_diagonal(tril: Array) -> float:
    sums = ZERO, ZERO
    for i in range(len(tril)):
        sums = add_log(sums, tril[i, i])
    return total_log(sums)


@device
def factorise(matrix: Array, tril: Array) -> None:
    """Cholesky, a column at a time, from the lower triangle."""
    for j in range(len(matrix)):
        tril[j, j] = root = math.sqrt(matrix[j, j] - dot(tril[j], tril[j], j))
        for i in range(j + 1, len(matrix)):
            tril[i, j], tril[j, i] = (matrix[i, j] - dot(tril[i], tril[j], j)) / root, ZERO


@device
def substitute(tril: Array, x: Array, loc: Array, z: Array) -> float:
    """Solve `tril @ z = x - loc`, and return `z @ z`."""
    total = ZERO
    for i in range(len(tril)):
        z[i] = entry = ((x[i] - loc[i]) - dot(tril[i], z, i)) / tril[i, i]
        total += entry * entry
    return total


@device
def density_at(distance: float, x: Array, loc: Array, offset: float) -> float:
    """`-offset - distance / 2`. A distance that is NaN though no coordinate is, is one that overflowed."""
    if math.isnan(distance):
        distance = INF
        for i in range(len(x)):
            if math.isnan(x[i] - loc[i]):
                distance = NAN
    return -offset - HALF * distance


@matrix_kernel()
def cholesky(matrix: Array, tril: Array, tolerance: float) -> float:
    verdict = ZERO
    for i in range(len(matrix)):
        allowed = tolerance * math.sqrt(matrix[i, i])
        for j in range(i):
            if not abs(matrix[i, j] - matrix[j, i]) <= allowed * math.sqrt(matrix[j, j]):
                verdict = NAN
    factorise(matrix, tril)
    return verdict + log_diagonal(tril)


@matrix_kernel()
def half_logdet(tril: Array) -> float:
    verdict = ZERO
    for i in range(len(tril)):
        for j in range(i):
            if not (abs(tril[i, j]) < INF and tril[j, i] == ZERO):
                verdict = NAN
    return verdict + log_diagonal(tril)


@matrix_kernel(scratch="(d)")
def log_density(tril: Array, x: Array, loc: Array, half_logdet: float, z: Array, shift: float) -> float:
    return density_at(substitute(tril, x, loc, z), x, loc, half_logdet + shift)


@matrix_kernel()
def whiten(tril: Array, x: Array, loc: Array, z: Array) -> None:
    substitute(tril, x, loc, z)


@matrix_kernel()
def solve(tril: Array, x: Array, loc: Array, u: Array) -> None:
    substitute(tril, x, loc, u)
    for i in range(len(tril) - 1, -1, -1):
        rest = u[i]
        for k in range(i + 1, len(tril)):
            rest -= tril[k, i] * u[k]
        u[i] = rest / tril[i, i]


@matrix_kernel(scratch="(d)")
def moments(tril: Array, x: Array, loc: Array, g: Array, first: Array, second: Array, z: Array) -> None:
    """Weighted sums of the whitened points, and the lower triangle of those of their outer products."""
    for j in range(len(z)):
        first[j] = ZERO
        for k in range(len(z)):
            second[j, k] = ZERO
    for i in range(len(g)):
        substitute(tril, x[i], loc, z)
        for j in range(len(z)):
            weighted = g[i] * z[j]
            first[j] += weighted
            for k in range(j + 1):
                second[j, k] += weighted * z[k]


@matrix_kernel()
def colour(tril: Array, noise: Array, loc: Array, x: Array) -> None:
    for i in range(len(tril)):
        x[i] = loc[i] + dot(tril[i], noise, i + 1)
