"""Names for the types of arrays, and of the arguments that users pass."""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

from numpy.random import BitGenerator, Generator, RandomState, SeedSequence

# An array of NumPy's or of a GPU's. The two share no base class, and CuPy has no types to check against.
Array: TypeAlias = Any

# What a user may pass for an array: one of any supported library, a number, or nested sequences of those.
ArrayLike: TypeAlias = Any

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

# What `numpy.random.default_rng` takes.
RngLike: TypeAlias = (
    SupportsIndex | Sequence[int] | SeedSequence | BitGenerator | Generator | RandomState | None
)
