"""Read and write numbers of any real dtype, in either byte order, as float32 or float64 lanes."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from numkern._lanes.arithmetic import select
from numkern._lanes.values import FLOAT32, FLOAT_TYPES, INT32, Bits, Vector, Word, call_llvm, llvm_suffix

from ..runtime.memory import read, write

_SIGN = 1 << 31
_HALF_SHIFT = 13  # mantissa bits that float16 has fewer than float32
_HALF_REBIAS = (127 - 15) << 23
_HALF_TINY = 2.0**-14


def _from_float16(half: Bits) -> Vector:
    """By bits, because LLVM calls a library that Numba lacks on processors without half conversions."""
    shifted = ((half & 0x7FFF) << _HALF_SHIFT) + _HALF_REBIAS
    normal = shifted.as_floats()
    subnormal = 2 * (normal - _HALF_TINY / 2)
    special = (shifted + _HALF_REBIAS).as_floats()
    size: Vector = select(normal < _HALF_TINY, subnormal, select(normal < 2.0**16, normal, special))
    return (size.bits() | ((half << 16) & _SIGN)).as_floats()


def _round_off(bits: Bits, places: int) -> Bits:
    """Drop low bits, rounding to nearest with ties to even."""
    return (bits + ((bits >> places) & 1) + ((1 << (places - 1)) - 1)) >> places


def _to_float16(x: Vector) -> Bits:
    size = abs(x)
    subnormal = (size + 0.5).bits() - x.like(0.5).bits()  # the sum's last place is float16's smallest
    normal = _round_off(size.bits() - _HALF_REBIAS, _HALF_SHIFT)
    special: Bits = select(x == x, normal.like(0x7C00), 0x7E00)
    half: Bits = select(size < _HALF_TINY, subnormal, select(size < 2.0**16, normal, special))
    return half | ((x.bits() & _SIGN) >> 16)


def _to_bfloat16(x: Vector) -> Bits:
    return select(x == x, _round_off(x.bits(), 16), 0x7FC0)


def with_precision(x: Vector, dtype: np.dtype) -> Vector:
    convert = x.builder.fpext if dtype.itemsize > x.dtype.itemsize else x.builder.fptrunc
    return Vector(x.builder, convert(x.llvm, ir.VectorType(FLOAT_TYPES[dtype], x.lanes)))


def _in_byte_order(builder: ir.IRBuilder, raw: ir.Value, dtype: np.dtype) -> ir.Value:
    return raw if dtype.isnative else call_llvm(builder, f"llvm.bswap.{llvm_suffix(raw.type)}", raw.type, raw)


def read_as(address: Word, count: int, stored: np.dtype, precision: np.dtype) -> Vector:
    """`count` adjacent numbers of dtype `stored`, as lanes of `precision`."""
    builder = address.builder
    raw = _in_byte_order(
        builder, read(address, ir.VectorType(ir.IntType(8 * stored.itemsize), count)), stored
    )
    if stored.kind in "biu":
        convert = builder.sitofp if stored.kind == "i" else builder.uitofp
        return Vector(builder, convert(raw, ir.VectorType(FLOAT_TYPES[precision], count)))
    if stored.itemsize > 2:
        return with_precision(Bits(builder, raw).as_floats(), precision)
    half = Bits(builder, builder.zext(raw, ir.VectorType(INT32, count)))
    single = (half << 16).as_floats() if stored.name == "bfloat16" else _from_float16(half)
    return with_precision(single, precision)


def write_as(address: Word, x: Vector, stored: np.dtype) -> None:
    """Store every lane as the floating dtype `stored`."""
    if stored.itemsize > 2:
        raw = with_precision(x, stored.newbyteorder("=")).bits().llvm
    else:
        half = (_to_bfloat16 if stored.name == "bfloat16" else _to_float16)(with_precision(x, FLOAT32))
        raw = x.builder.trunc(half.llvm, ir.VectorType(ir.IntType(16), x.lanes))
    write(address, _in_byte_order(x.builder, raw, stored))
