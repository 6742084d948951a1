"""The kernels of chain_logsumexp, each for one sequence or one piece of a long one.

`length` counts the steps from the piece's start to the sequence's end, so it may lie beyond the piece.
`following` is the next piece's first posterior. The counts come out transposed, like `arriving`.
"""

from __future__ import annotations

from math import inf

from numkern._lanes import Mask, Vector, any_lane, log, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, matrix_kernel, when
from ..matrices.wide import along
from . import logs
from .logs import Counts, assign, backwards, before, total_of
from .scaled import Moves, Scaled, exponentiate, is_moderate


@matrix_kernel("(s,s)->(s,s),(),()")
def moves(scores: View, exps: View) -> tuple[Vector, Vector]:
    """Of the transition matrix, or of its transpose."""
    return exponentiate(scores, exps)


@matrix_kernel("(t,s),(s),(),(s,s),(s,s),(),()->(s),(),()", scratch="(3,s)", large=True)
def forward(
    emission: View,
    initial: View,
    length: Vector,
    arriving: View,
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
    for j in along(onward):
        onward[j] = log(scaled.predicted[j])
    with when(any_lane(doubtful)):
        assign(onward, initial)
        high.value, low.value = logs.forward(emission, arriving, length, onward, None, work).parts()
    for j in rolled(onward.length):
        onward[j] = select(before(emission.length, length), onward[j], select(j.equals(0), onward.zero, -inf))
    return high.value, low.value


def start_back(following: View, goes_on: Mask, later: View) -> None:
    for j in along(later):
        later[j] = select(goes_on, following[j], 0)


def _sweep_in_logs(
    emission: View,
    initial: View,
    length: Vector,
    arriving: View,
    g: Vector,
    posterior: View,
    counts: Counts,
    work: View,
) -> None:
    prior, later = work[2], work[3]
    assign(prior, initial)
    logs.forward(emission, arriving, length, prior, posterior, work)
    logs.backward(arriving, length, g, later, posterior, counts, work)


@matrix_kernel(
    "(t,s),(s),(),(s,s),(s,s),(),(),(s),()->(t,s),(s,s)",
    scratch="(4,s),(s,s),(s,block),(s,block)",
    large=True,
)
def forward_backward(
    emission: View,
    initial: View,
    length: Vector,
    arriving: View,
    entering: View,
    shift: Vector,
    least: Vector,
    following: View,
    g: Vector,
    posterior: View,
    totals: View,
    work: View,
    compensations: View,
    ratios: View,
    filtered: View,
) -> None:
    """`g` times the posteriors and the expected counts. Many states take the next two kernels instead."""
    scaled, later, counts = Scaled(emission, length, work), work[3], Counts(totals, compensations)
    start_back(following, before(emission.length, length), later)
    doubtful = scaled.forward(Moves(entering, shift, least), initial, posterior)[1]
    in_logs = any_lane(doubtful | ~(total_of(later) < inf))
    with when(~in_logs):
        scaled.backward(entering.T, g, later, posterior, counts, ratios, filtered)
    with when(in_logs):
        _sweep_in_logs(emission, initial, length, arriving, g, posterior, counts, work)
    counts.finish(g)


@matrix_kernel("(t,s),(s),(),(s,s),(),(),(s,s),(s),()->(t,s),(t,s),(t,s),()", scratch="(4,s)", large=True)
def scaled_sweeps(
    emission: View,
    initial: View,
    length: Vector,
    entering: View,
    shift: Vector,
    least: Vector,
    leaving: View,
    following: View,
    g: Vector,
    posterior: View,
    ratios: View,
    filtered: View,
    work: View,
) -> Vector:
    """The counts are `entering * (ratios.T @ filtered)`. Gives 1, and counts of 0, where logs are needed."""
    scaled, later = Scaled(emission, length, work), work[3]
    start_back(following, before(emission.length, length), later)
    doubtful = scaled.forward(Moves(entering, shift, least), initial, posterior)[1]
    doubtful |= ~(total_of(later) < inf) | ~is_moderate(g)
    for t in backwards(emission.length):
        with when(any_lane(~doubtful)):
            scaled.retreat(t, leaving, g, later, posterior, ratios[t], filtered[t])
        for j in along(later):
            ratios[t, j], filtered[t, j] = (
                select(doubtful, 0, x) for x in (ratios[t, j], g * filtered[t, j])
            )
    return select(doubtful, 1, work.zero)


@matrix_kernel("(t,s),(s),(),(s,s),(s),()->(t,s),(s,s)", scratch="(4,s),(s,s)", large=True)
def sweeps_in_logs(
    emission: View,
    initial: View,
    length: Vector,
    arriving: View,
    following: View,
    g: Vector,
    posterior: View,
    totals: View,
    work: View,
    compensations: View,
) -> None:
    counts = Counts(totals, compensations)
    start_back(following, before(emission.length, length), work[3])
    _sweep_in_logs(emission, initial, length, arriving, g, posterior, counts, work)
    counts.finish(g)
