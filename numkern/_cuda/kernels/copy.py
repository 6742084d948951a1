"""Copy between arrays of any layout."""

from __future__ import annotations

from ..engine.kernel import Kernel, entrywise


@entrywise("out")
def _identity(x: float) -> float:
    return x


copy = Kernel(_identity)
