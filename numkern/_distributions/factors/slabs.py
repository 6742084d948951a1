"""Work through many points under many Gaussians a slab at a time.

A vector for each pair of a point and a Gaussian can take far more memory than the inputs and the results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

import numpy as np

from ..._dispatch.arrays.axes import before_last, common_shape, padded
from ..._dispatch.devices import sum_to
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from .batches import wide

LEAST_NUMBERS = 2**18  # in a slab. Fewer would not pay for its calls.


class Slabs:
    """Cuts along the longest axis on which the points share their matrices. False if none are needed."""

    def __init__(self, batch: Shape, held: int, x: Array, loc: Array) -> None:
        """The matrices have the shape `batch`, and `held` numbers in all."""
        full, inputs = common_shape(batch, x.shape[:-1], loc.shape[:-1]), max(x.size, loc.size)
        numbers, self._axis = math.prod(full) * x.shape[-1], 0
        if numbers > 2 * max(LEAST_NUMBERS, held, inputs):
            shared = [k for k in range(-len(full), 0) if padded(batch, len(full))[k] < full[k]]
            self._axis = max(shared, key=full.__getitem__, default=0)
            self._extent = full[self._axis]
            self._step = max(1, self._extent * max(LEAST_NUMBERS, held, inputs // 2) // numbers)

    def __bool__(self) -> bool:
        return self._axis < 0

    def _cut(self, vectors: Array, start: int) -> Array:
        if vectors.ndim <= -self._axis or vectors.shape[self._axis - 1] == 1:
            return vectors
        return before_last(vectors, -self._axis, slice(start, start + self._step))

    def cuts(self, *vectors: Array) -> Iterator[Sequence[Array]]:
        """Each slab's part of the vectors, or all of them if there are no slabs."""
        if not self:
            return iter([vectors])
        return ([self._cut(each, start) for each in vectors] for start in range(0, self._extent, self._step))

    def _parts(self, function: Callable[..., Array], vectors: Sequence[Array]) -> Iterator[Array]:
        return (function(*slab) for slab in self.cuts(*vectors))

    def summed(self, function: Callable[..., Array], *vectors: Array) -> Array:
        """`function(*vectors)`, which is a sum over the points."""
        return reduce(add, map(wide, self._parts(function, vectors))) if self else function(*vectors)

    def numbers(self, function: Callable[..., Array], *vectors: Array) -> Array:
        """`function(*vectors)`, which has a number for each point under each Gaussian."""
        if not self:
            return function(*vectors)
        return np.concatenate(list(self._parts(function, vectors)), self._axis)

    def gradient(self, function: Callable[..., Array], like: Array, *vectors: Array) -> Array:
        """`function(like, *vectors)`, summed to the shape of `like`."""

        def part(like: Array, *vectors: Array) -> Array:
            return sum_to(function(like, *vectors), like.shape)

        if not self or self._cut(like, 0) is like:
            return self.summed(part, like, *vectors)
        return np.concatenate(list(self._parts(part, (like, *vectors))), self._axis - 1)
