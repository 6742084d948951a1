"""Gaussians whose covariance is `tril @ tril.T`. An invalid matrix has a `half_logdet` of NaN."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from math import inf, nan

from numkern._lanes import Mask, Vector, any_lane, fma, select, sqrt

from ..matrices import (
    Variable,
    View,
    Word,
    dividing_by,
    dot,
    each,
    matrix_kernel,
    row_dots,
    row_products,
    span,
    sum_of_logs,
    when,
)
from .means import find_centre, scale_weights


def factorise(matrix: View, tril: View) -> None:
    """Cholesky, a column at a time, from the lower triangle. `matrix` may be `tril`."""
    for j in each(matrix.length):
        tril[j, j] = root = sqrt(matrix[j, j] - dot(tril[j], tril[j], j))
        divided = dividing_by(root)
        for i, total in row_products(tril, tril[j], j, start=j + 1):
            tril[i, j], tril[j, i] = divided(matrix[i, j] - total), 0


def substitute(tril: View, right_side: Callable[[Word], Vector], z: View) -> Vector:
    """Solve `(tril @ z)[i] = right_side(i)`, and return `z @ z`. `right_side(i)` may read `z[i]`."""
    squares = Variable(z.zero)
    for first in span(0, tril.length, z.storage.rows):
        found: list[Vector] = []  # these go on to the rows below them in registers
        with ExitStack() as conditions:
            for total in row_dots(tril, first, z, first):
                i = first + len(found)
                conditions.enter_context(when(i < tril.length))
                rest = right_side(i) - total
                for k, earlier in enumerate(found):
                    rest = fma(-tril[i, first + k], earlier, rest)
                z[i] = entry = dividing_by(tril[i, i])(rest)
                squares.value = fma(entry, entry, squares.value)
                found.append(entry)
    return squares.value


def substitute_backward(tril: View, u: View) -> None:
    """Replace `u` by `inv(tril.T) @ u`."""
    backward = u.flipped()
    substitute(tril.T.flipped(), lambda i: backward[i], backward)


def invert(tril: View, inverse: View) -> None:
    for i in each(tril.length):
        inverse[i, i] = scale = 1 / tril[i, i]
        for j in each(i):
            inverse[i, j] = -scale * dot(tril[i].rows_from(j), inverse.T[j].rows_from(j), i - j)
            inverse[j, i] = 0


def half_gap(x: View, loc: View, i: Word) -> Vector:
    """`(x - loc)[i] / 2`. Neither it nor its distance overflows unless the density does."""
    return fma(x[i], 0.5, loc[i] * -0.5)


def density_at(half_gap_distance: Vector, x: View, loc: View, offset: Vector) -> Vector:
    """`-offset - distance / 2`. A distance that is NaN though no coordinate is, is one that overflowed."""
    distance, undefined = Variable(half_gap_distance), half_gap_distance != half_gap_distance
    with when(any_lane(undefined)):
        distance.value = select(undefined, inf, distance.value)
        for i in each(x.length):
            gap = x[i] - loc[i]
            distance.value = select(gap != gap, gap, distance.value)
    return fma(distance.value, -2, -offset)


def _is_doubtful(tril: View, scales: View, probe: View, least: Vector) -> Mask:
    """Whether the correlation matrix seems to have an eigenvalue under `least`.

    Its determinant is less than 3 times any eigenvalue, which clears most small matrices. The others get a
    step of inverse iteration, begun halfway so that it cannot miss the direction of a small pivot.
    """
    root_determinant = Variable(least.like(1))
    for j in each(tril.length):
        root_determinant.value *= tril[j, j] / scales[j]
    doubtful = Variable(~(root_determinant.value > sqrt(3 * least)) & (least > 0))
    with when(any_lane(doubtful.value)):
        probe.fill(1)
        substitute_backward(tril, probe)
        squares = Variable(probe.zero)
        for j in each(tril.length):
            probe[j] = entry = probe[j] * scales[j]
            squares.value = fma(entry, entry, squares.value)
        doubtful.value &= ~(least * substitute(tril, lambda i: probe[i] * scales[i], probe) < squares.value)
    return doubtful.value


@matrix_kernel("(d,d)->(d,d),()", scratch="(d),(d)")
def cholesky(matrix: View, tril: View, scales: View, probe: View, tolerance: Vector, least: Vector) -> Vector:
    """Of the mean of the two triangles. Gives `half_logdet`, or infinity for a doubtful matrix."""
    symmetric = Variable(tril.zero == 0)
    for i in each(matrix.length):
        tril[i, i] = variance = matrix[i, i]
        scales[i] = sqrt(variance)
        allowed = tolerance * scales[i]
        for j in each(i):
            gap = matrix[j, i] - matrix[i, j]
            tril[i, j] = fma(gap, 0.5, matrix[i, j])
            symmetric.value &= abs(gap) <= allowed * scales[j]
    factorise(tril, tril)
    doubtful = _is_doubtful(tril, scales, probe, least)
    half_logdet = select(symmetric.value, sum_of_logs(tril.diagonal()), nan)
    return select(doubtful, half_logdet + inf, half_logdet)


@matrix_kernel("(d,d)->()")
def half_logdet(tril: View) -> Vector:
    valid = Variable(tril.zero == 0)
    for i in each(tril.length):
        for j in each(i):
            valid.value &= (abs(tril[i, j]) < inf) & (tril[j, i] == 0)
    return select(valid.value, sum_of_logs(tril.diagonal()), nan)


@matrix_kernel("(d,d),(d),(d),()->()", scratch="(d)")
def log_density(tril: View, x: View, loc: View, half_logdet: Vector, z: View, shift: Vector) -> Vector:
    return density_at(substitute(tril, lambda i: half_gap(x, loc, i), z), x, loc, half_logdet + shift)


@matrix_kernel("(d,d),(d),(d)->(d)")
def whiten(tril: View, x: View, loc: View, z: View) -> None:
    substitute(tril, lambda i: x[i] - loc[i], z)


@matrix_kernel("(d,d),(d),(d)->(d)")
def solve(tril: View, x: View, loc: View, u: View) -> None:
    whiten.formula(tril, x, loc, u)
    substitute_backward(tril, u)


def _sum_moments(place: Callable[[Word, View], None], g: View, first: View, second: View, z: View) -> None:
    """Weighted sums of the vectors that `place(i, vector)` sets, and of `tril(outer(vector, vector))`."""
    first.fill(0)
    second.fill(0)
    for start in span(0, g.length, z.storage.block):
        weights, count = g.rows_from(start), (g.length - start).minimum(z.storage.block)
        for i in each(count):
            place(start + i, z.T[i])
        second.add_outer_products(z.T, weights, count)
        for j, total in row_products(z, weights, count):
            first[j] += total


@matrix_kernel("(d,d),(n,d),(d),(n)->(d),(d,d)", scratch="(d,block)")
def moments(tril: View, x: View, loc: View, g: View, first: View, second: View, z: View) -> None:
    """Of the whitened points."""
    _sum_moments(lambda i, vector: whiten.formula(tril, x[i], loc, vector), g, first, second, z)


def _sum_about(x: View, centre: View, shares: View, first: View, second: View, z: View) -> None:
    def place(i: Word, gap: View) -> None:
        for j in each(gap.length):
            gap[j] = x[i, j] - centre[j]

    _sum_moments(place, shares, first, second, z)


@matrix_kernel("(n,d),(n),(d),()->(d),(d,d),()", scratch="(n),(d,block)")
def sums_about(
    x: View, weights: View, centre: View, scale: Vector, first: View, second: View, shares: View, z: View
) -> Vector:
    """Of `x - centre` and of its outer product, with the weights times `scale`. Gives the total of those."""
    total = scale_weights(weights, scale, shares)
    _sum_about(x, centre, shares, first, second, z)
    return total


@matrix_kernel("(n,d),(n)->(d),(d),(d,d),()", scratch="(n),(d,block)")
def fit(
    x: View, weights: View, centre: View, offset: View, covariance: View, shares: View, z: View
) -> Vector:
    """The points' mean is `centre + offset`. Gives their total weight."""
    total = find_centre(x, weights, shares, centre)
    _sum_about(x, centre, shares, offset, covariance, z)
    for i in each(offset.length):
        for j in each(i + 1):
            covariance[i, j] = fma(-offset[i], offset[j], covariance[i, j])
    return total


@matrix_kernel("(d,d),(d),(d)->(d)")
def unwhiten(tril: View, noise: View, loc: View, x: View) -> None:
    for first in span(0, tril.length, x.storage.rows):
        for k, total in enumerate(row_dots(tril, first, noise, first)):
            with when((i := first + k) < tril.length):
                for j in range(k + 1):
                    total = fma(tril[i, first + j], noise[first + j], total)
                x[i] = loc[i] + total
