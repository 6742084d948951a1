"""Write a schedule out as the driver's tables."""

from __future__ import annotations

from collections.abc import Iterable

from numkern._cpu.runtime.native import Table
from numkern._ir.placeholders import times
from numkern._ir.slices import Axis

from .records import FIRST_ARRAY, AxisRecord, PhaseRecord, StepRecord, TileJob
from .schedule import Phase, Schedule, Step
from .tiling import Tiling, tiles


def _steps(steps: Iterable[Step]) -> Table:
    return Table(StepRecord(step.routine, Table(step.views), step.lines, step.width) for step in steps)


def _phase(phase: Phase) -> PhaseRecord:
    combine = _steps([phase.combine]) if phase.combine else 0
    return PhaseRecord(
        phase.kind, _steps(phase.steps), len(phase.steps), combine, phase.result_offset, phase.result_bytes
    )


def _axis(axis: Axis, chunk: int) -> AxisRecord:
    jumps = Table([[0] * FIRST_ARRAY + [times(stride, chunk) for stride in axis.strides]])
    return AxisRecord(tiles(axis, chunk), chunk, axis.extent, jumps)


def written_out(tiling: Tiling, schedule: Schedule, **settled: int | Table) -> Table:
    """The caller may have `settled` some of the job's fields."""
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
    return Table([TileJob(**fields | settled)])
