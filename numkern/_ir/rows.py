"""Work on the rows of tables, which are picked by index and so do not form slices.

A kernel sees each array as numbered *items*: rows of `columns` numbers, or single numbers. Lookups are
*entries*, and consecutive entries form a *segment*: a bag, or a run of sorted hits on one row.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .slices import Launcher, find_kernel

CHUNK = 64  # entries. A long segment's whole chunks are summed apart, so that many threads share it.
PADDING = -1  # what a checked index holds in place of `padding_idx`


class Sizes(NamedTuple):
    items: int  # that the kernel runs over
    columns: int = 1
    entries: int = 0
    segments: int = 0  # at most, if the operand `found` counts them
    length: int = 0  # of every segment, unless the operand `starts` marks them
    rows: int = 0  # every index is under this
    padding: int = PADDING


class RowOperand(NamedTuple):
    name: str
    dtype: np.dtype
    column_stride: int
    strides: tuple[int, ...]  # of the merged axes that number the items, fastest first
    extents: tuple[int, ...]  # of those axes, apart from the last
    has_columns: bool

    @property
    def fields(self) -> tuple[int, ...]:
        return self.column_stride, *self.strides, *self.extents


class RowWork(NamedTuple):
    """One kernel on arrays of known layout. Like `Work`, it holds no array."""

    kernel: str  # "family.name"
    precision: np.dtype
    operands: tuple[RowOperand, ...]
    sizes: Sizes

    def plan(self, back_end: str, *device: Any) -> Launcher:
        launcher: Launcher = find_kernel(back_end, self.kernel).plan(self, *device)
        return launcher
