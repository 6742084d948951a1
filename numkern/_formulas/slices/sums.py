"""Sums of products that keep their accuracy, and do not overflow on the way to a finite result."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._ir.rows import Thread
from ..._lanes import Mask, Vector, select, two_sum
from ..._lanes.statements import Variable, repeat_while
from ..._lanes.values import Word

Product = Callable[[Vector, Vector], Vector]


def safe_scale(precision: np.dtype) -> float:
    """With both factors scaled by this, 2**47 products add up without overflow."""
    return 2.0 ** -(int(np.finfo(precision).maxexp) // 2 + 24)


class CompensatedSum(NamedTuple):
    total: Variable[Vector]
    compensation: Variable[Vector]  # what rounding has taken from the total

    def add(self, term: Vector) -> None:
        self.total.value, error = two_sum(self.total.value, term)
        self.compensation.value += error

    def rounded(self) -> Vector:
        total, compensation = self.total.value, self.compensation.value
        return select(compensation == compensation, total + compensation, total)  # NaN beside an infinity

    def parts(self) -> tuple[Vector, Vector]:
        """`rounded`, and what that rounding lost."""
        high = self.rounded()
        return high, select(is_finite(high), self.compensation.value - (high - self.total.value), 0)


def empty_sum(zero: Vector) -> CompensatedSum:
    return CompensatedSum(Variable(zero), Variable(zero))


def is_finite(x: Vector) -> Mask:
    return x - x == 0


def repaired(thread: Thread, x: Vector, derivative: Word, recompute: Callable[[Product], Vector]) -> Vector:
    """`x`, a sum of products, with a closer look at any lane that is not finite.

    `recompute` must find it again with the multiplication that it is given. In a derivative, the first try
    lets zero cancel infinity. The second also scales the factors down, which would lose small terms, and
    so is only for lanes that are still not finite: beside a sum that overflowed, those terms are nothing.
    """
    result, tries = Variable(x), Variable(select(derivative > 0, derivative.like(0), 1))

    def scale(like: Vector, power: int) -> Vector:
        return select(tries.value > 0, like.like(safe_scale(like.dtype) ** power), 1)

    def product(left: Vector, right: Vector) -> Vector:
        scaled = (left * scale(left, 1)) * (right * scale(right, 1))
        # Scaling may flush a factor to 0, so beside an infinity take the factors as they are.
        term: Vector = select(scaled == scaled, scaled, left * right)
        cancels = (term != term) & (left == left) & (right == right)
        return select(derivative > 0, select(cancels, 0, term), term)

    def unsettled() -> Mask:
        return thread.any_lane(~is_finite(result.value)) & (tries.value < 2)

    for _ in repeat_while(x.builder, unsettled):
        again = recompute(product)
        again = again * scale(again, -1) * scale(again, -1)
        result.value = select(is_finite(result.value), result.value, again)
        tries.value += 1
    return result.value
