"""logsumexp, softmax and log_softmax, and their derivatives.

A slice is summed up by its `peak`, the largest entry, and its `rest`, the sum of `exp(x - peak)` without
the peak's own 1. Keeping that 1 apart is what makes results near zero and saturated derivatives accurate.
"""

from __future__ import annotations

import math
from math import inf

from ..engine.fragments import Fragment, highest, total
from ..engine.kernel import Kernel, entrywise, fold, slicewise, summed
from ..engine.scalars import INF, NAN, ONE, ZERO
from ..runtime.toolkit import device

Pair = tuple[float, float]


@entrywise("x")
def masked(x: float, where: float) -> float:
    return x if where != ZERO else -INF


@device
def gap(x: float, peak: float) -> float:
    """`x - peak`, and 0 where both are infinite."""
    return ZERO if x == peak else x - peak


@device
def is_dropped(x: float, peak: float) -> bool:
    """Whether an entry's weight is exactly 0: it is -inf, or finite beside +inf."""
    return x == -INF or (peak == INF and x < peak)


@device
def itself(x: float) -> float:
    return x


@device
def _below_or_tied(x: float, peak: float) -> Pair:
    term = math.exp(x - peak)
    return (ZERO if x == peak else term), (ONE if x == peak else ZERO)


@device
def merge(peak: float, rest: float, other_peak: float, other_rest: float) -> Pair:
    if other_peak > peak:
        peak, rest, other_peak, other_rest = other_peak, other_rest, peak, rest
    return peak, rest + (ONE + other_rest) * math.exp(gap(other_peak, peak))


@fold("peak", "rest", merge=merge, empty=(-inf, 0.0))
def normalise(x: Fragment) -> Pair:
    peak = highest(itself, (x,))
    below, ties = total(_below_or_tied, (x, peak))
    return peak, below + (ties - ONE)


@slicewise("out", "sign")
def _value(peak: float, rest: float) -> Pair:
    value = peak + math.log1p(rest)
    return value, (ONE if value > -INF else ZERO if value == -INF else value)


@slicewise("scale")
def _scale(rest: float) -> float:
    return ONE / (ONE + rest)


@slicewise("log_total")
def _log_total(rest: float) -> float:
    return math.log1p(rest)


@device
def _weighted(term: float, x: float, peak: float, scale: float) -> float:
    """`term` times the entry's weight. A dropped entry gives 0 whatever the term is."""
    product = math.exp(gap(x, peak)) * (scale * term)
    return ZERO if is_dropped(x, peak) else product


@entrywise("out")
def _softmax(x: float, peak: float, scale: float) -> float:
    weight = math.exp(gap(x, peak)) * scale
    return ZERO if x == -INF else weight


@entrywise("out")
def _log_softmax(x: float, peak: float, log_total: float) -> float:
    return x if x == -INF else gap(x, peak) - log_total


logsumexp = signed_logsumexp = Kernel(masked, normalise, _value)
softmax = Kernel(masked, normalise, _scale, _softmax)
log_softmax = Kernel(masked, normalise, _log_total, _log_softmax)


# Derivatives. Where one weight is nearly 1, `v - mean(v)` at that entry is tiny and would cancel to
# nothing. So a mean is kept in two parts: that entry's own `v`, the anchor, and the offset from it.


@slicewise("peak")
def _spread_nan(peak: float, rest: float) -> float:
    """With NaN in the slice, even +inf does not settle the other entries' weights."""
    return peak if rest == rest else NAN


@device
def _dominates(x: float, peak: float, rest: float) -> bool:
    """Whether the entry has over half the weight."""
    return x == peak and rest < ONE


@summed("v_anchor")
def _anchor(v: float, x: float, peak: float, rest: float) -> float:
    return v if _dominates(x, peak, rest) else ZERO


@summed("v_offset")
def _offset(v: float, v_anchor: float, x: float, peak: float, scale: float) -> float:
    return _weighted(v - v_anchor, x, peak, scale)


@entrywise("out")
def _softmax_jvp(
    v: float, v_anchor: float, v_offset: float, x: float, peak: float, scale: float, g: float | None = None
) -> float:
    """`weight * (v - mean(v))`, times the slice's `g` if there is one."""
    deviation = (v - v_anchor) - v_offset
    return _weighted(deviation if g is None else deviation * g, x, peak, scale)


@entrywise("out")
def _logsumexp_vjp(g: float, x: float, peak: float, scale: float) -> float:
    return _weighted(g, x, peak, scale)


@summed("out")
def _mean(v: float, x: float, peak: float, scale: float) -> float:
    return _weighted(v, x, peak, scale)


@summed("g_offset", "v_offset", "moment")
def _moments(
    g: float, g_anchor: float, v: float, v_anchor: float, x: float, peak: float, scale: float
) -> tuple[float, float, float]:
    g, v = g - g_anchor, v - v_anchor
    return _weighted(g, x, peak, scale), _weighted(v, x, peak, scale), _weighted(g * v, x, peak, scale)


@entrywise("out")
def _softmax_hvp(
    g: float,
    g_anchor: float,
    g_offset: float,
    v: float,
    v_anchor: float,
    v_offset: float,
    moment: float,
    x: float,
    peak: float,
    scale: float,
) -> float:
    covariance = moment - g_offset * v_offset
    return _weighted(((g - g_anchor) - g_offset) * ((v - v_anchor) - v_offset) - covariance, x, peak, scale)


@summed("g_anchor", "g_others")
def _cotangent_sums(g: float, x: float, peak: float, rest: float) -> Pair:
    g = ZERO if is_dropped(x, peak) else g
    return (g if _dominates(x, peak, rest) else ZERO), (ZERO if _dominates(x, peak, rest) else g)


@entrywise("out")
def _log_softmax_vjp(
    g: float, g_anchor: float, g_others: float, x: float, peak: float, rest: float, scale: float
) -> float:
    """`g - weight * sum(g)`, with `1 - weight` as `rest * scale` at the dominant entry."""
    plain = g - _weighted(g_anchor + g_others, x, peak, scale)
    result = (g_anchor * rest - g_others) * scale if _dominates(x, peak, rest) else plain
    return ZERO if is_dropped(x, peak) else result


@entrywise("out")
def _log_softmax_jvp(v: float, v_anchor: float, v_offset: float, x: float, peak: float) -> float:
    return ZERO if is_dropped(x, peak) else (v - v_anchor) - v_offset


@slicewise("g")
def _negated_sum(g_anchor: float, g_others: float) -> float:
    return -(g_anchor + g_others)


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
