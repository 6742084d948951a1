"""KL(p || q) from the logits `t` of p and `x` of q, and its derivatives. `beta` is 1 over the temperature.

With `d` the difference of the two logits, each measured from its own peak, and `excess(d) = exp(d) - 1 - d`,

    KL = mean(excess(d)) - excess(shift),    shift = log(mean(exp(d))),

with means under p. No term is negative, so nothing cancels as long as the shift is small beside the spread
of `d`. Where it is not, a second pass takes `mean(excess(d - shift))`, which is the KL itself.
"""

from __future__ import annotations

from math import inf

from numkern._lanes import (
    Vector,
    any_lane,
    exp_excess,
    exp_nonpositive,
    exp_scaled,
    full_like,
    largest_like,
    log,
    log1p,
    maximum,
    minimum,
    select,
    two_sum,
)

from ..engine.tiles import (
    Entries,
    Group,
    Kernel,
    accumulate,
    any_slice,
    entrywise,
    fold,
    highest,
    load,
    new_sum,
    slicewise,
    summed,
    total,
)
from ..runtime.compiler import inline
from .logsumexp import Pair, is_dropped
from .weighted_logsumexp import gap

Three = tuple[Vector, Vector, Vector]
Four = tuple[Vector, Vector, Vector, Vector]
_FAR = 1e30  # a `d` this large has p = 0, and must stay finite for their product to be 0
_FAINT = 1e-25  # under this, terms whose probability underflows may count


@inline
def _higher(x_peak: Vector, t_peak: Vector, other_x_peak: Vector, other_t_peak: Vector) -> Pair:
    return maximum(x_peak, other_x_peak), maximum(t_peak, other_t_peak)


@fold("x_peak", "t_peak", merge=_higher)
def _peaks(group: Group, x: Entries, t: Entries) -> Pair:
    x_peak = t_peak = -largest_like(x.missing)
    for step in range(group.steps):
        x_peak, t_peak = _higher(x_peak, t_peak, load(group, x, step), load(group, t, step))
    return highest(group, x_peak), highest(group, t_peak)


@inline
def _term(logit: Vector, peak: Vector, beta: Vector) -> Vector:
    return exp_nonpositive(gap(logit, peak) * beta)


@inline
def _exact_difference(x: Vector, t: Vector, x_peak: Vector, t_peak: Vector) -> Vector:
    """Without rounding `x - t`, which may be large where `d` is tiny. NaN if anything is infinite."""
    (head, tail), (peak_head, peak_tail) = two_sum(x, -t), two_sum(x_peak, -t_peak)
    return (head - peak_head) + (tail - peak_tail)


@inline
def _difference(x: Vector, t: Vector, x_peak: Vector, t_peak: Vector, beta: Vector) -> Vector:
    exact = _exact_difference(x, t, x_peak, t_peak)
    return minimum(select(exact == exact, exact, gap(x, x_peak) - gap(t, t_peak)) * beta, _FAR)


@summed("x_total", "t_total", "pull", "excess")
def _sums(x: Vector, t: Vector, x_peak: Vector, t_peak: Vector, beta: Vector) -> Four:
    """Of `q`, `p`, `p * d` and `p * excess(d)`, before normalising."""
    d = _exact_difference(x, t, x_peak, t_peak) * beta
    if any_lane(~(abs(d) < _FAR)):
        q, p, d = _term(x, x_peak, beta), _term(t, t_peak, beta), _difference(x, t, x_peak, t_peak, beta)
        pull = select(is_dropped(t, t_peak), 0, select(d == -inf, d, p * d))
    else:
        q, p = exp_nonpositive((x - x_peak) * beta), exp_nonpositive((t - t_peak) * beta)
        pull = p * d
    return q, p, pull, select(abs(d) < 1, p * exp_excess(d), (q - p) - pull)


@slicewise("x_scale", "t_scale", "mean")
def _state(x_total: Vector, t_total: Vector, pull: Vector) -> Three:
    """A target with nothing in it drops the whole slice."""
    t_scale = select(t_total == 0, 0, 1 / t_total)
    return select(t_total == 0, 0, select(x_total == 0, 0, 1 / x_total)), t_scale, pull * t_scale


@slicewise("estimate", "shift", "cancelled")
def _estimate(x_total: Vector, t_total: Vector, excess: Vector, t_scale: Vector, mean: Vector) -> Three:
    """`cancelled` is positive where the estimate has lost too many bits."""
    spread, rough_shift = excess * t_scale, log(x_total * t_scale)
    near = abs(rough_shift) < 0.9
    shift = select(near & (spread < 1), log1p(spread + mean), rough_shift)
    estimate = select(near, spread - exp_excess(shift), shift - mean)
    cancelled = select(near, exp_excess(shift), abs(shift)) - 2 * estimate
    cancelled = select((abs(estimate) < _FAINT) & (t_total > 0), 1, cancelled)
    estimate = select(t_total == 0, 0, select(mean + 0 * x_total == -inf, inf, estimate))
    return estimate, shift, cancelled


@fold("centred")
def _centred(
    group: Group,
    x: Entries,
    t: Entries,
    x_peak: Vector,
    t_peak: Vector,
    x_scale: Vector,
    t_scale: Vector,
    beta: Vector,
    shift: Vector,
    cancelled: Vector,
) -> Vector:
    """The second pass, which most slices skip."""
    terms = new_sum(group, beta)
    for step in range(group.steps if any_slice(group, cancelled > 0) else 0):
        logit, target = load(group, x, step), load(group, t, step)
        d = _difference(logit, target, x_peak, t_peak, beta) - shift
        near = abs(d) < 1
        # In full range, because `p * d` may be a normal number where `p` is not.
        weighted = exp_scaled(gap(target, t_peak) * beta, select(near, exp_excess(d), -1 - d), 0) * t_scale
        weighted = select(is_dropped(target, t_peak), 0, weighted)
        terms = accumulate(
            terms, step, select(near, weighted, _term(logit, x_peak, beta) * x_scale + weighted)
        )
    return total(group, terms)


@slicewise("out")
def _value(estimate: Vector, centred: Vector, cancelled: Vector) -> Vector:
    return maximum(select(cancelled > 0, centred, estimate), 0)


value = Kernel(_peaks, _sums, _state, _estimate, _centred, _value)


@inline
def _weighted(term: Vector, logit: Vector, peak: Vector, scale: Vector, beta: Vector) -> Vector:
    """`term` times the entry's probability. An entry without any gives 0 whatever the term is."""
    return select(
        is_dropped(logit, peak), 0, select(scale == 0, 0, _term(logit, peak, beta) * (scale * term))
    )


@inline
def _slope_x(
    term: Vector,
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    x_scale: Vector,
    t_scale: Vector,
    beta: Vector,
) -> Vector:
    """`term * (q - p)`."""
    return _weighted(term, x, x_peak, x_scale, beta) - _weighted(term, t, t_peak, t_scale, beta)


@inline
def _slope_t(
    term: Vector,
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    t_scale: Vector,
    mean: Vector,
    beta: Vector,
) -> Vector:
    """`term * p * (log(p / q) - KL)`."""
    return _weighted(term * (mean - _difference(x, t, x_peak, t_peak, beta)), t, t_peak, t_scale, beta)


@entrywise("out")
def _vjp_input(
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    x_scale: Vector,
    t_scale: Vector,
    beta: Vector,
    g: Vector,
) -> Vector:
    return _slope_x(g * beta, x, t, x_peak, t_peak, x_scale, t_scale, beta)


@entrywise("out")
def _vjp_target(
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    t_scale: Vector,
    mean: Vector,
    beta: Vector,
    g: Vector,
) -> Vector:
    return _slope_t(g * beta, x, t, x_peak, t_peak, t_scale, mean, beta)


@summed("out")
def _jvp(
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    x_scale: Vector,
    t_scale: Vector,
    mean: Vector,
    beta: Vector,
    v_input: Vector | None = None,
    v_target: Vector | None = None,
) -> Vector:
    change = full_like(x, 0)
    if v_input is not None:
        change += _slope_x(v_input, x, t, x_peak, t_peak, x_scale, t_scale, beta)
    if v_target is not None:
        change += _slope_t(v_target, x, t, x_peak, t_peak, t_scale, mean, beta)
    return change * beta


@summed("q_mean", "p_mean", "target_mean", "target_slope")
def _tangent_means(
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    x_scale: Vector,
    t_scale: Vector,
    mean: Vector,
    beta: Vector,
    v_input: Vector | None = None,
    v_target: Vector | None = None,
) -> Four:
    """The input's tangent under q and under p; the target's under p, and the change that it makes."""
    q_mean = p_mean = target_mean = target_slope = full_like(x, 0)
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
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    x_scale: Vector,
    t_scale: Vector,
    beta: Vector,
    g: Vector,
    q_mean: Vector,
    target_mean: Vector,
    v_input: Vector,
    v_target: Vector | None = None,
) -> Vector:
    factor = g * beta * beta
    change = _weighted(factor * (v_input - q_mean), x, x_peak, x_scale, beta)
    if v_target is not None:
        change -= _weighted(factor * (v_target - target_mean), t, t_peak, t_scale, beta)
    return change


@entrywise("out")
def _hvp_target(
    x: Vector,
    t: Vector,
    x_peak: Vector,
    t_peak: Vector,
    t_scale: Vector,
    mean: Vector,
    beta: Vector,
    g: Vector,
    p_mean: Vector,
    target_mean: Vector,
    target_slope: Vector,
    v_target: Vector,
    v_input: Vector | None = None,
) -> Vector:
    change = (v_target - target_mean) * (mean - _difference(x, t, x_peak, t_peak, beta) + 1) - target_slope
    if v_input is not None:
        change -= v_input - p_mean
    return _weighted(g * beta * beta * change, t, t_peak, t_scale, beta)


vjp_input, vjp_target = Kernel(_vjp_input), Kernel(_vjp_target)
jvp = Kernel(_jvp)
tangent_means = Kernel(_tangent_means)
hvp_input, hvp_target = Kernel(_hvp_input), Kernel(_hvp_target)
