"""logsumexp with weights `b`, and its derivatives for both arguments.

A slice's sum is `(top + rest) * 2**power * exp(x_max)`. The leading term is kept apart in `top`, for the
sake of results near zero. The power of two keeps the sum near 1 however large or small the weights are.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from math import inf, nan

from ..._ir.stages import LOWEST, Entries, Kernel, Part, State, elementwise, reduction, slicewise, summed
from ..._lanes import (
    LOG2_E,
    Mask,
    Vector,
    exp_nonpositive,
    exp_scaled,
    exponent,
    floor,
    fma,
    if_any,
    log_scaled,
    maximum,
    minimum,
    power_of_two,
    product,
    select,
    two_sum,
)
from .inputs import BY_BIAS, INPUTS, PREPARED
from .normaliser import gap, is_dropped

_NO_POWER = -10_000.0  # under that of any weight
_SAFE_RANGE = 2.0**80
_MODERATE = 50  # `exp(gap) * 2**power` is a normal number while their sizes add up to less


def _combine(earlier: State, later: State) -> State:
    x_max = maximum(earlier[0], later[0])
    power = floor(maximum(*(fma(gap(own[0], x_max), LOG2_E, own[1]) for own in (earlier, later))))

    def rebased(own_max: Vector, own_power: Vector, top: Vector, rest: Vector) -> State:
        factor, leads = exp_scaled(gap(own_max, x_max), 1, own_power - power), own_max == x_max
        return select(leads, top * factor, 0), select(leads, rest, top + rest) * factor

    (top, rest), (later_top, later_rest) = rebased(*earlier), rebased(*later)
    return x_max, power, top + later_top, rest + later_rest


def _sum_in_full_range(part: Part, x: Entries, b: Entries, x_max: Vector) -> State:
    """Right for any weights, at twice the cost. `top` takes all entries at the maximum: they may cancel."""

    def binary_size(x: Vector, b: Vector) -> Vector:
        return select(b == 0, -inf, fma(gap(x, x_max), LOG2_E, exponent(b)))

    power = floor(maximum(part.max(binary_size, x, b), _NO_POWER))

    def terms(x: Vector, b: Vector) -> State:
        # Beside +inf, a weight that is not finite gives NaN, as it does when parts combine.
        term = select(is_dropped(x, x_max), 0 * b, exp_scaled(gap(x, x_max), b, -power))
        term = select((b == 0) | (x == -inf), 0, term)
        return select(x == x_max, term, 0), select(x == x_max, 0, term)

    return x_max, power, *part.sum(terms, x, b)


@reduction("x_max", "power", "top", "rest", combine=_combine, identity=(LOWEST, _NO_POWER, 0, 0))
def _normalise(part: Part, x: Entries, b: Entries) -> State:
    highest, heaviest, negated_lightest = part.max(lambda x, b: (x, b, -b), x, b)
    x_max = part.if_any(  # an entry without weight must not be the maximum
        negated_lightest >= 0, lambda: part.max(lambda x, b: select(b == 0, -inf, x), x, b), lambda: highest
    )
    top, rest = part.if_any(
        negated_lightest > 0,
        lambda: (x_max.like(nan),) * 2,
        lambda: part.sum_but_largest(lambda x, b: b * exp_nonpositive(minimum(x - x_max, 0)), x, b),
    )
    # A sum in this range has lost nothing to overflow or underflow.
    safe = (top + rest > maximum(heaviest, 1) / _SAFE_RANGE) & (top + rest < _SAFE_RANGE)
    power = exponent(top)
    return part.if_any(
        ~safe,
        lambda: _sum_in_full_range(part, x, b, x_max),
        lambda: (x_max, power, top * power_of_two(-power), rest * power_of_two(-power)),
    )


@slicewise("value", "log_size", "sign", "scale")
def _value(x_max: Vector, power: Vector, top: Vector, rest: Vector) -> State:
    size, error = two_sum(top, rest)
    correction = error / size  # NaN where the sum is 0 or infinite
    log_size = x_max + (log_scaled(abs(size), power) + select(correction == correction, correction, 0))
    sign = select(size > 0, 1, select(size < 0, -1, size))
    sign = select((x_max == inf) & (size == 0), nan, sign)
    return select(size < 0, nan, log_size), log_size, sign, select(size < 0, nan, 1 / abs(size))


@dataclass
class _Shares:
    """`exp(x - value)`: the derivative by `b`, and with a factor `b` the derivative by `x`."""

    x: Vector
    b: Vector
    x_max: Vector
    power: Vector
    scale: Vector  # infinite where the sum is 0

    def _times(self, factor: Vector, *terms: Vector) -> Vector:
        fall = gap(self.x, self.x_max)

        def in_full_range() -> Vector:
            share = functools.reduce(product, (self.scale, *terms), exp_scaled(fall, factor, -self.power))
            return select(is_dropped(self.x, self.x_max), 0, share)

        def moderate() -> Vector:
            share = exp_nonpositive(fall) * (power_of_two(-self.power) * self.scale)
            return functools.reduce(operator.mul, (factor, *terms), share)

        return if_any(~(abs(fall) < _MODERATE - abs(self.power) - 0 * self.scale), in_full_range, moderate)

    def through_x(self, term: Vector) -> Vector:
        return select(self.b == 0, 0, self._times(self.b, term))

    def through_b(self, term: Vector) -> Vector:
        return self._times(term)

    @property
    def dominates(self) -> Mask:
        return abs(self.through_x(self.x.like(1)) - 1) < 0.25


@elementwise("vjp_x")
def _vjp_x(g: Vector, shares: _Shares) -> Vector:
    return shares.through_x(g)


@elementwise("vjp_b")
def _vjp_b(g: Vector, shares: _Shares) -> Vector:
    return shares.through_b(g)


@summed("jvp")
def _jvp(shares: _Shares, v_x: Vector | None = None, v_b: Vector | None = None) -> Vector:
    by_x = shares.x.like(0) if v_x is None else shares.through_x(v_x)
    return by_x if v_b is None else by_x + shares.through_b(v_b)


# As without weights, the second derivative measures the tangent from that of an entry whose weight is
# nearly 1. There a tangent of `b` counts as `v_b / b` more in `x`.


@dataclass
class _Tangents:
    v_x: Vector | None = None
    v_b: Vector | None = None

    def of_x(self, shares: _Shares) -> Vector:
        return shares.x.like(0) if self.v_x is None else self.v_x

    def joint(self, shares: _Shares) -> Vector:
        return self.of_x(shares) if self.v_b is None else self.of_x(shares) + self.v_b / shares.b

    def change(self, shares: _Shares, anchor: Vector, offset: Vector | float) -> Vector:
        """How much the entry's weight changes, if the value changes by `anchor + offset`."""
        if self.v_b is None:
            return shares.through_x((self.of_x(shares) - anchor) - offset)
        dominant = shares.dominates
        deviation = (select(dominant, self.joint(shares), self.of_x(shares)) - anchor) - offset
        return shares.through_x(deviation) + select(dominant, 0, shares.through_b(self.v_b))


@summed("anchor")
def _anchor(shares: _Shares, v: _Tangents) -> Vector:
    return select(shares.dominates, v.joint(shares), 0)


@summed("offset")
def _offset(shares: _Shares, v: _Tangents, anchor: Vector) -> Vector:
    """A sum of 0 has a pole, with no sign. Its infinities must not add up to NaN, which no 0 would cancel."""
    change = v.change(shares, anchor, 0)
    return select(shares.scale == inf, abs(change), change)


@elementwise("hvp_x")
def _hvp_x(g: Vector, shares: _Shares, v: _Tangents, anchor: Vector, offset: Vector) -> Vector:
    # A zero weight is dropped too, unless the tangent moves it.
    x = select(shares.b == 0, -inf, shares.x) if v.v_b is None else shares.x
    return select(is_dropped(x, shares.x_max), 0, product(g, v.change(shares, anchor, offset)))


@elementwise("hvp_b")
def _hvp_b(g: Vector, shares: _Shares, v: _Tangents, anchor: Vector, offset: Vector) -> Vector:
    return shares.through_b(product(g, (v.of_x(shares) - anchor) - offset))


WEIGHTED_LOGSUMEXP = Kernel(
    "weighted_logsumexp",
    *(*PREPARED, _normalise, _value, _vjp_x, _vjp_b, _jvp, _anchor, _offset, _hvp_x, _hvp_b),
    *BY_BIAS,
    inputs=(*INPUTS, "b"),
    state=("x_max", "power", "scale"),
)
