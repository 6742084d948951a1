"""The inner loops that formulas share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numkern._cpu.runtime.tracing import traced
from numkern._lanes import Mask, Vector, any_lane, fma, log, select
from numkern._lanes.elementary import log_of_normal, split_log
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import Word, branch, counted, each

from .views import ENTRY_BYTES, View, transposed, zero_like

ROWS = 4  # that are summed together: their chains hide each other's latency, and they share a load
_MANTISSAS = 128  # whose product is a normal number

Pairs = list[tuple[int, int]]
_STRIP = 2  # columns of a tile under the diagonal
_RECTANGLE = [(j, k) for j in range(ROWS) for k in range(_STRIP)]
_TRIANGLE = [(j, k) for j in range(ROWS) for k in range(j + 1)]


@traced
def dot(x: View, y: View, count: Any) -> Vector:
    """Over the first `count` entries."""
    total: Vector = counted(count, (zero_like(x),), lambda k, total: (fma(x[k], y[k], total),))[0]
    return total


@traced
def row_dots(matrix: View, first: Any, x: View, count: Any) -> tuple[Vector, ...]:
    """`dot` of `x` with `ROWS` rows from `first` on. The last row stands in for any beyond it."""
    rows = [matrix[(first + k).minimum(matrix.shape[0] - 1)] for k in range(ROWS)]

    def add(column: Any, *totals: Vector) -> tuple[Vector, ...]:
        entry = x[column]
        return tuple(fma(row[column], entry, total) for row, total in zip(rows, totals, strict=True))

    return counted(count, (zero_like(x),) * ROWS, add)


def _add_tile(
    rows: View, weights: View, count: Word, matrix: View, corner: Word, first: Word, pairs: Pairs
) -> None:
    """Add to the entries `(corner + j, first + k)` that lie in the matrix."""
    builder, size = rows.builder, matrix.shape[0]
    left, right = (
        {k: transposed(rows)[(start + k).minimum(size - 1)] for k in ks}
        for start, ks in zip((corner, first), zip(*pairs, strict=True), strict=True)
    )

    def add(i: Word, *totals: Vector) -> tuple[Vector, ...]:
        weighted = {k: column[i] * weights[i] for k, column in right.items()}
        return tuple(fma(left[j][i], weighted[k], total) for (j, k), total in zip(pairs, totals, strict=True))

    for (j, k), total in zip(pairs, counted(count, (zero_like(matrix),) * len(pairs), add), strict=True):
        with builder.if_then((corner + j < size).llvm):
            matrix[corner + j, first + k] += total


@traced
def add_outer_products(rows: View, weights: View, count: Any, matrix: View) -> None:
    """Add `weights[i] * outer(rows[i], rows[i])` for `i` under `count` to the lower triangle of `matrix`.

    It goes a register's lanes at a time, which leaves room for a tile of sums that share their loads.
    """
    parts, size = ENTRY_BYTES // REGISTER_BYTES, matrix.shape[0]
    for part in each(size.like(parts if matrix.form.shared is None else 1)):  # or the lanes are all one item
        some_rows, some_weights, sums = (view.part(part, parts) for view in (rows, weights, matrix))
        for block in each(divmod(size + (ROWS - 1), ROWS)[0]):
            corner = block * ROWS
            for strip in each(block * (ROWS // _STRIP)):
                _add_tile(some_rows, some_weights, count, sums, corner, strip * _STRIP, _RECTANGLE)
            _add_tile(some_rows, some_weights, count, sums, corner, corner, _TRIANGLE)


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
            (count - first).minimum(_MANTISSAS), start, lambda k, *so_far: take(first + k, *so_far)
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
