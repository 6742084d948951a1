"""Walk a job's tiles and call its steps. These routines are compiled once and serve every kernel.

The results of a long slice's column tiles are combined as a balanced tree, like the carries of a binary
counter. That keeps rounding errors logarithmic, and the tree is the same when threads share them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numkern._cpu.runtime.compiler import inline
from numkern._cpu.runtime.memory import CACHE_LINE
from numkern._cpu.runtime.native import (
    WORD,
    allocate,
    array_data,
    copy_bytes,
    invoke,
    reader,
    record,
    release,
    words,
)

from .records import (
    EARLIER,
    FIRST_ARRAY,
    LENGTH,
    ONCE,
    RESUMED,
    SCRATCH,
    SLICES,
    axis_at,
    job_at,
    phase_at,
    step_at,
)

# One phase of one row tile, for threads to share.
_SHARE = record("job", "row_tile", "phase", "state", "results", "prefixes")
_share_at = reader(_SHARE)


class Frame(NamedTuple):
    """A thread's work space."""

    row_tile: int  # the origins of its row tile
    column_tile: int  # and of its column tile
    scratch: int
    stack: int  # results waiting to be combined


@inline
def _frame_bytes(job: Any) -> int:
    size: int = 2 * job.origins * WORD + CACHE_LINE + job.scratch_bytes + job.stack_bytes
    return size


@inline
def _frame_in(job: Any, memory: int) -> Frame:
    scratch = (memory + 2 * job.origins * WORD + CACHE_LINE) & -CACHE_LINE
    return Frame(memory, memory + job.origins * WORD, scratch, scratch + job.scratch_bytes)


@inline
def _move(job: Any, origins: int, axes: int, rank: int, index: int) -> int:
    """Move `origins` to tile number `index` of a grid, and return that tile's size."""
    size = 1
    for k in range(rank):
        axis = axis_at(axes, k)
        position = index % axis.tiles
        index //= axis.tiles
        size *= min(axis.chunk, axis.extent - position * axis.chunk)
        for origin in range(FIRST_ARRAY, job.origins):
            words(origins)[origin] += position * words(axis.jumps)[origin]
    return size


@inline
def _enter_row_tile(job: Any, frame: Frame, arrays: int, row_tile: int) -> int:
    """Returns how many slices the row tile has."""
    words(frame.row_tile)[SCRATCH] = frame.scratch
    for origin in range(FIRST_ARRAY, job.origins):
        words(frame.row_tile)[origin] = array_data(arrays, origin - FIRST_ARRAY)
    return _move(job, frame.row_tile, job.row_tile_axes, job.row_tile_rank, row_tile)


@inline
def _run_steps(steps: int, count: int, origins: int, slices: int, length: int) -> None:
    for k in range(count):
        step = step_at(steps, k)
        lines = slices if step.lines == SLICES else length if step.lines == LENGTH else 1
        width = slices if step.width == SLICES else length if step.width == LENGTH else 1
        invoke(step.routine, (origins, step.views, lines, width))


@inline
def _push(phase: Any, frame: Frame, slices: int, earlier: int, last: bool) -> None:
    """Add the result in scratch to the tree of `earlier` ones. After the last, scratch holds them all."""
    slot = frame.stack
    while earlier & 1 or (last and earlier):
        if earlier & 1:
            words(frame.row_tile)[EARLIER] = slot
            invoke(
                step_at(phase.combine, 0).routine,
                (frame.row_tile, step_at(phase.combine, 0).views, 1, slices),
            )
        earlier >>= 1
        slot += phase.result_bytes
    if not last:
        copy_bytes(slot, frame.scratch + phase.result_offset, phase.result_bytes)


@inline
def _run_column_tiles(job: Any, phase: Any, frame: Frame, slices: int, start: int, stop: int) -> None:
    for column_tile in range(start, stop):
        copy_bytes(frame.column_tile, frame.row_tile, job.origins * WORD)
        length = _move(job, frame.column_tile, job.column_tile_axes, job.column_tile_rank, column_tile)
        _run_steps(phase.steps, phase.step_count, frame.column_tile, slices, length)
        if phase.combine:
            _push(phase, frame, slices, column_tile - start, column_tile == stop - 1)


@inline
def _take(phase: Any, frame: Frame, table: int, piece: int) -> None:
    copy_bytes(frame.scratch + phase.result_offset, table + piece * phase.result_bytes, phase.result_bytes)


@inline
def _put(phase: Any, frame: Frame, table: int, piece: int) -> None:
    copy_bytes(table + piece * phase.result_bytes, frame.scratch + phase.result_offset, phase.result_bytes)


def run_row_tiles(job_address: int, arrays: int, start: int, stop: int) -> int:
    """The task of a thread that has row tiles to itself."""
    job = job_at(job_address, 0)
    memory = allocate(_frame_bytes(job))
    if not memory:
        return 1
    frame = _frame_in(job, memory)
    for row_tile in range(start, stop):
        slices = _enter_row_tile(job, frame, arrays, row_tile)
        for number in range(job.phase_count):
            phase = phase_at(job.phases, number)
            if phase.kind == ONCE:
                _run_steps(phase.steps, phase.step_count, frame.row_tile, slices, job.length)
            else:
                _run_column_tiles(job, phase, frame, slices, 0, job.column_tiles)
    release(memory)
    return 0


def run_pieces(share_address: int, arrays: int, start: int, stop: int) -> int:
    """The task of a thread that shares a row tile."""
    share = _share_at(share_address, 0)
    job = job_at(share.job, 0)
    phase = phase_at(job.phases, share.phase)
    memory = allocate(_frame_bytes(job))
    if not memory:
        return 1
    frame = _frame_in(job, memory)
    slices = _enter_row_tile(job, frame, arrays, share.row_tile)
    copy_bytes(frame.scratch, share.state, job.state_bytes)
    for index in range(start, stop):
        pieces = job.stretch_pieces if phase.kind == RESUMED else 1
        first = index * pieces * job.piece_column_tiles
        if phase.kind == RESUMED:
            _take(phase, frame, share.prefixes, index * pieces)
        _run_column_tiles(
            job, phase, frame, slices, first, min(first + pieces * job.piece_column_tiles, job.column_tiles)
        )
        _put(phase, frame, share.results, index)
    release(memory)
    return 0


_SHARE_BYTES = _SHARE.itemsize


def share_row_tiles(
    crew: int, threads: int, spread: int, job_address: int, arrays: int, row_tiles: int
) -> int:
    """Take the row tiles in turn, and spread each one's column tiles over the threads."""
    job = job_at(job_address, 0)
    table_bytes = (job.pieces + 1) * job.state_bytes
    memory = allocate(_SHARE_BYTES + 2 * table_bytes + _frame_bytes(job))
    if not memory:
        return 1
    share = _share_at(memory, 0)
    share.results, share.prefixes = memory + _SHARE_BYTES, memory + _SHARE_BYTES + table_bytes
    frame = _frame_in(job, share.prefixes + table_bytes)
    share.job, share.state = job_address, frame.scratch
    failures = 0
    for row_tile in range(row_tiles):
        slices = _enter_row_tile(job, frame, arrays, row_tile)
        for number in range(job.phase_count):
            phase = phase_at(job.phases, number)
            if phase.kind == ONCE:
                _run_steps(phase.steps, phase.step_count, frame.row_tile, slices, job.length)
                continue
            share.row_tile, share.phase = row_tile, number
            tasks = job.pieces // job.stretch_pieces + 1 if phase.kind == RESUMED else job.pieces
            failures += invoke(spread, (crew, threads, job.piece_task, memory, arrays, tasks))
            _put(phase, frame, share.prefixes, 0)
            for piece in range(job.pieces if phase.combine else 0):
                for last in (False, True):  # into the tree, and then the total so far
                    _take(phase, frame, share.results, piece)
                    _push(phase, frame, slices, piece, last)
                _put(phase, frame, share.prefixes, piece + 1)
    release(memory)
    return failures
