"""The steps of the forward-backward algorithm in logs, which lose no state however far it falls behind.

A step's `prior` is the log-weight of each state before its emission, and its `scores` after. Both are known
only up to a constant, which goes into the `evidence`. The backward sweep carries the posterior itself.
The loops are `rolled`, because they wait for exps either way and then compile sooner.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf

from numkern._lanes import Vector, any_lane, maximum, select
from numkern._lanes.statements import rolled

from ..log_terms import log_of_weights, log_times, relative_weight
from ..matrices import Variable, View, Word, when
from ..matrices.band import Band, Range
from ..matrices.wide import along, fill, max_over, sum_over
from ..slices.sums import CompensatedSum, empty_sum
from .chain import Chain, Counts, assign, at_step, backwards, carried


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
    if scores.storage.lane_group:  # each has a leader, and both parts must come from the same one
        leads = best.value == max_over(scores, best.value)
        for variable in (lead_prior, lead_emission):
            own, variable.value = variable.value, max_over(scores, select(leads, variable.value, -inf))
            leads &= own == variable.value
    for j in along(scores):
        scores[j] = log_times(prior[j] - lead_prior.value, emission[j] - lead_emission.value)
    return lead_prior.value, lead_emission.value


class IncomingMoves:
    """The moves into one state, from the `sources` that its band has."""

    def __init__(self, arriving: View, band: Band, state: Word) -> None:
        self.scores: View = arriving[state]
        self.sources: Range = band.columns(state)


def exponentiate(scores: View, moves: IncomingMoves | None, weights: View) -> tuple[Vector, Vector]:
    """Make `weights` the exps of `scores + moves` less their maximum. Gives that, and the weights' sum."""
    part, total = Variable(scores.zero.like(-inf)), Variable(scores.zero)
    within = moves.sources if moves else None
    for i in along(weights, within=within):
        weights[i] = term = log_times(scores[i], moves.scores[i]) if moves else scores[i]
        part.value = maximum(part.value, term)
    top = max_over(weights, part.value)
    for i in along(weights, within=within):
        weights[i] = weight = relative_weight(weights[i], top)
        total.value += weight
    return top, sum_over(weights, total.value)


def weigh(scores: View, moves: IncomingMoves | None, weights: View) -> Vector:
    """Make `weights` the softmax of `scores + moves`, and return their logsumexp."""
    top, total = exponentiate(scores, moves, weights)
    scale = 1 / total
    for i in along(weights, within=moves.sources if moves else None):
        weights[i] = carried(weights[i], scale)
    return log_of_weights(top, total)


def advance(scores: View, arriving: View, band: Band, prior: View, weights: View, totals: View) -> None:
    for j in rolled(prior.length):
        prior[j], totals[j] = exponentiate(scores, IncomingMoves(arriving, band, j), weights)
    for j in along(prior):  # in a loop of their own, the logs do not wait for the exps
        prior[j] = log_of_weights(prior[j], totals[j])


def retreat(
    scores: View,
    arriving: View,
    band: Band,
    later: View,
    earlier: View,
    weights: View,
    count: Callable[[Word, Word, Vector], None] | None = None,
) -> None:
    """A step's posterior, from the next step's. `count` gets each move's two states and its posterior."""
    fill(earlier, 0)
    for j in rolled(later.length):
        with when(any_lane(later[j] != 0)):  # in a chain that needs logs, most states weigh nothing
            total = exponentiate(scores, moves := IncomingMoves(arriving, band, j), weights)[1]
            share = carried(later[j], 1 / total)
            for i in along(later, within=moves.sources):
                earlier[i] += (pair := carried(weights[i], share))
                if count:
                    count(i, j, pair)
    scale = 1 / total_of(earlier)  # or rounding would add up along the chain
    for i in along(later):
        earlier[i] = carried(earlier[i], scale)


def keep(chain: Chain, t: Word, scores: View, kept: View) -> None:
    for j in along(scores):
        kept[t, j] = select(chain.has(t), scores[j], -inf)


def forward(chain: Chain, prior: View, kept: View | None, work: View) -> CompensatedSum:
    """Give the evidence, and leave the next piece's `prior`. `kept` gets each step's scores."""
    evidence, scores, weights = empty_sum(prior.zero), work[0], work[1]
    assign(prior, chain.initial)
    for t in rolled(chain.steps):
        for lead in rebase(prior, chain.emitted(t, scores), scores):
            evidence.add(select(chain.has(t), lead, 0))
        if kept:
            keep(chain, t, scores, kept)
        with when(chain.any_ends_at(t)):
            evidence.add(select(chain.ends_at(t), weigh(scores, None, weights), 0))
        with when(chain.any_has(t + 1)):
            advance(scores, at_step(chain.arriving, t), chain.band, prior, weights, work[3])
    return evidence


def backward(chain: Chain, g: Vector, later: View, posterior: View, counts: Counts, work: View) -> None:
    """Replace the scores that `forward` kept by `g` times the posterior."""
    earlier, weights = work[0], work[1]
    for t in backwards(chain.steps):
        arriving = at_step(chain.arriving, t)
        retreat(posterior[t], arriving, chain.band, later, earlier, weights, partial(counts.add, t))
        with when(chain.any_ends_at(t)):
            weigh(posterior[t], None, weights)
        for i in along(later):
            later[i] = select(chain.ends_at(t), weights[i], earlier[i])
            posterior[t, i] = carried(later[i], g)
