"""Gaussians whose covariance is `diag(noise)`. `scales` is `1 / sqrt(noise)`, which is always in range."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import inf
from operator import add

from numkern._lanes import Vector, any_lane, fma, select, sqrt
from numkern._lanes.values import FLOAT64

from ..matrices import Variable, View, Word, each, matrix_kernel, span, sum_of_logs, when
from ..matrices.sums import split_sum_of_logs
from .dense import density_at, half_gap
from .means import find_centre, runs, scale_weights

_COORDINATES = 256  # that are added up before they join the total


def _sum_of_squares(entry: Callable[[Word], Vector], like: View) -> Vector:
    total, width = Variable(like.zero), like.storage.rows
    whole = like.length - divmod(like.length, width)[1]
    for start in span(0, whole, _COORDINATES):
        parts = [Variable(like.zero) for _ in range(width)]
        for first in span(start, (start + _COORDINATES).minimum(whole), width):
            for k, part in enumerate(parts):
                z = entry(first + k)
                part.value = fma(z, z, part.value)
        total.value += reduce(add, [part.value for part in parts])
    for i in span(whole, like.length):
        z = entry(i)
        total.value = fma(z, z, total.value)
    return total.value


@matrix_kernel("(d)->(d),()")
def factorise(noise: View, scales: View) -> Vector:
    """Gives half the log-determinant, which is NaN unless `noise` is positive and finite."""
    for i in each(noise.length):
        scales[i] = 1 / sqrt(noise[i])
    return 0.5 * sum_of_logs(noise)


@matrix_kernel("(d)->(),()", precision=FLOAT64)
def split_logdet(entries: View) -> tuple[Vector, Vector]:
    """A small number, and an exact multiple of `log(2)` to add to it."""
    return split_sum_of_logs(entries)


@matrix_kernel("(d),(d),(d),()->()")
def log_density(scales: View, x: View, loc: View, half_logdet: Vector, shift: Vector) -> Vector:
    offset = half_logdet + shift
    distance = _sum_of_squares(lambda i: (x[i] - loc[i]) * scales[i], x)
    density, overflowed = Variable(fma(distance, -0.5, -offset)), ~(distance < inf)
    with when(any_lane(overflowed)):
        smaller = _sum_of_squares(lambda i: half_gap(x, loc, i) * scales[i], x)
        density.value = select(overflowed, density_at(smaller, x, loc, offset), density.value)
    return density.value


def _sum_moments(entry: Callable[[Word, Word], Vector], g: View, first: View, second: View) -> None:
    """For each coordinate `j`, the weighted sums over the points `i` of `entry(i, j)` and of its square."""
    width = max(first.storage.rows // 2, 1)  # coordinates at a time, each with two sums
    first.fill(0)
    second.fill(0)
    for start, count in runs(g.length):
        for corner in span(0, first.length, width):
            columns = [(corner + k).minimum(first.length - 1) for k in range(width)]
            sums = [(Variable(first.zero), Variable(first.zero)) for _ in columns]
            for i in each(count):
                for j, (plain, squares) in zip(columns, sums, strict=True):
                    z = entry(start + i, j)
                    weighted = g[start + i] * z
                    plain.value += weighted
                    squares.value = fma(weighted, z, squares.value)
            for k, (plain, squares) in enumerate(sums):
                with when(corner + k < first.length):
                    first[corner + k] += plain.value
                    second[corner + k] += squares.value


@matrix_kernel("(d),(n,d),(d),(n)->(d),(d)")
def moments(scales: View, x: View, loc: View, g: View, first: View, second: View) -> None:
    """Weighted sums of the whitened points, and of their squares."""
    _sum_moments(lambda i, j: (x[i, j] - loc[j]) * scales[j], g, first, second)


@matrix_kernel("(d),(n,d),(d),(n)->(d),(d)")
def gradients(scales: View, x: View, loc: View, g: View, by_loc: View, by_noise: View) -> None:
    """Of `sum(g * (half_distance + half_logdet))` over a few points."""
    for j in each(scales.length):
        first, second = Variable(g.zero), Variable(g.zero)
        for i in each(g.length):
            z = (x[i, j] - loc[j]) * scales[j]
            first.value = fma(g[i], z, first.value)
            second.value = fma(g[i], fma(-z, z, 1), second.value)
        by_loc[j], by_noise[j] = -first.value * scales[j], 0.5 * second.value * scales[j] * scales[j]


@matrix_kernel("(d),(d),(d),(d),()->(d),(d)")
def kl_by_p(
    p_scales: View, q_scales: View, p_loc: View, q_loc: View, g: Vector, by_loc: View, by_noise: View
) -> None:
    """Of `g * KL(p || q)`."""
    for j in each(p_scales.length):
        p, q = p_scales[j], q_scales[j]
        by_loc[j] = g * ((p_loc[j] - q_loc[j]) * q * q)
        by_noise[j] = 0.5 * g * (q - p) * (q + p)


@matrix_kernel("(d),(d),(d),(d),()->(d),(d)")
def kl_by_q(
    p_scales: View, q_scales: View, p_loc: View, q_loc: View, g: Vector, by_loc: View, by_noise: View
) -> None:
    for j in each(p_scales.length):
        q = q_scales[j]
        z, ratio = (p_loc[j] - q_loc[j]) * q, q / p_scales[j]
        by_loc[j] = -g * (z * q)
        by_noise[j] = 0.5 * g * fma(-z, z, (1 - ratio) * (1 + ratio)) * q * q


@matrix_kernel("(n,d),(n)->(d),(d),(d),()", scratch="(n)")
def fit(x: View, weights: View, centre: View, offset: View, variance: View, shares: View) -> Vector:
    """The points' mean is `centre + offset`. Gives their total weight."""
    total = find_centre(x, weights, shares, centre)
    _sum_moments(lambda i, j: x[i, j] - centre[j], shares, offset, variance)
    for j in each(variance.length):
        variance[j] = fma(-offset[j], offset[j], variance[j])
    return total


@matrix_kernel("(n,d),(n),(d),()->(d),(d),()", scratch="(n)")
def sums_about(
    x: View, weights: View, centre: View, scale: Vector, first: View, second: View, shares: View
) -> Vector:
    """Of `x - centre` and of its square, with the weights times `scale`. Gives the total of those."""
    total = scale_weights(weights, scale, shares)
    _sum_moments(lambda i, j: x[i, j] - centre[j], shares, first, second)
    return total
