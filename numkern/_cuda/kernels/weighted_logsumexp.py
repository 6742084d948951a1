"""logsumexp with weights `b`, and its derivatives for both arguments.

A slice's sum is `(top + rest) * 2**power * exp(peak)`. `top` holds the weights of the entries at the
peak, which need no exp and so cancel exactly. The power of two keeps the sum near 1 however large or
small the weights are.
"""

from __future__ import annotations

import math
from math import inf

from ..engine.fragments import Fragment, highest, total
from ..engine.kernel import Kernel, entrywise, fold, slicewise, summed
from ..engine.scalars import (
    HALF,
    INF,
    LOG2_E,
    NAN,
    ONE,
    ZERO,
    exp_scaled,
    exponent,
    log_scaled,
    single,
    two_sum,
    whole_below,
)
from ..runtime.toolkit import device
from .logsumexp import Pair, gap, is_dropped, masked

State = tuple[float, float, float, float]
_NO_POWER = single(-10_000)  # under that of any weight


@device
def _if_weighted(x: float, b: float) -> float:
    return -INF if b == ZERO else x


@device
def _binary_size(x: float, b: float, peak: float) -> float:
    return -INF if b == ZERO or x == -INF else gap(x, peak) * LOG2_E + exponent(b)


@device
def _top_or_rest(x: float, b: float, peak: float, power: float) -> Pair:
    # Beside +inf, a weight that is not finite gives NaN here as it does in a merge.
    term = ZERO * b if is_dropped(x, peak) else exp_scaled(gap(x, peak), b, -power)
    term = ZERO if b == ZERO or x == -INF else term
    return (term if x == peak else ZERO), (ZERO if x == peak else term)


@device
def _rebased(fall: float, power: float, top: float, rest: float) -> Pair:
    factor = exp_scaled(fall, ONE, power)
    return (top * factor if fall == ZERO else ZERO), (rest if fall == ZERO else top + rest) * factor


@device
def _merge(
    peak: float,
    power: float,
    top: float,
    rest: float,
    other_peak: float,
    other_power: float,
    other_top: float,
    other_rest: float,
) -> State:
    new_peak = max(peak, other_peak)
    fall, other_fall = gap(peak, new_peak), gap(other_peak, new_peak)
    new_power = whole_below(max(fall * LOG2_E + power, other_fall * LOG2_E + other_power))
    top, rest = _rebased(fall, power - new_power, top, rest)
    other_top, other_rest = _rebased(other_fall, other_power - new_power, other_top, other_rest)
    return new_peak, new_power, top + other_top, rest + other_rest


@fold("peak", "power", "top", "rest", merge=_merge, empty=(-inf, float(_NO_POWER), 0.0, 0.0))
def _normalise(x: Fragment, b: Fragment) -> State:
    peak = max(highest(_if_weighted, (x, b)), -INF)
    power = whole_below(max(highest(_binary_size, (x, b, peak)), _NO_POWER))
    top, rest = total(_top_or_rest, (x, b, peak, power))
    return peak, power, top, rest


@slicewise("log_size", "sign")
def _log_size(peak: float, power: float, top: float, rest: float) -> Pair:
    size, lost = two_sum(top, rest)
    correction = lost / size  # NaN where the sum is 0 or infinite
    log_size = peak + (log_scaled(abs(size), power) + (correction if correction == correction else ZERO))
    return log_size, (NAN if log_size != log_size else ONE if size > ZERO else -ONE if size < ZERO else ZERO)


@slicewise("out")
def _value(log_size: float, sign: float) -> float:
    return NAN if sign < ZERO else log_size


@slicewise("scale")
def _scale(top: float, rest: float) -> float:
    return NAN if top + rest < ZERO else ONE / (top + rest)


logsumexp = Kernel(masked, _normalise, _log_size, _value, _scale)
signed_logsumexp = Kernel(masked, _normalise, _log_size.renamed(log_size="out"))


@device
def _through_x(term: float, x: float, b: float, peak: float, power: float, scale: float) -> float:
    """`term * b * exp(x - value)`."""
    return ZERO if b == ZERO or is_dropped(x, peak) else exp_scaled(gap(x, peak), b, -power) * scale * term


@device
def _through_b(term: float, x: float, peak: float, power: float, scale: float) -> float:
    """`term * exp(x - value)`. Where `b` is 0 the exp alone may overflow, and the term be 0."""
    return ZERO if is_dropped(x, peak) else exp_scaled(gap(x, peak), term, -power) * scale


@entrywise("out")
def _vjp_a(g: float, x: float, b: float, peak: float, power: float, scale: float) -> float:
    return _through_x(g, x, b, peak, power, scale)


@entrywise("out")
def _vjp_b(g: float, x: float, peak: float, power: float, scale: float) -> float:
    return _through_b(g, x, peak, power, scale)


@summed("out")
def _jvp(
    x: float,
    b: float,
    peak: float,
    power: float,
    scale: float,
    v: float | None = None,
    v_b: float | None = None,
) -> float:
    through_x = ZERO if v is None else _through_x(v, x, b, peak, power, scale)
    return through_x if v_b is None else through_x + _through_b(v_b, x, peak, power, scale)


# As without weights, the second derivative measures the tangent from that of an entry whose weight is
# nearly 1. There a tangent of `b` counts as `v_b / b` more in `x`.


@device
def _dominates(x: float, b: float, peak: float, power: float, scale: float) -> bool:
    return math.fabs(_through_x(ONE, x, b, peak, power, scale) - ONE) < HALF * HALF


@device
def _centred(
    x: float,
    b: float,
    peak: float,
    power: float,
    scale: float,
    v: float,
    v_b: float | None,
    anchor: float,
    offset: float,
) -> float:
    """How much the entry's weight changes, if the value changes by `anchor + offset`."""
    if v_b is None:
        return _through_x((v - anchor) - offset, x, b, peak, power, scale)
    dominant = _dominates(x, b, peak, power, scale)
    change = _through_x(((v + v_b / b if dominant else v) - anchor) - offset, x, b, peak, power, scale)
    return change if dominant else change + _through_b(v_b, x, peak, power, scale)


@summed("anchor")
def _anchor(
    x: float, b: float, peak: float, power: float, scale: float, v: float, v_b: float | None = None
) -> float:
    joint = v if v_b is None else v + v_b / b
    return joint if _dominates(x, b, peak, power, scale) else ZERO


@summed("offset")
def _offset(
    x: float,
    b: float,
    peak: float,
    power: float,
    scale: float,
    v: float,
    anchor: float,
    v_b: float | None = None,
) -> float:
    return _centred(x, b, peak, power, scale, v, v_b, anchor, ZERO)


@entrywise("out")
def _hvp_a(
    g: float,
    x: float,
    b: float,
    peak: float,
    power: float,
    scale: float,
    v: float,
    anchor: float,
    offset: float,
    v_b: float | None = None,
) -> float:
    # A zero weight is dropped too, unless the tangent moves it.
    ignored = is_dropped(_if_weighted(x, b) if v_b is None else x, peak)
    return ZERO if ignored else g * _centred(x, b, peak, power, scale, v, v_b, anchor, offset)


@entrywise("out")
def _hvp_b(
    g: float, x: float, peak: float, power: float, scale: float, v: float, anchor: float, offset: float
) -> float:
    return _through_b(g * ((v - anchor) - offset), x, peak, power, scale)


vjp_a = Kernel(masked, _vjp_a)
vjp_b = Kernel(masked, _vjp_b)
jvp = Kernel(masked, _jvp)
centre = Kernel(masked, _anchor, _offset)
hvp_a = Kernel(masked, _hvp_a)
hvp_b = Kernel(masked, _hvp_b)
