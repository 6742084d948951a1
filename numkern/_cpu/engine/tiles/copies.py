"""Routines that copy a tile between an array and a buffer, converting its dtype on the way."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.memory import prefetch_line
from numkern._lanes.statements import span, when
from numkern._lanes.target import lanes
from numkern._lanes.values import Word, each

from ..formats import read_as, write_as
from ..transposing import ITEMS, PART_BYTES, move_transposed
from .records import read_view


class Pattern(enum.Enum):
    """How the array's side is laid out. The buffer's lines are always contiguous."""

    LINES = enum.auto()  # contiguous along the lines
    TRANSPOSED = enum.auto()  # contiguous from line to line
    SCATTERED = enum.auto()  # any strides
    SPREAD = enum.auto()  # one number to a line, which fills a vector


def _overlapping(extent: Word, size: int) -> Iterator[Word]:
    """The starts of stretches of `size`. The last overlaps the one before it, so there is no tail."""
    for start in span(0, extent, size):
        yield start.minimum(extent - size)


@functools.cache
def copy_routine(
    pattern: Pattern, stored: np.dtype, precision: np.dtype, inward: bool, mirrored: bool
) -> int:
    """The routine takes two views, source first.

    `inward` is from the array to the buffer. A `mirrored` array is contiguous backwards.
    """
    source_dtype, target_dtype = (stored, precision) if inward else (precision, stored)
    order = slice(None, None, -1 if mirrored else 1)

    def addresses(ends: Any, line: Any, lane: Any) -> list[Any]:
        return [address + line * view.line_stride + lane * view.lane_stride for address, view in ends]

    def array_first(source: Any, target: Any) -> tuple[Any, Any]:
        """The array's and the buffer's. Given those two, it gives the source's and the target's again."""
        return (source, target) if inward else (target, source)

    def lowest(address: Word, count: int) -> Word:
        """Of `count` numbers of the array, which start in memory at the last if it is mirrored."""
        return address - (count - 1) * stored.itemsize if mirrored else address

    def move_one(ends: Any, line: Any, lane: Any) -> None:
        source, target = addresses(ends, line, lane)
        number = read_as(source, 1, source_dtype, precision)
        write_as(
            target, number.pick([0] * lanes(precision)) if pattern is Pattern.SPREAD else number, target_dtype
        )

    def move_vectors(ends: Any, lines: Word, width: Word) -> None:
        count, (_, array) = lanes(precision), array_first(*ends)[0]
        for line in each(lines):
            for lane in _overlapping(width, count):
                in_array, in_buffer = array_first(*addresses(ends, line, lane))
                prefetch_line(in_array + array.ahead, level=2)
                source, target = array_first(lowest(in_array, count), in_buffer)
                numbers = read_as(source, count, source_dtype, precision)
                write_as(target, numbers.pick(range(count)[order]), target_dtype)

    def move_patches(ends: Any, lines: Word, width: Word, side: int) -> None:
        (_, array), (_, buffer) = array_first(*ends)
        for line in _overlapping(lines, side):
            for lane in _overlapping(width, ITEMS):
                in_array, in_buffer = array_first(*addresses(ends, line, lane))
                items = [lowest(in_array, side) + k * array.lane_stride for k in range(ITEMS)]
                rows = [in_buffer + k * buffer.line_stride for k in range(side)]
                move_transposed(items, rows[order], stored, precision, inward)
            with when(~array.ahead.equals(0)):
                for lane in each(width):
                    prefetch_line(array_first(*addresses(ends, line, lane))[0] + array.ahead, level=2)

    # The least lines and lanes that each quick way needs, in order of preference.
    ways: dict[tuple[int, int], Callable[..., None]] = {}
    if pattern is Pattern.LINES:
        ways[1, lanes(precision)] = move_vectors
    elif pattern is Pattern.TRANSPOSED:
        sides = (side for side in (4, 2) if side * precision.itemsize <= PART_BYTES)
        ways = {(side, ITEMS): functools.partial(move_patches, side=side) for side in sides}

    def copy(origins: Word, views: Word, lines: Word, width: Word) -> None:
        ends = read_view(origins, views, 0), read_view(origins, views, 1)
        for (height, breadth), move in ways.items():
            with when((lines > height - 1) & (width > breadth - 1)):
                move(ends, lines, width)
                lines.builder.ret(lines.like(0).llvm)
        for line in each(lines):
            for lane in each(width):
                move_one(ends, line, lane)

    return traced_routine(copy, "copy", pattern, stored, precision, inward, mirrored).address
