"""The sums that make a lazy matrix's tiles, and that take their cotangents.

A *contraction* is a matrix product whose terms may be more than plain products:

    out[i, j] = sum(a * b over k) * scale[i, j] + bias[i, j] + earlier[i, j]

where `a` and `b` are made from `left[i, k]`, `right[j, k]`, their tangents and `own[i, j]`. Distances and
their gradients subtract first and multiply after. The usual expansion of the square cancels to nothing
for points that are close together and far from the origin.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..._ir.stages import Kernel, Stage, State, elementwise, slicewise
from ..._lanes import Vector, fma, product, select
from ..slices.inputs import add_bias

LEFT, RIGHT = ("left", "v_left"), ("right", "v_right")
LIKE_OUT = "own", "scale", "bias", "earlier"


class Contraction(NamedTuple):
    factors: Stage  # makes `a` and `b`
    weighted: bool = False  # whether `a` is a weight, so that a 0 drops its term even if `b` is NaN
    # How many terms may be added in order. The rounding of this many is within an entry's allowance.
    run: int = 128

    @property
    def is_product(self) -> bool:
        return self.factors is _plain


def _minus(first: Vector | None, second: Vector | None) -> Vector:
    """A tangent that is missing is 0."""
    if first is None:
        assert second is not None
        return -second
    return first if second is None else first - second


@elementwise("a", "b")
def _plain(left: Vector, right: Vector) -> State:
    return left, right


@elementwise("a", "b")
def _difference_twice(left: Vector, right: Vector) -> State:
    return (left - right,) * 2


@elementwise("a", "b")
def _difference_and_its_change(
    left: Vector, right: Vector, v_left: Vector | None = None, v_right: Vector | None = None
) -> State:
    return left - right, _minus(v_left, v_right)


@elementwise("a", "b")
def _weight_and_difference(left: Vector, right: Vector | None = None, own: Vector | None = None) -> State:
    return left, _minus(own, right)


PRODUCTS = Contraction(_plain)
SQUARED_DIFFERENCES = Contraction(_difference_twice)
CHANGING_DIFFERENCES = Contraction(_difference_and_its_change)
WEIGHTED_ROWS = Contraction(_plain, weighted=True)
AVERAGED_ROWS = WEIGHTED_ROWS._replace(run=32)  # for an op's value, which must be within a few eps
WEIGHTED_DIFFERENCES = Contraction(_weight_and_difference, weighted=True)


@elementwise("total")
def _term(a: Vector, b: Vector | None = None) -> Vector:
    return a if b is None else a * b


@elementwise("total")
def weighted_term(a: Vector, b: Vector | None = None) -> Vector:
    return a if b is None else select(a == 0, 0, product(a, b))


@slicewise("value")
def finish(
    total: Vector, scale: Vector | None = None, bias: Vector | None = None, earlier: Vector | None = None
) -> Vector:
    total = total if scale is None else total * scale
    total = total if bias is None else add_bias(total, bias)
    return total if earlier is None else total + earlier


@functools.cache
def kernel_of(contraction: Contraction | None, summed: bool) -> Kernel:
    """A contraction as a kernel on slices, each of them the terms of one sum.

    Without one, the weights `a` and any factors `b` are given. Unless `summed`, each sum has one term.
    """
    factors = (contraction.factors,) if contraction else ()
    term = _term if contraction and not contraction.weighted else weighted_term
    inputs = *LEFT, *RIGHT, "a", "b", *LIKE_OUT
    return Kernel("contraction", *factors, term.added_up() if summed else term, finish, inputs=inputs)


@elementwise("total")
def _add_term(a: Vector, b: Vector, so_far: Vector) -> Vector:
    return fma(a, b, so_far)


@functools.cache
def unrolled_kernel_of(contraction: Contraction, terms: int) -> Kernel:
    """A contraction without weights, whose terms come apart: `left0`, `right0`, `left1` and so on."""
    stages: list[Stage] = []
    for k in range(terms):
        own = {name: f"{name}{k}" for name in (*LEFT, *RIGHT, "a", "b", "total")}
        adding = _add_term.renamed(so_far=f"total{k - 1}") if k else _term
        stages += contraction.factors.renamed(**own), adding.renamed(**own)
    inputs = *(f"{name}{k}" for name in LEFT + RIGHT for k in range(terms)), *LIKE_OUT
    return Kernel("unrolled_contraction", *stages, finish.renamed(total=f"total{terms - 1}"), inputs=inputs)
