"""The Kalman filter on roots of covariances.

A state is `mean + z @ root`, for a standard normal `z` and a lower triangle `root`. Rotating rows changes `z`
but not the covariance, `root.T @ root`. No variance is ever subtracted from another, so a vague start costs
few digits, and a covariance may be singular.

A move adds the rows of `root @ transition.T` to the root of the noise. A measurement has a column of its own,
which says how much each row adds to it. That column is gathered into the row of its error, which becomes the
`gain` and carries all that the measurement says. The rows that are left are the root given the measurement.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, log, tau
from typing import NamedTuple

from numkern import _lanes
from numkern._lanes import Mask, Vector, any_lane, fma, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from .measurements import ROUNDING, Measurements
from .model import Model, Parameter, Problem, Verdict
from .roots import Elimination
from .rotations import Gathering, Turns, add_rows
from .rows import (
    TINY,
    Space,
    add_combination,
    add_multiple,
    clear,
    copy,
    copy_entries,
    inner,
    multiply,
)


class Update(NamedTuple):
    """What one measurement did. In a lane where it is missing, the numbers and the filter's `gain` are 0."""

    number: Word
    seen: Mask
    surprise: Vector  # its distance from the prediction, in deviations
    inverse: Vector  # of the predicted deviation


class Record(NamedTuple):
    """Where a filter writes each step's rotations: for each column of its move, and for each measurement."""

    moves: Turns
    updates: Turns


class Filter:
    """At each step, `prepare` the measurements and take their `updates`. Between two steps, `move`."""

    def __init__(self, model: Model, space: Space, record: Record | None = None) -> None:
        self.model, self.verdict, self._record = model, Verdict(model), record
        self.mean, self.root = space.take("d"), space.take("d,d")
        self.gain = space.take("d")  # how far a surprise of 1 moves the mean
        self.transposed = space.take("d,d")  # the transition
        self._rows, self._noise_root = space.take("d,d"), space.take("d,d")
        self._offset, self._moved, self._elimination = (
            space.take("d"),
            space.take("d"),
            Elimination(space, "d"),
        )
        self.measurements = Measurements(model, space, self.verdict)
        noise = model.transition_cov
        self._loaders = [
            model.transition.loader(lambda matrix, t: copy_entries(matrix.T, self.transposed)),
            noise.loader(lambda cov, t: self._find_root(noise, cov, t, self._noise_root)),
            model.transition_offset.loader(lambda offset, t: copy_entries(offset, self._offset)),
        ]
        copy_entries(model.initial_mean.view, self.mean)
        self._find_root(model.initial_cov, model.initial_cov.view, 0, self.root)

    def _find_root(self, parameter: Parameter, cov: View, t: Word | int, root: View) -> None:
        rank = self._elimination.find_root(cov, self._rows)
        self._elimination.judge(parameter, cov, t, self.verdict)
        clear(root)
        add_rows(root, self._rows.rows_before(rank), self.measurements.rounding)

    def updates(self, t: Word) -> Iterator[Update]:
        """For a `for` statement whose body runs after each measurement that some lane has."""
        for k in rolled(self.measurements.count):
            seen = self.measurements.is_seen(t, k)
            with when(any_lane(seen)):
                yield self._update(t, k, seen)

    def _update(self, t: Word, k: Word, seen: Mask) -> Update:
        measurements = self.measurements
        row, error = measurements.rows[k], measurements.deviation(k)
        exact = seen & (error == 0)
        with when(any_lane(exact)):
            self.verdict.report(exact & self._is_known(row), self.model.y, Problem.SINGULAR, t)
        clear(self.gain)
        turns = self._record and self._record.updates.at(t).at(k)
        gathering = Gathering(self.gain, error, turns)
        for rounding in measurements.roundings():
            for i in rolled(self.root.length):  # in this order the root stays triangular
                part = self.root[i].rows_before(i + 1)
                gathering.take(i, part, select(seen, inner(part, row), 0), rounding)
        inverse: Vector = select(seen, 1 / gathering.length.value, 0)
        surprise: Vector = select(seen, (measurements.value(k) - inner(self.mean, row)) * inverse, 0)
        add_multiple(self.mean, surprise, self.gain)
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
        """Take a step's `updates`, and give their log-density."""
        total = Variable(self.mean.zero)
        for update in self.updates(t):
            constant: Vector = _lanes.log(select(update.seen, update.inverse, 1)) - log(tau) / 2
            total.value += select(update.seen, fma(update.surprise * -0.5, update.surprise, constant), 0)
        return select(self.measurements.has_infinity.value, -inf, total.value)

    def load_move(self, t: Word) -> None:
        """The arrays that lead from step `t` to the next."""
        for load in self._loaders:
            load(t)

    def move(self, t: Word) -> None:
        """After `load_move`."""
        copy(self._offset, self._moved)
        add_combination(self._moved, self.mean, self.transposed)
        copy(self._moved, self.mean)
        for rounding in self.measurements.roundings():
            multiply(self._rows, self.root, self.transposed, is_triangle=True, rounding=rounding)
            copy(self._noise_root, self.root)
            add_rows(self.root, self._rows, rounding, self._record and self._record.moves.at(t))

    def steps(self) -> Iterator[Word]:
        """For a `for` statement whose body takes each step's `updates`."""
        for t in rolled(self.model.steps):
            self.measurements.prepare(t)
            yield t
            with when(t + 1 < self.model.steps):
                self.load_move(t)
                self.move(t)
