"""The tables in which the planner hands a job to the driver."""

from __future__ import annotations

from typing import Any, NamedTuple

from numkern._cpu.runtime.memory import read_word
from numkern._cpu.runtime.native import WORD
from numkern._lanes import select

# An origin is an address that moves with the tile. The arrays' origins come after these two.
SCRATCH, EARLIER, FIRST_ARRAY = range(3)

# What a step's lines and width count.
ONE, SLICES, LENGTH = range(3)

# How a phase goes over a row tile: its steps once, on each column tile, or on each with results combined.
# Where threads share a scan, each piece is resumed from the combined results of those before it.
ONCE, EACH_COLUMN_TILE, COMBINED, RESUMED = range(4)


class TileJob(NamedTuple):
    """Like the other records, it holds integers and tables in the planner, and words in a routine."""

    origins: Any
    row_tile_axes: Any
    row_tile_rank: Any
    column_tile_axes: Any
    column_tile_rank: Any
    column_tiles: Any
    length: Any  # of the first column tile
    phases: Any
    phase_count: Any
    state_bytes: Any  # scratch starts with the values that each slice has one of
    scratch_bytes: Any
    stack_bytes: Any
    piece_column_tiles: Any = 0  # threads that share a row tile take this many column tiles at a time
    pieces: Any = 0  # how many of those; a scan needs no summary of its last stretch
    stretch_pieces: Any = 0  # a scan is resumed at every so many pieces
    piece_task: Any = 0


class AxisRecord(NamedTuple):
    tiles: Any
    chunk: Any
    extent: Any
    jumps: Any  # each origin's bytes from tile to tile


class PhaseRecord(NamedTuple):
    kind: Any
    steps: Any
    step_count: Any
    combine: Any  # a step, or 0
    result_offset: Any
    result_bytes: Any


class StepRecord(NamedTuple):
    routine: Any
    views: Any
    lines: Any
    width: Any


class OperandRecord(NamedTuple):
    """Where a step finds an operand."""

    origin: Any
    offset: Any
    line_stride: Any
    lane_stride: Any  # 0 if each line is one vector of equal lanes
    ahead: Any = 0  # how far ahead to prefetch
    # Unless it is `SCRATCH`, `ahead` counts from this origin, so a stage on a buffer can fetch from an array.
    fetched_origin: Any = SCRATCH


def read_view(origins: Any, views: Any, index: int) -> tuple[Any, OperandRecord]:
    """A step's operand number `index` and its address in this tile, in traced code."""
    fields = len(OperandRecord._fields)
    view = OperandRecord(*(read_word(views + (index * fields + field) * WORD) for field in range(fields)))
    address = read_word(origins + view.origin * WORD) + view.offset
    fetched = read_word(origins + view.fetched_origin * WORD)
    away = select(view.fetched_origin.equals(SCRATCH), 0, fetched - address)
    return address, view._replace(ahead=view.ahead + away)
