"""Walk a job's tiles and call its steps. These routines are compiled once and serve every kernel.

The results of a long slice's column tiles are combined as a balanced tree, like the carries of a binary
counter. That keeps rounding errors logarithmic, and the tree is the same when threads share them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numkern._cpu.runtime.memory import CACHE_LINE
from numkern._cpu.runtime.native import (
    WORD,
    Words,
    array_data,
    copy_bytes,
    invoke,
    read_fields,
    release,
    work_space,
    write_fields,
)
from numkern._lanes import Mask, select
from numkern._lanes.statements import Variable, repeat_while, rolled, steps, when
from numkern._lanes.values import Word, branch

from .records import (
    EARLIER,
    FIRST_ARRAY,
    LENGTH,
    ONCE,
    RESUMED,
    SCRATCH,
    SLICES,
    AxisRecord,
    PhaseRecord,
    StepRecord,
    TileJob,
)


class _SharedPhase(NamedTuple):
    """One phase of one row tile, for threads to share."""

    job: Any
    row_tile: Any
    phase: Any
    state: Any
    results: Any
    prefixes: Any


class ThreadSpace(NamedTuple):
    """A thread's work space."""

    row_tile: Word  # the origins of its row tile
    column_tile: Word  # and of its column tile
    scratch: Word
    stack: Word  # results waiting to be combined


def _frame_bytes(job: TileJob) -> Word:
    return 2 * job.origins * WORD + CACHE_LINE + job.scratch_bytes + job.stack_bytes


def _frame_in(job: TileJob, memory: Word) -> ThreadSpace:
    scratch = (memory + 2 * job.origins * WORD + CACHE_LINE) & -CACHE_LINE
    return ThreadSpace(memory, memory + job.origins * WORD, scratch, scratch + job.scratch_bytes)


def _move(job: TileJob, origins: Word, axes: Word, rank: Word, index: Word) -> Word:
    """Move `origins` to tile number `index` of a grid, and return that tile's size."""
    size, rest = Variable(index.like(1)), Variable(index)
    for k in rolled(rank):
        axis = read_fields(AxisRecord, axes, k)
        rest.value, position = divmod(rest.value, axis.tiles)
        size.value *= axis.chunk.minimum(axis.extent - position * axis.chunk)
        for array in rolled(job.origins - FIRST_ARRAY):
            Words(origins)[FIRST_ARRAY + array] += position * Words(axis.jumps)[FIRST_ARRAY + array]
    return size.value


def _enter_row_tile(job: TileJob, frame: ThreadSpace, arrays: Word, row_tile: Word) -> Word:
    """Returns how many slices the row tile has."""
    Words(frame.row_tile)[SCRATCH] = frame.scratch
    for array in rolled(job.origins - FIRST_ARRAY):
        Words(frame.row_tile)[FIRST_ARRAY + array] = array_data(arrays, array)
    return _move(job, frame.row_tile, job.row_tile_axes, job.row_tile_rank, row_tile)


def _run_steps(phase: PhaseRecord, origins: Word, slices: Word, length: Word) -> None:
    def count(unit: Word) -> Word:
        return select(unit.equals(SLICES), slices, select(unit.equals(LENGTH), length, 1))

    for k in rolled(phase.step_count):
        step = read_fields(StepRecord, phase.steps, k)
        invoke(step.routine, (origins, step.views, count(step.lines), count(step.width)))


def _push(phase: PhaseRecord, frame: ThreadSpace, slices: Word, earlier: Word, last: Mask) -> None:
    """Add the result in scratch to the tree of `earlier` ones. After the last, scratch holds them all."""
    slot, bits, combine = Variable(frame.stack), Variable(earlier), read_fields(StepRecord, phase.combine)
    for _ in repeat_while(last.builder, lambda: ((bits.value & 1) > 0) | (last & (bits.value > 0))):
        with when((bits.value & 1) > 0):
            Words(frame.row_tile)[EARLIER] = slot.value
            invoke(combine.routine, (frame.row_tile, combine.views, 1, slices))
        bits.value >>= 1
        slot.value += phase.result_bytes
    with when(~last):
        copy_bytes(slot.value, frame.scratch + phase.result_offset, phase.result_bytes)


def _run_column_tiles(
    job: TileJob, phase: PhaseRecord, frame: ThreadSpace, slices: Word, start: Word, stop: Word
) -> None:
    for column_tile in steps(start, stop):
        copy_bytes(frame.column_tile, frame.row_tile, job.origins * WORD)
        length = _move(job, frame.column_tile, job.column_tile_axes, job.column_tile_rank, column_tile)
        _run_steps(phase, frame.column_tile, slices, length)
        with when(~phase.combine.equals(0)):
            _push(phase, frame, slices, column_tile - start, column_tile.equals(stop - 1))


def _take(phase: PhaseRecord, frame: ThreadSpace, table: Word, piece: Word | int) -> None:
    copy_bytes(frame.scratch + phase.result_offset, table + piece * phase.result_bytes, phase.result_bytes)


def _put(phase: PhaseRecord, frame: ThreadSpace, table: Word, piece: Word | int) -> None:
    copy_bytes(table + piece * phase.result_bytes, frame.scratch + phase.result_offset, phase.result_bytes)


def run_row_tiles(job_address: Word, arrays: Word, start: Word, stop: Word) -> None:
    """The task of a thread that has row tiles to itself."""
    job = read_fields(TileJob, job_address)
    memory = work_space(_frame_bytes(job))
    frame = _frame_in(job, memory)

    def run_phase(phase: PhaseRecord, slices: Word) -> None:
        branch(
            phase.kind.equals(ONCE),
            lambda: _run_steps(phase, frame.row_tile, slices, job.length),
            lambda: _run_column_tiles(job, phase, frame, slices, start.like(0), job.column_tiles),
        )

    for row_tile in steps(start, stop):
        slices = _enter_row_tile(job, frame, arrays, row_tile)
        for number in rolled(job.phase_count):
            run_phase(read_fields(PhaseRecord, job.phases, number), slices)
    release(memory)


def run_pieces(share_address: Word, arrays: Word, start: Word, stop: Word) -> None:
    """The task of a thread that shares a row tile."""
    share = read_fields(_SharedPhase, share_address)
    job = read_fields(TileJob, share.job)
    phase = read_fields(PhaseRecord, job.phases, share.phase)
    memory = work_space(_frame_bytes(job))
    frame = _frame_in(job, memory)
    slices = _enter_row_tile(job, frame, arrays, share.row_tile)
    copy_bytes(frame.scratch, share.state, job.state_bytes)
    pieces: Word = select(phase.kind.equals(RESUMED), job.stretch_pieces, 1)
    column_tiles = pieces * job.piece_column_tiles
    for index in steps(start, stop):
        with when(phase.kind.equals(RESUMED)):
            _take(phase, frame, share.prefixes, index * pieces)
        first = index * column_tiles
        _run_column_tiles(job, phase, frame, slices, first, (first + column_tiles).minimum(job.column_tiles))
        _put(phase, frame, share.results, index)
    release(memory)


def share_row_tiles(
    team: Word, threads: Word, spread: Word, job_address: Word, arrays: Word, row_tiles: Word
) -> Word:
    """Take the row tiles in turn, and spread each one's column tiles over the threads."""
    job = read_fields(TileJob, job_address)
    share_bytes, table_bytes = len(_SharedPhase._fields) * WORD, (job.pieces + 1) * job.state_bytes
    memory = work_space(share_bytes + 2 * table_bytes + _frame_bytes(job))
    results, prefixes = memory + share_bytes, memory + share_bytes + table_bytes
    frame, failures = _frame_in(job, prefixes + table_bytes), Variable(memory.like(0))

    def share_phase(row_tile: Word, slices: Word, number: Word, phase: PhaseRecord) -> None:
        write_fields(memory, _SharedPhase(job_address, row_tile, number, frame.scratch, results, prefixes))
        tasks = select(phase.kind.equals(RESUMED), divmod(job.pieces, job.stretch_pieces)[0] + 1, job.pieces)
        failures.value += invoke(spread, (team, threads, job.piece_task, memory, arrays, tasks))
        _put(phase, frame, prefixes, 0)
        for piece in rolled(select(phase.combine.equals(0), 0, job.pieces)):
            for last in rolled(piece.like(2)):  # into the tree, and then the total so far
                _take(phase, frame, results, piece)
                _push(phase, frame, slices, piece, last > 0)
            _put(phase, frame, prefixes, piece + 1)

    for row_tile in rolled(row_tiles):
        slices = _enter_row_tile(job, frame, arrays, row_tile)
        for number in rolled(job.phase_count):
            phase = read_fields(PhaseRecord, job.phases, number)
            with when(phase.kind.equals(ONCE)):
                _run_steps(phase, frame.row_tile, slices, job.length)
            with when(~phase.kind.equals(ONCE)):
                share_phase(row_tile, slices, number, phase)
    release(memory)
    return failures.value
