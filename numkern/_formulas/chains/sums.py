"""Whole sweeps over a chain: scaled, and again in logs if that leaves any doubt."""

from __future__ import annotations

from math import inf

from numkern._lanes import Vector, any_lane, log, log1p, select
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, when
from ..matrices.wide import along, sum_over
from ..slices.normaliser import gap
from . import logs
from .chain import Chain, Counts
from .scaled import ROWS, Exps, Scaled

WORK = f"({ROWS + 1},s)"  # the core of `work`, whose last row the sweeps themselves leave alone
COUNTING = "(t,s),(s,s),(s,block),(s,block)"  # the cores of the further scratch that `posteriors` takes


def evidence(chain: Chain, exps: Exps, onward: View, work: View) -> tuple[Vector, Vector]:
    """In two parts. `onward` gets the next piece's prior."""
    scaled = Scaled(chain, exps, work)
    total, doubtful = scaled.forward()
    high, low = map(Variable, total.parts())
    for j in along(onward):
        onward[j] = log(scaled.predicted[j])
    with when(any_lane(doubtful)):
        high.value, low.value = logs.forward(chain, onward, None, work).parts()
    return high.value, low.value


def scores(chain: Chain, exps: Exps, kept: View, work: View) -> None:
    """Give `kept` each step's scores, as the sweep in logs does."""
    in_logs, prior, row = any_lane(Scaled(chain, exps, work).forward(kept)[1]), work[ROWS], work[0]
    with when(~in_logs):
        for t in rolled(chain.steps):
            for j in along(prior):
                prior[j] = select(t.equals(0), chain.initial[j], log(kept[t, j]))
            logs.rebase(prior, chain.emitted(t, row), row)
            logs.keep(chain, t, row, kept)
    with when(in_logs):
        logs.forward(chain, prior, kept, work)


def normalise(scores: View, result: View, weights: View) -> None:
    """A log-softmax. The leader's weight is left out of the sum, so that a result near 0 keeps its digits."""
    top = logs.exponentiate(scores, None, weights)[0]
    others, leaders = Variable(scores.zero), Variable(scores.zero)
    for j in along(scores):
        others.value += select(scores[j] == top, 0, weights[j])
        leaders.value += select(scores[j] == top, 1, scores.zero)
    excess = log1p(sum_over(scores, others.value) + (sum_over(scores, leaders.value) - 1))
    for j in along(scores):
        result[j] = select(scores[j] == -inf, -inf, gap(scores[j], top) - excess)


def start_back(chain: Chain, following: View | None, later: View) -> View:
    """Fill `later` with the posterior that follows the piece, or with 0 if nothing does."""
    for j in along(later):
        later[j] = select(chain.has(chain.steps), following[j], 0) if following else 0
    return later


def posteriors_in_logs(
    chain: Chain, g: Vector, later: View, posterior: View, counts: Counts, work: View
) -> None:
    logs.forward(chain, work[2], posterior, work)
    logs.backward(chain, g, later, posterior, counts, work)


def posteriors(
    chain: Chain,
    exps: Exps,
    following: View | None,
    g: Vector,
    posterior: View,
    totals: View,
    work: View,
    joints: View,
    compensations: View,
    ratios: View,
    filtered: View,
) -> None:
    """`g` times each step's posterior, and times the expected counts."""
    scaled, later = Scaled(chain, exps, work), start_back(chain, following, work[ROWS])
    counts = Counts(totals, compensations, chain.band)
    in_logs = any_lane(scaled.forward(posterior, joints)[1] | ~(logs.total_of(later) < inf))
    with when(~in_logs):
        scaled.backward(g, later, posterior, counts, joints, ratios, filtered)
    with when(in_logs):
        posteriors_in_logs(chain, g, later, posterior, counts, work)
    counts.finish(g)
