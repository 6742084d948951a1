"""An array as traced code sees it: its dimensions and dtype are known, and all else is words."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import read
from numkern._lanes import Mask, select
from numkern._lanes.values import INT64, Word

Extents = tuple[Word, ...]
INDEX = np.dtype(np.int64)


def read_integer(address: Word, dtype: np.dtype) -> Word:
    raw, builder = read(address, ir.IntType(8 * dtype.itemsize)), address.builder
    return Word(builder, (builder.sext if dtype.kind == "i" else builder.zext)(raw, INT64))


def unravelled(place: Word, shape: Extents) -> list[Word]:
    """The index of the entry at this place in C order."""
    index: list[Word] = []
    for extent in reversed(shape):
        place, position = divmod(place, extent)
        index.insert(0, position)
    return index


def magnitude(x: Word) -> Word:
    return select(x < 0, 0 - x, x)


def larger(x: Word, y: Word | int) -> Word:
    return select(x < y, x.like(y), x)


def either(conditions: Iterable[Mask], zero: Word) -> Mask:
    """Whether any holds. `zero` is any word that is 0, for when there are none."""
    return functools.reduce(operator.or_, conditions, zero > 0)


def differ(shape: Sequence[Word], other: Sequence[Word], zero: Word) -> Mask:
    return either((~x.equals(y) for x, y in zip(shape, other, strict=True)), zero)


def bits_of(axes: Sequence[Mask], zero: Word) -> Word:
    return sum((select(chosen, zero.like(1 << k), 0) for k, chosen in enumerate(axes)), zero)


def packed_strides(shape: Extents, itemsize: Word) -> Extents:
    strides = [itemsize]
    for extent in reversed(shape):
        strides.insert(0, strides[0] * extent)
    return tuple(strides[1:])


class NdArray(NamedTuple):
    address: Word
    shape: Extents
    strides: Extents
    dtype: np.dtype
    is_packed: bool = False  # known to be in C order with no gaps

    @classmethod
    def packed(cls, address: Word, shape: Extents, dtype: np.dtype) -> NdArray:
        return cls(address, shape, packed_strides(shape, address.like(dtype.itemsize)), dtype, True)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Word:
        return functools.reduce(operator.mul, self.shape, self.address.like(1))

    def viewed(self, shape: Sequence[Word], strides: Sequence[Word], offset: Word | int = 0) -> NdArray:
        return NdArray(self.address + offset, tuple(shape), tuple(strides), self.dtype)

    def broadcast_to(self, shape: Extents) -> NdArray:
        """The caller has checked that it fits."""
        own = [select(n.equals(1), 0, stride) for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.viewed(shape, [self.address.like(0)] * (len(shape) - self.ndim) + own)

    def flat(self) -> NdArray:
        assert self.is_packed
        return NdArray.packed(self.address, (self.size,), self.dtype)

    def integer(self, place: Word) -> Word:
        assert self.is_packed
        return read_integer(self.address + place * self.dtype.itemsize, self.dtype)

    def if_else(self, condition: Mask, other: NdArray) -> NdArray:
        """This array where the condition holds, and otherwise the other, which then has the same shape."""
        strides = tuple(select(condition, *pair) for pair in zip(self.strides, other.strides, strict=True))
        address = select(condition, self.address, other.address)
        return NdArray(address, self.shape, strides, self.dtype, self.is_packed and other.is_packed)

    def with_axis(self, place: int) -> NdArray:
        """With one more axis, of length 1, before the one that is now at `place`."""
        one, zero, shape, strides = self.address.like(1), self.address.like(0), self.shape, self.strides
        added = self.viewed((*shape[:place], one, *shape[place:]), (*strides[:place], zero, *strides[place:]))
        return added._replace(is_packed=self.is_packed)

    def stretch(
        self, along: Sequence[Mask], start: Word | int, length: Word, step: Word | int = 1
    ) -> NdArray:
        """`length` entries from `start` on, along the one axis for which `along` holds."""
        axes = list(zip(along, self.shape, self.strides, strict=True))
        own = sum((select(chosen, stride, 0) for chosen, _, stride in axes), self.address.like(0))
        shape = [select(chosen, length, extent) for chosen, extent, _ in axes]
        return self.viewed(shape, [select(chosen, own * step, x) for chosen, _, x in axes], own * start)

    def overlaps(self, other: NdArray) -> Mask:
        """Whether the stretches of memory between their first and last bytes do."""
        (low, high), (other_low, other_high) = self._bounds(), other._bounds()
        return (low < other_high) & (other_low < high)

    def coincides_with(self, other: NdArray) -> Mask:
        """Whether they lie in the same place, entry for entry."""
        zero = self.address.like(0)
        if (self.ndim, self.dtype.itemsize) != (other.ndim, other.dtype.itemsize):
            return zero > 0
        own, theirs = ((x.address, *x.shape, *x.strides) for x in (self, other))
        return ~differ(own, theirs, zero)

    def _bounds(self) -> tuple[Word, Word]:
        low, high = self.address, self.address + self.dtype.itemsize
        for extent, stride in zip(self.shape, self.strides, strict=True):
            reach = (extent - 1) * stride
            low, high = low + reach.minimum(0), high + larger(reach, 0)
        return low, high
