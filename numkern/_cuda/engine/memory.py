"""Move fragments and numbers between global memory, in any real dtype, and registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._lanes import Mask, Vector, select
from numkern._lanes.statements import when
from numkern._lanes.values import FLOAT32, FLOAT64, FLOAT_TYPES, INT32, Scalar, Value, Word, branch

from .instructions import global_pointer, in_precision

INT16, FLOAT = ir.IntType(16), FLOAT_TYPES[FLOAT32]
PACK_BYTES = 16  # the widest load


class Walk(NamedTuple):
    """Where a thread's `size` entries lie along a run, counted from its first. They come in packs."""

    size: int
    pack: int
    present: Word  # the entries before the run's end are the first so many. It fits 32 bits.
    pack_step: Word
    entry_step: Word  # 1 where a pack is adjacent in memory

    @property
    def packs(self) -> list[range]:
        return [range(start, start + self.pack) for start in range(0, self.size, self.pack)]

    def has(self, k: int) -> Mask:
        builder = self.present.builder
        return Mask(builder, builder.icmp_signed(">", builder.trunc(self.present.llvm, INT32), INT32(k)))


def _ptx(builder: ir.IRBuilder, text: str, constraints: str, result: ir.Type, value: ir.Value) -> ir.Value:
    return builder.asm(ir.FunctionType(result, [value.type]), text, constraints, [value], False)


class Format:
    """A stored dtype. Its numbers travel as integers of the same size until they are decoded."""

    def __init__(self, builder: ir.IRBuilder, dtype: np.dtype, precision: np.dtype) -> None:
        self.builder, self.dtype, self._precision = builder, dtype, precision
        self.raw = ir.IntType(8 * dtype.itemsize)

    def decode(self, raw: ir.Value) -> Vector:
        builder = self.builder
        if self.dtype.kind in "biu":
            convert = builder.sitofp if self.dtype.kind == "i" else builder.uitofp
            return Scalar(builder, convert(raw, FLOAT_TYPES[self._precision]))
        if self.dtype.name == "bfloat16":
            number = builder.bitcast(builder.shl(builder.zext(raw, INT32), INT32(16)), FLOAT)
        elif self.dtype.itemsize == 2:
            number = _ptx(builder, "cvt.f32.f16 $0, $1;", "=f,h", FLOAT, raw)
        else:
            number = builder.bitcast(raw, FLOAT_TYPES[FLOAT32 if self.dtype.itemsize == 4 else FLOAT64])
        return in_precision(builder, number, self._precision)

    def encode(self, x: Vector) -> ir.Value:
        builder = self.builder
        number = in_precision(builder, x.llvm, FLOAT64 if self.dtype.itemsize == 8 else FLOAT32).llvm
        if self.dtype.itemsize > 2:
            return builder.bitcast(number, self.raw)
        if self.dtype.name != "bfloat16":
            return _ptx(builder, "cvt.rn.f16.f32 $0, $1;", "=h,f", INT16, number)
        # To nearest, ties to even. The instruction for this needs a newer GPU than the rest does.
        bits = builder.bitcast(number, INT32)
        odd = builder.and_(builder.lshr(bits, INT32(16)), INT32(1))
        rounded = builder.trunc(
            builder.lshr(builder.add(builder.add(bits, odd), INT32(0x7FFF)), INT32(16)), INT16
        )
        return builder.select(builder.fcmp_unordered("uno", number, number), INT16(0x7FC0), rounded)

    def read(self, address: Word) -> Value:
        """The number as it is stored."""
        pointer = global_pointer(address, self.raw)
        return Value(self.builder, self.builder.load(pointer, align=self.dtype.itemsize))

    def write(self, address: Word, raw: ir.Value) -> None:
        self.builder.store(raw, global_pointer(address, self.raw), align=self.dtype.itemsize)

    def load(self, address: Word) -> Vector:
        return self.decode(self.read(address).llvm)

    def store(self, address: Word, x: Vector) -> None:
        self.write(address, self.encode(x))


class StoredFragment:
    """A thread's entries in one array. A pack that is whole, adjacent and aligned moves at once."""

    def __init__(self, stored: Format, walk: Walk, address: Word, stride: Word, mirrored: bool) -> None:
        self._stored, self._walk, self._builder, self._first = stored, walk, stored.builder, address
        self._pack_stride, self._entry_stride = (
            walk.pack_step * stride,
            walk.entry_step * stride,
        )
        size = stored.dtype.itemsize
        pack_bytes = walk.pack * size
        self._alignment = min(pack_bytes, PACK_BYTES)
        self._in_memory = slice(None, None, -1 if mirrored else 1)  # a pack's entries, by rising address
        self._to_lowest = size - pack_bytes if mirrored else 0
        adjacent = stride.equals(-size if mirrored else size) & walk.entry_step.equals(1)
        self._packed = adjacent & ((address + self._to_lowest) & (self._alignment - 1)).equals(0)
        # Packs of small numbers move as 32-bit words, the only width that 128-bit instructions take.
        word = ir.IntType(8 * min(self._alignment, max(size, 4)))
        self._words = ir.VectorType(word, 8 * pack_bytes // word.width)
        self._numbers = ir.VectorType(stored.raw, walk.pack)

    def _by_pack(self, at_once: Callable[..., Any], one_by_one: Callable[..., Any]) -> list[Value]:
        """The first is given a pack and its lowest address, and the second a pack and each entry's address.

        An address is found only where it is used, since it takes two registers.
        """
        results: list[Value] = []
        address = self._first

        def singly(pack: range, first: Word) -> Any:
            return one_by_one(
                pack, itertools.accumulate([self._entry_stride] * (len(pack) - 1), initial=first)
            )

        for pack in self._walk.packs:
            whole = self._packed & self._walk.has(pack[-1])
            together = functools.partial(at_once, pack, address + self._to_lowest)
            results += branch(whole, together, functools.partial(singly, pack, address)) or ()
            address += self._pack_stride
        return results

    def load(self) -> list[Vector]:
        """Entries past the end read as -inf."""
        builder, stored, walk = self._builder, self._stored, self._walk
        floating = stored.dtype.kind not in "biu"
        bits = np.array(-inf, stored.dtype).view(f"i{stored.dtype.itemsize}").item() if floating else 0

        def at_once(pack: range, lowest: Word) -> tuple[Value, ...]:
            words = builder.load(global_pointer(lowest, self._words), align=self._alignment)
            numbers = builder.bitcast(words, self._numbers)
            raws = [builder.extract_element(numbers, INT32(k)) for k in range(len(pack))]
            return tuple(Value(builder, raw) for raw in raws[self._in_memory])

        def one(k: int, address: Word) -> Any:
            return branch(walk.has(k), lambda: stored.read(address), lambda: Value(builder, stored.raw(bits)))

        # Decoding comes last, so that no load waits for the one before it.
        raws = self._by_pack(at_once, lambda pack, addresses: tuple(map(one, pack, addresses)))
        numbers = [stored.decode(raw.llvm) for raw in raws]
        return numbers if floating else [select(walk.has(k), x, -inf) for k, x in enumerate(numbers)]

    def store(self, numbers: Sequence[Vector]) -> None:
        builder, raws = self._builder, [self._stored.encode(number) for number in numbers]

        def at_once(pack: range, lowest: Word) -> None:
            vector = self._numbers(ir.Undefined)
            for lane, k in enumerate(pack[self._in_memory]):
                vector = builder.insert_element(vector, raws[k], INT32(lane))
            pointer = global_pointer(lowest, self._words)
            builder.store(builder.bitcast(vector, self._words), pointer, align=self._alignment)

        def one_by_one(pack: range, addresses: Iterable[Word]) -> None:
            for k, address in zip(pack, addresses, strict=True):
                with when(self._walk.has(k)):
                    self._stored.write(address, raws[k])

        self._by_pack(at_once, one_by_one)
