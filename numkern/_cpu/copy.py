"""Copy between arrays of any layout."""

from __future__ import annotations

from .simd import Vector
from .tiles import Kernel, entrywise


@entrywise("out")
def _identity(x: Vector) -> Vector:
    return x


copy = Kernel(_identity)
