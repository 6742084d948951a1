"""kl_div and its derivatives, entry by entry: for a `target` of probabilities, and of their logarithms.

`share` is 1 over a mean's count. It goes into each term, so that no sum overflows on the way to a mean.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from .._ir.stages import Kernel, elementwise, slicewise
from .._lanes import Vector, exp_nonpositive, exp_times, fma, if_any, log, product, select

_ORDINARY = 87.0  # the exp of anything smaller is a normal number, even in float32
_INPUTS = "input", "target", "share", "mean_of_nothing"

Term = tuple[Vector | None, ...]  # factors. With None among them, an absent tangent, it is left out.


def _present(terms: tuple[Term, ...]) -> list[tuple[Vector, ...]]:
    kept = [tuple(factor for factor in term if factor is not None) for term in terms]
    return [factors for factors, term in zip(kept, terms, strict=True) if len(factors) == len(term)]


@slicewise("value")
def _without_terms(value: Vector, mean_of_nothing: Vector) -> Vector:
    return value + mean_of_nothing


@dataclass
class _Plain:
    target: Vector
    share: Vector

    def log_ratio(self, input: Vector) -> Vector:
        return log(self.target) - input

    def sum(self, *terms: Term) -> Vector:
        """Of products, each times `share`. A probability of 0 drops them all."""

        def total(times: Callable[[Vector, Vector], Vector]) -> Vector:
            products = [
                functools.reduce(times, others, first * self.share) for first, *others in _present(terms)
            ]
            return select(
                self.target == 0, 0, functools.reduce(operator.add, products or [self.share.like(0)])
            )

        plain = total(operator.mul)
        return if_any(plain != plain, lambda: total(product), lambda: plain)


@elementwise("value")
def _value(at: _Plain, input: Vector) -> Vector:
    return select(at.target == 0, 0, at.target * (at.log_ratio(input) * at.share))


@elementwise("vjp_input")
def _vjp_input(at: _Plain, g: Vector) -> Vector:
    return at.sum((g, -at.target))


@elementwise("vjp_target")
def _vjp_target(at: _Plain, input: Vector, g: Vector) -> Vector:
    return at.sum((g, at.log_ratio(input) + 1))


@elementwise("jvp")
def _jvp(at: _Plain, input: Vector, v_input: Vector | None = None, v_target: Vector | None = None) -> Vector:
    return at.sum((v_input, -at.target), (v_target, at.log_ratio(input) + 1))


@elementwise("hvp_input")
def _hvp_input(at: _Plain, g: Vector, v_target: Vector | None = None) -> Vector:
    return at.sum((-g, v_target))


@elementwise("hvp_target")
def _hvp_target(at: _Plain, g: Vector, v_target: Vector, v_input: Vector | None = None) -> Vector:
    return at.sum((g, v_target / at.target), (-g, v_input))


KL_DIV = Kernel(
    "kl_div", _value, _without_terms, _vjp_input, _vjp_target, _jvp, _hvp_input, _hvp_target, inputs=_INPUTS
)


@dataclass
class _Logs:
    target: Vector
    share: Vector

    def log_ratio_plus(self, input: Vector, number: float) -> tuple[Vector, Vector]:
        """As two factors, because the difference alone overflows between opposite huge numbers."""
        half = fma(self.target, 0.5, -0.5 * input)
        return half + number / 2 if number else half, 2 * self.share

    def times_p(self, *terms: Term) -> Vector:
        """A sum of products times `exp(target)`, right also where a part of it would leave the range."""
        zero, products = self.share.like(0), _present(terms)
        if not products:
            return zero
        factor = functools.reduce(operator.add, (functools.reduce(operator.mul, each) for each in products))

        def in_full_range() -> Vector:
            total = functools.reduce(operator.add, (exp_times(self.target, *each) for each in products))
            return select(self.target == -inf, 0, total)

        ordinary = fma(factor, 0, abs(self.target)) < _ORDINARY
        return if_any(~ordinary, in_full_range, lambda: exp_nonpositive(self.target) * factor)


@elementwise("value")
def _log_value(at: _Logs, input: Vector) -> Vector:
    return at.times_p(at.log_ratio_plus(input, 0))


@elementwise("vjp_input")
def _log_vjp_input(at: _Logs, g: Vector) -> Vector:
    return at.times_p((g * -at.share,))


@elementwise("vjp_target")
def _log_vjp_target(at: _Logs, input: Vector, g: Vector) -> Vector:
    return at.times_p((*at.log_ratio_plus(input, 1), g))


@elementwise("jvp")
def _log_jvp(
    at: _Logs, input: Vector, v_input: Vector | None = None, v_target: Vector | None = None
) -> Vector:
    return at.times_p((-at.share, v_input), (*at.log_ratio_plus(input, 1), v_target))


@elementwise("hvp_input")
def _log_hvp_input(at: _Logs, g: Vector, v_target: Vector | None = None) -> Vector:
    return at.times_p((g * -at.share, v_target))


@elementwise("hvp_target")
def _log_hvp_target(
    at: _Logs, input: Vector, g: Vector, v_target: Vector, v_input: Vector | None = None
) -> Vector:
    return at.times_p((*at.log_ratio_plus(input, 2), g, v_target), (g * -at.share, v_input))


LOG_KL_DIV = Kernel(
    "log_kl_div",
    *(_log_value, _without_terms, _log_vjp_input, _log_vjp_target, _log_jvp, _log_hvp_input, _log_hvp_target),
    inputs=_INPUTS,
)
