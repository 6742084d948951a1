"""Work on a batch of small matrices, as a generalised ufunc does it.

A kernel is a formula for one *item*: it takes the inputs' cores, then the results' cores to fill, then its
scratch cores, then the constants. A core is a matrix, a vector or a number. A kernel has at most one result
that is a number; that one comes last, and is returned.
"""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np

from .slices import Launcher, find_kernel

Shape = tuple[int, ...]


def parse_cores(text: str) -> list[tuple[str, ...]]:
    """The names or sizes of each core's axes, from text such as "(d,r),(32),()"."""
    return [tuple(re.findall(r"\w+", core)) for core in re.findall(r"\(.*?\)", text)]


def packed_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[k + 1 :]) for k in range(len(shape)))


class MatrixOperand(NamedTuple):
    dtype: np.dtype  # float32 or float64
    written: bool
    core: Shape
    core_strides: Shape
    strides: Shape  # along the work's axes; 0 where items share a core

    @property
    def size(self) -> int:
        return math.prod(self.core)


class MatrixWork(NamedTuple):
    """One kernel on arrays of known layout. Like `Work`, it holds no array."""

    kernel: str  # "family.name"
    precision: np.dtype
    operands: tuple[MatrixOperand, ...]
    extents: Shape  # of the batch's merged axes, slowest first; none is 1
    sizes: dict[str, int]  # of the cores' axes, by name
    constants: tuple[float, ...]

    @property
    def items(self) -> int:
        return math.prod(self.extents)

    def shapes_of(self, cores: list[tuple[str, ...]]) -> list[Shape]:
        return [tuple(int(axis) if axis.isdigit() else self.sizes[axis] for axis in core) for core in cores]

    def plan(self, back_end: str, *device: Any) -> Launcher:
        launcher: Launcher = find_kernel(back_end, self.kernel).plan(self, *device)
        return launcher
