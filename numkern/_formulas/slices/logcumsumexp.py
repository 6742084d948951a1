"""logcumsumexp and its derivatives. Each is one scan; the dispatcher turns the arrays round as needed.

A prefix is `level + log1p(rest)`, where the level is one of its entries and `rest` sums the others'
`exp(x - level)`. The derivatives start from each entry's `levels` and `rests`, and are linear recurrences.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, nan

from ..._ir.stages import Kernel, RunningLogSum, RunningSums, State, elementwise, scan
from ..._lanes import Vector, exp_nonpositive, log1p_moderate, product, select
from .inputs import INPUTS, PREPARED
from .normaliser import gap, is_dropped


def decay(before: Vector, now: Vector) -> Vector:
    """The factor from one level to the next. An infinite step gives NaN, which marks a cut."""
    fall = gap(before, now)
    return select(fall == -inf, nan, exp_nonpositive(fall))


def decayed(factor: Vector, x: Vector) -> Vector:
    """Nothing crosses a cut, not even infinity or NaN."""
    return select(factor == factor, factor * x, 0)


@scan("levels", "rests")
def _prefixes(running: RunningLogSum, x: Vector) -> State:
    return running.add(x)


@elementwise("value")
def _value(levels: Vector, rests: Vector) -> Vector:
    return levels + log1p_moderate(rests)


@dataclass
class _Prefix:
    x: Vector
    levels: Vector
    rests: Vector

    def weighted(self, term: Vector) -> Vector:
        return select(is_dropped(self.x, self.levels), 0, exp_nonpositive(gap(self.x, self.levels)) * term)

    def averaged(self, total: Vector) -> Vector:
        return total / (1 + self.rests)


@scan("jvp", sums=1)
def _jvp(running: RunningSums, at: _Prefix, v_x: Vector) -> Vector:
    """The running mean of the tangent, weighted by `exp(x)`."""
    return at.averaged(*running.add(at.levels, at.weighted(v_x)))


@scan("vjp_x", sums=1)
def _vjp(running: RunningSums, at: _Prefix, g: Vector) -> Vector:
    """Runs from the end, where the levels fall: negated, they make it the same recurrence."""
    return at.weighted(*running.add(-at.levels, at.averaged(g)))


@scan("hvp_x", sums=2)
def _hvp(running: RunningSums, at: _Prefix, g: Vector, v_x: Vector, means: Vector) -> Vector:
    """As `_vjp`, with each cotangent times `v_x - means`, where `means` is the jvp."""
    plain, moved = running.add(-at.levels, at.averaged(g), product(at.averaged(g), means))
    return at.weighted(v_x * plain - moved)


LOGCUMSUMEXP = Kernel(
    "logcumsumexp",
    *(*PREPARED, _prefixes, _value, _jvp, _vjp, _jvp.renamed(jvp="means"), _hvp),
    inputs=INPUTS,
    state=("levels", "rests"),
)
