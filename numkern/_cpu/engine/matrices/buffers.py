"""Move the cores of neighbouring items between an array and a buffer that has an item in each lane.

Lanes beyond the last item repeat it. They compute what it does, so they may be written back over it too.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.native import read_fields
from numkern._lanes import Mask, Vector
from numkern._lanes.statements import rolled, span, when
from numkern._lanes.values import Word, each, shuffle

from ..formats import read_as, with_precision, write_as

# This many items are moved together. More addresses would not stay in registers.
_ITEMS = 8
_PART_BYTES = 16  # shuffles are cheap inside this much of a register


class CoreRuns(NamedTuple):
    """How one item's core lies in its array, as runs of evenly spaced numbers."""

    lane_stride: Any  # to the next item
    count: Any
    run_stride: Any
    length: Any
    stride: Any


def joined(parts: list[Vector]) -> Vector:
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return Vector(low.builder, shuffle(low.builder, low.llvm, high.llvm, range(2 * low.lanes)))


def transpose_parts(rows: list[Vector]) -> list[Vector]:
    """Transpose the square that each `len(rows)` lanes of `rows` form."""
    side, lanes = len(rows), rows[0].lanes
    for _ in range(side.bit_length() - 1):
        picks = [
            [part + half + k // 2 + lanes * (k % 2) for part in range(0, lanes, side) for k in range(side)]
            for half in (0, side // 2)
        ]
        rows = [rows[k].pick(pick, rows[k + side // 2]) for k in range(side // 2) for pick in picks]
    return rows


def item_addresses(address: Word, lane_stride: Any, first: Any, count: Word, lanes: int) -> tuple[Word, ...]:
    return tuple(address + (count - 1).minimum(first + k) * lane_stride for k in range(lanes))


def gather(addresses: tuple[Word, ...], stored: np.dtype, precision: np.dtype) -> Vector:
    return with_precision(joined([read_as(address, 1, stored, stored) for address in addresses]), precision)


def scatter(addresses: tuple[Word, ...], x: Vector, stored: np.dtype) -> None:
    for lane, address in enumerate(addresses):
        write_as(address, x.pick([lane]), stored)


@functools.cache
def mover(stored: np.dtype, precision: np.dtype, inward: bool, entry_bytes: int) -> int:
    """The routine `(array, buffer, items, runs)`. `inward` is from the array to the buffer."""
    size, lanes, side = stored.itemsize, entry_bytes // precision.itemsize, _PART_BYTES // stored.itemsize
    lane_bytes = precision.itemsize

    def move_square(items: Any, offset: Any, entry: Any) -> None:
        """`side` adjacent numbers of each item."""
        entries = [entry + k * entry_bytes for k in range(side)]
        if inward:
            parts = [read_as(item + offset, side, stored, stored) for item in items]
            rows = transpose_parts([joined(parts[k::side]) for k in range(side)])
            for address, row in zip(entries, rows, strict=True):
                write_as(address, row, precision)
        else:
            rows = transpose_parts([read_as(address, _ITEMS, precision, stored) for address in entries])
            for k, item in enumerate(items):
                write_as(item + offset, rows[k % side].pick(range(k - k % side, k - k % side + side)), stored)

    def move_adjacent(items: Any, offset: Any, entry: Any) -> None:
        if inward:
            write_as(entry, read_as(items[0] + offset, _ITEMS, stored, precision), precision)
        else:
            write_as(items[0] + offset, read_as(entry, _ITEMS, precision, precision), stored)

    def move_scattered(items: Any, offset: Any, entry: Any) -> None:
        addresses = tuple(item + offset for item in items)
        if inward:
            write_as(entry, gather(addresses, stored, precision), precision)
        else:
            scatter(addresses, read_as(entry, _ITEMS, precision, precision), stored)

    def move_run(runs: CoreRuns, items: Any, all_present: Mask, start: Word, entry: Word) -> None:
        squares = runs.stride.equals(size) & (runs.length > side - 1)
        adjacent = runs.lane_stride.equals(size) & all_present
        with when(squares):
            for k in span(0, runs.length, side):
                place = k.minimum(runs.length - side)  # the last square overlaps, so there is no tail
                move_square(items, start + place * size, entry + place * entry_bytes)
        for wanted, move_one in ((adjacent, move_adjacent), (~adjacent, move_scattered)):
            with when(~squares & wanted):
                for k in each(runs.length):
                    move_one(items, start + k * runs.stride, entry + k * entry_bytes)

    def move(array: Word, buffer: Word, count: Word, layout: Word) -> None:
        runs = read_fields(CoreRuns, layout)
        for turn in rolled(count.like(lanes // _ITEMS)):
            first = turn * _ITEMS
            items = item_addresses(array, runs.lane_stride, first, count, _ITEMS)
            for run in each(runs.count):
                entry = buffer + run * runs.length * entry_bytes + first * lane_bytes
                move_run(runs, items, count > first + (_ITEMS - 1), run * runs.run_stride, entry)

    return traced_routine(move, "move", stored, precision, inward, entry_bytes).address
