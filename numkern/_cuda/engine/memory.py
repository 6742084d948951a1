"""Move fragments and numbers between global memory, in any real dtype, and registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from math import inf
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..runtime.toolkit import intrinsic, types
from .fragments import Unroller

INT16, INT32, INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
PACK_BYTES = 16  # the widest load
_GLOBAL = 1


class Cursor(NamedTuple):
    """Where a thread's entries are, counted from its first. They come in packs of `pack` entries."""

    left: Any  # entries from the first to the end of the run
    pack_step: Any
    entry_step: Any  # 1 where a pack is adjacent in memory


def global_pointer(builder: ir.IRBuilder, address: ir.Value, pointee: ir.Type) -> ir.Value:
    return builder.inttoptr(address, pointee.as_pointer(_GLOBAL))


def _resized(builder: ir.IRBuilder, number: ir.Value, target: ir.Type) -> ir.Value:
    return (builder.fpext if target == DOUBLE else builder.fptrunc)(number, target)


def _ptx(builder: ir.IRBuilder, text: str, constraints: str, result: ir.Type, value: ir.Value) -> ir.Value:
    return builder.asm(ir.FunctionType(result, [value.type]), text, constraints, [value], False)


class Format:
    """A stored dtype. Its numbers travel as integers of the same size until they are decoded."""

    def __init__(self, code: Unroller, dtype: np.dtype) -> None:
        self.code, self.builder, self.dtype = code, code.builder, dtype
        self.raw = ir.IntType(8 * dtype.itemsize)
        self.real = code.context.get_value_type(code.real)

    def decode(self, raw: ir.Value) -> ir.Value:
        builder = self.builder
        if self.dtype.kind in "biu":
            return (builder.sitofp if self.dtype.kind == "i" else builder.uitofp)(raw, self.real)
        if self.dtype.name == "bfloat16":
            number = builder.bitcast(builder.shl(builder.zext(raw, INT32), INT32(16)), FLOAT)
        elif self.dtype.itemsize == 2:
            number = _ptx(builder, "cvt.f32.f16 $0, $1;", "=f,h", FLOAT, raw)
        else:
            number = builder.bitcast(raw, FLOAT if self.dtype.itemsize == 4 else DOUBLE)
        return _resized(builder, number, self.real)

    def encode(self, number: ir.Value) -> ir.Value:
        builder = self.builder
        number = _resized(builder, number, DOUBLE if self.dtype.itemsize == 8 else FLOAT)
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

    def read(self, address: ir.Value) -> ir.Value:
        return self.builder.load(global_pointer(self.builder, address, self.raw), align=self.dtype.itemsize)

    def write(self, address: ir.Value, raw: ir.Value) -> None:
        self.builder.store(raw, global_pointer(self.builder, address, self.raw), align=self.dtype.itemsize)


def either(builder: ir.IRBuilder, condition: ir.Value, *arms: Callable[[], list[ir.Value]]) -> list[ir.Value]:
    """The values of the first arm if `condition` holds, and of the second if not."""
    outcomes = []
    with builder.if_else(condition) as blocks:
        for block, arm in zip(blocks, arms, strict=True):
            with block:
                outcomes.append((arm(), builder.block))
    merged = [builder.phi(value.type) for value in outcomes[0][0]]
    for values, block in outcomes:
        for phi, value in zip(merged, values, strict=True):
            phi.add_incoming(value, block)
    return merged


class Walk:
    """A thread's `count` entries along a run."""

    def __init__(self, code: Unroller, cursor: ir.Value, count: int, pack: int) -> None:
        self.builder, self.count, self.pack = code.builder, count, pack
        self.cursor = Cursor(*code.unpack(cursor))
        self.packs = [range(start, start + pack) for start in range(0, count, pack)]
        left, *steps = (self.builder.trunc(field, INT32) for field in self.cursor)
        self._left = self.spread(left, *map(self.builder.neg, steps))

    def spread(self, first: ir.Value, pack_step: ir.Value, entry_step: ir.Value) -> list[ir.Value]:
        """A quantity at each entry. As products, they would be hoisted and fill the registers."""
        values = [first]
        for k in range(1, self.count):
            before, step = (values[-1], entry_step) if k % self.pack else (values[-self.pack], pack_step)
            values.append(self.builder.add(before, step))
        return values

    def has(self, k: int) -> ir.Value:
        return self.builder.icmp_signed(">", self._left[k], INT32(0))


class Run:
    """A thread's entries of one array. A pack that is whole, adjacent and aligned moves at once."""

    def __init__(
        self, stored: Format, walk: Walk, address: ir.Value, stride: ir.Value, mirrored: bool
    ) -> None:
        self.stored, self.walk = stored, walk
        self.builder = builder = stored.builder
        self._first = address
        self._pack_stride, self._entry_stride = (builder.mul(step, stride) for step in walk.cursor[1:])
        self.pack_bytes = walk.pack * stored.dtype.itemsize
        self.alignment = min(self.pack_bytes, PACK_BYTES)
        adjacent = builder.and_(
            builder.icmp_signed("==", stride, INT64(stored.dtype.itemsize * (-1 if mirrored else 1))),
            builder.icmp_signed("==", walk.cursor.entry_step, INT64(1)),
        )
        self._in_memory = slice(None, None, -1 if mirrored else 1)  # a pack's entries, by rising address
        self._back = INT64(stored.dtype.itemsize - self.pack_bytes if mirrored else 0)
        lowest = builder.add(address, self._back)
        aligned = builder.icmp_signed("==", builder.and_(lowest, INT64(self.alignment - 1)), INT64(0))
        self.packed = builder.and_(adjacent, aligned)
        # Packs of small numbers move as 32-bit words, the only width that 128-bit instructions take.
        word = ir.IntType(8 * min(self.alignment, max(stored.dtype.itemsize, 4)))
        self.words = ir.VectorType(word, 8 * self.pack_bytes // word.width)
        self.numbers = ir.VectorType(stored.raw, walk.pack)

    def _by_pack(self, at_once: Any, one_by_one: Any) -> list[ir.Value]:
        """The first is given a pack and its lowest address, and the second a pack and each entry's address.

        An address is found only where it is used, since it takes two registers.
        """
        builder, results, address = self.builder, [], self._first

        def singly(pack: range, first: ir.Value) -> Any:
            steps = [self._entry_stride] * (len(pack) - 1)
            return one_by_one(pack, itertools.accumulate(steps, builder.add, initial=first))

        for pack in self.walk.packs:
            whole = builder.and_(self.packed, self.walk.has(pack[-1]))
            together = functools.partial(at_once, pack, builder.add(address, self._back))
            results += either(builder, whole, together, functools.partial(singly, pack, address))
            address = builder.add(address, self._pack_stride)
        return results

    def load(self) -> list[ir.Value]:
        """Entries past the end read as -inf."""
        builder, stored = self.builder, self.stored
        floating = stored.dtype.kind not in "biu"
        missing = stored.raw(
            np.array(-inf, stored.dtype).view(f"i{stored.dtype.itemsize}").item() if floating else 0
        )

        def at_once(pack: range, lowest: ir.Value) -> list[ir.Value]:
            words = builder.load(global_pointer(builder, lowest, self.words), align=self.alignment)
            numbers = builder.bitcast(words, self.numbers)
            return [builder.extract_element(numbers, INT32(k)) for k in range(len(pack))][self._in_memory]

        def one(k: int, address: ir.Value) -> ir.Value:
            return either(builder, self.walk.has(k), lambda: [stored.read(address)], lambda: [missing])[0]

        # Decoding comes last, so that no load waits for the one before it.
        numbers = [stored.decode(raw) for raw in self._by_pack(at_once, lambda *each: list(map(one, *each)))]
        if floating:
            return numbers
        return [
            builder.select(self.walk.has(k), number, stored.real(-inf)) for k, number in enumerate(numbers)
        ]

    def store(self, numbers: list[ir.Value]) -> None:
        builder, raws = self.builder, [self.stored.encode(number) for number in numbers]

        def at_once(pack: range, lowest: ir.Value) -> list[ir.Value]:
            vector = self.numbers(ir.Undefined)
            for lane, k in enumerate(pack[self._in_memory]):
                vector = builder.insert_element(vector, raws[k], INT32(lane))
            pointer = global_pointer(builder, lowest, self.words)
            builder.store(builder.bitcast(vector, self.words), pointer, align=self.alignment)
            return []

        def one_by_one(pack: range, addresses: Iterable[ir.Value]) -> list[ir.Value]:
            for k, address in zip(pack, addresses, strict=True):
                with builder.if_then(self.walk.has(k)):
                    self.stored.write(address, raws[k])
            return []

        self._by_pack(at_once, one_by_one)


def _state_pointers(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> list[ir.Value]:
    """`space` is an array, or an address in global memory. A state's fields are `stride` numbers apart."""
    (space, start, stride, _), state = arguments, signature.args[3]
    if signature.args[0] == types.int64:
        first = global_pointer(builder, space, context.get_value_type(state.dtype))
    else:
        first = context.make_array(signature.args[0])(context, builder, space).data
    return [
        builder.gep(first, [builder.add(start, builder.mul(stride, INT64(k)))]) for k in range(len(state))
    ]


@intrinsic
def read_state(typing_context: Any, space: Any, start: Any, stride: Any, like: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        fields = [
            builder.load(pointer) for pointer in _state_pointers(context, builder, signature, arguments)
        ]
        return context.make_tuple(builder, like, fields)

    return like(space, types.int64, types.int64, like), lower


@intrinsic
def write_state(typing_context: Any, space: Any, start: Any, stride: Any, state: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        for k, pointer in enumerate(_state_pointers(context, builder, signature, arguments)):
            builder.store(builder.extract_value(arguments[3], k), pointer)
        return context.get_dummy_value()

    return types.none(space, types.int64, types.int64, state), lower
