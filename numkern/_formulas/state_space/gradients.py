"""All the gradients of the log-densities, from one pass back through the filter.

It is the transpose of `tangents.py`, whose names it shares: `by_x` is the gradient for `d_x`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numkern._lanes import Mask, Vector, any_lane, fma, select
from numkern._lanes.statements import rolled

from ..matrices import View, Word, when
from ..matrices.wide import along
from .filtering import Filter
from .measurements import Measurements
from .model import Model, Parameter, Verdict
from .rotations import replay, rotate
from .rows import (
    Space,
    add_combination,
    add_multiple,
    add_product,
    backwards,
    between,
    clear,
    copy,
    copy_entries,
    inner,
    mirror,
    multiply,
    stretches,
)
from .tape import Tape


class Wanted(NamedTuple):
    """The arguments whose gradients may cost more than the pass itself, so that a call can leave them out."""

    transition: Mask
    observation: Mask
    observation_cov: Mask

    @property
    def roots(self) -> Mask:
        return self.transition | self.observation


COSTLY = Wanted._fields


class _Sum:
    """A gradient that the steps add to. If its argument varies, each step has its own."""

    def __init__(self, result: Parameter, total: View, *, symmetric: bool = False) -> None:
        self._result, self.total, self._write = result, total, mirror if symmetric else copy_entries

    def end_step(self, t: Word) -> None:
        if self._result.varies:
            self._write(self.total, self._result.at(t))
            clear(self.total)

    def end(self) -> None:
        if not self._result.varies:
            self._write(self.total, self._result.view)


class _Errors:
    """The gradient for the covariance of a step's errors, which count as further coordinates of the state."""

    def __init__(self, space: Space, measurements: Measurements, result: Parameter) -> None:
        self._measurements, self._varies = measurements, result.varies
        self.sum = _Sum(result, space.take("m,m"), symmetric=True)
        self._mixed, self._spare = space.take("m,m"), space.take("m,m")  # added up until the mixing changes
        self._by_cross, self._by_values = space.take("m,d"), space.take("m")

    def undo(self, t: Word, k: Word, gain: View, pull: Vector, inverse: Vector, by: _ByMeasurement) -> None:
        measurements, row = self._measurements, self._measurements.rows[k]
        for later in between(k + 1, measurements.count):
            with when(any_lane(measurements.is_seen(t, later))):
                entry = fma(
                    pull * -0.5, self._by_values[later], -inverse * inner(gain, self._by_cross[later])
                )
                self._mixed[later, k] += entry
                add_multiple(self._by_cross[later], entry, row)
        self._mixed[k, k] += by.variance
        self._by_values[k] = by.value
        for j in along(row):
            self._by_cross[k, j] = fma(by.variance, row[j], by.cross[j])

    def unmix(self) -> None:
        mixing = self._measurements.mixing
        mirror(self._mixed, self._mixed)
        multiply(self._spare, self._mixed, mixing)
        add_product(self.sum.total, self._spare.T, mixing)
        clear(self._mixed)

    def before_change(self) -> None:
        if not self._varies:
            self.unmix()

    def end_step(self, t: Word) -> None:
        if self._varies:
            self.unmix()
        self.sum.end_step(t)

    def end(self) -> None:
        self.before_change()
        self.sum.end()


class _ByMeasurement(NamedTuple):
    """The gradients for what a mixed measurement has."""

    log_prob: Vector
    value: Vector
    variance: Vector
    cross: View  # half of that for its covariance with the state


class _Roots:
    """The gradients for the transition and the observation, which come through the root."""

    def __init__(self, space: Space, tape: Tape, by: Model) -> None:
        self._tape = tape
        self._by_z, self._by_root = space.take("d"), space.take("d,d")
        self._vector, self._gain, self._by_rows = space.take("d"), space.take("d"), space.take("d,d")
        self.by_transition = _Sum(by.transition, space.take("d,d"))
        self.by_observation, self.by_row = _Sum(by.observation, space.take("m,d")), space.take("d")

    def undo_move(self, t: Word, transition: View, by_mean: View, is_wanted: Mask) -> None:
        by_z, by_rows, root, mean = self._vector, self._by_rows, self._tape.roots[t], self._tape.means[t]
        clear(by_z)
        clear(by_rows)
        for j in rolled(by_z.length):
            turns = self._tape.record.moves.at(t).at(j)
            replay(turns, self._by_z[j], by_z, [(self._by_root[j], by_rows)], undo=True)
        copy(by_z, self._by_z)
        multiply(self._by_root, by_rows, transition)
        with when(is_wanted):
            for i in rolled(mean.length):
                add_multiple(self.by_transition.total[i], by_mean[i], mean)
            add_product(self.by_transition.total, by_rows.T, root)

    def undo_update(
        self, t: Word, k: Word, row: View, by_mean: View, by: _ByMeasurement, is_wanted: Mask
    ) -> None:
        """If the observation's gradient `is_wanted`, it sets `by_row` and takes the tape's state back."""
        tape, by_gain, turns = self._tape, self._vector, self._tape.record.updates.at(t).at(k)
        gain, surprise, inverse = tape.gains[t, k], tape.surprises[t, k], tape.inverses[t, k]
        by_length = -fma(surprise, by.value, by.log_prob * inverse)
        with when(is_wanted):
            add_multiple(tape.means[t], -surprise, gain)
            for j in along(row):
                self.by_row[j] = fma(by_length, gain[j], -by.value * tape.means[t, j])
        for i in rolled(row.length):
            by_entry = fma(surprise, self._by_z[i], -inner(self._by_root[i], gain)) * inverse
            add_multiple(self._by_root[i], by_entry, row)
            with when(is_wanted):
                add_multiple(self.by_row, by_entry, tape.roots[t, i])
        for j in along(row):
            by_gain[j] = fma(surprise, by_mean[j], by_length * row[j])
        replay(turns, by.log_prob * surprise, self._by_z, [(by_gain, self._by_root)], undo=True)
        with when(is_wanted):
            copy(gain, self._gain)
            for i, cosine, sine in turns.taken(undo=True):
                rotate(cosine, sine, self._gain, tape.roots[t, i])


class _Backward:
    def __init__(self, kalman: Filter, space: Space, tape: Tape, by: Model, wanted: Wanted) -> None:
        self._model, self._measurements, self._tape, self._by = kalman.model, kalman.measurements, tape, by
        self._wanted, self._roots = wanted, _Roots(space, tape, by)
        self._by_mean, self._by_cov, self._by_y = space.take("d"), space.take("d,d"), space.take("m")
        self._vector, self._matrix, self._transition = space.take("d"), space.take("d,d"), space.take("d,d")
        self._load_transition = self._model.transition.loader(lambda x, t: copy_entries(x, self._transition))
        self._by_noise = _Sum(by.transition_cov, space.take("d,d"), symmetric=True)
        self._by_drift = _Sum(by.transition_offset, space.take("d"))
        self._errors = _Errors(space, self._measurements, by.observation_cov)
        self._by_offset = _Sum(by.observation_offset, space.take("m"))

    def run(self, g: View) -> None:
        moving = self._roots.by_transition, self._by_noise, self._by_drift
        measuring = self._roots.by_observation, self._errors, self._by_offset
        for t in backwards(self._model.steps):
            with when(t + 1 < self._model.steps):
                self._undo_move(t)
                for each in moving:
                    each.end_step(t)
            self._undo_measurements(t, g[t])
            for gradient in measuring:
                gradient.end_step(t)
        for gradient in (*moving, *measuring):
            gradient.end()
        copy_entries(self._by_mean, self._by.initial_mean.view)
        mirror(self._by_cov, self._by.initial_cov.view)

    def _undo_move(self, t: Word) -> None:
        by_mean, by_cov, transition = self._by_mean, self._by_cov, self._transition
        self._load_transition(t)
        with when(self._wanted.roots):
            self._roots.undo_move(t, transition, by_mean, self._wanted.transition)
        for index in stretches(by_cov):
            self._by_noise.total[index] += by_cov[index]
        multiply(self._matrix, by_cov, transition)
        multiply(by_cov, self._matrix.T, transition)
        mirror(by_cov, by_cov)  # no measurement damps what rounding makes asymmetric
        for j in along(by_mean):
            self._by_drift.total[j] += by_mean[j]
            self._vector[j], by_mean[j] = by_mean[j], 0
        add_combination(by_mean, self._vector, transition)

    def _undo_measurements(self, t: Word, g: Vector) -> None:
        measurements = self._measurements
        measurements.prepare(t, self._errors.before_change)
        clear(self._by_y)
        for k in backwards(measurements.count):
            seen = measurements.is_seen(t, k)
            with when(any_lane(seen)):
                self._undo_update(t, k, select(seen, g, 0))
        for k in rolled(measurements.count):
            self._by.y.view[t, k] = by_value = select(measurements.is_seen(t, k), self._by_y[k], 0)
            self._by_offset.total[k] -= by_value

    def _undo_update(self, t: Word, k: Word, g: Vector) -> None:
        by_mean, by_cov, cross, row = self._by_mean, self._by_cov, self._vector, self._measurements.rows[k]
        gain, inverse, wanted = self._tape.gains[t, k], self._tape.inverses[t, k], self._wanted
        pull = self._tape.surprises[t, k] * inverse  # the distance from the prediction, over its variance
        clear(cross)
        add_combination(cross, gain, by_cov)
        for j in along(cross):
            cross[j] = fma(pull * 0.5, by_mean[j], -inverse * cross[j])
        through_mean = inner(by_mean, gain) * inverse
        direct = g * 0.5 * fma(pull, pull, -inverse * inverse)
        by_variance = fma(pull * -0.5, through_mean, direct) - inner(cross, gain) * inverse
        by = _ByMeasurement(g, fma(-g, pull, through_mean), by_variance, cross)
        with when(wanted.observation_cov):
            self._errors.undo(t, k, gain, pull, inverse, by)
        with when(wanted.roots):
            self._roots.undo_update(t, k, row, by_mean, by, wanted.observation)
        for i, weight in self._measurements.sources(k):
            self._by_y[i] = fma(weight, by.value, self._by_y[i])
            with when(wanted.observation):
                add_multiple(self._roots.by_observation.total[i], weight, self._roots.by_row)
        add_multiple(by_mean, -by.value, row)
        add_multiple(cross, by_variance * 0.5, row)
        for i, j in stretches(by_cov):
            by_cov[i, j] += fma(row[i], cross[j], cross[i] * row[j])


def find_gradients(
    model: Model, space: Space, tape: Tape, g: View, by: Model, flags: Sequence[Vector]
) -> Verdict:
    """Of `g @ log_prob`. Any `flags` are 0 for each of `COSTLY` that is not wanted."""
    wanted = Wanted(*(any_lane(flag != 0) for flag in flags or [g.zero.like(1)] * len(COSTLY)))
    tape = tape.with_states_only_if(wanted.roots)
    kalman = tape.fill(model, space)
    tape.cut_off(kalman.measurements, g)
    _Backward(kalman, space, tape, by, wanted).run(g)
    return kalman.verdict
