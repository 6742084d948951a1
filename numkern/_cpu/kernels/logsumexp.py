"""logsumexp, softmax and log_softmax, and their derivatives.

A slice is summed up by its `peak`, the largest entry, and its `rest`, the sum of `exp(x - peak)` without
the peak's own 1. Keeping that 1 apart is what makes results near zero and saturated derivatives accurate.
A slice with nothing in it has the lowest finite peak and a rest of -1.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf, nan

from numkern._lanes import (
    Mask,
    Vector,
    any_lane,
    exp_nonpositive,
    full_like,
    largest_like,
    log1p_moderate,
    maximum,
    minimum,
    select,
)

from ..engine.tiles import (
    Along,
    Entries,
    Group,
    Kernel,
    Sum,
    accumulate,
    any_slice,
    entrywise,
    fetch_ahead,
    fold,
    highest,
    load,
    new_sum,
    slicewise,
    store,
    summed,
    total,
)
from ..runtime.compiler import inline
from ..runtime.tracing import traced

Pair = tuple[Vector, Vector]


@entrywise("x")
def masked(x: Vector, where: Vector) -> Vector:
    return select(where != 0, x, -inf)


@inline
def nonpositive_gap(x: Vector, peak: Vector) -> Vector:
    """`x - peak`, and 0 where both are infinite. NaN gives 0 too: the slice's `rest` carries it."""
    return minimum(full_like(x, 0), x - peak)


@inline
def is_dropped(x: Vector, peak: Vector) -> Mask:
    """Whether an entry's weight is exactly 0: it is -inf, or finite beside +inf."""
    return x <= select(peak == inf, largest_like(x), -inf)


@inline
def merge(peak: Vector, rest: Vector, other_peak: Vector, other_rest: Vector) -> Pair:
    swap = other_peak > peak
    high_peak, high_rest = select(swap, other_peak, peak), select(swap, other_rest, rest)
    low_peak, low_rest = select(swap, peak, other_peak), select(swap, rest, other_rest)
    return high_peak, high_rest + (1 + low_rest) * exp_nonpositive(nonpositive_gap(low_peak, high_peak))


@inline
def hold_largest(held: Vector, others: Sum, step: int, term: Vector) -> tuple[Vector, Sum]:
    """Each lane holds back its largest term so far, and adds up the others."""
    return maximum(held, term), accumulate(others, step, minimum(term, held))


@traced
def total_without(group: Group, held: Vector, others: Sum, top: Vector) -> Vector:
    """The slice's sum with its largest term, `top`, left out once."""
    if not isinstance(group, Along):  # the lane has held back just that term, or nothing
        return total(group, others) + (held - top)
    ties = total(group, select(held == top, full_like(top, 1), 0))
    return (
        total(group, accumulate(others, group.steps.like(0), select(held == top, 0, held))) + (ties - 1) * top
    )


@inline
def _share_infinity(group: Group, x: Entries, peak: Vector) -> Vector:
    """The rest of slices whose peak is +inf, for which `normalise` gets `inf - inf`."""
    ties = full_like(peak, 0)
    for step in range(group.steps):
        entry = load(group, x, step)
        ties += select(entry == inf, 1, select(entry == entry, 0, entry))
    return total(group, ties) - 1


@fold("peak", "rest", merge=merge)
def normalise(group: Group, x: Entries, terms: Entries | None = None) -> Pair:
    """Also stores each `exp(x - peak)` in `terms`, with -1 for a dropped entry."""
    peak = -largest_like(x.missing)
    for step in range(group.steps):
        peak = maximum(peak, load(group, x, step))
    peak = highest(group, peak)
    infinite_rest = _share_infinity(group, x, peak) if any_slice(group, peak == inf) else peak

    held, others = full_like(peak, 0), new_sum(group, peak)
    for step in range(group.steps):
        fetch_ahead(x, step)
        entry = load(group, x, step)
        if terms is None:
            term = exp_nonpositive(entry - peak)
        else:
            term = exp_nonpositive(select(entry == peak, 0, entry - peak))
            fetch_ahead(terms, step)
            store(group, terms, step, select(entry == -inf, -1, term))
        held, others = hold_largest(held, others, step, term)
    return peak, select(peak == inf, infinite_rest, total_without(group, held, others, full_like(peak, 1)))


@slicewise("out", "sign")
def _value(peak: Vector, rest: Vector) -> Pair:
    return select(rest < 0, -inf, peak + log1p_moderate(rest)), select(rest >= 0, 1, rest + 1)


@slicewise("scale")
def _scale(rest: Vector) -> Vector:
    return 1 / (1 + rest)


@slicewise("log_total")
def _log_total(rest: Vector) -> Vector:
    return log1p_moderate(rest)


@inline
def _weight(x: Vector, peak: Vector, scale: Vector) -> Vector:
    # As `nonpositive_gap`, but LLVM spends two instructions on a minimum with 0, and one on this.
    return exp_nonpositive(minimum(full_like(x, -1e-30), x - peak)) * scale


@inline
def _weighted(term: Vector, x: Vector, peak: Vector, scale: Vector) -> Vector:
    """`term` times the entry's weight. A dropped entry gives 0 whatever the term is."""
    return select(is_dropped(x, peak), 0, _weight(x, peak, scale * term))


@entrywise("out")
def _softmax(x: Vector, peak: Vector, scale: Vector) -> Vector:
    return select(x == -inf, 0, _weight(x, peak, scale))


@entrywise("out")
def _rescale(out: Vector, scale: Vector) -> Vector:
    return select(out < 0, 0, out * scale)


@entrywise("out")
def _log_softmax(x: Vector, peak: Vector, log_total: Vector) -> Vector:
    return select(x == -inf, x, nonpositive_gap(x, peak) - log_total)


logsumexp = signed_logsumexp = Kernel(masked, normalise, _value)
softmax = Kernel(
    masked, normalise, _scale, _softmax, whole=(masked, replace(normalise, writes=("out",)), _scale, _rescale)
)
log_softmax = Kernel(masked, normalise, _log_total, _log_softmax)


# Derivatives. Where one weight is nearly 1, `v - mean(v)` at that entry is tiny and would cancel to
# nothing. So a mean is kept in two parts: that entry's own `v`, the anchor, and the offset from it.


@inline
def _dominates(x: Vector, peak: Vector, rest: Vector) -> Mask:
    """Whether the entry has over half the weight."""
    return x == select(rest < 1, peak, nan)


@summed("v_anchor")
def _anchor(v: Vector, x: Vector, peak: Vector, rest: Vector) -> Vector:
    return select(_dominates(x, peak, rest), v, 0)


@summed("v_offset")
def _offset(v: Vector, v_anchor: Vector, x: Vector, peak: Vector, scale: Vector) -> Vector:
    return _weighted(v - v_anchor, x, peak, scale)


@entrywise("out")
def _softmax_jvp(
    v: Vector,
    v_anchor: Vector,
    v_offset: Vector,
    x: Vector,
    peak: Vector,
    scale: Vector,
    g: Vector | None = None,
) -> Vector:
    """`weight * (v - mean(v))`, times the slice's `g` if there is one."""
    deviation = (v - v_anchor) - v_offset
    return _weighted(deviation if g is None else deviation * g, x, peak, scale)


@entrywise("out")
def _logsumexp_vjp(g: Vector, x: Vector, peak: Vector, scale: Vector) -> Vector:
    factor = g * scale
    if any_lane(~(abs(factor * peak) < inf)):
        return _weighted(g, x, peak, scale)
    return exp_nonpositive(x - peak) * factor  # with all of it finite, -inf gives 0 unaided


@summed("out")
def _mean(v: Vector, x: Vector, peak: Vector, scale: Vector) -> Vector:
    return _weighted(v, x, peak, scale)


@summed("g_offset", "v_offset", "moment")
def _moments(
    g: Vector, g_anchor: Vector, v: Vector, v_anchor: Vector, x: Vector, peak: Vector, scale: Vector
) -> tuple[Vector, Vector, Vector]:
    dropped, weight = is_dropped(x, peak), _weight(x, peak, scale)
    g, v = g - g_anchor, v - v_anchor
    return select(dropped, 0, weight * g), select(dropped, 0, weight * v), select(dropped, 0, weight * g * v)


@entrywise("out")
def _softmax_hvp(
    g: Vector,
    g_anchor: Vector,
    g_offset: Vector,
    v: Vector,
    v_anchor: Vector,
    v_offset: Vector,
    moment: Vector,
    x: Vector,
    peak: Vector,
    scale: Vector,
) -> Vector:
    covariance = moment - g_offset * v_offset
    return _weighted(((g - g_anchor) - g_offset) * ((v - v_anchor) - v_offset) - covariance, x, peak, scale)


@summed("g_anchor", "g_others")
def _cotangent_sums(g: Vector, x: Vector, peak: Vector, rest: Vector) -> Pair:
    dominant, g = _dominates(x, peak, rest), select(is_dropped(x, peak), 0, g)
    return select(dominant, g, 0), select(dominant, 0, g)


@entrywise("out")
def _log_softmax_vjp(
    g: Vector, g_anchor: Vector, g_others: Vector, x: Vector, peak: Vector, rest: Vector, scale: Vector
) -> Vector:
    """`g - weight * sum(g)`, with `1 - weight` as `rest * scale` at the dominant entry."""
    plain = g - _weight(x, peak, scale) * (g_anchor + g_others)
    result = select(_dominates(x, peak, rest), (g_anchor * rest - g_others) * scale, plain)
    return select(is_dropped(x, peak), 0, result)


@entrywise("out")
def _log_softmax_jvp(v: Vector, v_anchor: Vector, v_offset: Vector, x: Vector, peak: Vector) -> Vector:
    return select(is_dropped(x, peak), 0, (v - v_anchor) - v_offset)


@slicewise("g")
def _negated_sum(g_anchor: Vector, g_others: Vector) -> Vector:
    return -(g_anchor + g_others)


@slicewise("peak")
def _spread_nan(peak: Vector, rest: Vector) -> Vector:
    """With NaN in the slice, even +inf does not settle the other entries' weights."""
    return select(rest == rest, peak, nan)


_WEIGHTS = masked, _spread_nan, _scale
_MEAN_OF_V = *_WEIGHTS, _anchor, _offset

logsumexp_vjp = Kernel(*_WEIGHTS, _logsumexp_vjp)
logsumexp_jvp = Kernel(*_WEIGHTS, _mean)
logsumexp_hvp = Kernel(*_MEAN_OF_V, _softmax_jvp)

softmax_jvp = Kernel(*_MEAN_OF_V, _softmax_jvp)
softmax_hvp = Kernel(*_WEIGHTS, _anchor, _anchor.renamed(v="g", v_anchor="g_anchor"), _moments, _softmax_hvp)

log_softmax_vjp = Kernel(*_WEIGHTS, _cotangent_sums, _log_softmax_vjp)
log_softmax_jvp = Kernel(*_MEAN_OF_V, _log_softmax_jvp)
log_softmax_hvp = Kernel(*_MEAN_OF_V, _cotangent_sums, _negated_sum, _softmax_jvp)
