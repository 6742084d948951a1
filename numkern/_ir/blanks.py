"""Sizes that a plan leaves open, so that it serves arrays of many shapes. Only the CPU plans with them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .slices import Launcher, ceil_div

# A plan with blanks takes the numbers that fill them, and then the tuple of arrays.
OpenLauncher = Callable[..., None]
# From a `Work`'s extents, its strides axis by axis followed by its offsets, and its constants, to its
# launcher. There is none for work that deserves a plan of its own.
AnySize = Callable[[Sequence[int], Sequence[int], Iterable[float]], Launcher | None]


class Rule(NamedTuple):
    """How a launch finds a blank: `(numbers[number] * scale + shift) // divisor * factor`."""

    number: Any
    scale: Any = 1
    shift: Any = 0
    divisor: Any = 1
    factor: Any = 1


class Blank(int):
    """An integer that each launch fills in, by the `Rule` of these arguments.

    While planning, `stand_in` counts as the launch's number. A blank stays open only where it is handed on as
    it is. Arithmetic gives a plain integer, which can size a buffer if no number exceeds its stand-in.
    """

    stand_in: int
    rule: Rule

    def __new__(cls, stand_in: int, *arguments: int) -> Blank:
        rule = Rule(*arguments)
        blank = super().__new__(cls, (stand_in * rule.scale + rule.shift) // rule.divisor * rule.factor)
        blank.stand_in, blank.rule = stand_in, rule
        return blank


def times(size: int, factor: int) -> int:
    """A product that is a blank if `size` is."""
    if isinstance(size, Blank):
        return Blank(size.stand_in, *size.rule[:-1], size.rule.factor * factor)
    return size * factor


def count_pieces(extent: int, chunk: int, others: Iterable[int] = ()) -> int:
    """The chunks of one axis times the extents of the others. One extent may be a multiple of a number."""
    chunks, extents = ceil_div(extent, chunk), list(others)
    if isinstance(extent, Blank):
        return Blank(extent.stand_in, *extent.rule[:2], chunk - 1, chunk, math.prod(extents))
    count = chunks * math.prod(extents)
    for blank in (each for each in extents if isinstance(each, Blank)):
        return Blank(blank.stand_in, blank.rule.number, count // blank.stand_in)
    return count


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def picker(places: Iterable[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Like `itemgetter`, but it gives a tuple also for one item or none."""
    match list(places):
        case []:
            return operator.itemgetter(slice(0))
        case [place]:
            return operator.itemgetter(slice(place, place + 1))
        case several:
            return operator.itemgetter(*several)
