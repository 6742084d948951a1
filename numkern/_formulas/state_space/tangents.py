"""The derivative of each step's log-density along one direction, carried forward beside the filter.

`d_x` is the tangent of `x`. The state's tangents each have two parts:

    of its covariance    d_cov + root.T @ d_root + d_root.T @ root
    of its mean          d_mean + d_z @ root

The three covariances feed `d_cov`, since a singular one's root has no tangent. The transition and the
observation feed `d_root` and `d_z`, which go through the filter's rotations. In `d_cov` they would be as
large as a vague variance, and lose twice the digits when that cancels. The mixing of the measurements counts
as a constant, because the density does not depend on it.
"""

from __future__ import annotations

from numkern._lanes import Mask, Vector, any_lane, fma, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..matrices.wide import along
from .filtering import Filter, Record, Update
from .model import Model, Verdict
from .rotations import Turns, replay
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
    entries,
    inner,
    multiply,
    stretches,
    symmetrise,
)


class _Tangents:
    def __init__(self, kalman: Filter, space: Space, record: Record, d: Model) -> None:
        self._kalman, self._measurements, self._record, self._d = kalman, kalman.measurements, record, d
        self._d_mean, self._d_cov = space.take("d"), space.take("d,d")
        self._d_z, self._d_root = space.take("d"), space.take("d,d")
        self._d_rows, self._d_noise, self._d_centred = space.take("m,d"), space.take("m,m"), space.take("m")
        # An error's mean, and its covariance with the state, are 0 but have tangents.
        self._d_errors, self._d_cross = space.take("m"), space.take("m,d")
        self._has_cross = Variable(d.steps < 0)
        self._vector, self._matrix, self._d_transposed = space.take("d"), space.take("d,d"), space.take("d,d")
        self._spare_rows, self._spare_noise = space.take("m,d"), space.take("m,m")
        self._load_transition = d.transition.loader(lambda x, t: copy_entries(x.T, self._d_transposed))
        copy_entries(d.initial_mean.view, self._d_mean)
        symmetrise(d.initial_cov.view, self._d_cov)

    def prepare(self, t: Word, mixing_is_new: Mask) -> None:
        d, measurements, always = self._d, self._measurements, t > -1
        with when(always if d.observation.varies else mixing_is_new):
            copy_entries(d.observation.at(t), self._spare_rows)
            measurements.mix(self._spare_rows, self._d_rows)
        with when(always if d.observation_cov.varies else mixing_is_new):
            symmetrise(d.observation_cov.at(t), self._d_noise)
            measurements.mix(self._d_noise, self._spare_noise)
            copy_entries(self._spare_noise.T, self._d_noise)
            measurements.mix(self._d_noise, self._spare_noise)
            copy(self._spare_noise, self._d_noise)
            self._has_cross.value = ~always
            for i, j in entries(self._d_noise):
                self._has_cross.value |= (j < i) & any_lane(self._d_noise[i, j] != 0)
        for k in rolled(measurements.count):
            moved = d.y.at(t)[k] - d.observation_offset.at(t)[k]
            self._d_centred[k] = select(measurements.is_seen(t, k), moved, 0)
        clear(self._d_errors)
        clear(self._d_cross)

    def update(self, t: Word, update: Update) -> Vector:
        """Gives the tangent of the measurement's log-density."""
        kalman, k, pull = self._kalman, update.number, update.surprise * update.inverse
        row, d_row = self._measurements.rows[k], self._d_rows[k]
        d_by_row = inner(d_row, kalman.mean) - update.surprise * inner(d_row, kalman.gain)
        d_prediction = inner(row, self._d_mean) + d_by_row + self._d_errors[k]
        d_gap: Vector = select(update.seen, self._measurements.mixed(self._d_centred, k) - d_prediction, 0)
        add_multiple(self._d_mean, d_gap * update.inverse, kalman.gain)
        total = self._update_cov(update, pull) + self._update_root(t, update, pull) - pull * d_gap
        return select(update.seen, total, 0)

    def _update_cov(self, update: Update, pull: Vector) -> Vector:
        k, seen, inverse = update.number, update.seen, update.inverse
        row, gain, d_cross = self._measurements.rows[k], self._kalman.gain, self._vector
        copy(self._d_cross[k], d_cross)
        add_combination(d_cross, row, self._d_cov)
        d_variance: Vector = inner(row, d_cross) + inner(row, self._d_cross[k]) + self._d_noise[k, k]
        shrinking = -d_variance * inverse
        for j in along(row):
            self._d_mean[j] += select(seen, pull * fma(shrinking, gain[j], d_cross[j]), 0)
            d_cross[j] = select(seen, fma(shrinking * 0.5, gain[j], d_cross[j]) * inverse, 0)
        for i, j in stretches(self._d_cov):
            self._d_cov[i, j] -= fma(gain[i], d_cross[j], d_cross[i] * gain[j])
        with when(self._has_cross.value):
            for later in between(k + 1, self._measurements.count):
                d_joint: Vector = select(seen, self._d_noise[later, k] + inner(row, self._d_cross[later]), 0)
                self._d_errors[later] += pull * d_joint
                add_multiple(self._d_cross[later], -d_joint * inverse, gain)
        return fma(pull, pull, -inverse * inverse) * d_variance * 0.5

    def _update_root(self, t: Word, update: Update, pull: Vector) -> Vector:
        k, seen, surprise, inverse = update
        row, d_row, gain, d_gain = (
            self._measurements.rows[k],
            self._d_rows[k],
            self._kalman.gain,
            self._vector,
        )
        clear(d_gain)
        d_gathered = replay(self._record.updates.at(t).at(k), row.zero, self._d_z, [(d_gain, self._d_root)])
        d_length: Vector = select(seen, inner(d_gain, row) + inner(gain, d_row), 0)
        for j in along(row):
            self._d_mean[j] += fma(surprise, d_gain[j], -pull * d_length * gain[j])
        for i in rolled(row.length):  # the entry that the rotations made 0
            d_entry: Vector = select(
                seen, inner(self._d_root[i], row) + inner(self._kalman.root[i], d_row), 0
            )
            self._d_z[i] += pull * d_entry
            add_multiple(self._d_root[i], -d_entry * inverse, gain)
        return fma(surprise, d_gathered, fma(surprise, surprise, -1) * inverse * d_length)

    def move(self, t: Word) -> None:
        """With the filter's own."""
        kalman, d, d_rows, d_z = self._kalman, self._d, self._matrix, self._vector
        kalman.load_move(t)
        self._load_transition(t)
        copy_entries(d.transition_offset.at(t), self._vector)
        add_combination(self._vector, kalman.mean, self._d_transposed)
        add_combination(self._vector, self._d_mean, kalman.transposed)
        copy(self._vector, self._d_mean)

        multiply(self._matrix, self._d_cov, kalman.transposed)
        multiply(self._d_cov, self._matrix.T, kalman.transposed)
        for index in entries(self._d_cov):
            self._d_cov[index] += d.transition_cov.at(t)[index]
        symmetrise(self._d_cov, self._d_cov)

        multiply(d_rows, self._d_root, kalman.transposed)
        add_product(d_rows, kalman.root, self._d_transposed, is_triangle=True)
        copy(self._d_z, d_z)
        kalman.move(t)
        clear(self._d_root)
        for j in backwards(d_z.length):
            self._d_z[j] = replay(self._record.moves.at(t).at(j), d_z.zero, d_z, [(self._d_root[j], d_rows)])


def _turns(space: Space, shape: str, steps: Word) -> Turns:
    """For one step at a time."""
    views = (space.take(shape) for _ in Turns._fields)
    return Turns(*(View(x.storage, x.address, [steps, *x.shape], [steps.like(0), *x.strides]) for x in views))


def find_tangents(model: Model, space: Space, d: Model, d_log_prob: View) -> Verdict:
    record = Record(_turns(space, "d,d", model.steps), _turns(space, "m,d", model.steps))
    kalman = Filter(model, space, record)
    tangents = _Tangents(kalman, space, record, d)
    for t in rolled(model.steps):
        tangents.prepare(t, kalman.measurements.prepare(t))
        total = Variable(d_log_prob.zero)
        for update in kalman.updates(t):
            total.value += tangents.update(t, update)
        d_log_prob[t] = total.value
        with when(t + 1 < model.steps):
            tangents.move(t)
    return kalman.verdict
