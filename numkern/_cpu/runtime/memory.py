"""Loads and stores at raw addresses. None needs alignment, and none touches a byte beyond its count."""

from __future__ import annotations

import functools
from collections.abc import Callable

from llvmlite import ir

from numkern._lanes.target import REGISTER_BYTES, VECTOR_BYTES
from numkern._lanes.values import INT32, INT64, Mask, Vector, Word, branch, call_llvm, llvm_suffix, splat

from .checked_access import READ, WRITE, checked_mask, checked_pointer

CACHE_LINE = 64


def read(address: Word, llvm_type: ir.Type) -> ir.Value:
    return address.builder.load(checked_pointer(READ, address, llvm_type), align=1)


def write(address: Word, llvm: ir.Value) -> None:
    address.builder.store(llvm, checked_pointer(WRITE, address, llvm.type), align=1)


def read_word(address: Word) -> Word:
    """A word of a table or of a Python object. The bounds checks leave it alone."""
    builder = address.builder
    return Word(builder, builder.load(builder.inttoptr(address.llvm, INT64.as_pointer()), align=1))


def on_stack(builder: ir.IRBuilder, llvm_type: ir.Type) -> Word:
    """The address of room for one value. A loop gets the same room each time round."""
    with builder.goto_entry_block():
        room = builder.alloca(llvm_type)
    return Word(builder, builder.ptrtoint(room, INT64))


def first_lanes(count: Word, like: Vector) -> Mask:
    """True in the lanes under `count`, which must fit 32 bits."""
    builder, integers = count.builder, like.bits().llvm.type
    bound = splat(builder, builder.trunc(count.llvm, integers.element), like.lanes)
    return Mask(builder, builder.icmp_signed("<", integers(list(range(like.lanes))), bound))


def load_splat(address: Word, like: Vector) -> Vector:
    return Vector(like.builder, splat(like.builder, read(address, like.llvm.type.element), like.lanes))


def _load(address: Word, count: Word, fill: Vector, wanted: Callable[[], Mask]) -> Vector:
    builder, vector = fill.builder, fill.llvm.type

    def masked() -> Vector:
        mask = checked_mask(READ, address, vector, wanted().llvm)
        arguments = builder.inttoptr(address.llvm, vector.as_pointer()), INT32(1), mask, fill.llvm
        return Vector(
            builder, call_llvm(builder, f"llvm.masked.load.{llvm_suffix(vector)}.p0", vector, *arguments)
        )

    return branch(count < fill.lanes, masked, lambda: Vector(builder, read(address, vector)))


def _store_masked(address: Word, x: Vector, wanted: Mask) -> None:
    mask = checked_mask(WRITE, address, x.llvm.type, wanted.llvm)
    arguments = x.llvm, x.builder.inttoptr(address.llvm, x.llvm.type.as_pointer()), INT32(1), mask
    call_llvm(x.builder, f"llvm.masked.store.{llvm_suffix(x.llvm.type)}.p0", ir.VoidType(), *arguments)


def load_first(address: Word, count: Word, fill: Vector) -> Vector:
    """Up to `count` numbers, with `fill` in the lanes left over."""
    return _load(address, count, fill, lambda: first_lanes(count, fill))


def load_last(address: Word, count: Word, fill: Vector) -> Vector:
    """As `load_first`, into the last lanes. The very last is the number at `address`."""
    lowest = address - (fill.lanes - 1) * fill.dtype.itemsize
    return _load(lowest, count, fill, lambda: ~first_lanes(fill.lanes - count, fill))


def store_last(address: Word, count: Word, x: Vector) -> None:
    """As `store_first`, from the last lanes. The very last goes to `address`."""
    lowest = address - (x.lanes - 1) * x.dtype.itemsize
    branch(
        count < x.lanes,
        lambda: _store_masked(lowest, x, ~first_lanes(x.lanes - count, x)),
        lambda: write(lowest, x.llvm),
    )


def store_first(address: Word, count: Word, x: Vector) -> None:
    """Store up to `count` lanes."""
    branch(count < x.lanes, lambda: _store_tail(address, count, x), lambda: write(address, x.llvm))


def _store_tail(address: Word, count: Word, x: Vector) -> None:
    """Halve down to one register, because a masked store costs a dozen plain ones on AMD processors."""
    builder, half = x.builder, x.lanes // 2
    if x.lanes * x.dtype.itemsize <= REGISTER_BYTES:
        with builder.if_then((count > 0).llvm):
            _store_masked(address, x, first_lanes(count, x))
        return
    low, high = x.pick(range(half)), x.pick(range(half, x.lanes))

    def past_the_low_half() -> None:
        write(address, low.llvm)
        _store_tail(address + half * x.dtype.itemsize, count - half, high)

    branch(count < half, functools.partial(_store_tail, address, count, low), past_the_low_half)


def prefetch_line(address: Word, level: int) -> None:
    """Start fetching a cache line. Any address is harmless.

    Level 1 is for the next few rows. A whole tile goes to level 2, or it would evict the one in use.
    """
    pointer = address.builder.inttoptr(address.llvm, ir.IntType(8).as_pointer())
    locality = INT32({1: 3, 2: 2}[level])
    call_llvm(address.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), locality, INT32(1))


def prefetch(address: Word) -> None:
    for offset in range(0, VECTOR_BYTES, CACHE_LINE):
        prefetch_line(address + offset, level=2)
