"""What happens to an op's input `x` before its maths, and a plain copy."""

from __future__ import annotations

from math import inf

from ..._ir.stages import Kernel, elementwise
from ..._lanes import Vector, if_any, largest_like, maximum, minimum, select

INPUTS = "x", "bias", "where"


def add_bias(x: Vector, bias: Vector) -> Vector:
    """-inf in either drops the entry, and finite addends never overflow."""
    total, largest = x + bias, largest_like(x)

    def with_limits() -> Vector:
        finite = (abs(x) < inf) & (abs(bias) < inf)
        bounded = select(finite, minimum(maximum(total, -largest), largest), total)
        return select((x == -inf) | (bias == -inf), -inf, bounded)

    return if_any(~(abs(total) < inf), with_limits, lambda: total)


biased = elementwise("x")(add_bias)


@elementwise("x")
def masked(x: Vector, where: Vector) -> Vector:
    return select(where != 0, x, -inf)


@elementwise("v_x")
def joint_tangent(v_bias: Vector, v_x: Vector | None = None) -> Vector:
    return v_bias if v_x is None else v_x + v_bias


@elementwise("value")
def _unchanged(x: Vector) -> Vector:
    return x


# An op that takes `bias` and `where` starts with the first of these and ends with the second.
PREPARED = biased, masked, joint_tangent
BY_BIAS = tuple(_unchanged.renamed(x=f"{each}_x", value=f"{each}_bias") for each in ("vjp", "hvp"))

COPY = Kernel("copy", *PREPARED, _unchanged, inputs=INPUTS)
