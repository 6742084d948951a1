"""`log(exp(a) - exp(b))` and its derivatives. Without `a` it is `log(1 - exp(b))`."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, nan

from ..._ir.stages import Kernel, elementwise
from ..._lanes import Mask, Vector, exp_nonpositive, expm1, log, product, select


@dataclass
class _Difference:
    b: Vector
    a: Vector | None = None

    @property
    def top(self) -> Vector:
        return self.b.like(0) if self.a is None else self.a

    @property
    def gap(self) -> Vector:
        """`b - a`, or NaN where there is no logarithm."""
        gap = select((self.b == -inf) & (self.top == -inf), -inf, self.b - self.top)
        return select(gap > 0, nan, gap)

    @property
    def left(self) -> Vector:
        """The share of `exp(a)` that is left."""
        return abs(expm1(self.gap))

    @property
    def odds(self) -> Vector:
        """The derivative by `b`, negated. That by `a` is 1 more."""
        return exp_nonpositive(self.gap) / self.left

    @property
    def b_dropped(self) -> Mask:
        return (self.b == -inf) | ((self.top == inf) & (self.b < inf))

    def times_odds(self, term: Vector) -> Vector:
        return select(self.b_dropped & (self.top == self.top), 0, product(term, self.odds))

    def if_a_kept(self, term: Vector) -> Vector:
        return select(self.top == -inf, 0, term)


@elementwise("value")
def _value(at: _Difference) -> Vector:
    """One log serves both ends. Near 1, what rounding took from `1 - exp(gap)` is added back."""
    share, near = exp_nonpositive(at.gap), at.gap > -1
    left = select(near, at.left, 1 - share)
    return at.top + (log(left) + select(near, 0, ((1 - left) - share) / left))


@elementwise("vjp_a")
def _vjp_a(at: _Difference, g: Vector) -> Vector:
    return at.if_a_kept(g) + at.times_odds(g)


@elementwise("vjp_b")
def _vjp_b(at: _Difference, g: Vector) -> Vector:
    return at.times_odds(-g)


@dataclass
class _Tangents:
    v_a: Vector | None = None
    v_b: Vector | None = None

    def spread(self, at: _Difference) -> Vector:
        """`v_a - v_b`."""
        v_a, v_b = (at.b.like(0) if each is None else each for each in (self.v_a, self.v_b))
        return v_a - v_b


@elementwise("jvp")
def _jvp(at: _Difference, v: _Tangents) -> Vector:
    change = at.times_odds(v.spread(at))
    return change if v.v_a is None else at.if_a_kept(v.v_a) + change


@elementwise("hvp_b")
def _hvp_b(at: _Difference, g: Vector, v: _Tangents) -> Vector:
    return at.times_odds(product(g * v.spread(at), 1 / at.left))


@elementwise("hvp_a")
def _hvp_a(at: _Difference, g: Vector, v: _Tangents) -> Vector:
    return at.times_odds(product(-g * v.spread(at), 1 / at.left))


LOGDIFFEXP = Kernel("logdiffexp", _value, _vjp_a, _vjp_b, _jvp, _hvp_a, _hvp_b, inputs=("a", "b"))
