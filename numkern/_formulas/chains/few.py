"""The scaled sweeps for one sequence of 2 to 4 states on the CPU, where loops would cost more than the sums.

All exps are taken beforehand by whole vectors, and each number of states has unrolled code that works in
registers. It serves only chains in which every state stays possible. Anything else, special values too, ends
in a NaN or a faint state, and the general sweeps then start again.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from numkern._lanes import Mask, Vector, any_lane, exp_nonpositive, maximum, minimum, select
from numkern._lanes.elementary import log_of_normal, split_log
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..slices.sums import CompensatedSum, empty_sum, is_finite
from .chain import Chain, at_step, backwards, is_varying, matrices_of
from .logs import rebase
from .scaled import is_moderate, trusted

_STATES = 2, 3, 4


class Gradients(NamedTuple):
    """A cotangent, and where its products with the posteriors and the counts go."""

    g: Vector
    posterior: View
    counts: View


def _unrolled(chain: Chain) -> Iterator[range]:
    """For a `for` statement that is traced for each number of states, and runs for the chain's own."""
    for count in _STATES:
        with when(chain.band.side.equals(count)):
            yield range(count)


def _sum(terms: Iterable[Vector]) -> Vector:
    return functools.reduce(operator.add, terms)


def _shift(scores: Sequence[Vector]) -> tuple[Vector, list[Vector]]:
    top = functools.reduce(maximum, scores)
    return top, [x - top for x in scores]


def _exponentiate(chain: Chain, likelihoods: View, entering: View, evidence: CompensatedSum) -> None:
    """Of each step's emission and moves, less their maxima, which go into the evidence."""
    steps, zero = chain.steps, likelihoods.zero
    chain.emitted(steps - 1, likelihoods[steps - 1])
    for lead in rebase(chain.initial, chain.emitted(steps.like(0), likelihoods[0]), likelihoods[0]):
        evidence.add(lead)
    for states in _unrolled(chain):
        for t in rolled(steps):
            at_edge = t.equals(0) | t.equals(steps - 1)
            top, row = _shift([select(at_edge, likelihoods[t, j], chain.emission[t, j]) for j in states])
            evidence.add(top)
            for j in states:
                likelihoods[t, j] = row[j]
        pairs = list(itertools.product(states, states))
        for t in matrices_of(entering):
            top, matrix = _shift([at_step(chain.arriving, t)[pair] for pair in pairs])
            evidence.add(top if is_varying(entering) else top * zero.like(steps - 1))
            for pair, x in zip(pairs, matrix, strict=True):
                at_step(entering, t)[pair] = x
    likelihoods.apply(exp_nonpositive)
    entering.apply(exp_nonpositive)


def _forward(
    states: range, likelihoods: View, entering: View, evidence: CompensatedSum, kept: View | None
) -> Vector:
    """Gives the least predicted probability. `kept` gets the filtered ones, and `likelihoods` is rescaled."""
    one = likelihoods.zero.like(1)
    predicted, faintest, mantissa = [Variable(one) for _ in states], Variable(one), Variable(one)
    for t in rolled(likelihoods.length):
        joint = [predicted[j].value * likelihoods[t, j] for j in states]
        scale = 1 / (total := _sum(joint))
        mantissa.value, power = split_log(mantissa.value * total)
        evidence.add(power * math.log(2))
        if kept:
            for j in states:
                kept[t, j], likelihoods[t, j] = joint[j] * scale, likelihoods[t, j] * scale
        with when(t + 1 < likelihoods.length, likely=True):
            for j in states:
                predicted[j].value = _sum(at_step(entering, t)[j, i] * joint[i] for i in states) * scale
            faintest.value = minimum(faintest.value, functools.reduce(minimum, (x.value for x in predicted)))
        with when(t.equals(likelihoods.length - 1), likely=False):  # a NaN lasts until here
            faintest.value = select(total > 0, faintest.value, 0)
    evidence.add(log_of_normal(mantissa.value))
    return faintest.value


def _backward(states: range, likelihoods: View, entering: View, gradients: Gradients) -> None:
    """`beta` is the ratio of a state's posterior to its filtered probability."""
    (g, posterior, counts), last = gradients, likelihoods.length - 1
    beta = [Variable(g.like(1)) for _ in states]
    sums = {pair: empty_sum(g.like(0)) for pair in itertools.product(states, states)}
    for j in states:
        posterior[last, j] *= g
    for t in backwards(last):
        ratios = [likelihoods[t + 1, j] * beta[j].value for j in states]
        moved = {(j, i): at_step(entering, t)[j, i] * ratios[j] for j, i in sums}
        for i in states:
            beta[i].value = _sum(moved[j, i] for j in states)
        filtered = [posterior[t, i] for i in states]
        scale = g / _sum(filtered[i] * beta[i].value for i in states)  # or rounding would add up
        for i in states:
            posterior[t, i] = (weight := filtered[i] * scale) * beta[i].value
            for j in states:
                if is_varying(counts):
                    counts[t, j, i] = weight * moved[j, i]
                else:
                    sums[j, i].add(weight * moved[j, i])
    if not is_varying(counts):
        for pair, total in sums.items():
            counts[pair] = total.rounded()


def _before(moves: View, stop: Word) -> View:
    return moves.rows_before(stop) if is_varying(moves) else moves


def sweep(
    chain: Chain, likelihoods: View, entering: View, gradients: Gradients | None = None
) -> tuple[Vector, Mask]:
    """The evidence, and whether the general sweeps are needed after all. The two views are scratch."""
    zero, steps = likelihoods.zero, chain.length.longest
    evidence, needed = empty_sum(zero), Variable(steps.equals(steps))
    if not likelihoods.storage.is_alone:
        return zero, needed.value
    suits = (chain.band.side > _STATES[0] - 1) & (chain.band.side < _STATES[-1] + 1) & (steps > 0)
    with when(suits & any_lane(is_moderate(gradients.g)) if gradients else suits):
        likelihoods, entering = likelihoods.rows_before(steps), _before(entering, steps - 1)
        _exponentiate(
            chain._replace(emission=chain.emission.rows_before(steps)), likelihoods, entering, evidence
        )
        for states in _unrolled(chain):
            faintest = _forward(
                states, likelihoods, entering, evidence, gradients.posterior if gradients else None
            )
            needed.value = any_lane((faintest < trusted(zero)) | ~is_finite(evidence.rounded()))
            if gradients:
                _backward(states, likelihoods, entering, gradients)
        if gradients:
            gradients.posterior.rows_from(steps).fill(0)
            if is_varying(entering):
                gradients.counts.rows_from(steps - 1).fill(0)
    return evidence.rounded(), needed.value
