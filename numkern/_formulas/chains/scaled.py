"""The scaled forward-backward algorithm: a product of a matrix and a vector a step, with no exp inside it.

It notices when a state's predicted probability is so small that underflow may have changed it, and the
caller then starts again in logs. A probability of 0 raises no doubt unless something was near underflow.
"""

from __future__ import annotations

import math
from math import inf, nan
from typing import NamedTuple

import numpy as np

from numkern._lanes import Mask, Vector, exp_nonpositive, maximum, minimum, select
from numkern._lanes.elementary import log_of_normal

from ..matrices import Variable, View, Word, each, span
from ..matrices.sums import all_dots
from ..matrices.wide import along, fill, max_over, min_over, products, sum_over
from ..slices.sums import CompensatedSum, empty_sum
from .logs import Counts, assign, backwards, before, carried, is_last, rebase


def _near_underflow(x: Vector) -> float:
    """The product of two numbers that are at least this is normal."""
    return 2 * math.sqrt(np.finfo(x.dtype).tiny)


def _trusted(x: Vector) -> float:
    """Beside the square of this, what underflow loses is less than a rounding error."""
    return math.pow(np.finfo(x.dtype).tiny, 0.35)


def is_moderate(g: Vector) -> Mask:
    """Whether the factors of the counts can take this cotangent without overflow or underflow."""
    return (g == 0) | (abs(g) > _trusted(g)) & (abs(g) < 1 / _trusted(g))


def exponentiate(scores: View, exps: View) -> tuple[Vector, Vector]:
    """Fill in `Moves`."""
    part, least = Variable(exps.zero.like(-inf)), Variable(exps.zero.like(1))
    for j in each(scores.length):
        for i in along(scores[j], each):
            part.value = maximum(part.value, select(scores[j, i] < inf, scores[j, i], inf))
    top = max_over(scores, part.value)
    shift = select(top > -inf, top, 0)
    for j in each(scores.length):
        for i in along(scores[j], each):
            exps[j, i] = move = exp_nonpositive(scores[j, i] - shift)
            least.value = minimum(least.value, select(scores[j, i] > -inf, move, 1))
    return select(top < inf, shift, nan), min_over(scores, least.value)


class Moves(NamedTuple):
    entering: View  # `exp(transition - shift).T`
    shift: Vector  # NaN if `transition` holds NaN or `+inf`
    least: Vector  # of those that are not forbidden


class Scaled:
    """`predicted` holds the states' probabilities before a step's emission, and `joint` after it."""

    def __init__(self, emission: View, length: Vector, work: View) -> None:
        self.emission, self.length = emission, length
        self.predicted, self.joint, self._first = work[0], work[1], work[2]

    def _observe(self, t: Word) -> tuple[Vector, Vector, Vector]:
        """Fill `joint`. Gives the shift in its exps, its sum, and its least entry for a possible state."""
        joint, zero = self.joint, self.joint.zero
        part, total, least = Variable(zero.like(-inf)), Variable(zero), Variable(zero.like(1))
        for j in along(joint, each):
            score = select(t.equals(0), self._first[j], self.emission[t, j])
            joint[j] = score = select(self.predicted[j] > 0, score, -inf)
            part.value = maximum(part.value, score)
        top = max_over(joint, part.value)
        for j in along(joint, each):
            score = joint[j]
            joint[j] = x = self.predicted[j] * exp_nonpositive(score - top)
            total.value += x
            least.value = minimum(least.value, select(score > -inf, x, 1))
        return top, sum_over(joint, total.value), min_over(joint, least.value)

    def forward(self, moves: Moves, initial: View, kept: View | None) -> tuple[CompensatedSum, Mask]:
        """The evidence, and whether it is in doubt. `kept` gets each step's `predicted`."""
        length, zero, predicted = self.length, self.joint.zero, self.predicted
        evidence, doubtful = empty_sum(zero), Variable(moves.shift != moves.shift)
        # The first step is taken in logs, since a fitted model's start has states far behind.
        for lead in rebase(initial, self.emission[0], self._first):
            evidence.add(select(length > 0, lead, 0))
        fill(predicted, 1)
        for t in each(self.emission.length):
            if kept:
                assign(kept[t], predicted)
            top, total, least = self._observe(t)
            scale, lowest = 1 / total, Variable(zero.like(1))
            if_zero = select(minimum(least, moves.least) < _near_underflow(zero), zero, 1)
            for j, x in products(moves.entering, self.joint, predicted):
                predicted[j] = x * scale
                lowest.value = minimum(lowest.value, select(x == 0, if_zero, x))
            live, moving = before(t, length), before(t + 1, length)
            faint = min_over(predicted, lowest.value) * scale < _trusted(zero)
            doubtful.value |= live & ~(total > 0) | moving & faint
            evidence.add(select(live, top, 0))
            evidence.add(select(live, log_of_normal(total), 0) + select(moving, moves.shift, 0))
        return evidence, doubtful.value

    def retreat(
        self, t: Word, leaving: View, g: Vector, later: View, posterior: View, ratios: View, filtered: View
    ) -> None:
        """Make `later` step `t`'s posterior, and put `g` times that in place of what `forward` kept.

        The posterior of a move is `filtered[i] * leaving[i, j] * ratios[j]`.
        """
        length, part = self.length, Variable(later.zero)
        for j in along(later, each):
            ratios[j] = select(later[j] > 0, later[j] / self.predicted[j], 0)
            self.predicted[j] = posterior[t, j]
        self._observe(t)
        ending = select(is_last(t, length), 1, later.zero)
        for i, x in products(leaving, ratios, later):
            later[i] = weight = select(before(t, length), self.joint[i] * (x + ending), 0)
            part.value += weight
        total = sum_over(later, part.value)
        scale = select(total > 0, 1 / total, 0)
        for i in along(later, each):
            later[i] = weight = later[i] * scale
            posterior[t, i] = carried(weight, g)
            filtered[i] = select(before(t + 1, length), self.joint[i] * scale, 0)

    def backward(
        self,
        leaving: View,
        g: Vector,
        later: View,
        posterior: View,
        counts: Counts,
        ratios: View,
        filtered: View,
    ) -> None:
        """`retreat` through all steps. Counts are added by blocks of steps."""
        steps, block = posterior.length, later.storage.block
        for done in span(0, steps, block):
            count = (steps - done).minimum(block)
            for k in backwards(count):
                self.retreat(
                    steps - done - count + k, leaving, g, later, posterior, ratios.T[k], filtered.T[k]
                )
            for j, i, x in all_dots(ratios, filtered, count):
                counts.add(i, j, leaving[i, j] * x)
