"""The kernels of chain_logsumexp, each for one sequence or one piece of a long one.

`length` counts the steps from the piece's start to the sequence's end, so it may lie beyond the piece.
"""

from __future__ import annotations

from math import inf

from numkern._lanes import Vector, any_lane, log, select
from numkern._lanes.statements import rolled

from ..log_terms import finite_or_zero
from ..sums import empty_sum
from . import Variable, View, Word, matrix_kernel, when
from . import chain_logs as logs
from .chain_logs import Counts, assign, backwards, before, carried, is_last, rebase, total_of, weigh
from .chain_scaled import Moves, Scaled, exponentiate


@matrix_kernel("(s,s)->(s,s),(s,s),(),()")
def moves(transition: View, leaving: View, entering: View) -> tuple[Vector, Vector]:
    return exponentiate(transition, leaving, entering)


@matrix_kernel("(t,s),(s,s),(s),(),(s,s),(),()->(s),(),()", scratch="(3,s)")
def forward(
    emission: View,
    transition: View,
    initial: View,
    length: Vector,
    entering: View,
    shift: Vector,
    least: Vector,
    onward: View,
    work: View,
) -> tuple[Vector, Vector]:
    """The next piece's prior, and the evidence in two parts. A sequence that has ended rests in state 0."""
    scaled = Scaled(emission, length, work)
    evidence, doubtful = scaled.forward(Moves(entering, shift, least), initial, None)
    high, low = map(Variable, evidence.parts())
    for j in rolled(onward.length):
        onward[j] = log(scaled.predicted[j])
    with when(any_lane(doubtful)):
        assign(onward, initial)
        high.value, low.value = logs.forward(emission, transition, length, onward, None, work).parts()
    for j in rolled(onward.length):
        onward[j] = select(before(emission.length, length), onward[j], select(j.equals(0), onward.zero, -inf))
    return high.value, low.value


@matrix_kernel(
    "(t,s),(s,s),(s),(),(s,s),(),(),(s,s),(s),()->(t,s),(s,s)", scratch="(4,s),(s,s),(s,block),(s,block)"
)
def forward_backward(
    emission: View,
    transition: View,
    initial: View,
    length: Vector,
    entering: View,
    shift: Vector,
    least: Vector,
    leaving: View,
    following: View,
    g: Vector,
    posterior: View,
    totals: View,
    work: View,
    compensations: View,
    ratios: View,
    filtered: View,
) -> None:
    """`g` times the posteriors and the expected counts. `following` is the next piece's first posterior."""
    scaled, later, counts = Scaled(emission, length, work), work[3], Counts(totals, compensations)
    for j in rolled(later.length):
        later[j] = select(before(emission.length, length), following[j], 0)
    doubtful = scaled.forward(Moves(entering, shift, least), initial, posterior)[1]
    in_logs = any_lane(doubtful | ~(total_of(later) < inf))
    with when(~in_logs):
        scaled.backward(leaving, g, later, posterior, counts, ratios, filtered)
    with when(in_logs):
        assign(prior := work[2], initial)
        logs.forward(emission, transition, length, prior, posterior, work)
        logs.backward(transition, length, g, later, posterior, counts, work)
    counts.finish(g)


@matrix_kernel("(p,s),(p,s),(q,s),(s)->(p,s),(p,s),()", scratch="(4,s)")
def join(
    high: View, low: View, onward: View, initial: View, priors: View, following: View, work: View
) -> Vector:
    """From `forward` of each piece and each state that it may start in, what lies on each piece's two sides.

    The pieces form a short chain of their own, with the evidence for emissions and `onward` for transitions.
    """
    evidence, (scores, weights, prior, later) = empty_sum(work.zero), (work[k] for k in range(4))

    def score(piece: Word) -> tuple[Vector, Vector]:
        leads = rebase(priors[piece], high[piece], scores)
        for j in rolled(scores.length):
            scores[j] += low[piece, j]
        return leads

    assign(prior, initial)
    for piece in rolled(high.length):
        assign(priors[piece], prior)
        for lead in score(piece):
            evidence.add(lead)
        logs.advance(scores, onward.rows_from(piece * scores.length), prior, weights)
    evidence.add(weigh(prior, None, later))
    for piece in backwards(high.length):
        assign(following[piece], later)
        score(piece)
        logs.retreat(scores, onward.rows_from(piece * scores.length), following[piece], later, weights, None)
    return evidence.rounded()


def _mean(weights: View, x: View, y: View | None) -> Vector:
    """Of `x + y`."""
    total = Variable(weights.zero)
    for i in rolled(weights.length):
        total.value += carried(weights[i], x[i] if y is None else x[i] + y[i])
    return total.value


@matrix_kernel("(t,s),(s,s),(s),(),(t,s),(s,s),(s),()->(t,s),(s,s),(t,s)", scratch="(5,s),(s,s)")
def curvature(
    emission: View,
    transition: View,
    initial: View,
    length: Vector,
    v_emission: View,
    v_transition: View,
    v_initial: View,
    g: Vector,
    v_posterior: View,
    totals: View,
    scores: View,
    work: View,
    compensations: View,
) -> None:
    """The tangents of `forward_backward`'s results, for whole sequences. `scores` is only work space."""
    weights, prior, v_prior, states = work[0], work[1], work[2], initial.length
    v_scores, counts = v_posterior, Counts(totals, compensations)
    assign(prior, initial)
    assign(v_prior, v_initial)
    for t in rolled(emission.length):
        rebase(prior, emission[t], scores[t])
        weigh(scores[t], None, weights)
        # Like the scores, their tangents matter only up to a constant, which would grow with `t`.
        centre = finite_or_zero(_mean(weights, v_prior, v_emission[t]))
        for j in rolled(states):
            v_scores[t, j] = v_prior[j] + v_emission[t, j] - centre
        for j in rolled(states):
            prior[j] = weigh(scores[t], transition.T[j], weights)
            v_prior[j] = _mean(weights, v_scores[t], v_transition.T[j])

    later, v_later, earlier, v_earlier = (work[k] for k in range(1, 5))
    later.fill(0)
    v_later.fill(0)
    for t in backwards(emission.length):
        weigh(scores[t], None, weights)
        centre = _mean(weights, v_scores[t], None)
        for i in rolled(states):
            earlier[i] = select(is_last(t, length), weights[i], 0)
            v_earlier[i] = carried(earlier[i], v_scores[t, i] - centre)
        for j in rolled(states):
            weigh(scores[t], transition.T[j], weights)
            centre = _mean(weights, v_scores[t], v_transition.T[j])
            for i in rolled(states):
                moved = carried(later[j], v_scores[t, i] + v_transition[i, j] - centre)
                counts.add(i, j, v_pair := carried(weights[i], v_later[j] + moved))
                earlier[i] += carried(weights[i], later[j])
                v_earlier[i] += v_pair
        scale, drift = 1 / total_of(earlier), total_of(v_earlier)
        for i in rolled(states):
            later[i] = carried(earlier[i], scale)
            v_later[i] = v_earlier[i] - carried(later[i], drift)
            v_posterior[t, i] = carried(v_later[i], g)
    counts.finish(g)
