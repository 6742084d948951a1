"""Move adjacent numbers of several items into the lanes, an item to a lane, and back, or sum across them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from numkern._lanes import Vector
from numkern._lanes.values import FLOAT32, Word, shuffle

from .formats import read_as, write_as

ITEMS = 8  # that are moved together. More addresses would not stay in registers.
PART_BYTES = 16  # shuffles are cheap inside this much of a register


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


def move_transposed(
    items: Sequence[Word], rows: Sequence[Word], stored: np.dtype, precision: np.dtype, inward: bool
) -> None:
    """Number `k` at each item's address goes `inward` to that item's lane of `rows[k]`, or comes from it."""
    side = len(rows)
    # Numbers are shuffled in the narrower of the two dtypes, if that is one that the lanes hold.
    held = FLOAT32 if stored == FLOAT32 else precision
    if inward:
        parts = [read_as(item, side, stored, held) for item in items]
        squares = transpose_parts([joined(parts[k::side]) for k in range(side)])
        for address, row in zip(rows, squares, strict=True):
            write_as(address, row, precision)
    else:
        squares = transpose_parts([read_as(address, len(items), precision, held) for address in rows])
        for k, item in enumerate(items):
            first = k - k % side
            write_as(item, squares[k % side].pick(range(first, first + side)), stored)


def _pair_sums(x: Vector, y: Vector, count: int) -> Vector:
    """Each holds `count` unfinished sums in turn. The result holds those of both, in half as many parts."""
    starts = range(0, x.lanes, 2 * count)
    picks = [side + start + k for start in starts for side in (0, x.lanes) for k in range(count)]
    return x.pick(picks, y) + x.pick([k + count for k in picks], y)


def lane_sums(parts: list[Vector]) -> Vector:
    """The sum of each one's lanes. Together they take far fewer shuffles than one by one."""
    count = 1
    while len(parts) > 1:
        parts = [_pair_sums(x, y, count) for x, y in zip(parts[::2], parts[1::2], strict=True)]
        count *= 2
    (sums,) = parts
    while sums.lanes > count:
        sums = sums.pick(range(sums.lanes // 2)) + sums.pick(range(sums.lanes // 2, sums.lanes))
    return sums
