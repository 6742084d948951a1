"""The tables in which the planner hands a job to the driver."""

from __future__ import annotations

from typing import Any, NamedTuple

from numkern._cpu.runtime.memory import read_word
from numkern._cpu.runtime.native import WORD, reader, record

# An origin is an address that moves with the tile. The arrays' origins come after these two.
SCRATCH, EARLIER, FIRST_ARRAY = range(3)

# What a step's lines and width count.
ONE, SLICES, LENGTH = range(3)

# How a phase goes over a row tile: its steps once, on each column tile, or on each with results combined.
# Where threads share a scan, each piece is resumed from the combined results of those before it.
ONCE, EACH_COLUMN_TILE, COMBINED, RESUMED = range(4)

JOB = record(
    "origins",
    "row_tile_axes",
    "row_tile_rank",
    "column_tile_axes",
    "column_tile_rank",
    "column_tiles",
    "length",  # of the first column tile
    "phases",
    "phase_count",
    "state_bytes",  # scratch starts with the values that each slice has one of
    "scratch_bytes",
    "stack_bytes",
    "piece_column_tiles",  # threads that share a row tile take this many column tiles at a time
    "pieces",  # how many of those; a scan needs no summary of its last stretch
    "stretch_pieces",  # a scan is resumed at every so many pieces
    "piece_task",
)
AXIS = record("tiles", "chunk", "extent", "jumps")  # jumps: each origin's bytes from tile to tile
PHASE = record("kind", "steps", "step_count", "combine", "result_offset", "result_bytes")
STEP = record("routine", "views", "lines", "width")

job_at, axis_at, phase_at, step_at = map(reader, (JOB, AXIS, PHASE, STEP))


class View(NamedTuple):
    """Where a step finds an operand: integers in the planner, and words in a routine."""

    origin: Any
    offset: Any
    line_stride: Any
    lane_stride: Any  # 0 if each line is one vector of equal lanes
    ahead: Any = 0  # how far ahead to prefetch


def read_view(origins: Any, views: Any, index: int) -> tuple[Any, View]:
    """A step's operand number `index` and its address in this tile, in traced code."""
    fields = len(View._fields)
    view = View(*(read_word(views + (index * fields + field) * WORD) for field in range(fields)))
    return read_word(origins + view.origin * WORD) + view.offset, view
