"""The instructions of AVX-512 that generic IR cannot ask for. They work on vectors of whole registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from .target import REGISTER_BYTES
from .values import FLOAT32, INT32, Vector, call_llvm

_BYTES = 64
_AS_ALWAYS_ROUNDED = 4
_FROM_THREE_QUARTERS, _NAN_IF_NEGATIVE = 0b0011, 0b1100


def serves(x: Vector) -> bool:
    return REGISTER_BYTES == _BYTES and x.lanes * x.dtype.itemsize >= _BYTES


def table_size(x: Vector) -> int:
    """As many numbers as two registers hold."""
    return 2 * _BYTES // x.dtype.itemsize


def _by_register(instruction: Callable[..., Vector], *operands: Vector) -> Vector:
    lanes = operands[0].lanes
    if lanes * operands[0].dtype.itemsize <= _BYTES:
        return instruction(*operands)
    halves = range(lanes // 2), range(lanes // 2, lanes)
    low, high = (_by_register(instruction, *(each.pick(half) for each in operands)) for half in halves)
    return low.pick(range(lanes), high)


def _call(name: str, like: Vector, *arguments: ir.Value) -> Vector:
    name = f"llvm.x86.avx512.{name}.{'ps' if like.dtype == FLOAT32 else 'pd'}.512"
    return Vector(like.builder, call_llvm(like.builder, name, like.llvm.type, *arguments))


def look_up(table: Sequence[float], index: Vector) -> Vector:
    """The entry of `table` that the lowest bits of each lane number."""

    def permute(index: Vector) -> Vector:
        low, high = (index.llvm.type(list(half)) for half in (table[: index.lanes], table[index.lanes :]))
        return _call("vpermi2var", index, low, index.bits().llvm, high)

    return _by_register(permute, index)


def _on_all_lanes(name: str, x: Vector, *arguments: ir.Value) -> Vector:
    all_lanes = ir.IntType(x.lanes)(-1)
    return _call(f"mask.{name}", x, x.llvm, *arguments, x.llvm, all_lanes, INT32(_AS_ALWAYS_ROUNDED))


def scale(x: Vector, power: Vector) -> Vector:
    """`x * 2**floor(power)`."""
    return _by_register(lambda x, power: _on_all_lanes("scalef", x, power.llvm), x, power)


def exponent(x: Vector) -> Vector:
    """`floor(log2(|x|))`, of subnormal numbers, 0 and infinity too."""
    return _by_register(lambda x: _on_all_lanes("getexp", x), x)


def mantissa(x: Vector) -> Vector:
    """`x` over the power of two that brings it into [0.75, 1.5). It is 1 for 0 and +inf, and NaN under 0."""
    return _by_register(
        lambda x: _on_all_lanes("getmant", x, INT32(_FROM_THREE_QUARTERS | _NAN_IF_NEGATIVE)), x
    )
