"""Sizes that a plan leaves open, so that it serves arrays of many shapes. Only the CPU plans with them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .slices import Launcher, ceil_div

# A plan with placeholders takes the numbers that fill them, and then the tuple of arrays.
OpenLauncher = Callable[..., None]
# From a `Work`'s extents, its strides axis by axis followed by its offsets, and its constants, to its
# launcher. There is none for work that deserves a plan of its own.
AnySize = Callable[[Sequence[int], Sequence[int], Iterable[float]], Launcher | None]


class Substitution(NamedTuple):
    """How a launch finds a placeholder: `(numbers[number] * scale + shift) // divisor * factor`."""

    number: Any
    scale: Any = 1
    shift: Any = 0
    divisor: Any = 1
    factor: Any = 1


class Placeholder(int):
    """An integer that each launch fills in, by the `Substitution` made of `arguments`.

    While planning, it has the value that it would get if the launch's number were `stand_in`. Arithmetic on
    it gives a plain integer, which is right for sizing a buffer, since no launch's number exceeds `stand_in`.
    """

    stand_in: int
    substitution: Substitution

    def __new__(cls, stand_in: int, *arguments: int) -> Placeholder:
        substitution = Substitution(*arguments)
        placeholder = super().__new__(
            cls,
            (stand_in * substitution.scale + substitution.shift)
            // substitution.divisor
            * substitution.factor,
        )
        placeholder.stand_in, placeholder.substitution = stand_in, substitution
        return placeholder


def times(size: int, factor: int) -> int:
    """A product that is a placeholder if one of the two is."""
    if isinstance(factor, Placeholder):
        size, factor = factor, size
    if isinstance(size, Placeholder):
        return Placeholder(size.stand_in, *size.substitution[:-1], size.substitution.factor * factor)
    return size * factor


def filled_in(shape: Iterable[int], numbers: Sequence[int]) -> tuple[int, ...]:
    """For a shape whose placeholders each stand for just one of the launch's `numbers`."""
    return tuple([numbers[n.substitution.number] if isinstance(n, Placeholder) else n for n in shape])


def count_pieces(extent: int, chunk: int, others: Iterable[int] = ()) -> int:
    """The chunks of one axis times the extents of the others. One extent may be a multiple of a number."""
    chunks, extents = ceil_div(extent, chunk), list(others)
    if isinstance(extent, Placeholder):
        return Placeholder(extent.stand_in, *extent.substitution[:2], chunk - 1, chunk, math.prod(extents))
    count = chunks * math.prod(extents)
    for placeholder in (each for each in extents if isinstance(each, Placeholder)):
        return Placeholder(
            placeholder.stand_in, placeholder.substitution.number, count // placeholder.stand_in
        )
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
