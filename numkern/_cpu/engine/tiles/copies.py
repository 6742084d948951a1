"""Routines that copy a tile between an array and a buffer, converting its dtype on the way."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np

from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.memory import prefetch_line
from numkern._lanes import Vector
from numkern._lanes.statements import span, when
from numkern._lanes.target import lanes
from numkern._lanes.values import Word, each

from ..formats import read_as, write_as
from .records import read_view


class Pattern(enum.Enum):
    """How the array's side is laid out. The buffer's lines are always contiguous."""

    LINES = enum.auto()  # contiguous along the lines
    TRANSPOSED = enum.auto()  # contiguous from line to line
    SCATTERED = enum.auto()  # any strides
    SPREAD = enum.auto()  # one number to a line, which fills a vector


def _transpose(a: Vector, b: Vector, c: Vector, d: Vector) -> list[Vector]:
    """Four by four, with shuffles that stay inside 128 bits wherever they can."""
    wide = a.dtype.itemsize == 8
    pairs = ([0, 4, 2, 6], [1, 5, 3, 7]) if wide else ([0, 4, 1, 5], [2, 6, 3, 7])
    halves = [0, 1, 4, 5], [2, 3, 6, 7]
    rows = [a.pick(pair, b).pick(half, c.pick(pair, d)) for pair in pairs for half in halves]
    return [rows[k] for k in (0, 2, 1, 3)] if wide else rows


@functools.cache
def copy_routine(
    pattern: Pattern, stored: np.dtype, precision: np.dtype, inward: bool, mirrored: bool
) -> int:
    """The routine takes two views, source first.

    `inward` is from the array to the buffer. A `mirrored` array is contiguous backwards.
    """
    source_dtype, target_dtype = (stored, precision) if inward else (precision, stored)
    height, breadth = {Pattern.LINES: (1, lanes(precision)), Pattern.TRANSPOSED: (4, 4)}.get(pattern, (1, 1))

    def addresses(ends: Any, line: Any, lane: Any) -> list[Any]:
        return [address + line * view.line_stride + lane * view.lane_stride for address, view in ends]

    def move_one(ends: Any, line: Any, lane: Any) -> None:
        source, target = addresses(ends, line, lane)
        number = read_as(source, 1, source_dtype, precision)
        write_as(
            target, number.pick([0] * lanes(precision)) if pattern is Pattern.SPREAD else number, target_dtype
        )

    def move_patch(ends: Any, line: Any, lane: Any) -> None:
        source, target = addresses(ends, line, lane)
        start, array = (source, ends[0][1]) if inward else (target, ends[1][1])
        for k in range(height):
            prefetch_line(start + array.ahead + k * array.lane_stride, level=2)
        if mirrored:  # a patch then starts in memory at its last number
            back = (breadth - 1) * stored.itemsize
            source, target = (source - back, target) if inward else (source, target - back)
        order = slice(None, None, -1 if mirrored else 1)
        if pattern is not Pattern.TRANSPOSED:
            numbers = read_as(source, breadth, source_dtype, precision)
            write_as(target, numbers.pick(range(breadth)[order]), target_dtype)
            return
        (_, reading), (_, writing) = ends
        read_stride = reading.lane_stride if inward else reading.line_stride
        write_stride = writing.line_stride if inward else writing.lane_stride
        rows = [read_as(source + k * read_stride, 4, source_dtype, precision) for k in range(4)]
        for k, row in enumerate(_transpose(*rows)[order] if inward else _transpose(*rows[order])):
            write_as(target + k * write_stride, row, target_dtype)

    def copy(origins: Word, views: Word, lines: Word, width: Word) -> None:
        ends = read_view(origins, views, 0), read_view(origins, views, 1)
        if breadth > 1:
            with when((lines > height - 1) & (width > breadth - 1)):
                # The last patch overlaps the one before it, so there is no tail.
                for line in span(0, lines, height):
                    for lane in span(0, width, breadth):
                        move_patch(ends, line.minimum(lines - height), lane.minimum(width - breadth))
                lines.builder.ret(lines.like(0).llvm)
        for line in each(lines):
            for lane in each(width):
                move_one(ends, line, lane)

    return traced_routine(copy, "copy", pattern, stored, precision, inward, mirrored).address
