"""The values that vector code computes with. Each operation on one emits an LLVM instruction.

These are generic IR, which LLVM maps to AVX-512, AVX2 or NEON. No instruction carries a
fast-math flag, so a caller's `fastmath=True` cannot change a result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir

from .._runtime.numba_internals import alloca_once, declared_function, for_range
from .target import HAS_FMA, lanes

INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
FLOAT_TYPES = {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}

V = TypeVar("V", bound="Value")


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(declared_function(builder.module, signature, name), arguments)


def llvm_suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(picks)), list(picks)))


def splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, single, single, [0] * count)


@functools.cache  # a constant keeps its text, and printing one lane by lane is slow
def _constant(llvm_type: ir.Type, number: float, sign: float) -> ir.Constant:
    """`sign` keeps the two zeros apart in the cache."""
    if isinstance(llvm_type, ir.VectorType):
        return llvm_type([llvm_type.element(number)] * llvm_type.count)
    return llvm_type(number)


class Value:
    """An LLVM value, with the builder that is writing its function."""

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value) -> None:
        self.builder = builder
        self.llvm = llvm

    def like(self: V, other: Any) -> V:
        """`other`, which may be a plain number, as a value of this type."""
        if isinstance(other, type(self)):
            return other
        return type(self)(self.builder, _constant(self.llvm.type, other, math.copysign(1, other)))

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; use select()")


def _outranks(other: Any, value: Value) -> bool:
    """Whether an operator is `other`'s to carry out, as in `2 * vector`."""
    return isinstance(other, Vector) and not isinstance(value, Vector)


def _binary(instruction: str, reflected: bool = False) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> Any:
        if _outranks(other, self):
            return NotImplemented
        operands = self.llvm, self.like(other).llvm
        emit = getattr(self.builder, instruction)
        return type(self)(self.builder, emit(*(operands[::-1] if reflected else operands)))

    return method


def _comparison(instruction: str, relation: str) -> Callable[[Value, Any], Mask]:
    def method(self: Value, other: Any) -> Any:
        if _outranks(other, self):
            return NotImplemented
        emit = getattr(self.builder, instruction)
        return Mask(self.builder, emit(relation, self.llvm, self.like(other).llvm))

    return method


class Mask(Value):
    """A truth value in each lane, or a single one from comparing words."""

    __and__ = _binary("and_")
    __or__ = _binary("or_")

    def __invert__(self) -> Mask:
        return Mask(self.builder, self.builder.xor(self.llvm, self.like(True).llvm))


class _Integer(Value):
    __add__ = __radd__ = _binary("add")
    __sub__ = _binary("sub")
    __rsub__ = _binary("sub", reflected=True)
    __mul__ = __rmul__ = _binary("mul")
    __and__ = _binary("and_")
    __or__ = _binary("or_")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr")
    __lt__ = _comparison("icmp_signed", "<")
    __gt__ = _comparison("icmp_signed", ">")

    def equals(self, other: Any) -> Mask:
        return _comparison("icmp_signed", "==")(self, other)


class Word(_Integer):
    """One 64-bit integer: a count, a stride or an address. Inside a kernel it is an `int`."""

    def minimum(self, bound: Any) -> Word:
        return Word(self.builder, self.builder.select((self < bound).llvm, self.llvm, self.like(bound).llvm))

    def __divmod__(self, divisor: Any) -> tuple[Word, Word]:
        """For numbers that are not negative."""
        quotient = Word(self.builder, self.builder.udiv(self.llvm, self.like(divisor).llvm))
        return quotient, self - quotient * divisor


def _with_element(llvm_type: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, llvm_type.count) if isinstance(llvm_type, ir.VectorType) else element


class Bits(_Integer):
    """The bit patterns of a vector's lanes."""

    def as_floats(self) -> Vector:
        own = self.llvm.type
        dtype = FLOAT32 if getattr(own, "element", own).width == 32 else FLOAT64
        floats = self.builder.bitcast(self.llvm, _with_element(own, FLOAT_TYPES[dtype]))
        return (Vector if isinstance(own, ir.VectorType) else Scalar)(self.builder, floats)


class Number(Value):
    """One float64 that a launch passes. Beside a vector it takes the vector's precision."""


class Vector(Value):
    """A float32 or float64 in each lane."""

    fuses = HAS_FMA  # whether a multiply-add is one instruction

    __add__ = __radd__ = _binary("fadd")
    __sub__ = _binary("fsub")
    __rsub__ = _binary("fsub", reflected=True)
    __mul__ = __rmul__ = _binary("fmul")
    __truediv__ = _binary("fdiv")
    __rtruediv__ = _binary("fdiv", reflected=True)
    __lt__ = _comparison("fcmp_ordered", "<")
    __le__ = _comparison("fcmp_ordered", "<=")
    __gt__ = _comparison("fcmp_ordered", ">")
    __ge__ = _comparison("fcmp_ordered", ">=")
    __eq__ = _comparison("fcmp_ordered", "==")  # type: ignore[assignment]
    __ne__ = _comparison("fcmp_unordered", "!=")  # type: ignore[assignment]

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32 if isinstance(self.llvm.type.element, ir.FloatType) else FLOAT64

    @property
    def lanes(self) -> int:
        return int(self.llvm.type.count)

    def like(self, other: Any) -> Vector:
        if not isinstance(other, Word | Number):
            return super().like(other if isinstance(other, Vector) else float(other))
        convert = self.builder.sitofp if isinstance(other, Word) else self.builder.fptrunc
        return Vector(
            self.builder, splat(self.builder, convert(other.llvm, self.llvm.type.element), self.lanes)
        )

    def bits(self) -> Bits:
        integers = _with_element(self.llvm.type, ir.IntType(8 * self.dtype.itemsize))
        return Bits(self.builder, self.builder.bitcast(self.llvm, integers))

    def call(self, intrinsic: str, *others: Any) -> Vector:
        """Apply a lane-wise LLVM intrinsic to this vector and `others`."""
        name = f"llvm.{intrinsic}.{llvm_suffix(self.llvm.type)}"
        operands = [self.llvm, *(self.like(other).llvm for other in others)]
        return Vector(self.builder, call_llvm(self.builder, name, self.llvm.type, *operands))

    def pick(self, picks: Sequence[int], other: Any = 0) -> Vector:
        """The lanes numbered `picks`, counting on into `other`."""
        return Vector(self.builder, shuffle(self.builder, self.llvm, self.like(other).llvm, picks))

    def reversed(self) -> Vector:
        return self.pick(range(self.lanes)[::-1])

    def __neg__(self) -> Vector:
        return -0.0 - self  # LLVM makes this `fneg`, which NVVM's older dialect lacks

    def __abs__(self) -> Vector:
        return self.call("fabs")


class Scalar(Vector):
    """A GPU thread's number: a vector of one lane."""

    fuses = True

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32 if isinstance(self.llvm.type, ir.FloatType) else FLOAT64

    @property
    def lanes(self) -> int:
        return 1

    def like(self, other: Any) -> Any:
        if isinstance(other, Word):
            return Scalar(self.builder, self.builder.sitofp(other.llvm, self.llvm.type))
        return super().like(other)

    def call(self, intrinsic: str, *others: Any) -> Vector:
        """Apply the function of this name in CUDA's libdevice."""
        name = f"__nv_{intrinsic}{'f' if self.dtype == FLOAT32 else ''}"
        operands = [self.llvm, *(self.like(other).llvm for other in others)]
        return Scalar(self.builder, call_llvm(self.builder, name, self.llvm.type, *operands))


def zeros(builder: ir.IRBuilder, dtype: np.dtype, count: int | None = None) -> Vector:
    return Vector(builder, ir.VectorType(FLOAT_TYPES[dtype], count or lanes(dtype))(None))


def branch(
    condition: Mask, if_true: Callable[[], Any], if_false: Callable[[], Any], likely: bool | None = None
) -> Any:
    """Run one of two pieces of code, each giving a value or a tuple of values, or None."""
    builder, arms = condition.builder, []
    with builder.if_else(condition.llvm, likely) as blocks:
        for block, code in zip(blocks, (if_true, if_false), strict=True):
            with block:
                arms.append((code(), builder.block))

    def join(*results: Any) -> Any:
        if results[0] is None:
            return None
        if isinstance(results[0], tuple):
            return tuple(join(*pair) for pair in zip(*results, strict=True))
        phi = builder.phi(results[0].llvm.type)
        for result, (_, block) in zip(results, arms, strict=True):
            phi.add_incoming(result.llvm, block)
        return type(results[0])(builder, phi)

    return join(*(result for result, _ in arms))


class LoopWatcher(ir.IRBuilder):
    """A builder that adds instructions of its own to the loops that it writes."""

    def watch_loop(self, turns: Word | None) -> AbstractContextManager[None]:
        """Called before a loop, with its number of turns if that is known. The result encloses its body."""
        raise NotImplementedError


def loop_body(builder: ir.IRBuilder, turns: Word | None) -> AbstractContextManager[None]:
    return builder.watch_loop(turns) if isinstance(builder, LoopWatcher) else nullcontext()


def each(count: Word) -> Generator[Word, None, ir.Branch]:
    """For a `for` statement whose body, traced once, runs for each index under `count`.

    The generator's result is the jump back to the loop's start, on which LLVM takes hints.
    """
    body = loop_body(count.builder, count)
    with for_range(count.builder, count.llvm) as loop:
        with body:
            yield Word(count.builder, loop.index)
        last_block = count.builder.block
    return last_block.terminator


def counted(
    count: Word, initial: tuple[Value, ...], step: Callable[..., tuple[Value, ...]]
) -> tuple[Any, ...]:
    """A loop that replaces its values by `step(index, *values)` for each index under `count`."""
    builder = count.builder
    cells = [alloca_once(builder, value.llvm.type) for value in initial]
    for cell, value in zip(cells, initial, strict=True):
        builder.store(value.llvm, cell)

    def current() -> tuple[Value, ...]:
        return tuple(
            type(like)(builder, builder.load(cell)) for like, cell in zip(initial, cells, strict=True)
        )

    for index in each(count):
        for cell, value in zip(cells, step(index, *current()), strict=True):
            builder.store(value.llvm, cell)
    return current()
