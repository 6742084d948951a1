"""The Kalman filter on roots, by Givens rotations.

A state is `mean + z @ root`, for a standard normal `z` and a lower triangle `root`. Rotating rows changes `z`
but not the covariance, `root.T @ root`. No variance is ever subtracted from another, so a vague start costs
few digits, and a covariance may be singular.

Both halves of a step gather one column of some rows into a single row. For a move the rows are those of
`root @ transition.T` and of the noise's root, and each column in turn gives a row of the next triangle. For a
measurement the column is what each row adds to it. The gathered row then carries all that the measurement
says, and the rows that are left are the root given it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf, log, tau
from typing import NamedTuple

from numkern import _lanes
from numkern._lanes import Mask, Vector, any_lane, fma, select, sqrt
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..matrices.wide import along
from .measurements import ROUNDING, Measurements
from .model import Model, Problem, Verdict
from .roots import TINY, Elimination
from .rows import (
    Space,
    add_combination,
    add_multiple,
    added,
    backwards,
    clear,
    copy,
    copy_entries,
    inner,
    multiply_by_sparse,
    up_to,
)


class Gathering:
    """Rotates rows, one by one, into a row whose entry in the column at hand is `length`."""

    def __init__(self, length: Vector, rounding: Vector | None) -> None:
        self.length, self._squares, self._rounding = Variable(length), Variable(length * length), rounding

    def take(self, entry: Vector, pairs: Sequence[tuple[View, View]]) -> None:
        """Each pair is a part of the gathered row, and the same part of the row that has this entry."""
        counts = ~(entry * entry < TINY)
        with when(any_lane(counts)):  # so a sparse transition costs little
            self._squares.value = squares = fma(entry, entry, self._squares.value)
            longer = sqrt(squares)
            inverse = longer * (1 / squares)  # the division does not wait for the root
            cosine: Vector = select(counts, self.length.value * inverse, 1)
            sine: Vector = select(counts, entry * inverse, 0)
            self.length.value = select(counts, longer, self.length.value)
            for gathered, row in pairs:
                for j in along(row):
                    ours, theirs = gathered[j], row[j]
                    row[j] = added(cosine * theirs, -sine, ours, self._rounding)
                    gathered[j] = fma(cosine, ours, sine * theirs)


class Companion(NamedTuple):
    """A second vector that depends on the same `z` as the state, so its rows are rotated alike."""

    mean: View
    root: View
    rows: View
    gain: View


def triangularise(
    rows: View, root: View, rounding: Vector | None = None, companion: Companion | None = None
) -> None:
    """Set a triangular root of `rows.T @ rows`, and use up `rows`."""
    for j in backwards(root.length):
        gathering = Gathering(root.zero, rounding)
        clear(up_to(root[j], j))
        if companion:
            clear(companion.root[j])
        for k in rolled(rows.length):
            further = [(companion.root[j], companion.rows[k])] if companion else []
            gathering.take(rows[k, j], [(root[j], up_to(rows[k], j)), *further])


class Update(NamedTuple):
    """What one measurement did. In a lane where it is missing, the numbers and the filter's `gain` are 0."""

    index: Word
    seen: Mask
    surprise: Vector  # its distance from the prediction, in deviations
    inverse: Vector  # of the predicted deviation


class Filter:
    """A step is `predict`, `updates` and, unless it is the last, `move`."""

    def __init__(self, model: Model, space: Space, companion: Companion | None = None) -> None:
        self.model, self.verdict, self._companion = model, Verdict(model), companion
        self.mean, self.root = space.take("d"), space.take("d,d")
        self.gain = space.take("d")  # how far a surprise of 1 moves the mean
        self.moves = space.take("d,d")  # `transition.T`
        self.rows, self._noise = space.take("d,d", 2), space.take("d,d")
        self._offset, self._moved = space.take("d"), space.take("d")
        self._elimination, self._noise_rank = Elimination(space, "d"), Variable(model.steps.like(0))
        self._loaders = [
            model.transition.loader(lambda matrix, t: copy_entries(matrix.T, self.moves)),
            model.transition_cov.loader(self._load_noise),
            model.transition_offset.loader(lambda offset, t: copy_entries(offset, self._offset)),
        ]
        self.measurements = Measurements(model, space, self.verdict)
        copy_entries(model.initial_mean.view, self.mean)
        self.row_count = Variable(self._elimination.find_root(model.initial_cov.view, self.rows))
        self._elimination.judge(model.initial_cov, model.initial_cov.view, 0, self.verdict)

    def _load_noise(self, cov: View, t: Word | int) -> None:
        self._noise_rank.value = self._elimination.find_root(cov, self._noise)
        self._elimination.judge(self.model.transition_cov, cov, t, self.verdict)

    def predict(self, t: Word) -> Mask:
        """Set the root given the earlier steps. Gives whether the measurements' mixing is new."""
        rows = self.rows.rows_before(self.row_count.value)
        triangularise(rows, self.root, self.measurements.rounding, self._companion)
        return self.measurements.prepare(t)

    def updates(self, t: Word) -> Iterator[Update]:
        """For a `for` statement whose body runs after each measurement that some lane has."""
        for k in rolled(self.measurements.count):
            seen = self.measurements.is_seen(t, k)
            with when(any_lane(seen)):
                yield self._update(t, k, seen)

    def _update(self, t: Word, k: Word, seen: Mask) -> Update:
        measurements, companion = self.measurements, self._companion
        row, error = measurements.rows[k], measurements.deviation(k)
        exact = seen & (error == 0)
        with when(any_lane(exact)):
            self.verdict.report(exact & self._is_known(row), self.model.y, Problem.SINGULAR, t)
        gathering = Gathering(error, measurements.rounding)
        clear(self.gain)
        if companion:
            clear(companion.gain)
        for i in rolled(self.root.length):  # in this order the root stays triangular
            part = up_to(self.root[i], i)
            further = [(companion.gain, companion.root[i])] if companion else []
            gathering.take(select(seen, inner(part, row), 0), [(self.gain, part), *further])
        inverse: Vector = select(seen, 1 / gathering.length.value, 0)
        surprise: Vector = select(seen, (measurements.value(k) - inner(self.mean, row)) * inverse, 0)
        add_multiple(self.mean, surprise, self.gain)
        if companion:
            add_multiple(companion.mean, surprise, companion.gain)
        return Update(k, seen, surprise, inverse)

    def _is_known(self, row: View) -> Mask:
        """Whether the variance of `row @ state` is only what rounding left of terms that cancel.

        They must also nearly cancel in each row of the root, or a small row could hide behind a vague one.
        """
        variance, bound, cancels = Variable(row.zero), Variable(row.zero), Variable(row.zero == 0)
        for i in rolled(row.length):
            total, size = Variable(row.zero), Variable(row.zero)
            for j in rolled(i + 1):
                term = self.root[i, j] * row[j]
                total.value += term
                size.value += abs(term)
            variance.value = fma(total.value, total.value, variance.value)
            bound.value = fma(size.value, size.value, bound.value)
            cancels.value &= abs(total.value) <= size.value * ROUNDING**0.5
        return (variance.value < TINY) | (cancels.value & (variance.value <= bound.value * ROUNDING**2))

    def log_prob(self, t: Word) -> Vector:
        """Take a step's measurements, and give their log-density."""
        total = Variable(self.mean.zero)
        for update in self.updates(t):
            constant: Vector = _lanes.log(select(update.seen, update.inverse, 1)) - log(tau) / 2
            total.value += select(update.seen, fma(update.surprise * -0.5, update.surprise, constant), 0)
        return select(self.measurements.has_infinity.value, -inf, total.value)

    def load_move(self, t: Word) -> None:
        """The arrays that lead from step `t` to the next, for `move`."""
        for load in self._loaders:
            load(t)

    def move(self) -> None:
        states, rank = self.mean.length, self._noise_rank.value
        copy(self._offset, self._moved)
        add_combination(self._moved, self.mean, self.moves)
        copy(self._moved, self.mean)
        moved, rounding = self.rows.rows_before(states), self.measurements.rounding
        multiply_by_sparse(moved, self.root, self.moves, is_triangle=True, rounding=rounding)
        copy(self._noise.rows_before(rank), self.rows.rows_from(states))
        self.row_count.value = states + rank

    def steps(self) -> Iterator[Word]:
        """For a `for` statement whose body takes each step's measurements."""
        for t in rolled(self.model.steps):
            self.predict(t)
            yield t
            with when(t + 1 < self.model.steps):
                self.load_move(t)
                self.move()
