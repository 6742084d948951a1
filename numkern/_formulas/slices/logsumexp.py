"""logsumexp, logmeanexp, softmax and log_softmax, and their derivatives."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from ..._ir.stages import LOWEST, Entries, Kernel, Part, State, elementwise, reduction, slicewise, summed
from ..._lanes import (
    Vector,
    exp_nonpositive,
    expm1,
    if_any,
    log,
    log1p,
    log1p_moderate,
    maximum,
    minimum,
    select,
)
from .inputs import BY_BIAS, INPUTS, add_bias, biased, joint_tangent, masked
from .normaliser import (
    Tangent,
    Terms,
    Weights,
    anchor,
    combine,
    log_of_total,
    nonpositive_gap,
    normalise_biased,
    offset,
    reciprocal_total,
)

_STATE = "x_max", "rest"
_WEIGHTS = masked, normalise_biased, biased, joint_tangent, reciprocal_total


@slicewise("value", "log_size", "sign")
def _logsumexp(x_max: Vector, rest: Vector) -> State:
    value = select(rest < 0, -inf, x_max + log1p_moderate(rest))
    return value, value, select(rest >= 0, 1, rest + 1)


@elementwise("vjp_x")
def _logsumexp_vjp(g: Vector, weights: Weights) -> Vector:
    factor = g * weights.scale
    return if_any(
        ~(abs(factor * weights.x_max) < inf),
        lambda: weights.times(g),
        lambda: exp_nonpositive(weights.x - weights.x_max) * factor,  # with all of it finite, -inf gives 0
    )


@summed("jvp")
def _logsumexp_jvp(v_x: Vector, weights: Weights) -> Vector:
    return weights.times(v_x)


@elementwise("hvp_x")
def _logsumexp_hvp(g: Vector, v: Tangent, weights: Weights) -> Vector:
    return weights.times(v.centred * g)


_DERIVATIVES = _logsumexp_vjp, _logsumexp_jvp, anchor, offset, _logsumexp_hvp, *BY_BIAS

LOGSUMEXP = Kernel("logsumexp", *_WEIGHTS, _logsumexp, *_DERIVATIVES, inputs=INPUTS, state=_STATE)


def _if_kept(term: Vector, where: Vector | None) -> Vector:
    return term if where is None else select(where != 0, term, 0)


@summed("count")
def _count(x: Vector, where: Vector | None = None) -> Vector:
    return _if_kept(x.like(1), where)


@slicewise("estimate", "near_zero")
def _estimate(x_max: Vector, rest: Vector, count: Vector) -> State:
    estimate = x_max + log((1 + rest) / count)
    return estimate, select((estimate > -0.7) & (estimate < 2), estimate.like(1), 0)


@summed("excess", only_if="near_zero")
def _excess(x: Vector, where: Vector | None = None) -> Vector:
    """Near 0 the maximum and the log cancel, so there a second pass adds up `exp(x) - 1` as it is."""
    return _if_kept(expm1(x), where)


@slicewise("value")
def _logmeanexp(estimate: Vector, near_zero: Vector, excess: Vector, count: Vector) -> Vector:
    return select(near_zero != 0, log1p(excess / count), estimate)


LOGMEANEXP = Kernel(
    "logmeanexp",
    *_WEIGHTS,
    _count,
    _estimate,
    _excess,
    _logmeanexp,
    *_DERIVATIVES,
    inputs=INPUTS,
    state=_STATE,
)


@elementwise("value")
def _softmax(weights: Weights) -> Vector:
    return select(weights.x == -inf, 0, weights.unmasked())


@reduction(*_STATE, combine=combine, identity=(LOWEST, -1))
def _normalise_keeping_terms(
    part: Part, x: Entries, bias: Entries | None = None, value: Entries | None = None
) -> State:
    """Each exp is stored, so that it is taken only once."""
    return Terms(part, x, bias, kept=value).state()


@elementwise("value")
def _rescale(value: Vector, scale: Vector) -> Vector:
    return select(value < 0, 0, value * scale)


# A long slice can store its exps too, if a pass of its own first finds the maximum.


@reduction("x_max", combine=lambda earlier, later: (maximum(*earlier, *later),), identity=(LOWEST,))
def _largest(part: Part, x: Entries) -> State:
    return (part.max(lambda x: x, x),)


def _join_terms(earlier: State, later: State) -> State:
    (top, others), (later_top, later_others) = earlier, later
    return maximum(top, later_top), others + later_others + minimum(top, later_top)


@reduction("top", "others", combine=_join_terms, identity=(0, 0))
def _keep_terms(part: Part, x: Entries, x_max: Vector, value: Entries | None = None) -> State:
    return Terms(part, x, kept=value).largest_and_others(x_max)


@slicewise("rest")
def _rest(top: Vector, others: Vector) -> Vector:
    return others + (top - 1)


@elementwise("jvp")
def _softmax_jvp(v: Tangent, weights: Weights) -> Vector:
    return weights.times(v.centred)


@summed("g_shift", "v_shift", "moment")
def _moments(g: Vector, g_anchor: Vector, v_x: Vector, v_anchor: Vector, weights: Weights) -> State:
    g, v, weight = g - g_anchor, v_x - v_anchor, weights.unmasked()
    return tuple(select(weights.dropped, 0, term) for term in (weight * g, weight * v, weight * g * v))


@elementwise("hvp_x")
def _softmax_hvp(
    g: Vector,
    g_anchor: Vector,
    g_shift: Vector,
    v_x: Vector,
    v_anchor: Vector,
    v_shift: Vector,
    moment: Vector,
    weights: Weights,
) -> Vector:
    covariance = moment - g_shift * v_shift
    return weights.times(((g - g_anchor) - g_shift) * ((v_x - v_anchor) - v_shift) - covariance)


# softmax's Jacobian is symmetric, so its vjp is its jvp along `g`.
_ALONG_G = {"v_x": "g", "v_anchor": "g_anchor", "v_offset": "g_offset", "jvp": "vjp_x"}


# The same from stored exps, which are -1 for a dropped entry.


@elementwise("term")
def _term(weights: Weights) -> Vector:
    return select(weights.dropped, -1, weights.term)


@summed("v_offset")
def _offset_of_terms(v_x: Vector, v_anchor: Vector, term: Vector, scale: Vector) -> Vector:
    return select(term < 0, 0, term * (scale * (v_x - v_anchor)))


@elementwise("jvp")
def _jvp_of_terms(v: Tangent, term: Vector, scale: Vector) -> Vector:
    return select(term < 0, 0, term * (scale * v.centred))


_OF_TERMS = anchor, _offset_of_terms, _jvp_of_terms

SOFTMAX = Kernel(
    "softmax",
    *(*_WEIGHTS, _softmax, anchor, offset, _softmax_jvp),
    *(stage.renamed(**_ALONG_G) for stage in (anchor, offset, _softmax_jvp)),
    *(_moments, _softmax_hvp),
    *BY_BIAS,
    inputs=INPUTS,
    state=_STATE,
    whole=(masked, replace(_normalise_keeping_terms, writes=("value",)), reciprocal_total, _rescale),
    whole_from_state=(
        masked,
        biased,
        joint_tangent,
        reciprocal_total,
        _term,
        *_OF_TERMS,
        *(each.renamed(**_ALONG_G) for each in _OF_TERMS),
    ),
    in_passes=(
        *(masked, biased, _largest, replace(_keep_terms, writes=("value",))),
        *(_rest, reciprocal_total, _rescale),
    ),
)


@elementwise("value")
def _log_softmax(x: Vector, x_max: Vector, log_total: Vector, bias: Vector | None = None) -> Vector:
    """It comes before `biased` and adds `bias` itself, which saves the CPU a buffer."""
    x = x if bias is None else add_bias(x, bias)
    return select(x == -inf, x, nonpositive_gap(x, x_max) - log_total)


@summed("g_anchor", "g_others")
def _cotangent_sums(g: Vector, weights: Weights) -> State:
    g = select(weights.dropped, 0, g)
    return select(weights.dominates, g, 0), select(weights.dominates, 0, g)


@elementwise("vjp_x")
def _log_softmax_vjp(g: Vector, g_anchor: Vector, g_others: Vector, weights: Weights) -> Vector:
    """`g - weight * sum(g)`, with `1 - weight` as `rest * scale` at the dominant entry."""
    plain = g - weights.unmasked(g_anchor + g_others)
    dominant = (g_anchor * weights.rest - g_others) * weights.scale
    return select(weights.dropped, 0, select(weights.dominates, dominant, plain))


@elementwise("jvp")
def _log_softmax_jvp(v: Tangent, weights: Weights) -> Vector:
    return select(weights.dropped, 0, v.centred)


@elementwise("hvp_x")
def _log_softmax_hvp(g_anchor: Vector, g_others: Vector, v: Tangent, weights: Weights) -> Vector:
    return weights.times(v.centred * -(g_anchor + g_others))


LOG_SOFTMAX = Kernel(
    "log_softmax",
    *(masked, normalise_biased, log_of_total, _log_softmax),
    *(biased, joint_tangent, reciprocal_total, anchor, offset, _log_softmax_jvp),
    *(_cotangent_sums, _log_softmax_vjp, _log_softmax_hvp),
    *BY_BIAS,
    inputs=INPUTS,
    state=_STATE,
)
