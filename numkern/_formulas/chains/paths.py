"""Single paths through a chain: the best one, and one drawn at random.

Both go back through the scores that a forward sweep kept, and choose each state given the next. So there is
no table of pointers. A state is a whole number held as a float, and -1 where there is none.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, nan
from typing import Any

from numkern._lanes import Mask, Vector, any_lane, fma, maximum, minimum, select
from numkern._lanes.statements import repeat_while, rolled

from ..log_terms import log_times
from ..matrices import Variable, View, Word, span, when
from ..matrices.band import largest_index
from ..matrices.wide import along, max_over, neighbours, sum_over
from ..slices.sums import empty_sum, is_finite
from .chain import Chain, assign, at_step, backwards, matrices_of
from .logs import exponentiate, rebase

SHRINK = 2.0**-40  # scores that are scaled by this add up along any chain without overflow
_NEAR = 16  # a best score this near 0 has lost no digits that matter


class _Shrunk(View):
    """A view that reads every entry times a power of two."""

    def __init__(self, view: View, unit: Vector) -> None:
        super().__init__(view.storage, view.address, view.shape, view.strides)
        self._unit = unit

    @property
    def T(self) -> View:
        return _Shrunk(super().T, self._unit)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _Shrunk(part, self._unit) if isinstance(part, View) else part * self._unit


def _shrunk(chain: Chain, unit: Vector) -> Chain:
    emission, arriving, initial = (_Shrunk(x, unit) for x in (chain.emission, chain.arriving, chain.initial))
    return Chain(
        emission, arriving, initial, chain.final and _Shrunk(chain.final, unit), chain.length, chain.band
    )


def _larger(x: Vector, y: Vector) -> Vector:
    """NaN if either is."""
    return select(y == y, maximum(x, y), y)


def _add_emission(prior: View, emission: View, scores: View) -> tuple[Vector, Vector]:
    """Make `scores` their sum, less the largest emission. Gives that and the largest score, `+inf` for NaN.

    It is quicker than `rebase` because the next step need not wait for either maximum.
    """
    zero = scores.zero
    highest, best = Variable(zero.like(-inf)), Variable(zero.like(-inf))
    for j in along(scores):
        highest.value = maximum(highest.value, emission[j])
    shift = max_over(scores, highest.value)
    for j in along(scores):
        scores[j] = score = prior[j] + (emission[j] - shift)
        best.value = maximum(best.value, minimum(zero.like(inf), score))
    return shift, max_over(scores, best.value)


def _best_scores(chain: Chain, kept: View | None, work: View, careful: bool) -> tuple[Vector, Mask]:
    """The forward sweep with a maximum for each sum: the best score, and whether a score was NaN on the way.

    Unless it is `careful`, it drops the paths that hold NaN.
    """
    prior, zero, alike = work[0], work.zero, work.storage.lane_group is not None
    total, spoilt = empty_sum(zero), Variable(zero)
    assign(prior, chain.initial)
    for t in rolled(chain.steps.minimum(chain.length.longest)):
        scores, leaving, live = kept[t] if kept else work[1], at_step(chain.arriving, t).T, chain.has(t)
        quick = (zero, zero.like(inf)) if careful else _add_emission(prior, chain.emission[t], scores)
        shift, top = (Variable(select(live, x, 0)) for x in quick)
        with when(
            (largest_index(minimum(abs(top.value), _NEAR), alike) > _NEAR - 1) | chain.any_ends_at(t),
            likely=careful,
        ):
            lead_prior, lead_emission = rebase(prior, chain.emitted(t, scores), scores)
            total.add(select(live, lead_prior, 0))
            shift.value, top.value = select(live, lead_emission, 0), zero
            for j in along(scores):
                spoilt.value = select(live & (scores[j] != scores[j]), 1, spoilt.value)
            with when(chain.any_ends_at(t)):
                best = Variable(zero.like(-inf))
                for j in rolled(scores.length):
                    best.value = _larger(best.value, scores[j])
                total.add(select(chain.ends_at(t), best.value, 0))
        total.add(shift.value + top.value)
        with when(chain.any_has(t + 1)):
            for j in along(prior):
                best = Variable(zero.like(-inf))
                for i in span(*chain.band.columns(j, neighbours(prior))):
                    if careful:
                        best.value = _larger(best.value, log_times(scores[i], leaving[i, j]))
                    else:
                        best.value = maximum(best.value, scores[i] + leaving[i, j])
                prior[j] = best.value - top.value
    return total.rounded(), sum_over(prior, spoilt.value) > 0


def _has_nan_move(chain: Chain) -> Mask:
    found = Variable(chain.arriving.zero)
    for t in matrices_of(chain.arriving):
        leaving = at_step(chain.arriving, t).T
        for i in rolled(leaving.length):
            for j in along(leaving[i], within=chain.band.T.columns(i)):
                found.value = select(chain.has(t + 1) & (leaving[i, j] != leaving[i, j]), 1, found.value)
    return max_over(chain.arriving, found.value) > 0


def without_overflow(chain: Chain, total: Vector, work: View) -> Vector:
    """Huge scores may overflow on the way to a finite `total`. Beside them only the best path counts."""
    result = Variable(total)
    with when(any_lane(~is_finite(total)), likely=False):
        best = _best_scores(_shrunk(chain, total.like(SHRINK)), None, work, careful=True)[0]
        result.value = select(is_finite(total), total, best / SHRINK)
    return result.value


def _distinct(states: Vector, alike: bool) -> Iterator[tuple[Word, Mask]]:
    """For a `for` statement over the states that the lanes hold, each with its lanes."""
    state = Variable(largest_index(states, alike))
    if alike:
        with when(state.value > -1, likely=True):
            yield state.value, (states == states).like(True)
        return
    for _ in repeat_while(states.builder, lambda: state.value > -1):
        yield state.value, states == states.like(state.value)
        state.value = largest_index(select(states < states.like(state.value), states, -1))


def _candidates(chain: Chain, t: Word, following: Vector) -> Iterator[tuple[Word, Mask, Vector]]:
    """For a `for` statement over the states that step `t` may have, given the `following` one.

    Each comes with the lanes that it is for and the score of its move. A lane gets its own in order.
    """
    with when(chain.any_ends_at(t)):
        for i in rolled(chain.band.side):
            yield i, chain.ends_at(t), following.like(0)
    for j, is_next in _distinct(following, alike=chain.emission.storage.lane_group is not None):
        moves = at_step(chain.arriving, t)[j]
        for i in span(*chain.band.columns(j)):
            yield i, is_next, moves[i]


def _trace_back(chain: Chain, kept: View, unit: Vector, score: Vector, path: View) -> None:
    """`kept` has the scores times `unit`."""
    zero, numbers = kept.zero, (unit, score, chain.length.own)
    unit, score, length = (x.pick(range(zero.lanes)) if x.lanes > zero.lanes else x for x in numbers)
    chain = chain._replace(arriving=chain.arriving.narrowed(), length=chain.length._replace(own=length))
    following = Variable(zero.like(-1))
    for t in backwards(chain.steps):
        best, state = Variable(zero.like(-inf)), Variable(zero.like(-1))
        for i, applies, move in _candidates(chain, t, following.value):
            term = fma(move, select(applies, unit, nan), kept[t, i])  # NaN is never the best
            state.value = select(term > best.value, zero.like(i), state.value)
            best.value = maximum(best.value, term)
        following.value, path[t] = state.value, select(score == score, state.value, -1)


def best_path(chain: Chain, path: View, kept: View, work: View) -> Vector:
    """Fill `path`, and give its score."""
    total, spoilt = _best_scores(chain, kept, work, careful=False)
    score, unit = Variable(total), select(is_finite(total), total.like(1), SHRINK)
    with when(any_lane(spoilt | ~is_finite(total) | _has_nan_move(chain)), likely=False):
        score.value = _best_scores(_shrunk(chain, unit), kept, work, careful=True)[0] / unit
    _trace_back(chain, kept.narrowed(), unit, score.value, path.narrowed())
    return score.value


def draw_path(chain: Chain, kept: View, uniform: View, path: View, work: View) -> None:
    """`uniform` has a draw from [0, 1) for each step."""
    terms, weights, zero = work[0], work[1], work.zero
    state = Variable(zero.like(-1))
    for t in backwards(chain.steps):
        terms.fill(-inf)
        for i, applies, move in _candidates(chain, t, state.value):
            terms[i] = select(applies, log_times(kept[t, i], move), terms[i])
        threshold, below = uniform[t] * exponentiate(terms, None, weights)[1], Variable(zero)
        state.value = zero.like(-1)
        for i in rolled(weights.length):
            # The last state that qualifies is taken, so rounding never leads to one of no weight.
            state.value = select((weights[i] > 0) & (below.value <= threshold), zero.like(i), state.value)
            below.value += weights[i]
        path[t] = state.value
