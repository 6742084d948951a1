"""Plans for small work on slices that lie end to end. They leave the slices' number and length open.

Such a plan is made once for each power of two, with that as the stand-in for the length. All the work that
can have one does, so its bits do not depend on how a call came by its plan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.native import Table
from numkern._ir.blanks import Blank, OpenLauncher, count_pieces, power_of_two_from
from numkern._ir.slices import Axis, Launcher, Work
from numkern._ir.stages import Kind

from . import driver
from .records import FIRST_ARRAY, AxisRecord
from .schedule import Schedule
from .tiling import SHORT_SLICE_BYTES, choose, runs_along
from .writing import written_out

_SLICES, _LENGTH = range(2)  # the launch's first numbers
_MANY_SLICES = 2**16  # a stand-in that fills any tile
_PLANS_KEPT = 1024


def _is_end_to_end(work: Work) -> bool:
    """Whether each operand's slices follow each other without a gap, unless it is broadcast."""
    run, across, *others = work.axes
    if others or not run.reduced or run.extent < 2 or across.extent < 1:
        return False
    return all(
        offset == (run.extent - 1) * max(-within, 0)
        and (not within or between in (0, run.extent * abs(within)))
        for offset, within, between in zip(work.offsets, run.strides, across.strides, strict=True)
    )


def _pitches(work: Work, length: int, count: int) -> tuple[int, ...]:
    """Each operand's bytes over `count` slices, where `length` stands in for theirs."""
    run, across = work.axes
    return tuple(
        Blank(length, _LENGTH, count * abs(within)) if within and between else count * between
        for within, between in zip(run.strides, across.strides, strict=True)
    )


def _opened(work: Work, length: int) -> Work:
    run, across = work.axes
    slices = _MANY_SLICES if across.extent > 1 else 1
    axes = run._replace(extent=length), Axis(slices, False, _pitches(work, length, 1))
    # A backward scan starts at the last entry.
    offsets = tuple(Blank(length, _LENGTH, -stride, stride) if stride < 0 else 0 for stride in run.strides)
    return work._replace(axes=axes, offsets=offsets)


@functools.lru_cache(_PLANS_KEPT)
def _plan(work: Work, horizontal: bool) -> OpenLauncher | None:
    """For opened work. None if its slices would be cut into column tiles."""
    tiling = choose(work, any(stage.kind is Kind.SCAN for stage in work.stages()))
    if tiling.horizontal != horizontal or tiling.count(reduced=True) > 1:
        return None
    length, slices = work.axes[0].extent, Blank(work.axes[1].extent, _SLICES)
    row_tiles = count_pieces(slices, tiling.slices)
    jumps = Table([[0] * FIRST_ARRAY, _pitches(work, length, tiling.slices)])
    job = written_out(
        tiling,
        Schedule(tiling, work.stages(whole=True), shared=False),
        length=Blank(length, _LENGTH),
        row_tile_axes=Table([AxisRecord(row_tiles, tiling.slices, slices, jumps)]),
        column_tile_axes=0,
    )
    return parallel.launcher(traced_routine(driver.run_row_tiles).address, job, row_tiles, 0)


def launchers(work: Work) -> Callable[[int, int], OpenLauncher | None] | None:
    """A function from the number and the length of such slices as the work's to their launcher.

    The launcher's numbers start with those two. There is none for work that deserves a plan of its own.
    """
    if not _is_end_to_end(work):
        return None
    itemsize, plans = work.precision.itemsize, dict[int, OpenLauncher | None]()
    short, most = SHORT_SLICE_BYTES // itemsize, parallel.SERIAL_BYTES // itemsize

    def launcher_for(slices: int, length: int) -> OpenLauncher | None:
        if slices * length >= most and slices > 1:
            return None
        horizontal, rounded = runs_along(slices, length, itemsize), power_of_two_from(length)
        # The stand-in must go in the same direction, which it then also tells.
        stand_in = max(rounded, short) if horizontal else min(rounded, short - 1)
        if stand_in not in plans:
            plans[stand_in] = _plan(_opened(work, stand_in), horizontal)
        return plans[stand_in]

    return launcher_for


def plan(work: Work) -> Launcher | None:
    sizes = work.axes[1].extent, work.axes[0].extent
    launch = launcher_for(*sizes) if (launcher_for := launchers(work)) else None
    return None if launch is None else functools.partial(launch, *sizes)
