"""Names for the types of arrays, and of the arguments that users pass."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy.typing
from numpy.random import BitGenerator, Generator, RandomState, SeedSequence

# An array of a device's own. CuPy has no types, and its array is checked as the NumPy one that it imitates.
Array: TypeAlias = numpy.typing.NDArray[Any]
ArrayOrScalar: TypeAlias = Array | numpy.generic  # NumPy's reductions give either


class _SupportsDlpack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _SupportsCudaInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


# What a user may pass for an array: one of any supported library, a number, or nested sequences of those.
ArrayLike: TypeAlias = numpy.typing.ArrayLike | _SupportsDlpack | _SupportsCudaInterface

# What a user gets: an array of the library that the arguments came from, or a NumPy scalar.
UserArray: TypeAlias = Any

ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]

# What `numpy.random.default_rng` takes.
RngLike: TypeAlias = (
    SupportsIndex | Sequence[int] | SeedSequence | BitGenerator | Generator | RandomState | None
)
