"""Work on the slices of arrays, as a back end is asked to do it: operands, axes and strides.

A kernel sees *entries* grouped into *slices*. Reduced axes run along a slice and the others tell slices
apart. Adjacent axes arrive merged, so contiguous input is at most `(outer, length, inner)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .stages import Kernel, Stage, Way

Launcher = Callable[[tuple[Any, ...]], None]  # takes one array for each operand


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Operand(NamedTuple):
    name: str
    dtype: np.dtype
    per_slice: bool
    written: bool


class Axis(NamedTuple):
    extent: int
    reduced: bool
    strides: tuple[int, ...]  # in bytes, one for each operand; 0 where it is broadcast


class Work(NamedTuple):
    """One kernel on arrays of known layout. It holds no array, so a back end plans it once."""

    kernel: Kernel
    precision: np.dtype
    operands: tuple[Operand, ...]
    axes: tuple[Axis, ...]  # closest in memory first; at least one reduced and one not
    offsets: tuple[int, ...]  # bytes from each operand's address to the first entry to visit
    constants: tuple[tuple[str, float], ...]  # numbers that stages take by name

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def slices(self) -> int:
        return math.prod(axis.extent for axis in self.axes if not axis.reduced)

    def stages(self, way: Way = Way.GENERAL) -> list[Stage]:
        given = [each.name for each in self.operands if not each.written] + [
            name for name, _ in self.constants
        ]
        wanted = [each.name for each in self.operands if each.written]
        return self.kernel.resolve(
            given, wanted, [each.name for each in self.operands if not each.per_slice], way
        )
