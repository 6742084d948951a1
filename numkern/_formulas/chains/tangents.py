"""The tangents of the forward-backward algorithm, in logs. That of `x` is `v_x`."""

from __future__ import annotations

from numkern._lanes import Vector, any_lane, select
from numkern._lanes.statements import rolled

from ..log_terms import finite_or_zero
from ..matrices import Variable, View, matrix_kernel, when
from ..matrices.wide import along, sum_over
from .logs import Counts, assign, backwards, before, carried, is_last, rebase, total_of, weigh
from .sweeps import start_back


def mean(weights: View, x: View, y: View | None) -> Vector:
    """Of `x + y`."""
    total = Variable(weights.zero)
    for i in along(weights):
        total.value += carried(weights[i], x[i] if y is None else x[i] + y[i])
    return sum_over(weights, total.value)


@matrix_kernel(
    "(t,s),(s),(),(s,s),(s),(),(t,s),(s),(s,s),(s)->(t,s),(s,s),(s),(t,s)", scratch="(5,s),(s,s)", large=True
)
def curvature(
    emission: View,
    initial: View,
    length: Vector,
    arriving: View,
    following: View,
    g: Vector,
    v_emission: View,
    v_initial: View,
    v_arriving: View,
    v_following: View,
    v_posterior: View,
    totals: View,
    v_prior: View,
    scores: View,
    work: View,
    compensations: View,
) -> None:
    """The tangents of `forward_backward`'s results and of the next piece's prior. `scores` is work space."""
    weights, prior, states = work[0], work[1], initial.length
    v_scores, counts = v_posterior, Counts(totals, compensations)
    assign(prior, initial)
    assign(v_prior, v_initial)
    for t in rolled(emission.length):
        rebase(prior, emission[t], scores[t])
        weigh(scores[t], None, weights)
        # Like the scores, their tangents matter only up to a constant, which would grow with `t`.
        centre = finite_or_zero(mean(weights, v_prior, v_emission[t]))
        for j in along(prior):
            v_scores[t, j] = v_prior[j] + v_emission[t, j] - centre
        for j in rolled(states):
            prior[j] = weigh(scores[t], arriving[j], weights)
            v_prior[j] = mean(weights, v_scores[t], v_arriving[j])

    later, v_later, earlier, v_earlier = (work[k] for k in range(1, 5))
    start_back(following, before(emission.length, length), later)
    start_back(v_following, before(emission.length, length), v_later)
    for t in backwards(emission.length):
        weigh(scores[t], None, weights)
        centre = mean(weights, v_scores[t], None)
        for i in along(later):
            earlier[i] = select(is_last(t, length), weights[i], 0)
            v_earlier[i] = carried(earlier[i], v_scores[t, i] - centre)
        for j in rolled(states):
            with when(any_lane((later[j] != 0) | (v_later[j] != 0))):
                weigh(scores[t], arriving[j], weights)
                centre = mean(weights, v_scores[t], v_arriving[j])
                for i in along(later):
                    moved = carried(later[j], v_scores[t, i] + v_arriving[j, i] - centre)
                    counts.add(i, j, v_pair := carried(weights[i], v_later[j] + moved))
                    earlier[i] += carried(weights[i], later[j])
                    v_earlier[i] += v_pair
        scale, drift = 1 / total_of(earlier), total_of(v_earlier)
        for i in along(later):
            later[i] = carried(earlier[i], scale)
            v_later[i] = v_earlier[i] - carried(later[i], drift)
            v_posterior[t, i] = carried(v_later[i], g)
    counts.finish(g)
