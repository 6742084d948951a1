"""Single paths through a chain: the best one, and one drawn at random.

Both go back through the scores that a forward sweep kept, and choose each state given the next. So there is
no table of pointers. A state is a whole number held as a float, and -1 where there is none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

from numkern._lanes import Mask, Vector, any_lane, maximum, select
from numkern._lanes.statements import repeat_while, rolled

from ..log_terms import log_times
from ..matrices import Variable, View, Word, each, span, when
from ..matrices.band import largest_index
from ..matrices.wide import along, max_over, neighbours, sum_over
from ..slices.sums import empty_sum, is_finite
from .chain import Chain, assign, at_step, backwards, matrices_of
from .logs import exponentiate, rebase

SHRINK = 2.0**-40  # scores that are scaled by this add up along any chain without overflow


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


def _best_scores(chain: Chain, kept: View | None, work: View, careful: bool) -> tuple[Vector, Mask]:
    """The forward sweep with a maximum for each sum: the best score, and whether a score was NaN on the way.

    Unless it is `careful`, it drops the paths that hold NaN.
    """
    prior, zero = work[0], work.zero
    total, spoilt = empty_sum(zero), Variable(zero)
    assign(prior, chain.initial)
    for t in rolled(chain.steps):
        scores, leaving = kept[t] if kept else work[1], at_step(chain.arriving, t).T
        for lead in rebase(prior, chain.emitted(t, work[1]), scores):
            total.add(select(chain.has(t), lead, 0))
        for j in along(scores):
            spoilt.value = select(chain.has(t) & (scores[j] != scores[j]), 1, spoilt.value)
        with when(any_lane(chain.ends_at(t))):
            best = Variable(zero.like(-inf))
            for j in rolled(scores.length):
                best.value = _larger(best.value, scores[j])
            total.add(select(chain.ends_at(t), best.value, 0))
        with when(any_lane(chain.has(t + 1))):
            for j in along(prior):
                best = Variable(zero.like(-inf))
                for i in span(*chain.band.columns(j, neighbours(prior))):
                    move = leaving[i, j]
                    if careful:
                        best.value = _larger(best.value, log_times(scores[i], move))
                    else:
                        best.value = maximum(best.value, scores[i] + move)
                prior[j] = best.value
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


def _distinct(states: Vector) -> Iterator[Word]:
    """For a `for` statement over the states that the lanes hold."""
    left = Variable(states)
    for _ in repeat_while(states.builder, lambda: any_lane(left.value >= 0)):
        yield (state := largest_index(left.value))
        left.value = select(left.value == states.like(state), -1, left.value)


def _trace_back(chain: Chain, kept: View, path: View, terms: View, choose: Callable[[Word], Vector]) -> None:
    """`choose` gives a step's state once `terms` holds each one's score, given the rest of the path."""
    state = Variable(terms.zero.like(-1))
    for t in backwards(chain.steps):
        for i in along(terms):
            terms[i] = select(chain.ends_at(t), kept[t, i], -inf)
        for j in _distinct(state.value):
            moves, is_next = at_step(chain.arriving, t)[j], state.value == state.value.like(j)
            for i in span(*chain.band.columns(j)):
                terms[i] = select(is_next, log_times(kept[t, i], moves[i]), terms[i])
        path[t] = state.value = choose(t)


def best_path(chain: Chain, path: View, kept: View, work: View) -> Vector:
    """Fill `path`, and give its score."""
    total, spoilt = _best_scores(chain, kept, work, careful=False)
    score, unit, terms = Variable(total), select(is_finite(total), total.like(1), SHRINK), work[0]
    shrunk = _shrunk(chain, unit)
    with when(any_lane(spoilt | ~is_finite(total) | _has_nan_move(chain)), likely=False):
        score.value = _best_scores(shrunk, kept, work, careful=True)[0] / unit

    def first_best(t: Word) -> Vector:
        best, state = Variable(total.like(-inf)), Variable(total.like(-1))
        for i in each(terms.length):
            state.value = select(terms[i] > best.value, total.like(i), state.value)
            best.value = maximum(best.value, terms[i])
        return select(score.value == score.value, state.value, -1)

    _trace_back(shrunk, kept, path, terms, first_best)
    return score.value


def draw_path(chain: Chain, kept: View, uniform: View, path: View, work: View) -> None:
    """`uniform` has a draw from [0, 1) for each step."""
    terms, weights, zero = work[0], work[1], work.zero

    def drawn(t: Word) -> Vector:
        threshold = uniform[t] * exponentiate(terms, None, weights)[1]
        below, state = Variable(zero), Variable(zero.like(-1))
        for i in rolled(weights.length):
            # The last state that qualifies is taken, so rounding never leads to one of no weight.
            state.value = select((weights[i] > 0) & (below.value <= threshold), zero.like(i), state.value)
            below.value += weights[i]
        return state.value

    _trace_back(chain, kept, path, terms, drawn)
