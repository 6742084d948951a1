"""Declare a kernel's stages, and plan it for one layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import inline, routine
from numkern._cpu.runtime.native import Table
from numkern._ir.slices import Axis, Launcher, Work, ceil_div
from numkern._ir.stages import Kind, Stage, resolve

from . import driver
from .records import FIRST_ARRAY, JOB
from .schedule import Phase, Schedule, Step
from .tiling import Tiling, choose, tiles

Decorator = Callable[[Callable[..., Any]], Stage]
_PIECES_PER_THREAD = 8  # enough that an odd one out costs little


def _stage(kind: Kind, makes: tuple[str, ...], skip: int = 0, **details: Any) -> Decorator:
    return lambda function: replace(
        Stage.of(kind, function, makes, skip), function=inline(function), **details
    )


def entrywise(*makes: str) -> Decorator:
    """A formula for each entry."""
    return _stage(Kind.ENTRYWISE, makes)


def summed(*makes: str) -> Decorator:
    """A formula for each entry, added up over the slice."""
    return _stage(Kind.SUMMED, makes)


def slicewise(*makes: str) -> Decorator:
    """A formula for each slice."""
    return _stage(Kind.SLICEWISE, makes)


def fold(*makes: str, merge: Callable[..., Any] | None = None) -> Decorator:
    """Loops over a `Group`.

    `merge` takes an earlier block's results, then a later one's; by default they add.
    """
    return _stage(Kind.FOLD, makes, skip=1, merge=merge)


def scan(carry: dict[str, float], writes: tuple[str, ...], merge: Callable[..., Any]) -> Decorator:
    """A fold that takes its own results so far, starting from `carry`, and stores entries as it goes.

    Its last parameters are the entries that it `writes`, each None when that is not wanted.
    """
    return _stage(Kind.SCAN, tuple(carry), skip=1, merge=merge, empty=tuple(carry.values()), writes=writes)


def _steps(steps: Iterable[Step]) -> Table:
    return Table((step.routine, Table(step.views), step.lines, step.width) for step in steps)


def _phase(phase: Phase) -> tuple[int | Table, ...]:
    merge = _steps([phase.merge]) if phase.merge else 0
    return phase.kind, _steps(phase.steps), len(phase.steps), merge, phase.result_offset, phase.result_bytes


def _axis(axis: Axis, chunk: int) -> tuple[int | Table, ...]:
    jumps = Table([[0] * FIRST_ARRAY + [stride * chunk for stride in axis.strides]])
    return tiles(axis, chunk), chunk, axis.extent, jumps


def _job(tiling: Tiling, schedule: Schedule, **sharing: int) -> Table:
    """A schedule written out as the driver's tables."""
    blocks = tiling.count(reduced=True)
    fields: dict[str, int | Table] = {
        "origins": FIRST_ARRAY + len(tiling.work.operands),
        "blocks": blocks,
        "length": tiling.length,
        "phases": Table(map(_phase, schedule.phases)),
        "phase_count": len(schedule.phases),
        "state_bytes": schedule.state_bytes,
        "scratch_bytes": schedule.scratch_bytes,
        "stack_bytes": blocks.bit_length() * max(phase.result_bytes for phase in schedule.phases),
        **sharing,
    }
    for name, reduced in (("bundle", False), ("block", True)):
        grid = tiling.grid(reduced)
        fields[f"{name}_rank"], fields[f"{name}_axes"] = len(grid), Table(_axis(*each) for each in grid)
    return Table([[fields.get(name, 0) for name in JOB.names or ()]])


class Kernel:
    """Stages that run in order. `whole` is a quicker list for slices that fit one tile."""

    def __init__(self, *stages: Stage, whole: tuple[Stage, ...] = ()) -> None:
        self._stages, self._whole = stages, whole or stages

    @property
    def functions(self) -> tuple[Any, ...]:
        """The stages' functions, for a caller that runs them itself on whole slices."""
        return tuple(stage.function for stage in self._whole)

    def plan(self, work: Work) -> Launcher:
        scanning = any(stage.kind is Kind.SCAN for stage in self._stages)
        tiling = choose(work, scanning)
        bundles, blocks = tiling.count(reduced=False), tiling.count(reduced=True)
        nbytes = work.size * work.precision.itemsize
        if scanning:  # sharing costs a second pass and changes the rounding, so threads have no say
            workers = parallel.CORES
            shared = blocks > bundles and 3 * bundles <= 2 * workers and nbytes >= 4 * parallel.SERIAL_BYTES
        else:
            workers = parallel.most_threads(nbytes)
            shared = blocks > bundles and bundles < workers * _PIECES_PER_THREAD and bundles % workers != 0
        schedule = Schedule(tiling, resolve(self._whole if blocks == 1 else self._stages, work), shared)
        if not shared:
            return parallel.launcher(
                routine(driver.run_bundles).address, _job(tiling, schedule), bundles, nbytes
            )
        # A power of two, so that a piece is a whole branch of the tree.
        piece_blocks = 1 << (ceil_div(blocks, 2 * workers * _PIECES_PER_THREAD) - 1).bit_length()
        pieces = ceil_div(blocks, piece_blocks)
        stretch = ceil_div(pieces, workers)
        sharing = {
            "piece_blocks": piece_blocks,
            "stretch_pieces": stretch,
            "piece_task": routine(driver.run_pieces).address,
        }
        job = _job(
            tiling, schedule, pieces=(pieces - 1) // stretch * stretch if scanning else pieces, **sharing
        )
        return parallel.multi_phase(driver.share_bundles, job, bundles, nbytes)
