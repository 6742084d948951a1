"""What traced code can ask of a GPU beyond arithmetic: its thread's number, barriers, shuffles and memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._ir.stages import State
from numkern._lanes import Mask, Vector
from numkern._lanes.values import FLOAT_TYPES, INT32, INT64, Scalar, Word, branch, call_llvm

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces
_ALL_LANES, _LAST_LANE, _BUTTERFLY = 0xFFFFFFFF, 31, 3  # the last is NVVM's mode for a shuffle by xor


def _special_register(builder: ir.IRBuilder, name: str) -> Word:
    return Word(builder, builder.sext(call_llvm(builder, f"llvm.nvvm.read.ptx.sreg.{name}.x", INT32), INT64))


def thread_index(builder: ir.IRBuilder) -> Word:
    return _special_register(builder, "tid")


def block_index(builder: ir.IRBuilder) -> Word:
    return _special_register(builder, "ctaid")


def threads_per_block(builder: ir.IRBuilder) -> Word:
    return _special_register(builder, "ntid")


def block_count(builder: ir.IRBuilder) -> Word:
    return _special_register(builder, "nctaid")


def barrier(builder: ir.IRBuilder) -> None:
    """Wait for all the block's threads."""
    call_llvm(builder, "llvm.nvvm.barrier0", ir.VoidType())


def shuffle_xor(x: Vector, distance: Word) -> Vector:
    """The number of the warp's thread whose index differs from this one's in the bit `distance`."""
    builder, bits = x.builder, x.bits().llvm

    def swap(word: ir.Value) -> ir.Value:
        operands = INT32(_ALL_LANES), INT32(_BUTTERFLY), word, builder.trunc(distance.llvm, INT32)
        pair = ir.LiteralStructType((INT32, ir.IntType(1)))
        swapped = call_llvm(builder, "llvm.nvvm.shfl.sync.i32", pair, *operands, INT32(_LAST_LANE))
        return builder.zext(builder.extract_value(swapped, 0), bits.type)

    swapped = swap(builder.trunc(bits, INT32))
    if bits.type == INT64:  # a shuffle moves 32 bits
        high = swap(builder.trunc(builder.lshr(bits, INT64(32)), INT32))
        swapped = builder.or_(builder.shl(high, INT64(32)), swapped)
    return Scalar(builder, builder.bitcast(swapped, x.llvm.type))


def log2(power_of_two: Word) -> Word:
    builder = power_of_two.builder
    ones = call_llvm(builder, "llvm.ctpop.i32", INT32, builder.trunc((power_of_two - 1).llvm, INT32))
    return Word(builder, builder.sext(ones, INT64))


def divide(number: Word, divisor: Word) -> tuple[Word, Word]:
    """`divmod`. A GPU divides slowly, so the usual cases go round it."""
    builder, zero = number.builder, number.like(0)
    return branch(
        Mask(builder, builder.icmp_unsigned("<", number.llvm, divisor.llvm)),
        lambda: (zero, number),
        lambda: branch(divisor.equals(1), lambda: (number, zero), lambda: divmod(number, divisor)),
    )


def in_precision(builder: ir.IRBuilder, number: ir.Value, precision: np.dtype) -> Scalar:
    convert = builder.fpext if precision.itemsize == 8 else builder.fptrunc
    return Scalar(builder, convert(number, FLOAT_TYPES[precision]))


def global_pointer(address: Word, pointee: ir.Type) -> ir.Value:
    return address.builder.inttoptr(address.llvm, pointee.as_pointer(_GLOBAL))


def shared_pointer(builder: ir.IRBuilder, element: ir.Type, count: int) -> ir.Value:
    """To a new array in the block's shared memory."""
    module, kind = builder.module, ir.ArrayType(element, count)
    array = ir.GlobalVariable(module, kind, f"shared_{len(module.globals)}", _SHARED)
    array.linkage, array.initializer, array.align = "internal", kind(ir.Undefined), 8
    return builder.addrspacecast(array, element.as_pointer())


class States(NamedTuple):
    """Memory that holds states, which are tuples of numbers. A state's fields are `stride` numbers apart."""

    first: ir.Value  # a pointer to the first number

    @classmethod
    def at(cls, address: Word, like: Vector) -> States:
        """In global memory."""
        return cls(global_pointer(address, like.llvm.type))

    @classmethod
    def shared(cls, like: Vector, numbers: int) -> States:
        return cls(shared_pointer(like.builder, like.llvm.type, numbers))

    @classmethod
    def local(cls, like: Vector, numbers: int) -> States:
        """In the thread's own memory."""
        with like.builder.goto_entry_block():
            array = like.builder.alloca(ir.ArrayType(like.llvm.type, numbers))
        return cls(like.builder.bitcast(array, like.llvm.type.as_pointer()))

    def _pointers(self, start: Word, stride: Any, fields: int) -> list[ir.Value]:
        return [start.builder.gep(self.first, [(start + stride * k).llvm]) for k in range(fields)]

    def read(self, start: Word, stride: Word | int, fields: int) -> State:
        builder = start.builder
        return tuple(Scalar(builder, builder.load(each)) for each in self._pointers(start, stride, fields))

    def write(self, start: Word, stride: Word | int, state: Sequence[Vector]) -> None:
        for number, pointer in zip(state, self._pointers(start, stride, len(state)), strict=True):
            start.builder.store(number.llvm, pointer)
