"""KL(p || q) from the logits `t` of p and `x` of q, and its derivatives. `beta` is 1 over the temperature.

With `d` the difference of the two logits, each measured from its own peak, and `excess(d) = exp(d) - 1 - d`,

    KL = mean(excess(d)) - excess(shift),    shift = log(mean(exp(d))),

with means under p. No term is negative, so nothing cancels as long as the shift is small beside the spread
of `d`. Where it is not, a second pass takes `mean(excess(d - shift))`, which is the KL itself.
"""

from __future__ import annotations

import math
from math import inf

from ..engine.fragments import Fragment, highest
from ..engine.kernel import Kernel, entrywise, fold, slicewise, summed
from ..engine.scalars import INF, ONE, ZERO, exp_excess, single, two_sum
from ..runtime.toolkit import device
from .logsumexp import Pair, gap, is_dropped, itself

Three = tuple[float, float, float]
Four = tuple[float, float, float, float]
_FAR = single(1e30)  # a `d` this large has p = 0, and must stay finite for their product to be 0
_NEAR = single(0.9)


@device
def _higher(x_peak: float, t_peak: float, other_x_peak: float, other_t_peak: float) -> Pair:
    return max(x_peak, other_x_peak), max(t_peak, other_t_peak)


@fold("x_peak", "t_peak", merge=_higher, empty=(-inf, -inf))
def _peaks(x: Fragment, t: Fragment) -> Pair:
    return highest(itself, (x,)), highest(itself, (t,))


@device
def _log_term(logit: float, peak: float) -> float:
    return logit if logit == -INF else gap(logit, peak)


@device
def _term(logit: float, peak: float, beta: float) -> float:
    return math.exp(_log_term(logit, peak) * beta)


@device
def _difference(x: float, t: float, x_peak: float, t_peak: float, beta: float) -> float:
    """`d`, without rounding `x - t`, which may be large where `d` is tiny."""
    (head, tail), (peak_head, peak_tail) = two_sum(x, -t), two_sum(x_peak, -t_peak)
    exact = (head - peak_head) + (tail - peak_tail)
    d = (exact if exact == exact else _log_term(x, x_peak) - _log_term(t, t_peak)) * beta
    return _FAR if d > _FAR else d


@device
def _pull_and_excess(p: float, q: float, d: float, t: float, t_peak: float) -> Pair:
    """`p * d` and `p * excess(d)`, given `q = p * exp(d)`. Either of the two may have underflowed."""
    pull = ZERO if is_dropped(t, t_peak) else d if d == -INF else p * d
    return pull, (p * exp_excess(d) if abs(d) < ONE else (q - p) - pull)


@summed("x_total", "t_total", "pull", "excess")
def _sums(x: float, t: float, x_peak: float, t_peak: float, beta: float) -> Four:
    q, p = _term(x, x_peak, beta), _term(t, t_peak, beta)
    pull, excess = _pull_and_excess(p, q, _difference(x, t, x_peak, t_peak, beta), t, t_peak)
    return q, p, pull, excess


@slicewise("x_scale", "t_scale", "mean")
def _state(x_total: float, t_total: float, pull: float) -> Three:
    """A target with nothing in it drops the whole slice."""
    t_scale = ZERO if t_total == ZERO else ONE / t_total
    return (ZERO if t_total == ZERO or x_total == ZERO else ONE / x_total), t_scale, pull * t_scale


@slicewise("estimate", "shift", "cancelled")
def _estimate(x_total: float, t_total: float, excess: float, t_scale: float, mean: float) -> Three:
    """`cancelled` is positive where the estimate has lost too many bits."""
    spread, shift = excess * t_scale, math.log(x_total * t_scale)
    if abs(shift) < _NEAR:
        shift = math.log1p(spread + mean) if spread < ONE else shift
        estimate, lost = spread - exp_excess(shift), exp_excess(shift)
    else:
        estimate, lost = shift - mean, abs(shift)
    cancelled = lost - (estimate + estimate)
    return (ZERO if t_total == ZERO else INF if mean + ZERO * x_total == -INF else estimate), shift, cancelled


@summed("centred")
def _centred(
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    x_scale: float,
    t_scale: float,
    beta: float,
    shift: float,
    cancelled: float,
) -> float:
    if not cancelled > ZERO:
        return ZERO
    q, p = _term(x, x_peak, beta) * x_scale, _term(t, t_peak, beta) * t_scale
    return _pull_and_excess(p, q, _difference(x, t, x_peak, t_peak, beta) - shift, t, t_peak)[1]


@slicewise("out")
def _value(estimate: float, centred: float, cancelled: float) -> float:
    best = centred if cancelled > ZERO else estimate
    return ZERO if best < ZERO else best


value = Kernel(_peaks, _sums, _state, _estimate, _centred, _value)


@device
def _weighted(term: float, logit: float, peak: float, scale: float, beta: float) -> float:
    """`term` times the entry's probability. An entry without any gives 0 whatever the term is."""
    product = _term(logit, peak, beta) * (scale * term)
    return ZERO if is_dropped(logit, peak) or scale == ZERO else product


@device
def _slope_x(
    term: float,
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    x_scale: float,
    t_scale: float,
    beta: float,
) -> float:
    """`term * (q - p)`."""
    return _weighted(term, x, x_peak, x_scale, beta) - _weighted(term, t, t_peak, t_scale, beta)


@device
def _slope_t(
    term: float,
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    t_scale: float,
    mean: float,
    beta: float,
) -> float:
    """`term * p * (log(p / q) - KL)`."""
    return _weighted(term * (mean - _difference(x, t, x_peak, t_peak, beta)), t, t_peak, t_scale, beta)


@entrywise("out")
def _vjp_input(
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    x_scale: float,
    t_scale: float,
    beta: float,
    g: float,
) -> float:
    return _slope_x(g * beta, x, t, x_peak, t_peak, x_scale, t_scale, beta)


@entrywise("out")
def _vjp_target(
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    t_scale: float,
    mean: float,
    beta: float,
    g: float,
) -> float:
    return _slope_t(g * beta, x, t, x_peak, t_peak, t_scale, mean, beta)


@summed("out")
def _jvp(
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    x_scale: float,
    t_scale: float,
    mean: float,
    beta: float,
    v_input: float | None = None,
    v_target: float | None = None,
) -> float:
    change = ZERO
    if v_input is not None:
        change += _slope_x(v_input, x, t, x_peak, t_peak, x_scale, t_scale, beta)
    if v_target is not None:
        change += _slope_t(v_target, x, t, x_peak, t_peak, t_scale, mean, beta)
    return change * beta


@summed("q_mean", "p_mean", "target_mean", "target_slope")
def _tangent_means(
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    x_scale: float,
    t_scale: float,
    mean: float,
    beta: float,
    v_input: float | None = None,
    v_target: float | None = None,
) -> Four:
    """The input's tangent under q and under p; the target's under p, and the change that it makes."""
    q_mean = p_mean = target_mean = target_slope = ZERO
    if v_input is not None:
        q_mean, p_mean = (
            _weighted(v_input, x, x_peak, x_scale, beta),
            _weighted(v_input, t, t_peak, t_scale, beta),
        )
    if v_target is not None:
        target_mean = _weighted(v_target, t, t_peak, t_scale, beta)
        target_slope = _slope_t(v_target, x, t, x_peak, t_peak, t_scale, mean, beta)
    return q_mean, p_mean, target_mean, target_slope


@entrywise("out")
def _hvp_input(
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    x_scale: float,
    t_scale: float,
    beta: float,
    g: float,
    q_mean: float,
    target_mean: float,
    v_input: float,
    v_target: float | None = None,
) -> float:
    factor = g * beta * beta
    change = _weighted(factor * (v_input - q_mean), x, x_peak, x_scale, beta)
    if v_target is not None:
        change -= _weighted(factor * (v_target - target_mean), t, t_peak, t_scale, beta)
    return change


@entrywise("out")
def _hvp_target(
    x: float,
    t: float,
    x_peak: float,
    t_peak: float,
    t_scale: float,
    mean: float,
    beta: float,
    g: float,
    p_mean: float,
    target_mean: float,
    target_slope: float,
    v_target: float,
    v_input: float | None = None,
) -> float:
    change = (v_target - target_mean) * (mean - _difference(x, t, x_peak, t_peak, beta) + ONE) - target_slope
    if v_input is not None:
        change -= v_input - p_mean
    return _weighted(g * beta * beta * change, t, t_peak, t_scale, beta)


vjp_input, vjp_target = Kernel(_vjp_input), Kernel(_vjp_target)
jvp = Kernel(_jvp)
tangent_means = Kernel(_tangent_means)
hvp_input, hvp_target = Kernel(_hvp_input), Kernel(_hvp_target)
