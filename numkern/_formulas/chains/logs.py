"""The steps of the forward-backward algorithm in logs, which lose no state however far it falls behind.

A step's `prior` is the log-weight of each state before its emission, and its `scores` after. Both are known
only up to a constant, which goes into the `evidence`. The backward sweep carries the posterior itself.
Sequences share a vector's lanes, so each has its own `length`, and steps beyond that change nothing.
`arriving` is the transposed transition matrix, and the counts are transposed like it.
The loops are `rolled`, because they wait for exps either way and then compile sooner.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from numkern._lanes import Mask, Vector, any_lane, maximum, select, two_sum
from numkern._lanes.statements import rolled

from ..log_terms import log_of_weights, log_times, relative_weight
from ..matrices import Variable, View, Word, when
from ..matrices.wide import along, fill, max_over, sum_over
from ..slices.sums import CompensatedSum, empty_sum


def backwards(count: Word) -> Iterator[Word]:
    for turn in rolled(count):
        yield count - 1 - turn


def before(t: Word, length: Vector) -> Mask:
    return length.like(t) < length


def is_last(t: Word, length: Vector) -> Mask:
    return length.like(t + 1) == length


def assign(target: View, source: View) -> None:
    for j in along(target):
        target[j] = source[j]


def carried(weight: Vector, amount: Vector) -> Vector:
    """Their product, where a 0 cancels even NaN: no path goes that way."""
    return select((weight == 0) | (amount == 0), 0, weight * amount)


def total_of(x: View) -> Vector:
    total = Variable(x.zero)
    for j in along(x):
        total.value += x[j]
    return sum_over(x, total.value)


def rebase(prior: View, emission: View, scores: View) -> tuple[Vector, Vector]:
    """Make `scores` the sum of the two, less the leading state's two parts, which are returned."""
    best, lead_prior, lead_emission = (Variable(scores.zero.like(x)) for x in (-inf, 0, 0))
    for j in along(scores):
        score = prior[j] + emission[j]
        leads = (score > best.value) & (score < inf)
        for variable, x in ((best, score), (lead_prior, prior[j]), (lead_emission, emission[j])):
            variable.value = select(leads, x, variable.value)
    if scores.storage.sharers:  # each has a leader, and both parts must come from the same one
        leads = best.value == max_over(scores, best.value)
        for variable in (lead_prior, lead_emission):
            own, variable.value = variable.value, max_over(scores, select(leads, variable.value, -inf))
            leads &= own == variable.value
    for j in along(scores):
        scores[j] = log_times(prior[j] - lead_prior.value, emission[j] - lead_emission.value)
    return lead_prior.value, lead_emission.value


def _exponentiate(scores: View, column: View | None, weights: View) -> tuple[Vector, Vector]:
    """Make `weights` the exps of `scores + column` less their maximum. Gives that, and the weights' sum."""
    part, total = Variable(scores.zero.like(-inf)), Variable(scores.zero)
    for i in along(weights):
        weights[i] = term = scores[i] if column is None else log_times(scores[i], column[i])
        part.value = maximum(part.value, term)
    top = max_over(weights, part.value)
    for i in along(weights):
        weights[i] = weight = relative_weight(weights[i], top)
        total.value += weight
    return top, sum_over(weights, total.value)


def weigh(scores: View, column: View | None, weights: View) -> Vector:
    """Make `weights` the softmax of `scores + column`, and return their logsumexp."""
    top, total = _exponentiate(scores, column, weights)
    scale = 1 / total
    for i in along(weights):
        weights[i] = carried(weights[i], scale)
    return log_of_weights(top, total)


def advance(scores: View, arriving: View, prior: View, weights: View) -> None:
    for j in rolled(prior.length):
        prior[j] = log_of_weights(*_exponentiate(scores, arriving[j], weights))


class Counts:
    """A matrix of compensated sums."""

    def __init__(self, totals: View, compensations: View) -> None:
        self._totals, self._compensations = totals, compensations
        for j in rolled(totals.length):
            fill(totals[j], 0)
            fill(compensations[j], 0)

    def add(self, i: Word, j: Word, x: Vector) -> None:
        """For the move from `i` to `j`."""
        self._totals[j, i], error = two_sum(self._totals[j, i], x)
        self._compensations[j, i] += error

    def finish(self, g: Vector) -> None:
        for j in rolled(self._totals.length):
            for i in along(self._totals[j]):
                self._totals[j, i] = carried(self._totals[j, i] + self._compensations[j, i], g)


def retreat(
    scores: View, arriving: View, later: View, earlier: View, weights: View, counts: Counts | None
) -> None:
    """A step's posterior, from the next step's."""
    fill(earlier, 0)
    for j in rolled(later.length):
        with when(any_lane(later[j] != 0)):  # in a chain that needs logs, most states weigh nothing
            weigh(scores, arriving[j], weights)
            for i in along(later):
                earlier[i] += (pair := carried(weights[i], later[j]))
                if counts:
                    counts.add(i, j, pair)
    scale = 1 / total_of(earlier)  # or rounding would add up along the chain
    for i in along(later):
        earlier[i] = carried(earlier[i], scale)


def forward(
    emission: View, arriving: View, length: Vector, prior: View, kept: View | None, work: View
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
        advance(scores, arriving, prior, weights)
    return evidence


def backward(
    arriving: View, length: Vector, g: Vector, later: View, posterior: View, counts: Counts, work: View
) -> None:
    """Replace the scores that `forward` kept by `g` times the posterior."""
    earlier, weights = work[0], work[1]
    for t in backwards(posterior.length):
        retreat(posterior[t], arriving, later, earlier, weights, counts)
        weigh(posterior[t], None, weights)
        for i in along(later):
            later[i] = select(is_last(t, length), weights[i], earlier[i])
            posterior[t, i] = carried(later[i], g)
