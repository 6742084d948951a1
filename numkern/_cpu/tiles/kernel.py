"""Declare a kernel's stages, and plan it for one layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._stages import Kind, Stage, resolve
from ..._work import Launcher, Work
from .. import parallel
from ..compiler import inline, routine
from . import driver
from .records import FIRST_ARRAY, JOB
from .schedule import Phase, Schedule, Step
from .tiling import Tiling, ceil_div, choose, tiles

Decorator = Callable[[Callable[..., Any]], Stage]
_PIECES_PER_THREAD = 8  # enough that an odd one out costs little


def _stage(kind: Kind, makes: tuple[str, ...], skip: int = 0, merge: Any = None) -> Decorator:
    return lambda function: replace(
        Stage.of(kind, function, makes, skip), function=inline(function), merge=merge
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


def fold(*makes: str, merge: Callable[..., Any]) -> Decorator:
    """Loops over a `Group`. `merge` takes an earlier block's results, then a later block's."""
    return _stage(Kind.FOLD, makes, skip=1, merge=merge)


class _Job:
    """A schedule written out as the driver's tables."""

    def __init__(self, tiling: Tiling, schedule: Schedule, **sharing: int) -> None:
        self._tables: list[np.ndarray] = []
        blocks = tiling.count(reduced=True)
        fields = {
            "origins": FIRST_ARRAY + len(tiling.work.operands),
            "blocks": blocks,
            "length": tiling.length,
            "phases": self._table(map(self._phase, schedule.phases)),
            "phase_count": len(schedule.phases),
            "state_bytes": schedule.state_bytes,
            "scratch_bytes": schedule.scratch_bytes,
            "stack_bytes": (blocks - 1).bit_length() * max(phase.result_bytes for phase in schedule.phases),
            **sharing,
        }
        for name, reduced in (("bundle", False), ("block", True)):
            grid = tiling.grid(reduced)
            fields[f"{name}_rank"] = len(grid)
            fields[f"{name}_axes"] = self._table(
                (tiles(axis, chunk), chunk, axis.extent, self._jumps(axis.strides, chunk))
                for axis, chunk in grid
            )
        self.address = self._table([[fields.get(name, 0) for name in JOB.names or ()]])

    def _table(self, rows: Iterable[Sequence[int]]) -> int:
        self._tables.append(np.array(list(rows), np.int64))
        return self._tables[-1].ctypes.data

    def _jumps(self, strides: tuple[int, ...], chunk: int) -> int:
        return self._table([[0] * FIRST_ARRAY + [stride * chunk for stride in strides]])

    def _steps(self, steps: Iterable[Step]) -> int:
        return self._table(
            (step.routine, self._table(step.views), step.lines, step.width, step.along) for step in steps
        )

    def _phase(self, phase: Phase) -> tuple[int, ...]:
        merge = self._steps([phase.merge]) if phase.merge else 0
        return (
            phase.kind,
            self._steps(phase.steps),
            len(phase.steps),
            merge,
            phase.result_offset,
            phase.result_bytes,
        )


class Kernel:
    """Stages that run in order. `whole` is a quicker list for slices that fit one tile."""

    def __init__(self, *stages: Stage, whole: tuple[Stage, ...] = ()) -> None:
        self._stages, self._whole = stages, whole or stages

    def plan(self, work: Work) -> Launcher:
        tiling = choose(work)
        bundles, blocks = tiling.count(reduced=False), tiling.count(reduced=True)
        schedule = Schedule(tiling, resolve(self._whole if blocks == 1 else self._stages, work.operands))
        threads = parallel.most_threads(work.size * work.precision.itemsize)
        task, pieces = routine(driver.run_bundles).address, threads * _PIECES_PER_THREAD
        if threads == 1 or blocks <= bundles or bundles >= pieces or bundles % threads == 0:
            return parallel.launcher(task, _Job(tiling, schedule), bundles, threads)
        job = _Job(
            tiling,
            schedule,
            piece_blocks=1 << (ceil_div(blocks, 2 * pieces) - 1).bit_length(),  # a whole branch of the tree
            piece_task=routine(driver.run_pieces).address,
            spread=parallel.spread_address(),
        )
        return parallel.launcher(task, job, bundles, threads, conductor=routine(driver.share_bundles).address)
