"""What a formula is written in: one value type, `select` in place of `if`, and arithmetic.

A formula is plain Python that runs once, while a kernel compiles, and leaves LLVM instructions behind. On
the CPU its values are vectors, and on a GPU they are one thread's numbers: vectors of one lane.
"""

from .arithmetic import (
    any_lane,
    floor,
    fma,
    full_like,
    if_any,
    largest_like,
    maximum,
    minimum,
    product,
    select,
    sqrt,
    two_sum,
)
from .elementary import (
    LOG2_E,
    exp,
    exp_excess,
    exp_nonpositive,
    exp_scaled,
    exp_times,
    expm1,
    exponent,
    log,
    log1p,
    log1p_moderate,
    log_scaled,
    power_of_two,
)
from .values import Mask, Vector

__all__ = [
    "LOG2_E",
    "Mask",
    "Vector",
    "any_lane",
    "exp",
    "exp_excess",
    "exp_nonpositive",
    "exp_scaled",
    "exp_times",
    "expm1",
    "exponent",
    "floor",
    "fma",
    "full_like",
    "if_any",
    "largest_like",
    "log",
    "log1p",
    "log1p_moderate",
    "log_scaled",
    "maximum",
    "minimum",
    "power_of_two",
    "product",
    "select",
    "sqrt",
    "two_sum",
]
