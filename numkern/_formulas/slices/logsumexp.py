"""logsumexp, logmeanexp, softmax and log_softmax, and their derivatives."""

from __future__ import annotations

from math import inf

from ..._ir.stages import (
    KEPT,
    Kernel,
    Stage,
    State,
    elementwise,
    slicewise,
    summed,
)
from ..._lanes import (
    Vector,
    expm1,
    if_any,
    log,
    log1p,
    log1p_moderate,
    select,
)
from .inputs import BY_BIAS, INPUTS, add_bias, biased, joint_tangent, masked
from .normaliser import (
    Tangent,
    Weights,
    anchor,
    in_passes,
    keep_term,
    log_of_total,
    nonpositive_gap,
    normalise_biased,
    normalise_into,
    offset,
    reciprocal_total,
)

_STATE = "x_max", "rest"
_WEIGHTS = masked, normalise_biased, biased, joint_tangent, reciprocal_total
_KEEPING = masked, normalise_into(KEPT)


def _in_the_gradient(*stages: Stage) -> tuple[Stage, ...]:
    """A list of stages that keeps the exps where the gradient will be, and goes on with these."""
    from_kept = (stage.renamed(x="vjp_x", kept="vjp_x") for stage in stages)
    return masked, normalise_into("vjp_x"), reciprocal_total, *from_kept


@slicewise("value", "log_size", "sign")
def _logsumexp(x_max: Vector, rest: Vector) -> State:
    value = select(rest < 0, -inf, x_max + log1p_moderate(rest))
    return value, value, select(rest >= 0, 1, rest + 1)


@elementwise("vjp_x")
def _logsumexp_vjp(g: Vector, weights: Weights) -> Vector:
    factor = g * weights.scale
    is_unusual = ~(abs(factor * weights.x_max) < inf)
    return if_any(is_unusual, lambda: weights.times(g), lambda: weights.finite_term * factor)


@summed("jvp")
def _logsumexp_jvp(v_x: Vector, weights: Weights) -> Vector:
    return weights.times(v_x)


@elementwise("hvp_x")
def _logsumexp_hvp(g: Vector, v: Tangent, weights: Weights) -> Vector:
    return weights.times(v.centred * g)


_DERIVATIVES = _logsumexp_vjp, _logsumexp_jvp, anchor, offset, _logsumexp_hvp, *BY_BIAS

LOGSUMEXP = Kernel(
    "logsumexp",
    *(*_WEIGHTS, _logsumexp, *_DERIVATIVES, keep_term),
    inputs=INPUTS,
    state=_STATE,
    whole=((*_KEEPING, _logsumexp), _in_the_gradient(_logsumexp, _logsumexp_vjp)),
)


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
    *(*_WEIGHTS, _count, _estimate, _excess, _logmeanexp, *_DERIVATIVES),
    inputs=INPUTS,
    state=_STATE,
)


@elementwise("value")
def _softmax(weights: Weights) -> Vector:
    return select(weights.x == -inf, 0, weights.unmasked())


@elementwise("value")
def _rescale(kept: Vector, scale: Vector) -> Vector:
    return select(kept < 0, 0, kept * scale)


_RESCALED = reciprocal_total, _rescale
_RESCALED_IN_PLACE = reciprocal_total, _rescale.renamed(kept="value")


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
_JVP = anchor, offset, _softmax_jvp
_VJP = tuple(stage.renamed(**_ALONG_G) for stage in _JVP)

SOFTMAX = Kernel(
    "softmax",
    *(*_WEIGHTS, _softmax, *_JVP, *_VJP, _moments, _softmax_hvp, *BY_BIAS, keep_term),
    inputs=INPUTS,
    state=_STATE,
    whole=((*_KEEPING, *_RESCALED), (masked, normalise_into("value"), *_RESCALED_IN_PLACE)),
    apart=(_in_the_gradient(*_VJP),),
    whole_from_state=(masked, biased, joint_tangent, reciprocal_total, keep_term, *_JVP, *_VJP),
    in_passes=((*in_passes(KEPT), *_RESCALED), (*in_passes("value"), *_RESCALED_IN_PLACE), in_passes()),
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


_LOGS = log_of_total, _log_softmax

LOG_SOFTMAX = Kernel(
    "log_softmax",
    *(masked, normalise_biased, *_LOGS),
    *(biased, joint_tangent, reciprocal_total, anchor, offset, _log_softmax_jvp),
    *(_cotangent_sums, _log_softmax_vjp, _log_softmax_hvp, *BY_BIAS, keep_term),
    inputs=INPUTS,
    state=_STATE,
    whole=((*_KEEPING, *_LOGS),),
    apart=(_in_the_gradient(_cotangent_sums, _log_softmax_vjp),),
)
