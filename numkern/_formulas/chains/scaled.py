"""The scaled forward-backward algorithm: a product of a matrix and a vector a step, with no exp inside it.

It notices when a state's predicted probability is so small that underflow may have changed it, and the
caller then starts again in logs. A probability of 0 raises no doubt unless something was near underflow.
"""

from __future__ import annotations

import math
from math import inf, nan
from typing import NamedTuple

import numpy as np

from numkern._lanes import Mask, Vector, any_lane, exp_nonpositive, maximum, minimum, select
from numkern._lanes.elementary import log_of_normal
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, each, span, when
from ..matrices.sums import all_dots
from ..matrices.wide import along, fill, max_over, min_over, products, sum_over
from ..slices.sums import CompensatedSum, empty_sum
from .chain import Chain, Counts, assign, at_step, backwards, carried, is_varying
from .logs import rebase

ROWS = 4  # of the work space that `Scaled` takes


def _near_underflow(x: Vector) -> float:
    """The product of two numbers that are at least this is normal."""
    return 2 * math.sqrt(np.finfo(x.dtype).tiny)


def _trusted(x: Vector) -> float:
    """Beside the square of this, what underflow loses is less than a rounding error."""
    return math.pow(np.finfo(x.dtype).tiny, 0.35)


def is_moderate(g: Vector) -> Mask:
    """Whether the factors of the counts can take this cotangent without overflow or underflow."""
    return (g == 0) | (abs(g) > _trusted(g)) & (abs(g) < 1 / _trusted(g))


class Exps(NamedTuple):
    """The moves as factors."""

    entering: View  # `exp(arriving - shift)`
    # `shift`, which is NaN if a move is NaN or `+inf`, and the least factor of a move that is not forbidden
    bounds: View

    def at(self, t: Word) -> Exps:
        return Exps(self.entering[t], self.bounds[t]) if is_varying(self.entering) else self

    def fill_from(self, scores: View) -> None:
        """For one matrix."""
        part, least = Variable(scores.zero.like(-inf)), Variable(scores.zero.like(1))
        for j in each(scores.length):
            for i in along(scores[j], each):
                part.value = maximum(part.value, select(scores[j, i] < inf, scores[j, i], inf))
        top = max_over(scores, part.value)
        shift = select(top > -inf, top, 0)
        for j in each(scores.length):
            for i in along(scores[j], each):
                self.entering[j, i] = move = select(top < inf, exp_nonpositive(scores[j, i] - shift), 0)
                least.value = minimum(least.value, select(scores[j, i] > -inf, move, 1))
        self.bounds[0], self.bounds[1] = select(top < inf, shift, nan), min_over(scores, least.value)


class Scaled:
    """`predicted` holds the states' probabilities before a step's emission, and `joint` after it."""

    def __init__(self, chain: Chain, exps: Exps, work: View) -> None:
        self.chain, self.exps = chain, exps
        self.predicted, self.joint, self._first, self._edge = (work[k] for k in range(ROWS))

    def _observe(self, t: Word) -> tuple[Vector, Vector, Vector]:
        """Fill `joint`. Gives the shift in its exps, its sum, and its least entry for a possible state."""
        chain, joint, zero = self.chain, self.joint, self.joint.zero
        with when(at_edge := t.equals(0) | any_lane(chain.ends_at(t)), likely=False):
            chain.emitted(t, self._edge)
            with when(t.equals(0)):
                assign(self._edge, self._first)
        part, total, least = Variable(zero.like(-inf)), Variable(zero), Variable(zero.like(1))
        for j in along(joint, each):
            score = select(at_edge, self._edge[j], chain.emission[t, j])
            joint[j] = score = select(self.predicted[j] > 0, score, -inf)
            part.value = maximum(part.value, score)
        top = max_over(joint, part.value)
        for j in along(joint, each):
            score = joint[j]
            joint[j] = x = self.predicted[j] * exp_nonpositive(score - top)
            total.value += x
            least.value = minimum(least.value, select(score > -inf, x, 1))
        return top, sum_over(joint, total.value), min_over(joint, least.value)

    def _predict(self, t: Word, total: Vector, least: Vector) -> tuple[Vector, Mask]:
        """Fill `predicted` for the next step. Gives the shift in the moves, and whether there is doubt."""
        (entering, bounds), zero, predicted = self.exps.at(t), self.joint.zero, self.predicted
        scale, lowest = 1 / total, Variable(zero.like(1))
        if_zero = select(minimum(least, bounds[1]) < _near_underflow(zero), zero, 1)
        for j, x in products(entering, self.joint, predicted, self.chain.band):
            predicted[j] = x * scale
            lowest.value = minimum(lowest.value, select(x == 0, if_zero, x))
        faint = min_over(predicted, lowest.value) * scale < _trusted(zero)
        return bounds[0], faint | (bounds[0] != bounds[0])

    def forward(self, kept: View | None) -> tuple[CompensatedSum, Mask]:
        """The evidence, and whether it is in doubt. `kept` gets each step's `predicted`."""
        chain, zero = self.chain, self.joint.zero
        evidence, doubtful = empty_sum(zero), Variable(zero != 0)
        with when(chain.steps > 0):
            # The first step is taken in logs, since a fitted model's start has states far behind.
            for lead in rebase(chain.initial, chain.emitted(chain.steps.like(0), self._first), self._first):
                evidence.add(select(chain.length > 0, lead, 0))
        fill(self.predicted, 1)
        for t in rolled(chain.steps):
            live, moving = chain.has(t), chain.has(t + 1)
            with when(any_lane(live & ~doubtful.value), likely=True):
                if kept:
                    assign(kept[t], self.predicted)
                top, total, least = self._observe(t)
                doubtful.value |= live & ~(total > 0)
                evidence.add(select(live, top, 0))
                gain = Variable(select(live, log_of_normal(total), 0))
                with when(any_lane(moving), likely=True):
                    shift, doubt = self._predict(t, total, least)
                    doubtful.value |= moving & doubt
                    gain.value += select(moving, shift, 0)
                evidence.add(gain.value)
        return evidence, doubtful.value

    def retreat(
        self, t: Word, leaving: View, g: Vector, later: View, posterior: View, ratios: View, filtered: View
    ) -> None:
        """Make `later` step `t`'s posterior, and put `g` times that in place of what `forward` kept.

        The posterior of a move is `filtered[i] * leaving[i, j] * ratios[j]`.
        """
        chain, part = self.chain, Variable(later.zero)
        for j in along(later, each):
            ratios[j] = select(later[j] > 0, later[j] / self.predicted[j], 0)
            self.predicted[j] = posterior[t, j]
        self._observe(t)
        ending = select(chain.ends_at(t), 1, later.zero)
        for i, x in products(at_step(leaving, t), ratios, later, chain.band_at(t).T):
            later[i] = weight = select(chain.has(t), self.joint[i] * (x + ending), 0)
            part.value += weight
        total = sum_over(later, part.value)
        scale = select(total > 0, 1 / total, 0)
        for i in along(later, each):
            later[i] = weight = later[i] * scale
            posterior[t, i] = carried(weight, g)
            filtered[i] = select(chain.has(t + 1), self.joint[i] * scale, 0)

    def backward(
        self, g: Vector, later: View, posterior: View, counts: Counts, ratios: View, filtered: View
    ) -> None:
        """`retreat` through all steps. The counts of constant moves are added by blocks of steps."""
        chain, leaving = self.chain, self.exps.entering.mT
        if is_varying(leaving):
            for t in backwards(chain.steps):
                self.retreat(t, leaving, g, later, posterior, ratios.T[0], filtered.T[0])
                for j in rolled(later.length):
                    for i in along(later, within=chain.band_at(t).columns(j)):
                        counts.add(t, i, j, leaving[t, i, j] * (ratios[j, 0] * filtered[i, 0]))
            return
        for done in span(0, chain.steps, later.storage.block):
            count = (chain.steps - done).minimum(later.storage.block)
            first = chain.steps - done - count
            for k in backwards(count):
                self.retreat(first + k, leaving, g, later, posterior, ratios.T[k], filtered.T[k])
            for j, i, x in all_dots(ratios, filtered, count, chain.band):
                counts.add(first, i, j, leaving[i, j] * x)
