"""What the products in log space share: their terms, and those terms' weights."""

from __future__ import annotations

from math import inf

from .._lanes import Vector, exp_nonpositive, select
from .._lanes.elementary import log_of_normal
from .slices.normaliser import gap


def log_times(x: Vector, y: Vector) -> Vector:
    """`x + y`, where `-inf` drops the term even if the other factor is `+inf` or NaN."""
    return select((x == -inf) | (y == -inf), -inf, x + y)


def relative_weight(x: Vector, top: Vector) -> Vector:
    return select(x == -inf, 0, exp_nonpositive(gap(x, top)))


def log_of_weights(top: Vector, total: Vector) -> Vector:
    """`top + log(total)`, where `total` sums relative weights and so is 0, NaN or at least 1."""
    return select(total == total, top + log_of_normal(total), total)


def finite_or_zero(x: Vector) -> Vector:
    return select(abs(x) < inf, x, 0)
