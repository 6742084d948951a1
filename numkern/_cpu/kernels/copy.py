"""Copy between arrays of any layout."""

from __future__ import annotations

from numkern._lanes import Vector

from ..engine.tiles import Kernel, entrywise


@entrywise("out")
def _identity(x: Vector) -> Vector:
    return x


copy = Kernel(_identity)
