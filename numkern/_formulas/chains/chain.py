"""One sequence as the formulas see it, and the counts of its moves.

Sequences share a vector's lanes, so each has its own `length`, and steps beyond that change nothing. A matrix
of moves is transposed, so that row `j` has the moves that arrive in state `j`. If the moves vary in time,
there is a matrix for each step that has a next one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

from numkern._ir.matrices import MatrixKernel
from numkern._lanes import Mask, Vector, any_lane, maximum, minimum, select, two_sum
from numkern._lanes.statements import rolled
from numkern._lanes.values import branch

from ..log_terms import log_times
from ..matrices import Variable, View, Word, each, matrix_kernel, when
from ..matrices.band import Band, largest_index
from ..matrices.wide import along, fill

BANDLESS_STATES = 4  # whose band is not worth looking for

ByTimeVarying = dict[bool, MatrixKernel]


def for_both_kinds_of_moves(formula: Callable[..., Any], signature: str, scratch: str) -> ByTimeVarying:
    """The cores are written for moves that vary along the axis `u`, which constant ones lack."""
    varying = matrix_kernel(signature, scratch, large=True)(formula)
    varying.name += "_varying"
    signature, scratch = (re.sub(r"\bu,", "", cores) for cores in (signature, scratch))
    return {False: matrix_kernel(signature, scratch, large=True)(formula), True: varying}


def backwards(count: Word) -> Iterator[Word]:
    for turn in rolled(count):
        yield count - 1 - turn


def assign(target: View, source: View) -> None:
    for j in along(target):
        target[j] = source[j]


def carried(weight: Vector, amount: Vector) -> Vector:
    """Their product, where a 0 cancels even NaN: no path goes that way."""
    return select((weight == 0) | (amount == 0), 0, weight * amount)


def is_varying(moves: View) -> bool:
    return len(moves.shape) == 3


def at_step(moves: View, t: Word) -> View:
    """The matrix that leads out of a step."""
    return moves[t] if is_varying(moves) else moves


def matrices_of(moves: View) -> Iterator[Word]:
    """For a `for` statement over the steps that have a matrix of their own."""
    return rolled(moves.length) if is_varying(moves) else iter([moves.length.like(0)])


def reach(row: View, state: Vector) -> tuple[Vector, Vector]:
    """How far below and above `state` the allowed entries of its row go."""
    lowest, highest = Variable(state), Variable(state)
    for k in each(row.length):
        other = select(row[k] == -inf, state, state.like(k))
        lowest.value, highest.value = minimum(lowest.value, other), maximum(highest.value, other)
    return state - lowest.value, highest.value - state


def band_of(arriving: View) -> Band:
    """It holds every allowed move, in any lane and at any step."""
    states, zero = arriving.shape[-1], arriving.zero
    below, above = (Variable(select(states > BANDLESS_STATES, zero, zero.like(states))) for _ in range(2))
    with when(states > BANDLESS_STATES):
        for t in matrices_of(arriving):
            for j in rolled(states):
                back, ahead = reach(at_step(arriving, t)[j], zero.like(j))
                below.value, above.value = maximum(below.value, back), maximum(above.value, ahead)
    return Band(largest_index(below.value), largest_index(above.value), states)


class Length(NamedTuple):
    """From a piece's start to its sequence's end, so it may lie beyond the piece."""

    own: Vector
    shortest: Word  # of all the lanes, since a test of words costs far less than one of lanes
    longest: Word

    @classmethod
    def of(cls, own: Vector) -> Length:
        return cls(own, 0 - largest_index(-own), largest_index(own))


class Chain(NamedTuple):
    """A sequence or a piece of one, or else the tangents of its scores."""

    emission: View
    arriving: View
    initial: View
    final: View | None
    length: Length
    band: Band  # of `arriving`

    @property
    def steps(self) -> Word:
        return self.emission.length

    def has(self, t: Word) -> Mask:
        return self.length.own.like(t) < self.length.own

    def ends_at(self, t: Word) -> Mask:
        return self.length.own.like(t + 1) == self.length.own

    def any_has(self, t: Word) -> Mask:
        return t < self.length.longest

    def any_ends_at(self, t: Word) -> Mask:
        early = t + 1 < self.length.shortest
        return branch(early, lambda: ~early, lambda: any_lane(self.ends_at(t)), likely=True)

    def band_at(self, t: Word) -> Band:
        """It is empty where there is no matrix, so that nothing is read."""
        if not is_varying(self.arriving):
            return self.band
        return self.band._replace(side=select(t < self.arriving.length, self.band.side, 0))

    def emitted(self, t: Word, row: View) -> View:
        """Fill `row` with a step's emission. The last step's includes `final`."""
        assign(row, self.emission[t])
        if self.final:
            with when(self.any_ends_at(t)):
                for j in along(row):
                    row[j] = select(self.ends_at(t), log_times(row[j], self.final[j]), row[j])
        return row


class Counts:
    """Laid out like `arriving`. Those of constant moves are compensated sums over the steps."""

    def __init__(self, totals: View, compensations: View, band: Band) -> None:
        self._totals, self._compensations, self._band = totals, compensations, band
        for t in matrices_of(totals):
            for j in rolled(band.side):
                fill(at_step(totals, t)[j], 0)
        if not is_varying(totals):
            for j in rolled(band.side):
                fill(compensations[j], 0, band.columns(j))

    def add(self, t: Word, i: Word, j: Word, x: Vector) -> None:
        """For the move from `i` at step `t` to `j`."""
        if is_varying(self._totals):
            self._totals[t, j, i] = x
        else:
            self._totals[j, i], error = two_sum(self._totals[j, i], x)
            self._compensations[j, i] += error

    def finish(self, g: Vector) -> None:
        for t in matrices_of(self._totals):
            for j in rolled(self._band.side):
                row = at_step(self._totals, t)[j]
                for i in along(row, within=self._band.columns(j)):
                    total = row[i] if is_varying(self._totals) else row[i] + self._compensations[j, i]
                    row[i] = carried(total, g)
