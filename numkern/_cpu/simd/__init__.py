"""Explicit vectors for Numba, which has no vector exp or log of its own."""

from .arithmetic import at_least, at_most, floor, fma, full_like, largest_like, magnitude, select, two_sum
from .elementary import (
    LOG2_E,
    exp,
    exp_nonpositive,
    exp_scaled,
    expm1,
    exponent,
    log,
    log1p,
    log_scaled,
    power_of_two,
)
from .values import Mask, Vector

__all__ = [
    "LOG2_E",
    "Mask",
    "Vector",
    "at_least",
    "at_most",
    "exp",
    "exp_nonpositive",
    "exp_scaled",
    "expm1",
    "exponent",
    "floor",
    "fma",
    "full_like",
    "largest_like",
    "log",
    "log1p",
    "log_scaled",
    "magnitude",
    "power_of_two",
    "select",
    "two_sum",
]
