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
from numkern._lanes.values import Word, each

from ..formats import read_as, with_precision, write_as
from ..transposing import ITEMS, PART_BYTES, joined, move_transposed


class CoreRuns(NamedTuple):
    """How one item's core lies in its array, as runs of evenly spaced numbers."""

    lane_stride: Any  # to the next item
    count: Any
    run_stride: Any
    length: Any
    stride: Any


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
    size, lanes, side = stored.itemsize, entry_bytes // precision.itemsize, PART_BYTES // stored.itemsize
    lane_bytes = precision.itemsize

    def move_square(items: Any, offset: Any, entry: Any) -> None:
        """`side` adjacent numbers of each item."""
        entries = [entry + k * entry_bytes for k in range(side)]
        move_transposed([item + offset for item in items], entries, stored, precision, inward)

    def move_adjacent(items: Any, offset: Any, entry: Any) -> None:
        if inward:
            write_as(entry, read_as(items[0] + offset, ITEMS, stored, precision), precision)
        else:
            write_as(items[0] + offset, read_as(entry, ITEMS, precision, precision), stored)

    def move_scattered(items: Any, offset: Any, entry: Any) -> None:
        addresses = tuple(item + offset for item in items)
        if inward:
            write_as(entry, gather(addresses, stored, precision), precision)
        else:
            scatter(addresses, read_as(entry, ITEMS, precision, precision), stored)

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
        for turn in rolled(count.like(lanes // ITEMS)):
            first = turn * ITEMS
            items = item_addresses(array, runs.lane_stride, first, count, ITEMS)
            for run in each(runs.count):
                entry = buffer + run * runs.length * entry_bytes + first * lane_bytes
                move_run(runs, items, count > first + (ITEMS - 1), run * runs.run_stride, entry)

    return traced_routine(move, "move", stored, precision, inward, entry_bytes).address
