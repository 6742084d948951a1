"""The matrices and vectors that a formula indexes, and what a device supplies for them."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

from llvmlite import ir

from numkern._lanes import Mask, Vector, fma
from numkern._lanes.statements import rolled
from numkern._lanes.values import Word, each

from .band import Band, Range


class LaneGroup(Protocol):
    """The lanes or threads that share out a row in a kernel's wide form. See `wide.py`."""

    @property
    def neighbours(self) -> int:
        """How many entries an index from `along` stands for."""

    def along(self, entries: Range) -> Iterator[Word]:
        """It may take in some more on either side."""

    def combined(self, part: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Each one's part, combined and given to all."""

    def multiply(self, matrix: View, x: View, y: View, band: Band) -> None:
        """`y = matrix @ x`, where `matrix` is 0 outside the band."""


class Storage(abc.ABC):
    """How a device holds the entries of one view."""

    rows: ClassVar[int]  # of a matrix, that are summed together to hide each other's latency
    block: ClassVar[int]  # rows to hand to `add_outer_products` at a time
    widened: bool  # whether the numbers came in less than the precision of the work

    @abc.abstractmethod
    def zero(self, builder: ir.IRBuilder) -> Vector: ...

    @abc.abstractmethod
    def read(self, address: Word) -> Vector: ...

    @abc.abstractmethod
    def write(self, address: Word, x: Vector) -> None: ...

    @property
    def lane_group(self) -> LaneGroup | None:
        return None

    @property
    def is_alone(self) -> bool:
        """For scratch: whether a core of the CPU has just one item, and so no use for its lanes."""
        return False

    def multiply_alone(self, matrix: View, x: View, y: View, band: Band) -> Mask:
        """If `is_alone`: set `y = matrix @ x` by whole vectors where that pays, and tell whether it did."""
        raise NotImplementedError

    def narrowed(self) -> Storage:
        """For a part of a wide form that has no loop `along` a row, and so no use for many lanes."""
        return self

    def for_index(self, index: Any) -> Storage:
        """What reads and writes at this last index."""
        return self

    def apply(self, view: View, function: Callable[[Vector], Vector]) -> None:
        entries = view.flattened()
        for k in (
            self.lane_group.along(Range(entries.length.like(0), entries.length))
            if self.lane_group
            else rolled(entries.length)
        ):
            entries[k] = function(entries[k])

    def add_outer_products(self, matrix: View, rows: View, weights: View, count: Word) -> None:
        for i in each(count):
            for j in each(matrix.length):
                weighted = rows[i, j] * weights[i]
                for k in each(j + 1):
                    matrix[j, k] = fma(weighted, rows[i, k], matrix[j, k])


class View:
    """A matrix or a vector. An index, or a pair of them, gives a row or an entry. Strides are in bytes."""

    def __init__(
        self, storage: Storage, address: Word, shape: Sequence[Word], strides: Sequence[Any]
    ) -> None:
        self.storage, self.address, self.shape, self.strides = storage, address, shape, strides

    @property
    def length(self) -> Word:
        return self.shape[0]

    @property
    def zero(self) -> Vector:
        return self.storage.zero(self.address.builder)

    def _address_of(self, indices: Sequence[Any]) -> Word:
        address = self.address
        for index, stride in zip(indices, self.strides, strict=False):
            address = address + stride * index
        return address

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        address, taken = self._address_of(indices), len(indices)
        if taken < len(self.shape):
            return View(self.storage, address, self.shape[taken:], self.strides[taken:])
        return self.storage.for_index(indices[-1]).read(address)

    def __setitem__(self, index: Any, x: Vector | float) -> None:
        indices = index if isinstance(index, tuple) else (index,)
        self.storage.for_index(indices[-1]).write(self._address_of(indices), self.zero.like(x))

    @property
    def T(self) -> View:
        return View(self.storage, self.address, self.shape[::-1], self.strides[::-1])

    @property
    def mT(self) -> View:
        """With its last two axes swapped."""
        shape, strides = ([*x[:-2], x[-1], x[-2]] for x in (self.shape, self.strides))
        return View(self.storage, self.address, shape, strides)

    def flipped(self) -> View:
        """Backwards along every axis."""
        last = self._address_of([extent - 1 for extent in self.shape])
        return View(self.storage, last, self.shape, [0 - stride for stride in self.strides])

    def diagonal(self) -> View:
        return View(self.storage, self.address, self.shape[:1], [self.strides[0] + self.strides[1]])

    def rows_from(self, first: Word) -> View:
        """`view[first:]`."""
        shape = [self.length - first, *self.shape[1:]]
        return View(self.storage, self._address_of([first]), shape, self.strides)

    def rows_before(self, stop: Word) -> View:
        """`view[:stop]`."""
        return View(self.storage, self.address, [stop, *self.shape[1:]], self.strides)

    def fill(self, number: float) -> None:
        for i in each(self.length):
            if len(self.shape) > 1:
                self[i].fill(number)
            else:
                self[i] = number

    def narrowed(self) -> View:
        return View(self.storage.narrowed(), self.address, self.shape, self.strides)

    def flattened(self) -> View:
        """For scratch or a result, whose entries follow each other evenly."""
        return View(
            self.storage, self.address, [math.prod(self.shape[1:], start=self.length)], self.strides[-1:]
        )

    def apply(self, function: Callable[[Vector], Vector]) -> None:
        """To each entry of what can be `flattened`. The CPU takes whole vectors, even for one item."""
        self.storage.apply(self, function)

    def set_identity(self) -> None:
        self.fill(0)
        self.diagonal().fill(1)

    def add_outer_products(self, rows: View, weights: View, count: Word) -> None:
        """Add `weights[i] * outer(rows[i], rows[i])`, for each `i` under `count`, to the lower triangle."""
        self.storage.add_outer_products(self, rows, weights, count)
