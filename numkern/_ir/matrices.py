"""Work on a batch of small matrices, as a generalised ufunc does it.

A *core* is the matrix, vector or number that an array holds for one *item* of the batch.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .placeholders import times

Shape = tuple[int, ...]

WIDE_BYTES = 64  # the CPU's wide form of a kernel takes this much of a row at a time
PADDED_BYTES = 32  # the same for a `padded` kernel, whose rows are often short


def _parse_cores(text: str) -> list[tuple[str, ...]]:
    """The names of each core's axes, from text such as "(d,r),(d),()"."""
    return [tuple(re.findall(r"\w+", core)) for core in re.findall(r"\(.*?\)", text)]


def packed_strides(shape: Shape, itemsize: int) -> Shape:
    return (*itertools.accumulate(shape[:0:-1], times, initial=itemsize),)[::-1] if shape else ()


def core_shape(core: tuple[str, ...], sizes: dict[str, int]) -> Shape:
    """An axis is named by a key of `sizes`, or by its extent."""
    return tuple([sizes[axis] if axis in sizes else int(axis) for axis in core])


class MatrixKernel:
    """A formula for one item, with what it takes and gives. See `matrix_kernel`."""

    is_wide = False

    def __init__(
        self,
        formula: Callable[..., Any],
        signature: str,
        scratch: str,
        precision: np.dtype | None,
        large: bool,
        padded: bool,
    ) -> None:
        self.formula, self.precision, self.large, self.padded = formula, precision, large, padded
        self.name = f"{formula.__module__.rpartition('.')[2]}_{formula.__name__}"
        self.inputs, self.results = map(_parse_cores, signature.split("->"))
        self.scratch = _parse_cores(scratch)

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def lengths(self) -> set[str]:
        """The axes that come first in each core that has them, as a sequence's steps do."""
        cores = self.inputs + self.results + self.scratch
        return {core[0] for core in cores if core} - {axis for core in cores for axis in core[1:]}

    @functools.cached_property
    def wide(self) -> MatrixKernel:
        """The form for a few large items, of a formula written with `_formulas/matrices/wide.py`."""
        other = copy.copy(self)
        other.is_wide = True
        return other

    def trace(self, arguments: list[Any]) -> tuple[Any, ...]:
        """Write the formula's instructions, and give the results that are numbers."""
        numbers = self.formula(*arguments)
        return () if numbers is None else numbers if isinstance(numbers, tuple) else (numbers,)


def matrix_kernel(
    signature: str,
    scratch: str = "",
    precision: np.dtype | None = None,
    large: bool = False,
    padded: bool = False,
) -> Callable[[Callable[..., Any]], MatrixKernel]:
    """Make a kernel for both devices of a formula whose `signature` is like "(d,d),(d)->(d),()".

    The formula takes the inputs, the matrices and vectors to fill, the cores `scratch`, and the call's
    constants. It returns the results that are numbers. A scratch axis may be a number, or `block` for the
    device's `Storage.block`. The work and its results are in `precision`, or else in the first input's.
    A `large` kernel does much with each number, so the CPU fills its lanes however much memory that takes.
    If it is also `padded`, it loops `along` no rows but those of its scratch. The CPU then runs a few items,
    or very large ones, in the wide form, and pads those rows to whole vectors. The formula must clear them.
    """
    return functools.partial(
        MatrixKernel, signature=signature, scratch=scratch, precision=precision, large=large, padded=padded
    )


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

    kernel: MatrixKernel
    precision: np.dtype
    operands: tuple[MatrixOperand, ...]
    extents: Shape  # of the batch's merged axes, slowest first; none is 1
    sizes: dict[str, int]  # of the cores' axes, by name
    constants: tuple[float, ...]

    @property
    def items(self) -> int:
        return math.prod(self.extents)

    @property
    def cost(self) -> int:
        """In bytes through an exp, of whose time a product takes about a quarter."""
        nbytes = self.items * sum(operand.size for operand in self.operands) * self.precision.itemsize
        if self.kernel.padded:  # it is a recursion that multiplies matrices for each number
            return 16 * nbytes
        return nbytes if self.kernel.large else nbytes // 4

    def scratch_shapes(self, block: int) -> list[Shape]:
        sizes = self.sizes | {"block": block}
        return [core_shape(core, sizes) for core in self.kernel.scratch]
