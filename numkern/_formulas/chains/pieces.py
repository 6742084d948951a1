"""The pieces of a long sequence form a short chain of their own, which these kernels sweep.

`high`, `low` and `onward` are `forward`'s results for each piece and each state that it may start in. The
evidence, `high + low`, is the short chain's emission, and `onward` holds its transitions, a matrix a step.
"""

from __future__ import annotations

from numkern._lanes import Vector
from numkern._lanes.statements import rolled

from ..log_terms import finite_or_zero
from ..matrices import View, Word, matrix_kernel
from ..matrices.band import Band
from ..slices.sums import empty_sum
from .chain import assign, backwards, carried
from .logs import IncomingMoves, advance, rebase, retreat, weigh
from .tangents import mean


def _score(piece: Word, priors: View, high: View, low: View, scores: View) -> tuple[Vector, Vector]:
    leads = rebase(priors[piece], high[piece], scores)
    for j in rolled(scores.length):
        scores[j] += low[piece, j]
    return leads


def _arriving(piece: Word, onward: View) -> tuple[View, Band]:
    return onward[piece].T, Band.whole(onward.shape[-1])


@matrix_kernel("(p,s),(p,s),(p,s,s),(s)->(p,s),(p,s),()", scratch="(4,s)", large=True)
def join(
    high: View, low: View, onward: View, initial: View, priors: View, following: View, work: View
) -> Vector:
    """Each piece's prior, the posterior that follows it, and the whole sequence's evidence."""
    evidence, (scores, weights, prior, later) = empty_sum(work.zero), (work[k] for k in range(4))
    assign(prior, initial)
    for piece in rolled(high.length):
        assign(priors[piece], prior)
        for lead in _score(piece, priors, high, low, scores):
            evidence.add(lead)
        advance(scores, *_arriving(piece, onward), prior, weights, later)
    evidence.add(weigh(prior, None, later))
    for piece in backwards(high.length):
        assign(following[piece], later)
        _score(piece, priors, high, low, scores)
        retreat(scores, *_arriving(piece, onward), following[piece], later, weights)
    return evidence.rounded()


@matrix_kernel("(p,s),(p,s),(p,s,s),(p,s),(p,s),(s)->(p,s)", scratch="(3,s)", large=True)
def prior_tangents(
    high: View, low: View, onward: View, priors: View, own: View, v_initial: View, v_priors: View, work: View
) -> None:
    """`own` is what each piece hands on to the next if its prior is held still."""
    scores, weights, v_prior = (work[k] for k in range(3))
    assign(v_prior, v_initial)
    for piece in rolled(high.length):
        _score(piece, priors, high, low, scores)
        weigh(scores, None, weights)
        centre = finite_or_zero(mean(weights, v_prior, None))
        for j in rolled(scores.length):
            v_priors[piece, j] = v_prior[j] - centre
        for j in rolled(scores.length):
            weigh(scores, IncomingMoves(*_arriving(piece, onward), j), weights)
            v_prior[j] = own[piece, j] + mean(weights, v_priors[piece], None)


@matrix_kernel("(p,s),(p,s),(p,s,s),(p,s),(p,s)->(p,s)", scratch="(3,s)", large=True)
def following_tangents(
    high: View, low: View, onward: View, priors: View, own: View, v_following: View, work: View
) -> None:
    """`own` is the tangent of each piece's first posterior if the one that follows it is held still."""
    scores, weights, v_later = (work[k] for k in range(3))
    v_later.fill(0)
    for piece in backwards(high.length):
        assign(v_following[piece], v_later)
        assign(v_later, own[piece])
        _score(piece, priors, high, low, scores)
        for j in rolled(scores.length):
            weigh(scores, IncomingMoves(*_arriving(piece, onward), j), weights)
            for i in rolled(scores.length):
                v_later[i] += carried(weights[i], v_following[piece, j])
