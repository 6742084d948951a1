"""The entropy of `softmax(x)`, and its derivatives.

With `fall = x_max - x` it is `log1p(rest) + mean(fall)`. Neither term is negative, so nothing cancels.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..._ir.stages import LOWEST, Entries, Kernel, Part, State, elementwise, reduction, slicewise, summed
from ..._lanes import Vector, exp_nonpositive, log1p_moderate, maximum, select
from . import normaliser
from .inputs import masked
from .normaliser import Tangent, Weights, gap

_FARTHEST = 1e4  # an entry this far down has no weight, and a finite fall keeps the product 0


def _fall(x: Vector, x_max: Vector) -> Vector:
    return -maximum(gap(x, x_max), -_FARTHEST)


def _combine(earlier: State, later: State) -> State:
    x_max, rest = normaliser.combine(earlier[:2], later[:2])

    def lowered(own_max: Vector, own_rest: Vector, moment: Vector) -> Vector:
        fall = _fall(own_max, x_max)
        return exp_nonpositive(-fall) * (moment + (1 + own_rest) * fall)

    return x_max, rest, lowered(*earlier) + lowered(*later)


@reduction("x_max", "rest", "moment", combine=_combine, identity=(LOWEST, -1, 0))
def _sums(part: Part, x: Entries) -> State:
    """As `normalise`, and the sum of `fall * exp(-fall)`."""
    x_max = part.max(lambda x: x, x)

    def terms(x: Vector) -> State:
        fall = _fall(x, x_max)
        term = exp_nonpositive(-fall)
        return select(x == x_max, 0, term), select(x == x_max, term, 0), term * fall

    below, ties, moment = part.sum(terms, x)
    return x_max, below + (ties - 1), moment


@slicewise("value", "mean_fall")
def _value(rest: Vector, moment: Vector) -> State:
    mean_fall = moment / (1 + rest)
    return select(rest < 0, 0, log1p_moderate(rest) + mean_fall), mean_fall


@dataclass
class _Slopes(Weights):
    mean_fall: Vector

    @property
    def surprise(self) -> Vector:
        """`-log(weight) - entropy`. The derivative is this times the weight."""
        return _fall(self.x, self.x_max) - self.mean_fall


@elementwise("vjp_x")
def _vjp(at: _Slopes, g: Vector) -> Vector:
    return at.times(at.surprise) * select(at.dropped, 0, g)


@summed("jvp")
def _jvp(at: _Slopes, v_x: Vector) -> Vector:
    return at.times(at.surprise) * select(at.dropped, 0, v_x)


@summed("change")
def _change(at: _Slopes, v: Tangent) -> Vector:
    return select(at.dropped, 0, at.unmasked(at.surprise) * v.centred)


@elementwise("hvp_x")
def _hvp(at: _Slopes, g: Vector, v: Tangent, change: Vector) -> Vector:
    """The weight comes first, since a huge direction times the surprise alone may overflow."""
    return select(at.dropped, 0, (at.unmasked(at.surprise - 1) * v.centred - at.unmasked(change)) * g)


ENTROPY_LOGITS = Kernel(
    "entropy_logits",
    *(masked, _sums, _value, normaliser.reciprocal_total, _vjp, _jvp),
    *(normaliser.anchor, normaliser.offset, _change, _hvp),
    inputs=("x", "where"),
    state=("x_max", "rest", "mean_fall"),
)
