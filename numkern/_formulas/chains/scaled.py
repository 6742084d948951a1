"""The scaled forward-backward algorithm: a product of a matrix and a vector a step, with no exp inside it.

It notices when a state's predicted probability is so small that underflow may have changed it, and the
caller then starts again in logs. A probability of 0 raises no doubt unless something was near underflow.
"""

from __future__ import annotations

import math
from math import inf
from typing import NamedTuple

import numpy as np

from numkern._lanes import Mask, Vector, any_lane, exp_nonpositive, maximum, minimum, select
from numkern._lanes.elementary import log_of_normal, split_log
from numkern._lanes.statements import rolled
from numkern._lanes.statements import steps as steps_from

from ..matrices import Variable, View, Word, span, when
from ..matrices.sums import all_dots
from ..matrices.wide import along, fill, max_over, min_over, products, sum_over
from ..slices.sums import CompensatedSum, empty_sum
from .chain import Chain, Counts, assign, at_step, backwards, carried, is_varying, matrices_of
from .logs import rebase

ROWS = 4  # of the work space that `Scaled` takes
_STEPS_BETWEEN_TESTS = 32  # of whether any lane is still worth going on with


def _near_underflow(x: Vector) -> float:
    """The product of two numbers that are at least this is normal."""
    return 2 * math.sqrt(np.finfo(x.dtype).tiny)


def trusted(x: Vector) -> float:
    """Beside the square of this, what underflow loses is less than a rounding error."""
    return math.pow(np.finfo(x.dtype).tiny, 0.35)


def is_moderate(g: Vector) -> Mask:
    """Whether the factors of the counts can take this cotangent without overflow or underflow."""
    return (g == 0) | (abs(g) > trusted(g)) & (abs(g) < 1 / trusted(g))


class Exps(NamedTuple):
    """The moves as factors."""

    entering: View  # `exp(arriving - shift)`, or zeros if a move is NaN or `+inf`
    bounds: View  # `shift`, and 1 if no factor is near underflow without being forbidden, or else 0

    def at(self, t: Word) -> Exps:
        return Exps(self.entering[t], self.bounds[t]) if is_varying(self.entering) else self

    @classmethod
    def of(cls, arriving: View, entering: View, bounds: View) -> Exps:
        exps = cls(entering, bounds)
        for t in matrices_of(arriving):
            _shift(at_step(arriving, t), *exps.at(t))
        entering.apply(exp_nonpositive)
        return exps


def _shift(scores: View, shifted: View, bounds: View) -> None:
    """Take a matrix's largest entry from all of them, and fill in the `bounds` of `Exps`."""
    zero = scores.zero
    highest, lowest = Variable(zero.like(-inf)), Variable(zero.like(inf))
    for j in rolled(scores.length):
        for i in along(scores[j]):
            highest.value = maximum(
                highest.value, minimum(zero.like(inf), scores[j, i])
            )  # NaN counts as `+inf`
            lowest.value = minimum(lowest.value, select(scores[j, i] > -inf, scores[j, i], inf))
    top = max_over(scores, highest.value)
    shift = select(top > -inf, top, 0)
    for j in rolled(scores.length):
        for i in along(scores[j]):
            shifted[j, i] = maximum(zero.like(-inf), scores[j, i] - shift)  # which is never NaN
    is_faint = (top == inf) | (min_over(scores, lowest.value) - shift < math.log(_near_underflow(zero)))
    bounds[0], bounds[1] = shift, select(is_faint, zero, 1)


class Scaled:
    """`predicted` holds the states' probabilities before a step's emission, and `joint` after it."""

    def __init__(self, chain: Chain, exps: Exps, work: View) -> None:
        self.chain, self.exps = chain, exps
        self.predicted, self._joint, self._first, self._edge = (work[k] for k in range(ROWS))

    def _observe(self, t: Word, joint: View, kept: View | None) -> tuple[Vector, Vector, Vector]:
        """Fill `joint`. Gives the shift in its exps, its sum, and its least entry for a possible state."""
        chain, zero = self.chain, joint.zero
        with when(at_edge := t.equals(0) | chain.any_ends_at(t), likely=False):
            chain.emitted(t, self._edge)
            with when(t.equals(0)):
                assign(self._edge, self._first)
        part, total, least = Variable(zero.like(-inf)), Variable(zero), Variable(zero.like(1))
        for j in along(joint):
            score = select(at_edge, self._edge[j], chain.emission[t, j])
            joint[j] = score = select((predicted := self.predicted[j]) > 0, score, -inf)
            if kept:
                kept[t, j] = predicted
            part.value = maximum(part.value, score)
        top = max_over(joint, part.value)
        if is_alone := self._edge.storage.is_alone and not joint.storage.lane_group:
            for j in along(joint):  # one item's exps are quicker together, by whole vectors
                self._edge[j] = joint[j] - top
            self._edge.apply(exp_nonpositive)
        for j in along(joint):
            score = joint[j]
            joint[j] = x = self.predicted[j] * (self._edge[j] if is_alone else exp_nonpositive(score - top))
            total.value += x
            least.value = minimum(least.value, select(score > -inf, x, 1))
        return top, sum_over(joint, total.value), min_over(joint, least.value)

    def _predict(self, t: Word, joint: View, total: Vector, least: Vector) -> Vector:
        """Fill `predicted` for the next step. Gives its least entry, leaving out those that are surely 0."""
        (entering, bounds), zero, predicted = self.exps.at(t), self.predicted.zero, self.predicted
        scale, lowest = 1 / total, Variable(zero.like(1))
        if_zero = select(least < _near_underflow(zero), zero, bounds[1])
        for j, x in products(entering, joint, predicted, self.chain.band):
            predicted[j] = x * scale
            lowest.value = minimum(lowest.value, select(x == 0, if_zero, x))
        return min_over(predicted, lowest.value) * scale

    def forward(self, kept: View | None = None, joints: View | None = None) -> tuple[CompensatedSum, Mask]:
        """The evidence, and whether it is in doubt. `kept` and `joints` get each step's two rows."""
        chain, zero = self.chain, self.predicted.zero
        evidence, faintest, steps = (
            empty_sum(zero),
            Variable(zero.like(1)),
            chain.steps.minimum(chain.length.longest),
        )
        mantissa = Variable(zero.like(1))  # of the product of the steps' totals, which so share one log
        with when(steps > 0):
            # The first step is taken in logs, since a fitted model's start has states far behind.
            for lead in rebase(chain.initial, chain.emitted(steps.like(0), self._first), self._first):
                evidence.add(select(chain.length.own > 0, lead, 0))
        fill(self.predicted, 1)
        for first in steps_from(0, steps, _STEPS_BETWEEN_TESTS):
            with when(any_lane(chain.has(first) & (faintest.value >= trusted(zero)))):
                for k in rolled((steps - first).minimum(_STEPS_BETWEEN_TESTS)):
                    live, moving = chain.has(t := first + k), chain.has(t + 1)
                    joint = joints[t] if joints else self._joint
                    top, total, least = self._observe(t, joint, kept)
                    counted = select(live, maximum(zero, total), 1)  # which is 0 for NaN
                    faintest.value = minimum(faintest.value, counted)
                    mantissa.value, power = split_log(mantissa.value * counted)
                    gain = Variable(power * math.log(2))
                    with when(chain.any_has(t + 1), likely=True):
                        faintest.value = minimum(
                            faintest.value, select(moving, self._predict(t, joint, total, least), 1)
                        )
                        gain.value += select(moving, self.exps.at(t).bounds[0], 0)
                    evidence.add(select(live, top, 0))
                    evidence.add(gain.value)
        evidence.add(log_of_normal(mantissa.value))
        return evidence, faintest.value < trusted(zero)

    def retreat(
        self,
        t: Word,
        leaving: View,
        g: Vector,
        later: View,
        posterior: View,
        joint: View,
        ratios: View,
        filtered: View,
    ) -> None:
        """Make `later` step `t`'s posterior, and put `g` times that in place of the kept `predicted`.

        The posterior of a move is `filtered[i] * leaving[i, j] * ratios[j]`.
        """
        chain, part = self.chain, Variable(later.zero)
        for j in along(later):
            ratios[j] = select(later[j] > 0, later[j] / self.predicted[j], 0)
            self.predicted[j] = posterior[t, j]
        ending = select(chain.ends_at(t), 1, later.zero)
        for i, x in products(at_step(leaving, t), ratios, later, chain.band_at(t).T):
            later[i] = weight = select(chain.has(t), joint[i] * (x + ending), 0)
            part.value += weight
        total = sum_over(later, part.value)
        scale = select(total > 0, 1 / total, 0)
        for i in along(later):
            later[i] = weight = later[i] * scale
            posterior[t, i] = carried(weight, g)
            filtered[i] = select(chain.has(t + 1), joint[i] * scale, 0)

    def backward(
        self,
        g: Vector,
        later: View,
        posterior: View,
        counts: Counts,
        joints: View,
        ratios: View,
        filtered: View,
    ) -> None:
        """`retreat` through all steps. The counts of constant moves are added by blocks of steps."""
        chain, leaving = self.chain, self.exps.entering.mT
        if is_varying(leaving):
            for t in backwards(chain.steps):
                self.retreat(t, leaving, g, later, posterior, joints[t], ratios.T[0], filtered.T[0])
                for j in rolled(later.length):
                    for i in along(later, within=chain.band_at(t).columns(j)):
                        counts.add(t, i, j, leaving[t, i, j] * (ratios[j, 0] * filtered[i, 0]))
            return
        for done in span(0, chain.steps, later.storage.block):
            count = (chain.steps - done).minimum(later.storage.block)
            first = chain.steps - done - count
            for k in backwards(count):
                self.retreat(
                    first + k, leaving, g, later, posterior, joints[first + k], ratios.T[k], filtered.T[k]
                )
            for j, i, x in all_dots(ratios, filtered, count, chain.band):
                counts.add(first, i, j, leaving[i, j] * x)
