"""Names for the types of arrays, and of the arguments that users pass."""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

# An array of NumPy's or of a GPU's. The two share no base class, and CuPy has no types to check against.
Array: TypeAlias = Any

# What a user may pass for an array: one of any supported library, a number, or nested sequences of those.
ArrayLike: TypeAlias = Any

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

# What `numpy.random.default_rng` takes. It is quoted so that `numpy.random` is not imported here.
RngLike: TypeAlias = (
    "SupportsIndex | Sequence[int] | np.random.SeedSequence | np.random.BitGenerator | np.random.Generator"
    " | np.random.RandomState | None"
)
