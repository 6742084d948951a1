"""Numbers and functions that keep a formula in the precision of its operands."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
from llvmlite import ir

from ..runtime.toolkit import device, intrinsic, types


def single(number: float) -> float:
    return cast(float, np.float32(number))


# A plain `1` or `0.5` would turn float32 arithmetic into float64. These leave either precision alone.
ZERO = single(0)
ONE = single(1)
HALF = single(0.5)
INF = single(np.inf)
NAN = single(np.nan)


@intrinsic
def like(typing_context: Any, model: Any, number: Any) -> Any:
    """`number`, a constant or an integer, in the precision of `model`."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return arguments[1]

    return model(model, model), lower


LOG2_E = single(1 / math.log(2))  # only ever picks a whole power, so its rounding is harmless
# log(2) as a head whose small multiples are exact in float32, and the remainder.
_LOG2_HEAD, _LOG2_TAIL = single(0.693359375), -2.1219444005469058e-4
_ROOT_2 = math.sqrt(2)
_REACH = single(2800)  # beyond this, no factor or power brings an exp back into range


@device
def whole_below(x: float) -> float:
    """`math.floor`, which on the device gives a float."""
    return math.floor(x)


@device
def exponent(x: float) -> float:
    """`floor(log2(|x|))` of a finite `x` other than 0."""
    power: float = like(x, math.frexp(x)[1]) - ONE
    return power


@device
def exp_scaled(x: float, factor: float, power: float) -> float:
    """`factor * exp(x) * 2**power` for a whole `power`, with no overflow or underflow on the way."""
    x = -_REACH if x < -_REACH else _REACH if x > _REACH else x
    n = whole_below(x * LOG2_E) + ONE
    reduced = (x - n * _LOG2_HEAD) - n * like(x, _LOG2_TAIL)
    return math.ldexp(factor * math.exp(reduced), types.int32(n + power))


@device
def log_scaled(x: float, power: float) -> float:
    """`log(x * 2**power)` for a whole `power`."""
    shift = exponent(x * like(x, _ROOT_2))
    n = shift + power
    tail: float = like(x, _LOG2_TAIL)
    return n * _LOG2_HEAD + (math.log(math.ldexp(x, types.int32(-shift))) + n * tail)


@device
def two_sum(x: float, y: float) -> tuple[float, float]:
    """The rounded sum and, exactly, what the rounding lost."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


@intrinsic
def exp_excess(typing_context: Any, x: Any) -> Any:
    """`exp(x) - 1 - x` for `|x| <= 1`, by as much of its series as the precision needs."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        (number,), last = arguments, 11 if x == types.float32 else 19
        series = number.type(1 / math.factorial(last))
        for power in range(last - 1, 1, -1):
            series = builder.fma(series, number, number.type(1 / math.factorial(power)))
        return builder.fmul(builder.fmul(number, number), series)

    return x(x), lower
