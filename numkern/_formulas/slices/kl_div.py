"""kl_div and its derivatives, entry by entry: for a `target` of probabilities, and of their logarithms.

`share` is 1 over a mean's count. It goes into each term, so that no sum overflows on the way to a mean.
"""

from __future__ import annotations

from functools import reduce
from math import inf
from operator import add, mul
from typing import Any

from ..._ir.stages import Kernel, State, elementwise, slicewise
from ..._lanes import Vector, exp_nonpositive, exp_times, fma, if_any, log, product, select

_ORDINARY = 87.0  # the exp of anything smaller is a normal number, even in float32
_INPUTS = "input", "target", "share", "mean_of_nothing"


@slicewise("value")
def _without_terms(value: Vector, mean_of_nothing: Vector) -> Vector:
    return value + mean_of_nothing


def _if_kept(term: Vector, target: Vector) -> Vector:
    return select(target == 0, 0, term)


def _by_target(direction: Vector, input: Vector, target: Vector) -> Vector:
    """The slope is infinite where `input` is -inf."""
    return product(direction, log(target) - input + 1)


@elementwise("value")
def _value(input: Vector, target: Vector, share: Vector) -> Vector:
    return _if_kept(target * ((log(target) - input) * share), target)


@elementwise("vjp_input")
def _vjp_input(target: Vector, g: Vector, share: Vector) -> Vector:
    return _if_kept(target * (g * -share), target)


@elementwise("vjp_target")
def _vjp_target(input: Vector, target: Vector, g: Vector, share: Vector) -> Vector:
    return _if_kept(_by_target(g * share, input, target), target)


@elementwise("jvp")
def _jvp(
    input: Vector,
    target: Vector,
    share: Vector,
    v_input: Vector | None = None,
    v_target: Vector | None = None,
) -> Vector:
    change = target.like(0) if v_target is None else _by_target(v_target * share, input, target)
    return _if_kept(change if v_input is None else change - target * (v_input * share), target)


@elementwise("hvp_input")
def _hvp_input(target: Vector, g: Vector, share: Vector, v_target: Vector | None = None) -> Vector:
    return target.like(0) if v_target is None else _if_kept(v_target * (g * -share), target)


@elementwise("hvp_target")
def _hvp_target(
    target: Vector, g: Vector, share: Vector, v_target: Vector, v_input: Vector | None = None
) -> Vector:
    change = (g * share) * v_target / target  # the quotient comes last, since it alone may overflow
    return _if_kept(change if v_input is None else change - (g * share) * v_input, target)


KL_DIV = Kernel(
    "kl_div", _value, _without_terms, _vjp_input, _vjp_target, _jvp, _hvp_input, _hvp_target, inputs=_INPUTS
)


def _times_p(target: Vector, *terms: tuple[Vector | None, ...]) -> Vector:
    """`exp(target)` times a sum of products, right also where a part of it would leave the range.

    A term that has an absent tangent among its factors is left out.
    """
    products: list[Any] = [term for term in terms if all(factor is not None for factor in term)]
    if not products:
        return target.like(0)

    def in_full_range() -> Vector:
        return select(target == -inf, 0, reduce(add, (exp_times(target, *each) for each in products)))

    factor = reduce(add, (reduce(mul, each) for each in products))
    # `0 * factor` is NaN where a product overflowed before `p` could bring it down.
    is_ordinary = fma(factor, 0, abs(target)) < _ORDINARY
    return if_any(~is_ordinary, in_full_range, lambda: exp_nonpositive(target) * factor)


def _log_ratio(input: Vector, target: Vector, plus: float, share: Vector) -> State:
    """`(target - input + plus) * share` as two factors, since the difference alone may overflow."""
    half = fma(target, 0.5, -0.5 * input)
    return half + plus / 2 if plus else half, 2 * share


@elementwise("value")
def _log_value(input: Vector, target: Vector, share: Vector) -> Vector:
    return _times_p(target, _log_ratio(input, target, 0, share))


@elementwise("vjp_input")
def _log_vjp_input(target: Vector, g: Vector, share: Vector) -> Vector:
    return _times_p(target, (g * -share,))


@elementwise("vjp_target")
def _log_vjp_target(input: Vector, target: Vector, g: Vector, share: Vector) -> Vector:
    return _times_p(target, (*_log_ratio(input, target, 1, share), g))


@elementwise("jvp")
def _log_jvp(
    input: Vector,
    target: Vector,
    share: Vector,
    v_input: Vector | None = None,
    v_target: Vector | None = None,
) -> Vector:
    return _times_p(target, (-share, v_input), (*_log_ratio(input, target, 1, share), v_target))


@elementwise("hvp_input")
def _log_hvp_input(target: Vector, g: Vector, share: Vector, v_target: Vector | None = None) -> Vector:
    return _times_p(target, (g * -share, v_target))


@elementwise("hvp_target")
def _log_hvp_target(
    input: Vector, target: Vector, g: Vector, share: Vector, v_target: Vector, v_input: Vector | None = None
) -> Vector:
    return _times_p(target, (*_log_ratio(input, target, 2, share), g, v_target), (g * -share, v_input))


LOG_KL_DIV = Kernel(
    "log_kl_div",
    *(_log_value, _without_terms, _log_vjp_input, _log_vjp_target, _log_jvp, _log_hvp_input, _log_hvp_target),
    inputs=_INPUTS,
)
