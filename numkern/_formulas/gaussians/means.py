"""The weighted mean of some points, which both kinds of fit measure their spread from."""

from __future__ import annotations

from collections.abc import Iterator
from math import nan

from numkern._lanes import Vector, any_lane, fma, select

from ..matrices import Variable, View, Word, dividing_by, each, span, when

_RUN = 32  # terms that are added up before they join a longer sum, which would round more of each away


def runs(count: Word) -> Iterator[tuple[Word, Word]]:
    """The start and length of each run of the indices under `count`."""
    for start in span(0, count, _RUN):
        yield start, (count - start).minimum(_RUN)


def scale_weights(weights: View, scale: Vector, shares: View) -> Vector:
    """Set `shares = scale * weights`. Return their total, or NaN for a negative weight."""
    total = Variable(shares.zero)
    for start, count in runs(weights.length):
        part = Variable(shares.zero)
        for i in each(count):
            shares[start + i] = share = weights[start + i] * scale
            part.value += select(weights[start + i] < 0, nan, share)
        total.value += part.value
    return total.value


def find_centre(x: View, weights: View, shares: View, centre: View) -> Vector:
    """Set the points' shares of the weight, and their mean. Return the total, or NaN for a negative weight.

    The mean is measured from the heaviest point, so that of a constant coordinate is exact. A point
    that is not finite spoils it even with a weight of 0: testing for that would slow every other fit.
    """
    total, heaviest = Variable(centre.zero), Variable(centre.zero)
    centre.fill(0)
    for start, count in runs(weights.length):
        part = Variable(centre.zero)
        for i in each(count):
            weight = weights[start + i]
            part.value += select(weight < 0, nan, weight)
            with when(any_lane(heavier := weight > heaviest.value)):
                heaviest.value = select(heavier, weight, heaviest.value)
                for j in each(centre.length):
                    centre[j] = select(heavier, x[start + i, j], centre[j])
        total.value += part.value
    divided = dividing_by(select(total.value == 0, 1, total.value))
    for i in each(weights.length):
        shares[i] = divided(weights[i])
    for first in span(0, centre.length, centre.storage.rows):
        # The last coordinate stands in for any beyond it.
        columns = [(first + k).minimum(centre.length - 1) for k in range(centre.storage.rows)]
        starts, moves = [centre[j] for j in columns], [Variable(centre.zero) for _ in columns]
        for i in each(weights.length):
            for j, origin, move in zip(columns, starts, moves, strict=True):
                move.value = fma(shares[i], x[i, j] - origin, move.value)
        for j, origin, move in zip(columns, starts, moves, strict=True):
            centre[j] = origin + move.value
    return total.value
