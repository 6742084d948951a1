"""The steps of the forward-backward algorithm in logs, which lose no state however far it falls behind.

A step's `prior` is the log-weight of each state before its emission, and its `scores` after. Both are known
only up to a constant, which goes into the `evidence`. The backward sweep carries the posterior itself.
Sequences share a vector's lanes, so each has its own `length`, and steps beyond that change nothing.
The loops are `rolled`, because they wait for exps either way and then compile sooner.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from numkern._lanes import Mask, Vector, any_lane, maximum, select, two_sum
from numkern._lanes.statements import rolled

from ..log_terms import log_of_weights, log_times, relative_weight
from ..sums import CompensatedSum, empty_sum
from . import Variable, View, Word, when


def backwards(count: Word) -> Iterator[Word]:
    for turn in rolled(count):
        yield count - 1 - turn


def before(t: Word, length: Vector) -> Mask:
    return length.like(t) < length


def is_last(t: Word, length: Vector) -> Mask:
    return length.like(t + 1) == length


def assign(target: View, source: View) -> None:
    for j in rolled(target.length):
        target[j] = source[j]


def carried(weight: Vector, amount: Vector) -> Vector:
    """Their product, where a 0 cancels even NaN: no path goes that way."""
    return select((weight == 0) | (amount == 0), 0, weight * amount)


def total_of(x: View) -> Vector:
    total = Variable(x.zero)
    for j in rolled(x.length):
        total.value += x[j]
    return total.value


def rebase(prior: View, emission: View, scores: View) -> tuple[Vector, Vector]:
    """Make `scores` the sum of the two, less the leading state's two parts, which are returned."""
    best, lead_prior, lead_emission = (Variable(scores.zero.like(x)) for x in (-inf, 0, 0))
    for j in rolled(scores.length):
        score = prior[j] + emission[j]
        leads = (score > best.value) & (score < inf)
        for variable, x in ((best, score), (lead_prior, prior[j]), (lead_emission, emission[j])):
            variable.value = select(leads, x, variable.value)
    for j in rolled(scores.length):
        scores[j] = log_times(prior[j] - lead_prior.value, emission[j] - lead_emission.value)
    return lead_prior.value, lead_emission.value


def weigh(scores: View, column: View | None, weights: View) -> Vector:
    """Make `weights` the softmax of `scores + column`, and return their logsumexp."""
    top, total = Variable(scores.zero.like(-inf)), Variable(scores.zero)
    for i in rolled(weights.length):
        weights[i] = term = scores[i] if column is None else log_times(scores[i], column[i])
        top.value = maximum(top.value, term)
    for i in rolled(weights.length):
        weights[i] = weight = relative_weight(weights[i], top.value)
        total.value += weight
    scale = 1 / total.value
    for i in rolled(weights.length):
        weights[i] = carried(weights[i], scale)
    return log_of_weights(top.value, total.value)


def advance(scores: View, transition: View, prior: View, weights: View) -> None:
    for j in rolled(prior.length):
        prior[j] = weigh(scores, transition.T[j], weights)


class Counts:
    """A matrix of compensated sums."""

    def __init__(self, totals: View, compensations: View) -> None:
        self._totals, self._compensations = totals, compensations
        totals.fill(0)
        compensations.fill(0)

    def add(self, i: Word, j: Word, x: Vector) -> None:
        self._totals[i, j], error = two_sum(self._totals[i, j], x)
        self._compensations[i, j] += error

    def finish(self, g: Vector) -> None:
        for i in rolled(self._totals.length):
            for j in rolled(self._totals.length):
                self._totals[i, j] = carried(self._totals[i, j] + self._compensations[i, j], g)


def retreat(
    scores: View, transition: View, later: View, earlier: View, weights: View, counts: Counts | None
) -> None:
    """A step's posterior, from the next step's."""
    earlier.fill(0)
    for j in rolled(later.length):
        weigh(scores, transition.T[j], weights)
        for i in rolled(later.length):
            earlier[i] += (pair := carried(weights[i], later[j]))
            if counts:
                counts.add(i, j, pair)
    scale = 1 / total_of(earlier)  # or rounding would add up along the chain
    for i in rolled(later.length):
        earlier[i] = carried(earlier[i], scale)


def forward(
    emission: View, transition: View, length: Vector, prior: View, kept: View | None, work: View
) -> CompensatedSum:
    """Take `prior` through the steps, and give the evidence. `kept` gets each step's scores."""
    evidence, scores, weights = empty_sum(prior.zero), work[0], work[1]
    for t in rolled(emission.length):
        for lead in rebase(prior, emission[t], scores):
            evidence.add(select(before(t, length), lead, 0))
        if kept:
            assign(kept[t], scores)
        with when(any_lane(is_last(t, length))):
            evidence.add(select(is_last(t, length), weigh(scores, None, weights), 0))
        advance(scores, transition, prior, weights)
    return evidence


def backward(
    transition: View, length: Vector, g: Vector, later: View, posterior: View, counts: Counts, work: View
) -> None:
    """Replace the scores that `forward` kept by `g` times the posterior."""
    earlier, weights = work[0], work[1]
    for t in backwards(posterior.length):
        retreat(posterior[t], transition, later, earlier, weights, counts)
        weigh(posterior[t], None, weights)
        for i in rolled(later.length):
            later[i] = select(is_last(t, length), weights[i], earlier[i])
            posterior[t, i] = carried(later[i], g)
