"""A step's measurements, mixed so that their errors are independent. The filter then takes one at a time.

The `mixing` subtracts from each measurement what the errors of the earlier pivots say of its own. Its
determinant is 1, so the density stays as it was. It depends on which measurements are seen, and is found
again only when that changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf, nan

from numkern._lanes import Mask, Vector, any_lane, select, sqrt
from numkern._lanes.statements import rolled
from numkern._lanes.values import branch

from ..matrices import Variable, View, Word, when
from .model import Model, Verdict
from .roots import Elimination, pick_row
from .rows import Space, add_multiple, between, clear, copy_entries, inner, set_identity

# Of a term, when a sum that should have been 0 is told from one that is merely small.
ROUNDING = 2.0**-43


class Measurements:
    def __init__(self, model: Model, space: Space, verdict: Verdict) -> None:
        self._model, self._elimination = model, Elimination(space, "m")
        self.mixing, self.rows, self._given_rows = space.take("m,m"), space.take("m,d"), space.take("m,d")
        self._pattern, self._centred, self._deviations, self._spare = (space.take("m") for _ in range(4))
        self._no, self._never = self._pattern.zero != 0, model.steps < 0
        self.has_infinity = Variable(self._no)  # at the step that was prepared last
        self._has_rows = Variable(self._never)

        noise, correlated, exact = model.observation_cov, Variable(self._no), Variable(self._no)
        self._pattern.fill(1)
        for t, cov in noise.each_step():
            self._decorrelate(cov)
            self._elimination.judge(noise, cov, t, verdict)
            for i in rolled(cov.length):
                exact.value |= self._deviations[i] == 0
                for j in rolled(i):
                    correlated.value |= (cov[i, j] != 0) | (cov[j, i] != 0)
        self._is_mixed = any_lane(correlated.value)
        # Only a measurement with no error can have no predicted variance, and telling that takes exact zeros.
        self.rounding: Vector = select(exact.value, self._pattern.zero.like(ROUNDING), 0)
        self._has_exact = any_lane(exact.value)

    def roundings(self) -> Iterator[Vector | None]:
        """For a `for` statement whose body is compiled twice, once for when no lane has a `rounding`."""
        with when(self._has_exact):
            yield self.rounding
        with when(~self._has_exact):
            yield None

    @property
    def count(self) -> Word:
        return self.rows.length

    def _decorrelate(self, cov: View) -> None:
        mixing, deviations = self.mixing, self._deviations
        for pivots in self._elimination.attempts(cov, self._pattern):
            clear(deviations)
            set_identity(mixing)
            for pivot in pivots:
                pick_row(mixing, pivot.place, self._spare)
                deviation = sqrt(pivot.variance)
                for i in rolled(self.count):
                    is_pivot = pivot.place == deviation.like(i)
                    deviations[i] = select(is_pivot, deviation, deviations[i])
                    covariance: Vector = select(is_pivot, 0, pivot.row[i])
                    with when(any_lane(covariance != 0)):
                        add_multiple(mixing[i], -covariance / pivot.variance, self._spare)

    def prepare(self, t: Word, before_change: Callable[[], None] = lambda: None) -> Mask:
        """Make this the current step. Gives whether the mixing is new, as it is at the first one."""
        model, anything, differs = self._model, Variable(self._no), Variable(self._no)
        y, offset, cov = model.y.at(t), model.observation_offset.at(t), model.observation_cov.at(t)
        self.has_infinity.value = self._no
        for k in rolled(self.count):
            seen, infinite = self.is_seen(t, k), abs(y[k]) == inf
            self._centred[k] = select(infinite, nan, select(seen, y[k] - offset[k], 0))
            self.has_infinity.value |= infinite
            anything.value |= seen
            differs.value |= select(seen, y.zero.like(1), 0) != self._pattern[k]
            if model.observation_cov.varies:
                self._deviations[k] = sqrt(cov[k, k])
        is_stale = self._is_mixed
        if not model.observation_cov.varies:
            is_stale &= any_lane(anything.value & differs.value)
        with when(is_stale, likely=False):
            before_change()
            for k in rolled(self.count):
                pattern: Vector = select(self.is_seen(t, k), y.zero.like(1), 0)
                self._pattern[k] = select(anything.value, pattern, self._pattern[k])
            self._decorrelate(cov)
        is_new = is_stale | ~self._has_rows.value
        with when(~self._never if model.observation.varies else is_new):
            copy_entries(model.observation.at(t), self._given_rows)
            self.mix(self._given_rows, self.rows, self.rounding)
        self._has_rows.value = ~self._never
        return is_new

    def is_seen(self, t: Word, k: Word) -> Mask:
        y: Vector = self._model.y.view[t, k]
        return y == y

    def deviation(self, k: Word) -> Vector:
        """Of the error of mixed measurement `k`."""
        return self._deviations[k]

    def value(self, k: Word) -> Vector:
        return self.mixed(self._centred, k)

    def mixed(self, numbers: View, k: Word) -> Vector:
        """`(mixing @ numbers)[k]`."""
        return branch(self._is_mixed, lambda: inner(self.mixing[k], numbers), lambda: numbers[k])

    def sources(self, k: Word) -> Iterator[tuple[Word, Vector]]:
        """For a `for` statement over the measurements that are mixed into number `k`, with their weights."""
        first: Word = select(self._is_mixed, 0, k)
        for i in between(first, select(self._is_mixed, self.count, k + 1)):
            with when(any_lane(self.mixing[k, i] != 0)):
                yield i, self.mixing[k, i]

    def mix(self, rows: View, target: View, rounding: Vector | None = None) -> None:
        """Set `mixing @ rows`."""
        clear(target)
        for k in rolled(self.count):
            for i, weight in self.sources(k):
                add_multiple(target[k], weight, rows[i], rounding)
