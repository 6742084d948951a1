"""All the gradients of the log-densities, from one pass back through the filter.

It carries the gradients for the state's mean and covariance, rather than for a root, so they exist where a
covariance is singular. `by_x` is the gradient for `x`. The mixing of the measurements counts as a constant,
because the density does not depend on it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numkern._lanes import Mask, Vector, any_lane, fma, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..matrices.wide import along
from .filtering import Filter
from .measurements import Measurements
from .model import Model, Parameter, Verdict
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
    multiply_by_sparse,
    square,
    stretches,
)


class Wanted(NamedTuple):
    """The arguments whose gradients may cost more than the pass itself, so that a call can leave them out."""

    transition: Mask
    observation: Mask
    observation_cov: Mask

    @property
    def states(self) -> Mask:
        """Whether the pass needs the filter's means and covariances."""
        return self.transition | self.observation


COSTLY = Wanted._fields


class GradientTape(NamedTuple):
    """The state after each step, and each measurement's `Update`."""

    means: View
    roots: View
    gains: View
    surprises: View
    inverses: View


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


def _forward(kalman: Filter, tape: GradientTape, keeps_states: Mask) -> None:
    for t in kalman.steps():
        for update in kalman.updates(t):
            copy(kalman.gain, tape.gains[t, update.index])
            tape.surprises[t, update.index], tape.inverses[t, update.index] = update.surprise, update.inverse
        with when(keeps_states):
            copy(kalman.mean, tape.means[t])
            copy(kalman.root, tape.roots[t])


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
        multiply_by_sparse(self._spare, self._mixed, mixing)
        add_product(self.sum.total, mixing.T, self._spare)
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
    """The gradients for a mixed measurement's value and variance, and half that for its covariances."""

    value: Vector
    variance: Vector
    cross: View  # with the state


class _Backward:
    def __init__(self, kalman: Filter, space: Space, tape: GradientTape, by: Model, wanted: Wanted) -> None:
        self._model, self._measurements, self._tape, self._by = kalman.model, kalman.measurements, tape, by
        self._wanted = wanted
        self._by_mean, self._by_cov = space.take("d"), space.take("d,d")
        self._mean, self._cov, self._transition = space.take("d"), space.take("d,d"), space.take("d,d")
        self._cross, self._spare, self._product = space.take("d"), space.take("d"), space.take("d,d")
        self._load_transition = self._model.transition.loader(lambda x, t: copy_entries(x, self._transition))
        self._by_y = space.take("m")
        self._by_transition = _Sum(by.transition, space.take("d,d"))
        self._by_noise = _Sum(by.transition_cov, space.take("d,d"), symmetric=True)
        self._by_drift = _Sum(by.transition_offset, space.take("d"))
        self._by_rows = _Sum(by.observation, space.take("m,d"))
        self._errors = _Errors(space, self._measurements, by.observation_cov)
        self._by_offset = _Sum(by.observation_offset, space.take("m"))

    def run(self, g: View) -> None:
        moving, measuring = (
            (self._by_transition, self._by_noise, self._by_drift),
            (self._by_rows, self._by_offset),
        )
        for t in backwards(self._model.steps):
            with when(self._wanted.states):
                copy(self._tape.means[t], self._mean)
                square(self._tape.roots[t], self._cov)
            with when(t + 1 < self._model.steps):
                self._undo_move(t)
                for gradient in moving:
                    gradient.end_step(t)
            self._undo_measurements(t, g[t])
            for gradient in measuring:
                gradient.end_step(t)
            self._errors.end_step(t)
        for gradient in (*moving, *measuring):
            gradient.end()
        self._errors.end()
        copy_entries(self._by_mean, self._by.initial_mean.view)
        mirror(self._by_cov, self._by.initial_cov.view)

    def _undo_move(self, t: Word) -> None:
        by_mean, by_cov, product, transition = self._by_mean, self._by_cov, self._product, self._transition
        self._load_transition(t)
        for index in stretches(by_cov):
            self._by_noise.total[index] += by_cov[index]
        multiply_by_sparse(product, by_cov, transition)
        with when(self._wanted.transition):
            for i, j in stretches(product):
                total = Variable(product.zero)
                for k in rolled(by_mean.length):
                    total.value = fma(product[i, k], self._cov[k, j], total.value)
                self._by_transition.total[i, j] += fma(by_mean[i], self._mean[j], 2 * total.value)
        clear(by_cov)
        add_product(by_cov, transition.T, product)
        mirror(by_cov, by_cov)  # no measurement damps what rounding makes asymmetric
        for j in along(by_mean):
            self._by_drift.total[j] += by_mean[j]
            self._spare[j], by_mean[j] = by_mean[j], 0
        add_combination(by_mean, self._spare, transition)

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
        by_mean, by_cov, cross, row = self._by_mean, self._by_cov, self._cross, self._measurements.rows[k]
        gain, surprise, inverse = (
            self._tape.gains[t, k],
            self._tape.surprises[t, k],
            self._tape.inverses[t, k],
        )
        pull = surprise * inverse  # the distance from the prediction, over its variance
        clear(cross)
        add_combination(cross, gain, by_cov)
        for j in along(cross):
            cross[j] = fma(pull * 0.5, by_mean[j], -inverse * cross[j])
        through_mean = inner(by_mean, gain) * inverse
        direct = g * 0.5 * fma(pull, pull, -inverse * inverse)
        by_variance = fma(pull * -0.5, through_mean, direct) - inner(cross, gain) * inverse
        by = _ByMeasurement(fma(-g, pull, through_mean), by_variance, cross)
        with when(self._wanted.observation_cov):
            self._errors.undo(t, k, gain, pull, inverse, by)
        with when(self._wanted.observation):
            self._set_by_row(self._spare, gain, surprise, g * inverse, by)
        for i, weight in self._measurements.sources(k):
            self._by_y[i] = fma(weight, by.value, self._by_y[i])
            with when(self._wanted.observation):
                add_multiple(self._by_rows.total[i], weight, self._spare)
        add_multiple(by_mean, -by.value, row)
        add_multiple(cross, by_variance * 0.5, row)
        for i, j in stretches(by_cov):
            by_cov[i, j] += fma(row[i], cross[j], cross[i] * row[j])

    def _set_by_row(
        self, by_row: View, gain: View, surprise: Vector, weight: Vector, by: _ByMeasurement
    ) -> None:
        """It needs the state just after this measurement, which it then takes back to just before."""
        clear(by_row)
        add_combination(by_row, by.cross, self._cov)
        for j in along(by_row):
            by_row[j] = fma(-weight, gain[j], fma(-by.value, self._mean[j], 2 * by_row[j]))
        add_multiple(self._mean, -surprise, gain)
        for i in rolled(gain.length):
            add_multiple(self._cov[i], gain[i], gain)


def find_gradients(
    model: Model, space: Space, tape: GradientTape, g: View, by: Model, flags: Sequence[Vector]
) -> Verdict:
    """Of `g @ log_prob`. Any `flags` are 0 for each of `COSTLY` that is not wanted."""
    wanted = Wanted(*(any_lane(flag != 0) for flag in flags or [g.zero.like(1)] * len(COSTLY)))
    kalman = Filter(model, space)
    backward = _Backward(kalman, space, tape, by, wanted)
    _forward(kalman, tape, wanted.states)
    backward.run(g)
    return kalman.verdict
