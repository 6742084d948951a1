"""logsumexp with weights `b`, and its derivatives for both arguments.

A slice's sum is `(top + rest) * 2**power * exp(peak)`. The leading term is kept apart in `top`, for the
sake of results near zero. The power of two keeps the sum near 1 however large or small the weights are.
"""

from __future__ import annotations

from math import inf, nan

from numkern._lanes import (
    LOG2_E,
    Mask,
    Vector,
    exp_nonpositive,
    exp_scaled,
    exponent,
    floor,
    fma,
    full_like,
    largest_like,
    log_scaled,
    maximum,
    minimum,
    power_of_two,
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
    fetch_ahead,
    fold,
    highest,
    load,
    new_sum,
    padded,
    slicewise,
    summed,
    total,
)
from ..runtime.compiler import inline
from .logsumexp import Pair, hold_largest, is_dropped, masked, total_without

State = tuple[Vector, Vector, Vector, Vector]
_NO_POWER = -10_000.0  # under that of any weight
_SAFE_RANGE = 2.0**80


@inline
def gap(x: Vector, peak: Vector) -> Vector:
    """`x - peak`, and 0 where both are infinite. An entry with a zero weight may lie above the peak."""
    return select(x == peak, 0, x - peak)


@inline
def _outweighed(x: Vector, weight: Vector) -> Vector:
    """A dropped entry's term. Beside +inf, a weight that is not finite gives NaN, as in a merge."""
    return select(x == -inf, 0, 0 * weight)


@inline
def _merge(
    peak: Vector,
    power: Vector,
    top: Vector,
    rest: Vector,
    other_peak: Vector,
    other_power: Vector,
    other_top: Vector,
    other_rest: Vector,
) -> State:
    new_peak = maximum(peak, other_peak)
    fall, other_fall = gap(peak, new_peak), gap(other_peak, new_peak)
    new_power = floor(maximum(fma(fall, LOG2_E, power), fma(other_fall, LOG2_E, other_power)))
    factor, other_factor = (
        exp_scaled(fall, 1, power - new_power),
        exp_scaled(other_fall, 1, other_power - new_power),
    )
    top, other_top = top * factor, other_top * other_factor
    new_top = select(fall == 0, top, 0) + select(other_fall == 0, other_top, 0)
    fallen = select(fall == 0, 0, top) + select(other_fall == 0, 0, other_top)
    return new_peak, new_power, new_top, fma(rest, factor, other_rest * other_factor) + fallen


@inline
def _sum_in_full_range(group: Group, x: Entries, b: Entries, peak: Vector) -> State:
    """Right for any weights, at twice the cost. `top` takes all entries at the peak: they may cancel."""
    power = full_like(peak, _NO_POWER)
    for step in range(group.steps):
        weight = load(group, b, step)
        size = fma(gap(load(group, x, step), peak), LOG2_E, exponent(weight))
        power = maximum(power, select(weight == 0, -inf, size))
    power = floor(highest(group, power))

    top, rest = new_sum(group, peak), new_sum(group, peak)
    for step in range(group.steps):
        entry, weight = load(group, x, step), load(group, b, step)
        term = exp_scaled(gap(entry, peak), weight, -power)
        term = select(weight == 0, 0, select(is_dropped(entry, peak), _outweighed(entry, weight), term))
        top = accumulate(top, step, select(entry == peak, term, 0))
        rest = accumulate(rest, step, select(entry == peak, 0, term))
    return peak, power, total(group, top), total(group, rest)


@fold("peak", "power", "top", "rest", merge=_merge)
def _normalise(group: Group, x: Entries, b: Entries) -> State:
    b = padded(b, 1)
    peak = -largest_like(x.missing)
    lightest, heaviest = full_like(peak, 1), full_like(peak, 1)
    for step in range(group.steps):
        weight = load(group, b, step)
        peak = maximum(peak, load(group, x, step))
        lightest, heaviest = minimum(lightest, weight), maximum(heaviest, weight)
    lightest, heaviest = -highest(group, -lightest), highest(group, heaviest)
    if any_slice(group, lightest <= 0):  # an entry without weight must not be the peak
        peak = -largest_like(peak)
        for step in range(group.steps):
            peak = maximum(peak, select(load(group, b, step) == 0, -inf, load(group, x, step)))
    peak = highest(group, peak)

    if not any_slice(group, lightest < 0):
        held, others = full_like(peak, 0), new_sum(group, peak)
        for step in range(group.steps):
            fetch_ahead(x, step)
            fetch_ahead(b, step)
            term = load(group, b, step) * exp_nonpositive(minimum(load(group, x, step) - peak, 0))
            held, others = hold_largest(held, others, step, term)
        top = highest(group, held)
        rest = total_without(group, held, others, top)
        # A sum in this range has lost nothing to overflow or underflow.
        if not any_slice(group, ~((top + rest > heaviest / _SAFE_RANGE) & (top + rest < _SAFE_RANGE))):
            power = exponent(top)
            return peak, power, top * power_of_two(-power), rest * power_of_two(-power)
    return _sum_in_full_range(group, x, b, peak)


@slicewise("log_size", "sign")
def _log_size(peak: Vector, power: Vector, top: Vector, rest: Vector) -> Pair:
    size, lost = two_sum(top, rest)
    correction = lost / size  # NaN where the sum is 0 or infinite
    log_size = log_scaled(abs(size), power) + select(correction == correction, correction, 0)
    sign = select(size > 0, 1, select(size < 0, -1, size))
    return peak + log_size, select(peak == inf, select(size == 0, nan, sign), sign)


@slicewise("out")
def _value(log_size: Vector, sign: Vector) -> Vector:
    return select(sign < 0, nan, log_size)


@slicewise("scale")
def _scale(top: Vector, rest: Vector) -> Vector:
    return select(top + rest < 0, nan, 1 / (top + rest))


logsumexp = Kernel(masked, _normalise, _log_size, _value, _scale)
signed_logsumexp = Kernel(masked, _normalise, _log_size.renamed(log_size="out"))


@inline
def _share(factor: Vector, x: Vector, peak: Vector, power: Vector, scale: Vector) -> Vector:
    """`factor * exp(x - value)`: the derivative for `x` if `factor` is `b`, and for `b` if it is 1."""
    return exp_scaled(gap(x, peak), factor, -power) * scale


@inline
def _through_x(term: Vector, x: Vector, b: Vector, peak: Vector, power: Vector, scale: Vector) -> Vector:
    return select(b == 0, 0, select(is_dropped(x, peak), 0, _share(b, x, peak, power, scale) * term))


@inline
def _through_b(term: Vector, x: Vector, peak: Vector, power: Vector, scale: Vector) -> Vector:
    return select(is_dropped(x, peak), 0, _share(term, x, peak, power, scale))


@entrywise("out")
def _vjp_a(g: Vector, x: Vector, b: Vector, peak: Vector, power: Vector, scale: Vector) -> Vector:
    return _through_x(g, x, b, peak, power, scale)


@entrywise("out")
def _vjp_b(g: Vector, x: Vector, peak: Vector, power: Vector, scale: Vector) -> Vector:
    return _through_b(g, x, peak, power, scale)


@summed("out")
def _jvp(
    x: Vector,
    b: Vector,
    peak: Vector,
    power: Vector,
    scale: Vector,
    v: Vector | None = None,
    v_b: Vector | None = None,
) -> Vector:
    term = full_like(x, 0)
    if v is not None:
        term += _through_x(v, x, b, peak, power, scale)
    if v_b is not None:
        term += _through_b(v_b, x, peak, power, scale)
    return term


# As without weights, the second derivative measures the tangent from that of an entry whose weight is
# nearly 1. There a tangent of `b` counts as `v_b / b` more in `x`.


@inline
def _dominates(x: Vector, b: Vector, peak: Vector, power: Vector, scale: Vector) -> Mask:
    return abs(_through_x(full_like(x, 1), x, b, peak, power, scale) - 1) < 0.25


@inline
def _joint_tangent(b: Vector, v: Vector, v_b: Vector | None) -> Vector:
    return v if v_b is None else v + v_b / b


@inline
def _centred(
    x: Vector,
    b: Vector,
    peak: Vector,
    power: Vector,
    scale: Vector,
    v: Vector,
    v_b: Vector | None,
    anchor: Vector,
    offset: Vector,
) -> Vector:
    """How much the entry's weight changes, if the value changes by `anchor + offset`."""
    if v_b is None:
        return _through_x((v - anchor) - offset, x, b, peak, power, scale)
    dominant = _dominates(x, b, peak, power, scale)
    deviation = (select(dominant, _joint_tangent(b, v, v_b), v) - anchor) - offset
    return _through_x(deviation, x, b, peak, power, scale) + select(
        dominant, 0, _through_b(v_b, x, peak, power, scale)
    )


@summed("anchor")
def _anchor(
    x: Vector, b: Vector, peak: Vector, power: Vector, scale: Vector, v: Vector, v_b: Vector | None = None
) -> Vector:
    return select(_dominates(x, b, peak, power, scale), _joint_tangent(b, v, v_b), 0)


@summed("offset")
def _offset(
    x: Vector,
    b: Vector,
    peak: Vector,
    power: Vector,
    scale: Vector,
    v: Vector,
    anchor: Vector,
    v_b: Vector | None = None,
) -> Vector:
    return _centred(x, b, peak, power, scale, v, v_b, anchor, full_like(x, 0))


@entrywise("out")
def _hvp_a(
    g: Vector,
    x: Vector,
    b: Vector,
    peak: Vector,
    power: Vector,
    scale: Vector,
    v: Vector,
    anchor: Vector,
    offset: Vector,
    v_b: Vector | None = None,
) -> Vector:
    change = _centred(x, b, peak, power, scale, v, v_b, anchor, offset)
    # A zero weight is dropped too, unless the tangent moves it.
    ignored = select(b == 0, -inf, x) if v_b is None else x
    return select(is_dropped(ignored, peak), 0, g * change)


@entrywise("out")
def _hvp_b(
    g: Vector,
    x: Vector,
    peak: Vector,
    power: Vector,
    scale: Vector,
    v: Vector,
    anchor: Vector,
    offset: Vector,
) -> Vector:
    return _through_b(g * ((v - anchor) - offset), x, peak, power, scale)


vjp_a = Kernel(masked, _vjp_a)
vjp_b = Kernel(masked, _vjp_b)
jvp = Kernel(masked, _jvp)
centre = Kernel(masked, _anchor, _offset)
hvp_a = Kernel(masked, _hvp_a)
hvp_b = Kernel(masked, _hvp_b)
