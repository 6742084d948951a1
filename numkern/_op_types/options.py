"""Checks on an op's options. Each takes the option's name and value, and gives a plain, hashable value."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._dispatch.arrays.axes import AxisLike, as_axis, as_choice, as_flag
from .._dispatch.plans.task import Shape

__all__ = ["Check", "Choice", "NumberOption", "as_axes", "as_flag", "as_integer", "as_integer_or_none"]

Check = Callable[[str, Any], Any]


def as_axes(name: str, given: Any) -> AxisLike:
    return as_axis(given)


def as_integer(name: str, given: Any, wanted: str = "one integer") -> int:
    if type(given) is int:
        return given
    if not isinstance(given, bool | np.bool_) and not np.ndim(given):
        try:
            return operator.index(given)
        except TypeError:
            pass
    raise TypeError(f"{name} must be {wanted}, not {given!r}")


def as_integer_or_none(name: str, given: Any) -> int | None:
    return None if given is None else as_integer(name, given, "an integer or None")


def as_shape(name: str, shape: Any) -> Shape:
    try:
        extents = tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)
    except TypeError:
        raise TypeError(f"{name} must be a tuple of integers, not {shape!r}") from None
    if min(extents, default=0) < 0:
        raise ValueError(f"{name} must not have a negative extent, but is {extents}")
    return extents


def as_generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be what numpy.random.default_rng takes: {error}") from None


@dataclass(frozen=True)
class Choice:
    allowed: tuple[str, ...]

    def __call__(self, name: str, given: Any) -> str:
        return as_choice(name, given, self.allowed)


@dataclass(frozen=True)
class NumberOption:
    """A numeric option that a kernel takes as a constant. Inside `@njit` it may vary at run time."""

    option: str
    constant: str
    # From the option and the precision's smallest normal number; NaN for a bad option. Numba compiles it.
    derive: Callable[[float, float], float]
    requirement: str

    def __call__(self, name: str, given: Any) -> float:
        number = given[()] if isinstance(given, np.ndarray) else given
        if type(number) is not float and not isinstance(number, numbers.Real):
            raise ValueError(f"{name} must be {self.requirement}, not {given!r}")
        return float(number)

    def constant_for(self, number: float, precision: np.dtype) -> tuple[str, float]:
        if math.isnan(derived := self.derive(number, float(np.finfo(precision).tiny))):
            raise ValueError(f"{self.option} must be {self.requirement}, not {number}")
        return self.constant, derived
