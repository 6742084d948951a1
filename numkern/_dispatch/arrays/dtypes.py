"""Which dtypes are taken, what they promote to, and the precision that they are computed in."""

from __future__ import annotations

import functools

import numpy as np

from ..plans.task import Layout

FLOAT32, FLOAT64, INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)
FLOAT32_INTEGERS = 2**24  # kernels hold integers as floats, and float32 holds no more than these exactly


class ComplexInputError(TypeError):
    """Complex numbers where real ones are needed.

    `linearize` tells this apart, because for it complex input is a missing derivative.
    """


def is_floating(dtype: np.dtype) -> bool:
    return dtype.char in "efd" or dtype.name == "bfloat16"


def check_numeric(name: str, dtype: np.dtype) -> None:
    if dtype.char in "gG":
        raise TypeError(f"{name} has dtype {dtype}: long double is not supported; convert it to 64 bits")
    if not (dtype.kind in "biuc" or is_floating(dtype)):
        raise TypeError(f"{name} must hold numbers of a supported dtype, not {dtype}")


def check_real(name: str, dtype: np.dtype) -> None:
    check_numeric(name, dtype)
    if dtype.kind == "c":
        raise ComplexInputError(f"{name} must be real, not {dtype}")


def check_integers(name: str, layout: Layout) -> None:
    is_empty_list = 0 in layout.shape and layout.dtype == FLOAT64  # NumPy reads `[]` as floats
    if layout.dtype.kind not in "iu" and not is_empty_list:
        raise TypeError(f"{name} must hold integers, not {layout.dtype}")


@functools.cache
def floating(dtype: np.dtype) -> np.dtype:
    """The dtype of a result or gradient for input of `dtype`."""
    return FLOAT64 if dtype.kind in "biu" else np.dtype(dtype.type)


def epsilon(dtype: np.dtype) -> float:
    return 2.0**-7 if dtype.name == "bfloat16" else float(np.finfo(dtype).eps)


def promote(layouts: list[Layout]) -> np.dtype:
    strong = [layout.dtype for layout in layouts if not layout.weak] or [FLOAT64]
    try:
        dtype = floating(np.result_type(*strong))
    except TypeError:  # bfloat16 has no rule beside float16 or the wider integers
        dtype = floating(np.result_type(*(FLOAT32 if each.name == "bfloat16" else each for each in strong)))
    if any(layout.dtype.kind == "c" for layout in layouts):
        return np.result_type(precision_for(dtype), np.complex64)
    return dtype


def precision_for(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype.itemsize < 4 else dtype
