"""The inner loops that formulas share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..simd import Mask, Vector, any_lane, fma, log, select
from ..simd.elementary import log_of_normal, split_log
from ..simd.tracing import traced
from ..simd.values import branch, counted
from .views import View, zero_like

ROWS = 4  # that are summed together: their chains hide each other's latency, and they share a load
_MANTISSAS = 128  # whose product is a normal number


@traced
def dot(x: View, y: View, count: Any) -> Vector:
    """Over the first `count` entries."""
    total: Vector = counted(count, (zero_like(x),), lambda k, total: (fma(x[k], y[k], total),))[0]
    return total


@traced
def row_dots(matrix: View, first: Any, x: View, count: Any) -> tuple[Vector, ...]:
    """`dot` of `x` with `ROWS` rows from `first` on. The last row stands in for any beyond it."""
    rows = [matrix[(first + k).at_most(matrix.shape[0] - 1)] for k in range(ROWS)]

    def add(column: Any, *totals: Vector) -> tuple[Vector, ...]:
        entry = x[column]
        return tuple(fma(row[column], entry, total) for row, total in zip(rows, totals, strict=True))

    return counted(count, (zero_like(x),) * ROWS, add)


@traced
def sum_of_logs(x: View) -> Vector:
    """Not finite unless every entry is positive and finite.

    Exponents add up exactly, so mixed scales cancel without loss, and many mantissas share one log.
    """
    zero, count = zero_like(x), x.shape[0]
    limits = np.finfo(zero.dtype)

    def take(k: Any, product: Vector, power: Vector, usual: Mask) -> tuple[Any, ...]:
        entry = x[k]
        mantissa, exponent = split_log(entry)
        return product * mantissa, power + exponent, usual & (entry >= limits.tiny) & (entry <= limits.max)

    def take_run(run: Any, logs: Vector, power: Vector, usual: Mask) -> tuple[Any, ...]:
        first, start = run * _MANTISSAS, (zero.like(1), power, usual)
        product, *rest = counted(
            (count - first).at_most(_MANTISSAS), start, lambda k, *so_far: take(first + k, *so_far)
        )
        return logs + log_of_normal(product), *rest

    logs, power, usual = counted(
        divmod(count + (_MANTISSAS - 1), _MANTISSAS)[0], (zero, zero, zero == 0), take_run
    )
    quick = fma(power, math.log(2), logs)

    def one_by_one() -> Vector:
        return select(usual, quick, counted(count, (zero,), lambda k, total: (total + log(x[k]),))[0])

    total: Vector = branch(any_lane(~usual), one_by_one, lambda: quick)
    return total
