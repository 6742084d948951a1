"""cross_entropy and its derivatives.

A slice's loss is `share * sum(t * -log(softmax(x)))`. Its `share` is what it counts for in the result: 1 over
a mean's denominator, or 0 if it is ignored. That goes into each term, so that no sum overflows on the way.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from ..._ir.stages import LOWEST, Entries, Kernel, Part, State, elementwise, reduction, slicewise, summed
from ..._lanes import Mask, Vector, fma, if_any, log1p_moderate, maximum, product, select
from . import normaliser
from .normaliser import Tangent, Terms, Weights, anchor, normalise, offset, reciprocal_total, storing

_STATE = "x_max", "rest", "loss"
_PER_SLICE = "label", "share"


@slicewise("log_total")
def _log_of_total(rest: Vector) -> Vector:
    """0 for a slice with nothing in it, whose entries are infinitely far below its maximum anyway."""
    return select(rest < 0, 0, log1p_moderate(rest))


def _half_surprise(x: Vector, x_max: Vector, log_total: Vector) -> Vector:
    """`-log(softmax(x)) / 2`. The whole would overflow between opposite huge numbers."""
    return select(x == x_max, 0, fma(x, -0.5, 0.5 * x_max)) + 0.5 * log_total


@slicewise("value")
def _value(loss: Vector) -> Vector:
    return loss


# Labels without smoothing: `t` is 1 at the label, and the label's weight is part of `share`.


def _combine(earlier: State, later: State) -> State:
    return *normaliser.combine(earlier[:2], later[:2]), maximum(earlier[2], later[2])


@reduction("x_max", "rest", "picked", combine=_combine, identity=(LOWEST, -1, -inf))
def _normalise_and_pick(
    part: Part, x: Entries, position: Entries, label: Vector, kept: Entries | None = None
) -> State:
    """The pass for the maximum also picks the labelled logit.

    A maximum is never below the lowest finite number. So it picks half: that number doubles to -inf.
    """
    x_max, half = part.max(lambda x, position: (x, select(position == label, 0.5 * x, -inf)), x, position)
    return x_max, Terms(part, x, kept=kept).rest(x_max), 2 * half


@slicewise("loss")
def _label_loss(picked: Vector, x_max: Vector, log_total: Vector, share: Vector) -> Vector:
    return select(share == 0, 0, 2 * (share * _half_surprise(picked, x_max, log_total)))


@dataclass
class _Labelled(Weights):
    position: Vector
    label: Vector
    share: Vector

    def slope(self, probability: Vector) -> Vector:
        """`softmax(x) - t`, with `1 - softmax(x)` as `rest * scale` at the dominant entry."""
        at_label = select(self.dominates, -self.rest * self.scale, probability - 1)
        return select(self.position == self.label, at_label, probability)

    def slope_times(self, factor: Vector) -> Vector:
        left_out = (self.share == 0) | (self.dropped & (self.position != self.label))
        return select(left_out, 0, self.slope(self.times(self.x.like(1))) * (self.share * factor))


@elementwise("vjp_x")
def _label_vjp(at: _Labelled, g: Vector) -> Vector:
    factor = at.share * g * at.scale

    def finite() -> Vector:
        """At the label the total `1 + rest` comes off in two steps, so that nothing cancels."""
        own = at.finite_term
        return select(at.position == at.label, (own - 1) - at.rest, own) * factor

    return if_any(~(abs(factor * at.x_max) < inf), lambda: at.slope_times(g), finite)


@summed("jvp")
def _label_jvp(at: _Labelled, v_x: Vector) -> Vector:
    return at.slope_times(v_x)


@elementwise("hvp_x")
def _label_hvp(weights: Weights, share: Vector, g: Vector, v: Tangent) -> Vector:
    return select(share == 0, 0, weights.times(v.centred * (share * g)))


LABEL_CROSS_ENTROPY = Kernel(
    "label_cross_entropy",
    *(_normalise_and_pick, _log_of_total, _label_loss, _value),
    *(reciprocal_total, _label_vjp, _label_jvp, anchor, offset, _label_hvp),
    inputs=("x", "position", *_PER_SLICE),
    per_slice=_PER_SLICE,
    state=_STATE,
    whole=(
        (
            *(storing(_normalise_and_pick, "vjp_x"), _log_of_total, _label_loss, _value),
            *(reciprocal_total, _label_vjp.renamed(x="vjp_x", kept="vjp_x")),
        ),
    ),
)


# Any target: `t = weight * (trust * p + floor)`, where smoothing leaves `trust` and spreads `floor`.


@dataclass
class _Classes:
    trust: Vector
    share: Vector
    weight: Vector | None = None

    def weighted(self, term: Vector) -> Vector:
        return select(self.share == 0, 0, term if self.weight is None else term * self.weight)

    def along_p(self, term: Vector) -> Vector:
        """`term` times the derivative of `t` by `p`."""
        return self.weighted(self.trust * term)


@summed("all_classes", "kept_classes")
def _count_classes(where: Vector) -> State:
    """A lazy matrix may leave out its diagonal. The other classes then share all of the smoothing."""
    return where.like(1), where


@elementwise("t")
def _targets(
    classes: _Classes,
    floor: Vector,
    p: Vector | None = None,
    position: Vector | None = None,
    label: Vector | None = None,
    where: Vector | None = None,
    all_classes: Vector | None = None,
    kept_classes: Vector | None = None,
) -> Vector:
    if where is not None and all_classes is not None and kept_classes is not None:
        floor = select(where != 0, floor * (all_classes / kept_classes), 0)
    if position is not None and label is not None:
        p = select(position == label, floor.like(1), 0)
    assert p is not None
    return classes.weighted(fma(p, classes.trust, floor))


@elementwise("v_t")
def _target_tangents(classes: _Classes, v_p: Vector) -> Vector:
    return classes.along_p(v_p)


@dataclass
class _Surprise:
    x: Vector
    x_max: Vector
    log_total: Vector
    share: Vector

    def times(self, factor: Vector) -> Vector:
        """`factor * share * -log(softmax(x))`, where a factor of 0 cancels an infinity."""
        return 2 * product(factor, self.share * _half_surprise(self.x, self.x_max, self.log_total))


@summed("loss")
def _loss(t: Vector, surprise: _Surprise) -> Vector:
    return select(t == 0, 0, surprise.times(t))


@summed("t_anchor", "t_others")
def _target_sums(t: Vector, weights: Weights) -> State:
    return select(weights.dominates, t, 0), select(weights.dominates, 0, t)


@dataclass
class _Targeted(Weights):
    t: Vector
    t_anchor: Vector
    t_others: Vector
    share: Vector

    @property
    def total(self) -> Vector:
        return self.t_anchor + self.t_others

    @property
    def unweighted(self) -> Mask:
        """Whether `softmax(x) * sum(t)` is exactly 0."""
        return self.dropped | (self.total == 0)

    def slope_times(self, factor: Vector) -> Vector:
        """The slope is `softmax(x) * sum(t) - t`, rearranged at the dominant entry so that `t` cancels."""
        plain = select(self.unweighted, 0, self.unmasked(self.total)) - self.t
        dominant = (self.t_others - self.t_anchor * self.rest) * self.scale
        slope = select(self.dominates, dominant, plain)
        return select(self.unweighted & (self.t == 0), 0, slope * (self.share * factor))


@elementwise("vjp_x")
def _vjp(at: _Targeted, g: Vector) -> Vector:
    return at.slope_times(g)


@elementwise("vjp_p")
def _target_vjp(classes: _Classes, surprise: _Surprise, g: Vector) -> Vector:
    return surprise.times(classes.along_p(g))


@summed("jvp")
def _jvp(at: _Targeted, surprise: _Surprise, v_x: Vector | None = None, v_t: Vector | None = None) -> Vector:
    along_x = at.x.like(0) if v_x is None else at.slope_times(v_x)
    return along_x if v_t is None else along_x + surprise.times(v_t)


@elementwise("curvature")
def _curvature(at: _Targeted, g: Vector, v: Tangent) -> Vector:
    return select(at.unweighted, 0, at.unmasked(v.centred * (at.total * (at.share * g))))


# The gradient for `x` is linear in `t`, so the mixed term is that gradient with `v_t` as the target.
_MIXED = {"t": "v_t", "t_anchor": "v_t_anchor", "t_others": "v_t_others", "vjp_x": "mixed"}


@elementwise("hvp_x")
def _hvp(x: Vector, curvature: Vector | None = None, mixed: Vector | None = None) -> Vector:
    return sum((term for term in (curvature, mixed) if term is not None), x.like(0))


@elementwise("centred")
def _centred(v: Tangent) -> Vector:
    return v.centred


@elementwise("hvp_p")
def _target_hvp(x: Vector, classes: _Classes, g: Vector, centred: Vector | None = None) -> Vector:
    return x.like(0) if centred is None else classes.along_p(-g * classes.share * centred)


CROSS_ENTROPY = Kernel(
    "cross_entropy",
    *(_count_classes, _targets, _target_tangents, normalise, _log_of_total, _loss, _value),
    *(reciprocal_total, _target_sums, _vjp, _target_vjp, _jvp),
    *(anchor, offset, _curvature, _target_sums.renamed(**_MIXED), _vjp.renamed(**_MIXED), _hvp),
    *(_centred, _target_hvp),
    inputs=("x", "p", "position", "weight", "trust", "floor", "where", *_PER_SLICE),
    per_slice=_PER_SLICE,
    state=_STATE,
)
