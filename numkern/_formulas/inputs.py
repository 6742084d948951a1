"""What happens to an op's input `x` before its maths, and a plain copy."""

from __future__ import annotations

from math import inf

from .._ir.stages import Kernel, elementwise
from .._lanes import Vector, select


@elementwise("x")
def masked(x: Vector, where: Vector) -> Vector:
    return select(where != 0, x, -inf)


@elementwise("value")
def _unchanged(x: Vector) -> Vector:
    return x


COPY = Kernel("copy", masked, _unchanged, inputs=("x", "where"))
