"""Lane-wise arithmetic beyond the operators, and reductions across the lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir

from .target import REGISTER_BYTES, VECTOR_BYTES, lanes
from .values import Mask, Value, Vector, branch, shuffle

T = TypeVar("T")
V = TypeVar("V", bound=Value)


def full_like(x: Vector, number: float) -> Vector:
    return x.like(number)


def largest_like(x: Vector) -> Vector:
    """The largest finite number of `x`'s precision."""
    return x.like(np.finfo(x.dtype).max)


def select(condition: Mask, if_true: V | float, if_false: V | float) -> V:
    model: Any = if_true if isinstance(if_true, Vector) or not isinstance(if_false, Value) else if_false
    chosen = condition.builder.select(condition.llvm, model.like(if_true).llvm, model.like(if_false).llvm)
    return type(model)(condition.builder, chosen)


def maximum(x: Vector, bound: Vector | float) -> Vector:
    """The larger of the two, in one instruction. NaN in `x` stays; NaN in `bound` is ignored."""
    return select(x < bound, bound, x)


def minimum(x: Vector, bound: Vector | float) -> Vector:
    """The smaller of the two, with NaN as in `maximum`."""
    return select(x > bound, bound, x)


def floor(x: Vector) -> Vector:
    return x.call("floor")


def sqrt(x: Vector) -> Vector:
    return x.call("sqrt")


def fma(x: Vector, y: Vector | float, z: Vector | float) -> Vector:
    """`x * y + z`, rounded once where the processor can. No formula may depend on that."""
    return x.call("fma", y, z) if x.fuses else x * y + z


def product(x: Vector, y: Vector) -> Vector:
    """`x * y`, where 0 cancels an infinity but not NaN."""
    plain = x * y
    return if_any(
        plain != plain, lambda: select((plain != plain) & (x == x) & (y == y), 0, plain), lambda: plain
    )


def two_sum(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """The rounded sum and, exactly, what the rounding lost."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def any_lane(condition: Mask) -> Mask:
    """A plain truth value, for an `if`."""
    builder, flags = condition.builder, condition.llvm
    if not isinstance(flags.type, ir.VectorType):
        return condition
    # Joining the registers first takes half the instructions of packing their flags, in a whole vector.
    registers = VECTOR_BYTES // REGISTER_BYTES if flags.type.count >= VECTOR_BYTES // 8 else 1
    for _ in range(registers.bit_length() - 1):
        half = flags.type.count // 2
        flags = builder.or_(*(shuffle(builder, flags, flags, range(k, k + half)) for k in (0, half)))
    bits = ir.IntType(flags.type.count)
    return Mask(builder, builder.icmp_unsigned("!=", builder.bitcast(flags, bits), bits(0)))


def if_any(condition: Mask, general: Callable[[], T], quick: Callable[[], T]) -> T:
    """`general()`, which is right in every lane, or `quick()` if the condition holds in none.

    One-lane values always take the general way: a GPU's threads would otherwise wait for each other's.
    """
    if not isinstance(condition.llvm.type, ir.VectorType):
        return general()
    return branch(any_lane(condition), general, quick, likely=False)


def _reduced(x: Vector, combine: Callable[[Vector, Vector], Vector], width: int) -> Vector:
    while x.lanes > width:
        half = x.lanes // 2
        x = combine(x.pick(range(half)), x.pick(range(half, 2 * half)))
    return x


def reduce_registers(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combine a vector's registers, as a balanced tree, into a vector of one."""
    return _reduced(x, combine, REGISTER_BYTES // x.dtype.itemsize)


def reduce_lanes(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combine all lanes as a balanced tree, and give the result in every lane of a whole vector."""
    return _reduced(x, combine, 1).pick([0] * lanes(x.dtype))
