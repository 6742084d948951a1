"""What a back end is asked to do. Both back ends and the dispatcher import this; it imports none of them.

A kernel sees *entries* grouped into *slices*. Reduced axes run along a slice and the others tell slices
apart. Adjacent axes arrive merged, so contiguous input is at most `(outer, length, inner)`.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Launcher = Callable[[tuple[Any, ...]], None]  # takes one array for each operand


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def find_kernel(back_end: str, kernel: str) -> Any:
    family, name = kernel.split(".")
    return getattr(importlib.import_module(f"{back_end}.{family}"), name)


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

    kernel: str  # "family.name"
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

    def plan(self, back_end: str, *device: Any) -> Launcher:
        """Have the kernel of this name in the package `back_end` prepare for this work."""
        launcher: Launcher = find_kernel(back_end, self.kernel).plan(self, *device)
        return launcher
