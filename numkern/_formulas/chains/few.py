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

from numkern._lanes import Mask, Vector, any_lane, exp_nonpositive, fma, maximum, minimum, select
from numkern._lanes.elementary import log_of_normal, split_log
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..slices.sums import CompensatedSum, empty_sum, is_finite
from .chain import Chain, at_step, backwards, is_varying, matrices_of
from .logs import rebase
from .scaled import is_moderate, trusted

STATES = 2, 3, 4
_STRETCH = 16  # steps whose counts are added plainly, before they join a compensated sum


class Swept(NamedTuple):
    """What the forward sweep leaves for the backward one."""

    likelihoods: View  # the exps of each step's emission, over that step's total
    entering: View  # the exps of the moves
    filtered: View


def _unrolled(chain: Chain) -> Iterator[range]:
    """For a `for` statement that is traced for each number of states, and runs for the chain's own."""
    for count in STATES:
        with when(chain.band.side.equals(count)):
            yield range(count)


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


def _dot(left: Iterable[Vector], right: Iterable[Vector]) -> Vector:
    (x, y), *rest = zip(left, right, strict=True)
    return functools.reduce(lambda total, pair: fma(pair[0], pair[1], total), rest, x * y)


def _forward(states: range, swept: Swept, evidence: CompensatedSum) -> Vector:
    """Gives the least predicted probability, or 0 if anything went wrong."""
    (likelihoods, entering, filtered), one = swept, swept.likelihoods.zero.like(1)
    predicted, faintest, mantissa = [Variable(one) for _ in states], Variable(one), Variable(one)
    for t in rolled(likelihoods.length):
        joint = [predicted[j].value * likelihoods[t, j] for j in states]
        scale = 1 / (total := functools.reduce(operator.add, joint))
        mantissa.value, power = split_log(mantissa.value * total)
        evidence.add(power * math.log(2))
        for j in states:
            filtered[t, j], likelihoods[t, j] = joint[j] * scale, likelihoods[t, j] * scale
        with when(t + 1 < likelihoods.length, likely=True):
            for j in states:
                predicted[j].value = _dot((at_step(entering, t)[j, i] for i in states), joint) * scale
            faintest.value = functools.reduce(minimum, (x.value for x in predicted), faintest.value)
        with when(t.equals(likelihoods.length - 1), likely=False):  # a NaN lasts until here
            faintest.value = select(total > 0, faintest.value, 0)
    evidence.add(log_of_normal(mantissa.value))
    return faintest.value


def forward(chain: Chain, swept: Swept) -> tuple[Vector, Mask]:
    """The evidence, and whether it and `swept` can be used."""
    zero, steps, states = chain.emission.zero, chain.length.longest, chain.band.side
    evidence, served = empty_sum(zero), Variable(steps < 0)
    if swept.likelihoods.storage.is_alone:
        with when((states > STATES[0] - 1) & (states < STATES[-1] + 1) & (steps > 0)):
            entering = swept.entering.rows_before(steps - 1) if is_varying(swept.entering) else swept.entering
            swept = Swept(swept.likelihoods.rows_before(steps), entering, swept.filtered)
            own = chain._replace(emission=chain.emission.rows_before(steps))
            _exponentiate(own, swept.likelihoods, entering, evidence)
            for each in _unrolled(chain):
                faintest = _forward(each, swept, evidence)
                served.value = any_lane((faintest >= trusted(zero)) & is_finite(evidence.rounded()))
    return evidence.rounded(), served.value


def _backward(states: range, last: Word, swept: Swept, g: Vector, posterior: View, counts: View) -> None:
    """`beta` is the ratio of a state's posterior to its filtered probability."""
    (likelihoods, entering, filtered), beta = swept, [Variable(g.like(1)) for _ in states]
    sums = {pair: empty_sum(g.like(0)) for pair in itertools.product(states, states)}
    for j in states:
        posterior[last, j] = filtered[last, j] * g
    for stretch in backwards(divmod(last + (_STRETCH - 1), _STRETCH)[0]):
        first, recent = stretch * _STRETCH, {pair: Variable(g.like(0)) for pair in sums}
        for k in backwards((last - first).minimum(_STRETCH)):
            t = first + k
            ratios, moves = [likelihoods[t + 1, j] * beta[j].value for j in states], at_step(entering, t)
            for i in states:
                beta[i].value = _dot((moves[j, i] for j in states), ratios)
            row = [filtered[t, i] for i in states]
            scale = g / _dot(row, (x.value for x in beta))  # or rounding would add up along the chain
            for i in states:
                posterior[t, i] = (weight := row[i] * scale) * beta[i].value
                for j in states:
                    if is_varying(counts):
                        counts[t, j, i] = weight * (moves[j, i] * ratios[j])
                    else:
                        recent[j, i].value = fma(weight, ratios[j], recent[j, i].value)
        if not is_varying(counts):
            for pair, total in sums.items():
                total.add(recent[pair].value * entering[pair])
    if not is_varying(counts):
        for pair, total in sums.items():
            counts[pair] = total.rounded()


def backward(chain: Chain, swept: Swept, served: Mask, g: Vector, posterior: View, counts: View) -> Mask:
    """`g` times the posteriors and the counts, if `forward` served. Gives whether this did too."""
    if not swept.likelihoods.storage.is_alone:
        return served.like(False)
    steps = chain.length.longest
    with when(served := served & any_lane(is_moderate(g))):
        for states in _unrolled(chain):
            _backward(states, steps - 1, swept, g, posterior, counts)
        posterior.rows_from(steps).fill(0)
        if is_varying(counts):
            counts.rows_from(steps - 1).fill(0)
    return served
