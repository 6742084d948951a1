"""Judge a covariance that may be singular, and find a root of it: rows whose outer products add up to it.

This is Cholesky's method with pivoting. The next pivot is a coordinate of which much is still unexplained,
relative to its own variance, so units do not matter. Of those it is the last, which gives an ordinary matrix
a triangular root. Lanes may choose different pivots, so a pivot's place is a number in each lane.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numkern._lanes import Mask, Vector, any_lane, maximum, select, sqrt
from numkern._lanes.statements import repeat_while, rolled

from ..matrices import Variable, View, Word, when
from ..matrices.wide import along
from .model import Parameter, Problem, Verdict
from .rows import TINY, Space, add_multiple, clear, entries, symmetrise

_GOOD_ENOUGH = 0.25  # of the best pivot
_SPREAD = 4  # by which elimination may magnify a negative eigenvalue


class _Tolerances(NamedTuple):
    """As the Gaussians have them."""

    asymmetry: float
    lost: float  # a share of a variance that is no more than rounding
    negative: float  # SciPy's, relative to the largest eigenvalue

    @classmethod
    def of(cls, cov: View) -> _Tolerances:
        eps = float(np.finfo(np.float32 if cov.storage.widened else np.float64).eps)
        return cls(max(math.sqrt(eps), 1e-5), 26 * eps, (1e3 if cov.storage.widened else 1e6) * eps)


class Pivot(NamedTuple):
    place: Vector  # -1 in a lane that has no more
    variance: Vector  # 1 there
    row: View  # its covariance with each coordinate, given the earlier pivots


def pick_row(matrix: View, place: Vector, row: View) -> None:
    """`row = matrix[place]`, or zeros in a lane where that is -1."""
    clear(row)
    for i in rolled(matrix.length):
        chosen = place == place.like(i)
        with when(any_lane(chosen)):
            for j in along(row):
                row[j] = select(chosen, matrix[i, j], row[j])


class Elimination:
    """For matrices whose size is the axis named `size`."""

    def __init__(self, space: Space, size: str) -> None:
        self._rest = space.take(f"{size},{size}")
        self._scales, self._row = space.take(size), space.take(size)  # a coordinate that is done has no scale
        self._no = self._row.zero != 0
        self.is_indefinite = Variable(self._no)

    def attempts(self, cov: View, seen: View | None = None) -> Iterator[Iterator[Pivot]]:
        """For a `for` statement over one or two attempts, each with a `for` statement over its pivots.

        The last attempt counts. There is a second one if rounding has made a correlation far greater than 1,
        as it can in a covariance that came from a subtraction. It measures all variances by the largest.
        """
        tolerances, count = _Tolerances.of(cov), Variable(cov.length.like(0))
        self.is_indefinite.value = self._no
        for _ in repeat_while(
            count.value.builder,
            lambda: count.value.equals(0) | (count.value.equals(1) & any_lane(self.is_indefinite.value)),
        ):
            again = self.is_indefinite.value
            norm = self._start(cov, seen, again)
            yield self._pivots(select(again, norm.like(tolerances.negative), tolerances.lost))
            left, allowed = (
                Variable(self._no),
                maximum(norm * (_SPREAD * tolerances.negative), norm.like(TINY)),
            )
            for index in entries(self._rest):
                left.value |= abs(self._rest[index]) > allowed
            self.is_indefinite.value = left.value
            count.value += 1

    def _start(self, cov: View, seen: View | None, again: Mask) -> Vector:
        """Gives a bound on the largest eigenvalue."""
        rest, norm = self._rest, Variable(cov.zero)
        symmetrise(cov, rest)
        for i in rolled(rest.length):
            total = Variable(cov.zero)
            for j in rolled(rest.length):
                if seen is not None:
                    rest[i, j] = select(seen[i] * seen[j] != 0, rest[i, j], 0)
                total.value += abs(rest[i, j])
            norm.value = maximum(norm.value, total.value)
        for i in rolled(rest.length):
            unit: Vector = select(again, norm.value, rest[i, i])
            self._scales[i] = select(unit > TINY, 1 / unit, 0)
        return norm.value

    def _choose(self, least: Vector) -> tuple[Vector, Vector]:
        variances, best = self._rest.diagonal(), Variable(least.like(0))
        for i in rolled(variances.length):
            best.value = maximum(best.value, variances[i] * self._scales[i])
        bar = maximum(best.value * _GOOD_ENOUGH, least)
        place, variance = Variable(least.like(-1)), Variable(least.like(1))
        for i in rolled(variances.length):
            better = (variances[i] * self._scales[i] > bar) & (variances[i] > TINY)
            place.value = select(better, least.like(i), place.value)
            variance.value = select(better, variances[i], variance.value)
        return place.value, variance.value

    def _pivots(self, least: Vector) -> Iterator[Pivot]:
        rest, row, scales = self._rest, self._row, self._scales
        place, variance = Variable(least), Variable(least)

        def found_one() -> Mask:
            place.value, variance.value = self._choose(least)
            return any_lane(place.value >= 0)

        for _ in repeat_while(least.builder, found_one):
            pick_row(rest, place.value, row)
            for j in along(row):
                row[j] = select(scales[j] > 0, row[j], 0)
            for i in rolled(rest.length):
                scales[i] = select(place.value == least.like(i), 0, scales[i])
                with when(any_lane(row[i] != 0)):
                    add_multiple(rest[i], -row[i] / variance.value, row)
            yield Pivot(place.value, variance.value, row)

    def judge(self, parameter: Parameter, cov: View, step: Word | int, verdict: Verdict) -> None:
        """Report what is wrong with the matrix that was eliminated last."""
        negative, asymmetric = Variable(self._no), Variable(self._no)
        tolerances, largest = _Tolerances.of(cov), Variable(cov.zero)
        for i in rolled(cov.length):
            negative.value |= cov[i, i] < 0
            largest.value = maximum(largest.value, cov[i, i])
        # A solver's result is symmetric only to within the rounding of its largest entries.
        rounding = largest.value * tolerances.negative
        for i in rolled(cov.length):
            self._row[i] = deviation = sqrt(cov[i, i])
            for j in rolled(i):
                allowed = maximum(deviation * self._row[j] * tolerances.asymmetry, rounding)
                asymmetric.value |= abs(cov[i, j] - cov[j, i]) > allowed
        verdict.report(negative.value, parameter, Problem.NEGATIVE, step)
        verdict.report(asymmetric.value, parameter, Problem.ASYMMETRIC, step)
        verdict.report(self.is_indefinite.value, parameter, Problem.INDEFINITE, step)

    def find_root(self, cov: View, root: View) -> Word:
        """Gives the number of rows that were set."""
        rank = Variable(cov.length.like(0))
        for pivots in self.attempts(cov):
            rank.value = cov.length.like(0)
            for pivot in pivots:
                deviation = sqrt(pivot.variance)
                for j in along(pivot.row):
                    root[rank.value, j] = pivot.row[j] / deviation
                rank.value += 1
        return rank.value
