"""Names for what annotations cannot say exactly."""

from typing import Any, TypeAlias

# An array of NumPy's or of a GPU's. The two share no base class, and CuPy has no types to check against.
Array: TypeAlias = Any
