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
_HUGE = 1e12  # and a factor under this leaves the others nearly all their range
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


def _times_p(
    target: Vector, input: Vector | None, *terms: tuple[Vector | None, ...], is_value: bool = False
) -> Vector:
    """`exp(target)` times a sum of products, right also where a part of it would leave the range.

    A term that has an absent tangent among its factors is left out. `input` is None if no factor has it.
    """
    products: list[Any] = [term for term in terms if all(factor is not None for factor in term)]
    if not products:
        return target.like(0)

    def in_full_range() -> Vector:
        return select(target == -inf, 0, reduce(add, (exp_times(target, *each) for each in products)))

    def ordinary() -> Vector:
        return exp_nonpositive(target) * reduce(add, (reduce(mul, each) for each in products))

    size = abs(target) if input is None else fma(abs(input), _ORDINARY / _HUGE, abs(target))
    if is_value:  # its test need not wait for the exp
        return if_any(~(size < _ORDINARY), in_full_range, ordinary)
    # `0 * found` is NaN where a huge tangent or cotangent overflowed before `p` could bring it down.
    found = ordinary()
    return if_any(~(fma(found, 0, size) < _ORDINARY), in_full_range, lambda: found)


def _log_ratio(input: Vector, target: Vector, plus: float, share: Vector) -> State:
    """`(target - input + plus) * share` as two factors, since the difference alone may overflow."""
    half = fma(target, 0.5, -0.5 * input)
    return half + plus / 2 if plus else half, 2 * share


@elementwise("value")
def _log_value(input: Vector, target: Vector, share: Vector) -> Vector:
    return _times_p(target, input, _log_ratio(input, target, 0, share), is_value=True)


@elementwise("vjp_input")
def _log_vjp_input(target: Vector, g: Vector, share: Vector) -> Vector:
    return _times_p(target, None, (g * -share,))


@elementwise("vjp_target")
def _log_vjp_target(input: Vector, target: Vector, g: Vector, share: Vector) -> Vector:
    return _times_p(target, input, (*_log_ratio(input, target, 1, share), g))


@elementwise("jvp")
def _log_jvp(
    input: Vector,
    target: Vector,
    share: Vector,
    v_input: Vector | None = None,
    v_target: Vector | None = None,
) -> Vector:
    return _times_p(target, input, (-share, v_input), (*_log_ratio(input, target, 1, share), v_target))


@elementwise("hvp_input")
def _log_hvp_input(target: Vector, g: Vector, share: Vector, v_target: Vector | None = None) -> Vector:
    return _times_p(target, None, (g * -share, v_target))


@elementwise("hvp_target")
def _log_hvp_target(
    input: Vector, target: Vector, g: Vector, share: Vector, v_target: Vector, v_input: Vector | None = None
) -> Vector:
    return _times_p(target, input, (*_log_ratio(input, target, 2, share), g, v_target), (g * -share, v_input))


LOG_KL_DIV = Kernel(
    "log_kl_div",
    *(_log_value, _without_terms, _log_vjp_input, _log_vjp_target, _log_jvp, _log_hvp_input, _log_hvp_target),
    inputs=_INPUTS,
)
