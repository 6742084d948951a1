"""Sizes that a plan leaves open, so that it serves arrays of many shapes. Only the CPU plans with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# A plan with blanks takes the numbers that fill them, and then the tuple of arrays.
OpenLauncher = Callable[..., None]


class Blank(int):
    """An integer that each launch fills in, as `(numbers[index] * scale + shift) // divisor`.

    While planning, `stand_in` counts as that number. A blank stays open only where it is handed on as it is.
    Arithmetic gives a plain integer, which can size a buffer if no number exceeds its stand-in.
    """

    rule: tuple[int, int, int, int]

    def __new__(cls, stand_in: int, index: int, scale: int = 1, shift: int = 0, divisor: int = 1) -> Any:
        blank = super().__new__(cls, (stand_in * scale + shift) // divisor)
        blank.rule = index, scale, shift, divisor
        return blank
