"""Work on the rows of tables, which are picked by index and so do not form slices.

A kernel sees each array as numbered *items*: rows of `columns` numbers, or single numbers. Lookups are
*entries*, and consecutive entries form a *segment*: a bag, or a run of sorted hits on one row.
"""

from __future__ import annotations

import functools
import re
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._lanes.values import Mask, Vector, Word

CHUNK = 64  # entries. A long segment's whole chunks are summed apart, so that many threads share it.
PADDING = -1  # what a checked index holds in place of `padding_idx`


class Constants(NamedTuple):
    """What a launch passes beside arrays. Each is an `int` here, and a `Word` inside a kernel.

    In a small CPU call all but `columns` may be placeholders, so the plan must not depend on their values.
    """

    items: Any  # how many the kernel runs over
    columns: Any = 1
    entries: Any = 0
    segments: Any = 0  # at most, if the operand `found` counts them
    length: Any = 0  # of every segment, unless the operand `starts` marks them
    rows: Any = 0  # every index must be under this
    padding: Any = PADDING
    mean: Any = 0  # 1 to divide by the count of entries, in a kernel that counts them itself
    derivative: Any = 0  # 1 where zero times infinity is zero
    ignores: Any = 0  # 1 if a label that equals `padding` is ignored


class Numbers(Protocol):
    """An operand of single numbers, in any dtype and layout."""

    def integer(self, item: Word) -> Word: ...

    def set_integer(self, item: Word, integer: Word) -> None: ...

    def number(self, item: Word) -> Vector:
        """In every lane."""

    def set_number(self, item: Word, x: Vector) -> None:
        """From the first lane."""


class Rows(Protocol):
    """An operand of rows, in any dtype and layout."""

    def load(self, item: Word, column: Word) -> Vector:
        """The numbers from `column` on, with zeros past the row's end."""

    def store(self, item: Word, column: Word, x: Vector) -> None: ...

    def prefetch(self, item: Word, column: Word) -> None:
        """Ask early for what `load` will read. Any item is harmless."""


class Thread(Protocol):
    """One thread's share of a launch. On the CPU these are loops; a GPU's thread has one turn of each."""

    zero: Vector  # of the kernel's precision and lanes
    tile_vectors: int  # the most vectors of columns in a tile
    plain_terms: int  # how many terms a sum may add without compensation; 0, or a power of two

    def items(self, count: Word | None = None) -> Iterator[Word]:
        """Its items, of the first `count` if only those have work."""

    def dealt_items(self) -> Iterator[Word]:
        """Its items, where neighbours should go to different threads."""

    def columns(self) -> Iterator[Word]:
        """The first column of each of its vectors. They may overlap."""

    def tiles(self) -> Iterator[Word]:
        """The first column of each of its column tiles."""

    def vectors(self, tile: Word) -> Iterator[tuple[Word, Word]]:
        """The number and the first column of each vector of a tile. They may overlap."""

    def sparingly(self, column: Word) -> Iterator[Word]:
        """The parts of a vector, for a slow path. Meanwhile vectors may be narrower, to spare registers."""

    def any_lane(self, condition: Mask) -> Mask: ...


class RowKernel:
    """A kernel on the rows of tables.

    A subclass annotates its operands as `Rows` or `Numbers`, with a default of None if it can do without.

    `run` is traced once for each device and set of operands, so `if self.operand` costs nothing later.
    """

    whole_rows = False  # whether it steps through all of a row itself, rather than asking the thread
    fitted = (
        False  # whether the CPU compiles it for a few widths of vector, and picks the one that fits a row
    )

    def __init__(self, thread: Thread, n: Constants, operands: dict[str, Any]) -> None:
        self.thread, self.n = thread, n
        vars(self).update(operands)

    def run(self) -> None:
        raise NotImplementedError

    @classmethod
    def label(cls) -> str:
        """Such as "embedding_pool_chunks", for caches and profilers."""
        return cls.__module__.rpartition(".")[2] + re.sub("(?=[A-Z])", "_", cls.__name__).lower()

    @classmethod
    @functools.cache
    def operands(cls) -> dict[str, bool]:
        """Whether each operand has columns, by name."""
        hints = typing.get_type_hints(cls)
        return {name: Rows in (hint, *typing.get_args(hint)) for name, hint in hints.items()}

    @classmethod
    def check_operands(cls, names: list[str]) -> None:
        if unknown := [name for name in names if name not in cls.operands()]:
            raise TypeError(f"the kernel {cls.label()} has no operand {unknown[0]!r}")
        if missing := [name for name in cls.operands() if name not in names and not hasattr(cls, name)]:
            raise TypeError(f"the kernel {cls.label()} needs the operand {missing[0]!r}")


class RowOperand(NamedTuple):
    name: str
    dtype: np.dtype
    column_stride: int
    strides: tuple[int, ...]  # of the merged axes that number the items, fastest first
    extents: tuple[int, ...]  # of those axes, apart from the last

    @property
    def fields(self) -> tuple[int, ...]:
        return self.column_stride, *self.strides, *self.extents


def item_offset(item: Word, fields: list[Word]) -> Word:
    """The bytes from an operand's first item to this one, given its `fields` inside a kernel."""
    rank, offset = len(fields) // 2, item.like(0)
    for stride, extent in zip(fields[1:rank], fields[rank + 1 :], strict=True):
        item, place = divmod(item, extent)
        offset += place * stride
    return offset + item * fields[rank]


class RowWork(NamedTuple):
    """One kernel on arrays of known layout. Like `Work`, it holds no array."""

    kernel: type[RowKernel]
    precision: np.dtype
    operands: tuple[RowOperand, ...]
    n: Constants
