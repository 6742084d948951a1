"""The tangents of the forward-backward algorithm, in logs. That of `x` is `v_x`."""

from __future__ import annotations

from numkern._lanes import Vector, any_lane, select
from numkern._lanes.statements import rolled

from ..log_terms import finite_or_zero
from ..matrices import Variable, View, when
from ..matrices.band import Range
from ..matrices.wide import along, fill, sum_over
from .chain import Chain, Counts, assign, at_step, backwards, carried
from .logs import IncomingMoves, rebase, total_of, weigh
from .sums import start_back

CURVING = "(t,s),(5,s),(s,s)"  # the cores of the scratch that `curvature` takes


def mean(weights: View, x: View, y: View | None, within: Range | None = None) -> Vector:
    """Of `x + y`."""
    total = Variable(weights.zero)
    for i in along(weights, within=within):
        total.value += carried(weights[i], x[i] if y is None else x[i] + y[i])
    return sum_over(weights, total.value)


def _forward(chain: Chain, v: Chain, scores: View, v_scores: View, v_prior: View, work: View) -> None:
    weights, prior, row = work[0], work[1], work[2]
    assign(prior, chain.initial)
    assign(v_prior, v.initial)
    for t in rolled(chain.steps):
        rebase(prior, chain.emitted(t, row), scores[t])
        weigh(scores[t], None, weights)
        # Like the scores, their tangents matter only up to a constant, which would grow with `t`.
        centre = finite_or_zero(mean(weights, v_prior, v.emitted(t, row)))
        for j in along(prior):
            v_scores[t, j] = v_prior[j] + row[j] - centre
        with when(chain.any_has(t + 1)):
            for j in rolled(prior.length):
                prior[j] = weigh(
                    scores[t], moves := IncomingMoves(at_step(chain.arriving, t), chain.band, j), weights
                )
                v_prior[j] = mean(weights, v_scores[t], at_step(v.arriving, t)[j], moves.sources)


def curvature(
    chain: Chain,
    v: Chain,
    following: View | None,
    v_following: View | None,
    g: Vector,
    v_posterior: View,
    totals: View,
    v_prior: View,
    scores: View,
    work: View,
    compensations: View,
) -> None:
    """The tangents of what `posteriors` gives, and of the next piece's prior."""
    v_scores, counts = v_posterior, Counts(totals, compensations, chain.band)
    _forward(chain, v, scores, v_scores, v_prior, work)
    weights, earlier, v_earlier = work[0], work[1], work[2]
    later, v_later = start_back(chain, following, work[3]), start_back(chain, v_following, work[4])
    for t in backwards(chain.steps):
        fill(earlier, 0)
        fill(v_earlier, 0)
        with when(chain.any_ends_at(t)):
            weigh(scores[t], None, weights)
            centre = mean(weights, v_scores[t], None)
            for i in along(later):
                earlier[i] = select(chain.ends_at(t), weights[i], 0)
                v_earlier[i] = carried(earlier[i], v_scores[t, i] - centre)
        for j in rolled(later.length):
            with when(any_lane((later[j] != 0) | (v_later[j] != 0))):
                moves = IncomingMoves(at_step(chain.arriving, t), chain.band, j)
                v_moves = at_step(v.arriving, t)[j]
                weigh(scores[t], moves, weights)
                centre = mean(weights, v_scores[t], v_moves, moves.sources)
                for i in along(later, within=moves.sources):
                    moved = carried(later[j], v_scores[t, i] + v_moves[i] - centre)
                    counts.add(t, i, j, v_pair := carried(weights[i], v_later[j] + moved))
                    earlier[i] += carried(weights[i], later[j])
                    v_earlier[i] += v_pair
        scale, drift = 1 / total_of(earlier), total_of(v_earlier)
        for i in along(later):
            later[i] = carried(earlier[i], scale)
            v_later[i] = v_earlier[i] - carried(later[i], drift)
            v_posterior[t, i] = carried(v_later[i], g)
    counts.finish(g)
