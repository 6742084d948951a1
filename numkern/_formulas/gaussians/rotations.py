"""New Cholesky factors from old ones, by Givens rotations.

Rotating the columns of a matrix leaves `matrix @ matrix.T` as it was. Each kernel here starts from

    [[tril, columns],
     [gain, rest   ]]

and rotates until `columns` is zero. That is a root of the joint covariance of two vectors. Afterwards `tril`
is the Cholesky factor of the first one's covariance, and `rest` that of the second given the first. Nothing
is subtracted from a pivot of `rest`, which is only multiplied by cosines, so it stays positive.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, log, nan, tau

import numpy as np

from numkern._lanes import Vector, fma, if_any, maximum, select, sqrt

from ..matrices import Variable, View, Word, dot, each, matrix_kernel, row_products, span, sum_of_logs
from .dense import density_at, half_gap, half_logdet


def _backwards(count: Word) -> Iterator[Word]:
    for k in each(count):
        yield count - 1 - k


def _rotation(length: Vector, entry: Vector, squares: Vector) -> tuple[Vector, Vector, Vector]:
    """The hypotenuse, cosine and sine for two sides. `squares` is the sum of theirs, if that is in range."""
    limits = np.finfo(length.dtype)
    in_range = (squares > limits.tiny / limits.eps) & (squares < limits.max)

    def rescaled() -> tuple[Vector, Vector, Vector]:
        unit = maximum(abs(entry), length)
        a, b = length / unit, entry / unit
        longer, nothing = select(in_range, sqrt(squares), unit * sqrt(fma(a, a, b * b))), unit == 0
        return (
            select(nothing, 0, longer),
            select(nothing, 1, length / longer),
            select(nothing, 0, entry / longer),
        )

    def plain() -> tuple[Vector, Vector, Vector]:
        longer = sqrt(squares)
        return longer, length / longer, entry / longer

    return if_any(~in_range, rescaled, plain)


def find_rotations(pivot: Vector, row: View, turns: View) -> Vector:
    """Set the cosines and sines that fold each entry of `row` into `pivot`, and return what that becomes."""
    length, squares = Variable(pivot), Variable(pivot * pivot)
    for j in _backwards(row.length):
        squares.value = fma(row[j], row[j], squares.value)
        length.value, turns[j, 0], turns[j, 1] = _rotation(length.value, row[j], squares.value)
    return length.value


def rotate(partner: Vector, row: View, count: Word, turns: View) -> Vector:
    """Rotate the first `count` entries of `row` against `partner`, and return what that becomes."""
    carried = Variable(partner)
    for j in _backwards(count):
        cosine, sine, entry = turns[j, 0], turns[j, 1], row[j]
        row[j] = fma(cosine, entry, -sine * carried.value)
        carried.value = fma(cosine, carried.value, sine * entry)
    return carried.value


def _fold(tril: View, columns: View, turns: View, gain: View | None = None, rest: View | None = None) -> None:
    """Going from the last column to the first is what keeps `rest` lower triangular."""
    for i in each(tril.length):
        tril[i, i] = find_rotations(tril[i, i], columns[i], turns)
        for k in span(i + 1, tril.length):
            tril[k, i] = rotate(tril[k, i], columns[k], turns.length, turns)
        if gain is not None and rest is not None:
            for k in each(rest.length):
                gain[k, i] = rotate(gain[k, i], rest[k], k + 1, turns)


def copy(source: View, target: View) -> None:
    for i in each(source.length):
        for j in each(source.shape[1]):
            target[i, j] = source[i, j]


def _multiply_by_triangle(matrix: View, tril: View, product: View) -> None:
    for j in each(tril.length):
        column = tril.T[j].rows_from(j)
        for i, total in row_products(matrix.T.rows_from(j).T, column, column.length):
            product[i, j] = total


def _half_logdet(tril: View) -> Vector:
    """NaN unless it is a valid factor."""
    return half_logdet.formula(tril)


@matrix_kernel("(m,m),(m,d)->(m,m),()", scratch="(m,d),(d,2)")
def add_columns(tril: View, columns: View, result: View, work: View, turns: View) -> Vector:
    """The factor of `tril @ tril.T + columns @ columns.T`, and half its log-determinant."""
    copy(tril, result)
    copy(columns, work)
    _fold(result, work, turns)
    return _half_logdet(result)


@matrix_kernel("(d,d),(m,d),(m,m)->(m,m),()", scratch="(m,d),(d,2)")
def transform(tril: View, matrix: View, error: View, result: View, columns: View, turns: View) -> Vector:
    """The factor of `matrix @ x + e`, from those of `x` and `e`."""
    copy(error, result)
    _multiply_by_triangle(matrix, tril, columns)
    _fold(result, columns, turns)
    return _half_logdet(result)


@matrix_kernel("(d,d),(m,d),(m,m)->(m,m),(d,m),(d,d),()", scratch="(m,d),(d,2)")
def observe(
    tril: View, matrix: View, error: View, seen: View, gain: View, rest: View, columns: View, turns: View
) -> Vector:
    """As `transform`, and also the gain and the factor of `x` once that is seen."""
    copy(error, seen)
    _multiply_by_triangle(matrix, tril, columns)
    gain.fill(0)
    copy(tril, rest)
    _fold(seen, columns, turns, gain, rest)
    return select(_half_logdet(seen) < inf, _half_logdet(rest), nan)


@matrix_kernel("(m,m),(m,d),(d,m),(d,d)->(m,m),(d,m),(d,d),()", scratch="(m,d),(d,2)")
def condition(*views: View) -> Vector:
    """From the four blocks of one factor whose coordinates were split in two, each part keeping its order."""
    *blocks, seen, gain, rest, columns, turns = views
    for block, target in zip(blocks, (seen, columns, gain, rest), strict=True):
        copy(block, target)
    _fold(seen, columns, turns, gain, rest)
    return _half_logdet(rest)


@matrix_kernel("(m,m),(d,m),(m),(m),(d)->(d),()", scratch="(m)")
def update(seen: View, gain: View, value: View, mean: View, loc: View, moved: View, z: View) -> Vector:
    """The second vector's mean once the first, which had this `mean`, is `value`. Gives the log evidence."""
    for i in each(z.length):  # a pivot may be too small to have a reciprocal
        z[i] = (half_gap(value, mean, i) - dot(seen[i], z, i)) / seen[i, i]
    for i, total in row_products(gain, z, z.length):
        moved[i] = fma(total, 2, loc[i])
    offset = fma(z.zero.like(z.length), 0.5 * log(tau), sum_of_logs(seen.diagonal()))
    return density_at(dot(z, z, z.length), value, mean, offset)


@matrix_kernel("(m,d),(d),(m)->(m)")
def affine(matrix: View, x: View, offset: View, y: View) -> None:
    for i, total in row_products(matrix, x, x.length):
        y[i] = offset[i] + total
