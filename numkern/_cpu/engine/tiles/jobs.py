"""Plan a kernel for one layout, and write the plan out for the driver."""

from __future__ import annotations

from collections.abc import Iterable

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.native import Table
from numkern._ir.slices import Axis, Launcher, Work, ceil_div
from numkern._ir.stages import Kind

from . import driver
from .records import FIRST_ARRAY, AxisRecord, Job, PhaseRecord, StepRecord
from .schedule import Phase, Schedule, Step
from .tiling import Tiling, choose, tiles

_PIECES_PER_THREAD = 8  # enough that an odd one out costs little


def _steps(steps: Iterable[Step]) -> Table:
    return Table(StepRecord(step.routine, Table(step.views), step.lines, step.width) for step in steps)


def _phase(phase: Phase) -> PhaseRecord:
    combine = _steps([phase.combine]) if phase.combine else 0
    return PhaseRecord(
        phase.kind, _steps(phase.steps), len(phase.steps), combine, phase.result_offset, phase.result_bytes
    )


def _axis(axis: Axis, chunk: int) -> AxisRecord:
    jumps = Table([[0] * FIRST_ARRAY + [stride * chunk for stride in axis.strides]])
    return AxisRecord(tiles(axis, chunk), chunk, axis.extent, jumps)


def written_out(tiling: Tiling, schedule: Schedule, **settled: int | Table) -> Table:
    """A schedule as the driver's tables. The caller may have `settled` some of the job's fields."""
    column_tiles = tiling.count(reduced=True)
    fields: dict[str, int | Table] = {
        "origins": FIRST_ARRAY + len(tiling.work.operands),
        "column_tiles": column_tiles,
        "length": tiling.length,
        "phases": Table(map(_phase, schedule.phases)),
        "phase_count": len(schedule.phases),
        "state_bytes": schedule.state_bytes,
        "scratch_bytes": schedule.scratch_bytes,
        "stack_bytes": column_tiles.bit_length() * max(phase.result_bytes for phase in schedule.phases),
    }
    for name, reduced in (("row_tile", False), ("column_tile", True)):
        grid = tiling.grid(reduced)
        fields[f"{name}_rank"], fields[f"{name}_axes"] = len(grid), Table(_axis(*each) for each in grid)
    return Table([Job(**fields | settled)])


def plan(work: Work) -> Launcher:
    scanning = any(stage.kind is Kind.SCAN for stage in work.stages())
    tiling = choose(work, scanning)
    row_tiles, column_tiles = tiling.count(reduced=False), tiling.count(reduced=True)
    nbytes = work.size * work.precision.itemsize
    if scanning:  # sharing costs a second pass and changes the rounding, so threads have no say
        workers = parallel.CORES
        shared = (
            column_tiles > row_tiles and 3 * row_tiles <= 2 * workers and nbytes >= 4 * parallel.SERIAL_BYTES
        )
    else:
        workers = parallel.most_threads(nbytes)
        shared = (
            column_tiles > row_tiles and row_tiles < workers * _PIECES_PER_THREAD and row_tiles % workers != 0
        )
    schedule = Schedule(tiling, work.stages(whole=column_tiles == 1), shared)
    if not shared:
        return parallel.launcher(
            traced_routine(driver.run_row_tiles).address, written_out(tiling, schedule), row_tiles, nbytes
        )
    # A power of two, so that a piece is a whole branch of the tree.
    piece_column_tiles = 1 << (ceil_div(column_tiles, 2 * workers * _PIECES_PER_THREAD) - 1).bit_length()
    pieces = ceil_div(column_tiles, piece_column_tiles)
    stretch = ceil_div(pieces, workers)
    sharing = {
        "piece_column_tiles": piece_column_tiles,
        "stretch_pieces": stretch,
        "piece_task": traced_routine(driver.run_pieces).address,
    }
    job = written_out(
        tiling, schedule, pieces=(pieces - 1) // stretch * stretch if scanning else pieces, **sharing
    )
    return parallel.multi_phase(driver.share_row_tiles, job, row_tiles, nbytes)
