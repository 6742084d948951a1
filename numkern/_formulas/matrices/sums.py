"""The inner loops that formulas share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from numkern._lanes import Vector, fma, log, select
from numkern._lanes.elementary import split_log
from numkern._lanes.statements import Variable, Variables, rolled, span, when
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import Word, each

from .band import Band
from .views import View

_MANTISSAS = 128  # whose product is a normal number


def dividing_by(divisor: Vector) -> Callable[[Vector], Vector]:
    """Many lanes multiply by the reciprocal, which is found while the dividend is still being summed."""
    if divisor.lanes == 1:
        return lambda x: x / divisor
    reciprocal = 1 / divisor
    return lambda x: x * reciprocal


def dot(x: View, y: View, count: Word) -> Vector:
    """Over the first `count` entries."""
    total = Variable(x.zero)
    for k in each(count):
        total.value = fma(x[k], y[k], total.value)
    return total.value


def row_dots(matrix: View, first: Word, x: View, count: Word, together: int = 0) -> list[Vector]:
    """`dot` of `x` with `together` or `Storage.rows` rows from `first` on. The last fills any gap."""
    rows = [
        matrix[(first + k).minimum(matrix.length - 1) if k else first]
        for k in range(together or x.storage.rows)
    ]
    totals = [Variable(x.zero) for _ in rows]
    for column in each(count):
        entry = x[column]
        for row, total in zip(rows, totals, strict=True):
            total.value = fma(row[column], entry, total.value)
    return [total.value for total in totals]


def row_products(matrix: View, x: View, count: Word, start: Word | int = 0) -> Iterator[tuple[Word, Vector]]:
    """For a `for` statement over each `i` from `start` on, with `dot(matrix[i], x, count)`."""
    for first in span(start, matrix.length, x.storage.rows):
        for k, total in enumerate(row_dots(matrix, first, x, count)):
            with when(first + k < matrix.length):
                yield first + k, total


def has_registers_to_spare(x: View) -> bool:
    """Whether an entry is one of AVX-512's 32 registers, so that more sums fit and are needed to fill it."""
    return x.zero.lanes * x.zero.dtype.itemsize == REGISTER_BYTES == 64


def all_dots(left: View, right: View, count: Word, band: Band) -> Iterator[tuple[Word, Word, Vector]]:
    """For a `for` statement over the `i` and `j` near the band, with `dot(left[i], right[j], count)`."""
    side = 4 if has_registers_to_spare(left) else min(left.storage.rows, 2)
    tile = list(itertools.product(range(side), repeat=2))
    for top in span(0, left.length, side):
        for first in span(*band.columns(top, side), side):
            rows = [left[(top + i).minimum(left.length - 1)] for i in range(side)]
            columns = [right[(first + j).minimum(right.length - 1)] for j in range(side)]
            totals, kept = [Variable(left.zero) for _ in tile], Variables(left.zero, len(tile))
            for k in rolled(count):
                for (i, j), total in zip(tile, totals, strict=True):
                    total.value = fma(rows[i][k], columns[j][k], total.value)
            for place, total in enumerate(totals):  # so that the statement's body is compiled only once
                kept[count.like(place)] = total.value
            for row in rolled((left.length - top).minimum(side)):
                for column in rolled((right.length - first).minimum(side)):
                    yield top + row, first + column, kept[row * side + column]


def multiply(matrix: View, x: View, y: View) -> None:
    """`y = matrix @ x`."""
    for i, total in row_products(matrix, x, x.length):
        y[i] = total


def multiply_lower(tril: View, x: View, y: View) -> None:
    """`multiply`, which skips most of the zeros above the diagonal."""
    for first in span(0, tril.length, x.storage.rows):
        for k, total in enumerate(row_dots(tril, first, x, (first + x.storage.rows).minimum(x.length))):
            with when(first + k < tril.length):
                y[first + k] = total


def split_sum_of_logs(x: View) -> tuple[Vector, Vector]:
    """The sum of the mantissas' logs, which is NaN unless all are positive and finite, and of the exponents.

    Exponents add up exactly, so mixed scales cancel without loss, and many mantissas share one log.
    """
    zero, limits = x.zero, np.finfo(x.zero.dtype)
    logs, power, valid = Variable(zero), Variable(zero), Variable(zero == 0)
    for first in span(0, x.length, _MANTISSAS):
        product = Variable(zero.like(1))
        for k in each((x.length - first).minimum(_MANTISSAS)):
            entry = x[first + k]
            subnormal = entry < limits.tiny
            mantissa, exponent = split_log(select(subnormal, entry * 2.0**limits.nmant, entry))
            product.value *= mantissa
            power.value += select(subnormal, exponent - limits.nmant, exponent)
            valid.value &= (entry > 0) & (entry < math.inf)
        logs.value += log(product.value)
    return select(valid.value, logs.value, math.nan), power.value


def sum_of_logs(x: View) -> Vector:
    """NaN unless every entry is positive and finite."""
    logs, power = split_sum_of_logs(x)
    return fma(power, math.log(2), logs)
