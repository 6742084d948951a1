"""The derivative of each step's log-density along one direction, carried forward beside the filter.

Each line is the transpose of one in `gradients.py`. `d_x` is the tangent of `x`.
"""

from __future__ import annotations

from numkern._lanes import Mask, Vector, any_lane, fma, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..matrices.wide import along
from .filtering import Filter, Update
from .model import Model, Verdict
from .rows import (
    Space,
    add_combination,
    add_multiple,
    add_product,
    between,
    clear,
    copy,
    copy_entries,
    entries,
    inner,
    multiply_by_sparse,
    square,
    stretches,
    symmetrise,
    up_to,
)


class _Tangents:
    def __init__(self, kalman: Filter, space: Space, d: Model) -> None:
        self._kalman, self._measurements, self._d = kalman, kalman.measurements, d
        self._d_mean, self._d_cov = space.take("d"), space.take("d,d")
        self._d_rows, self._d_noise, self._d_centred = space.take("m,d"), space.take("m,m"), space.take("m")
        # An error's mean, and its covariance with the state, are 0 but have tangents.
        self._d_errors, self._d_cross = space.take("m"), space.take("m,d")
        self._has_cross = Variable(d.steps < 0)
        self._vector, self._matrices = space.take("d"), (space.take("d,d"), space.take("d,d"))
        self._spare_rows, self._spare_noise = space.take("m,d"), space.take("m,m")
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

    def update(self, update: Update) -> Vector:
        """Gives the tangent of the measurement's log-density."""
        kalman, measurements, k, inverse = self._kalman, self._measurements, update.index, update.inverse
        row, d_row, gain, d_cross = measurements.rows[k], self._d_rows[k], kalman.gain, self._vector
        pull = update.surprise * inverse
        copy(self._d_cross[k], d_cross)
        add_combination(d_cross, row, self._d_cov)
        d_variance = inner(row, d_cross) + inner(row, self._d_cross[k]) + self._d_noise[k, k]
        for i in rolled(row.length):
            part = up_to(kalman.root[i], i)
            add_multiple(d_cross, inner(part, d_row), part)
        d_prediction = inner(row, self._d_mean) + inner(d_row, kalman.mean) + self._d_errors[k]
        d_value = measurements.mixed(self._d_centred, k) - d_prediction
        shift = fma(-pull, d_variance, d_value) * inverse
        for j in along(row):
            self._d_mean[j] += select(update.seen, fma(pull, d_cross[j], shift * gain[j]), 0)
            d_cross[j] = select(
                update.seen, fma(d_variance * inverse * -0.5, gain[j], d_cross[j]) * inverse, 0
            )
        for i, j in stretches(self._d_cov):
            self._d_cov[i, j] -= fma(gain[i], d_cross[j], d_cross[i] * gain[j])
        with when(self._has_cross.value):
            for later in between(k + 1, measurements.count):
                d_joint: Vector = select(
                    update.seen, self._d_noise[later, k] + inner(row, self._d_cross[later]), 0
                )
                self._d_errors[later] += pull * d_joint
                add_multiple(self._d_cross[later], -d_joint * inverse, gain)
        by_variance = 0.5 * fma(pull, pull, -inverse * inverse)
        return select(
            update.seen, fma(by_variance, d_variance, -pull * d_value) - inverse * inner(gain, d_row), 0
        )

    def move(self, t: Word) -> None:
        """Before the filter's own."""
        kalman, d, (cov, product) = self._kalman, self._d, self._matrices
        d_transition, d_mean, d_cov = d.transition.at(t), self._d_mean, self._d_cov
        for i in rolled(d_mean.length):
            total = Variable(d.transition_offset.at(t)[i])
            for j in rolled(d_mean.length):
                total.value = fma(d_transition[i, j], kalman.mean[j], total.value)
            self._vector[i] = total.value
        add_combination(self._vector, d_mean, kalman.moves)
        copy(self._vector, d_mean)
        square(kalman.root, cov)
        for index in stretches(cov):
            cov[index], product[index] = 2 * cov[index], 0
        add_product(product, d_transition, cov)
        add_product(product, kalman.moves.T, d_cov)
        multiply_by_sparse(d_cov, product, kalman.moves)
        for index in entries(d_cov):
            d_cov[index] += d.transition_cov.at(t)[index]
        symmetrise(d_cov, d_cov)


def find_tangents(model: Model, space: Space, d: Model, d_log_prob: View) -> Verdict:
    kalman = Filter(model, space)
    tangents = _Tangents(kalman, space, d)
    for t in rolled(model.steps):
        tangents.prepare(t, kalman.predict(t))
        total = Variable(d_log_prob.zero)
        for update in kalman.updates(t):
            total.value += tangents.update(update)
        d_log_prob[t] = total.value
        with when(t + 1 < model.steps):
            kalman.load_move(t)
            tangents.move(t)
            kalman.move()
    return kalman.verdict
