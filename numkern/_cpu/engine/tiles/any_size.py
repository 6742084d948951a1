"""Plans for small, contiguous slices that leave their number and length open.

Such a plan runs the routines that `jobs.plan` would, in the same direction and on whole slices, so it gives
the same bits. It is made once for each power of two, with that as the stand-in for the length.
"""

from __future__ import annotations

from collections.abc import Callable

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.native import Table
from numkern._ir.blanks import Blank, OpenLauncher
from numkern._ir.slices import Axis, Work
from numkern._ir.stages import Kind

from . import driver
from .jobs import written_out
from .records import FIRST_ARRAY, AxisRecord
from .schedule import Schedule
from .tiling import SHORT_SLICE_BYTES, choose, runs_along

_SLICES, _LENGTH = range(2)  # the launch's first numbers
_MANY_SLICES = 2**16  # a stand-in that fills any tile


def _pitches(work: Work, length: int, count: int) -> tuple[int, ...]:
    """Each operand's bytes over `count` slices, where `length` stands in for theirs."""
    run, across = work.axes
    return tuple(
        Blank(length, _LENGTH, count * abs(within)) if within and between else count * between
        for within, between in zip(run.strides, across.strides, strict=True)
    )


def _plan(work: Work, horizontal: bool, length: int) -> OpenLauncher | None:
    """For slices up to `length` long. None if those would be cut into column tiles."""
    run, across = work.axes
    slices = _MANY_SLICES if across.extent > 1 else 1
    work_open = work._replace(
        axes=(run._replace(extent=length), Axis(slices, False, _pitches(work, length, 1))),
        # A backward scan starts at the last entry.
        offsets=tuple(Blank(length, _LENGTH, -stride, stride) if stride < 0 else 0 for stride in run.strides),
    )
    tiling = choose(work_open, any(stage.kind is Kind.SCAN for stage in work.stages()))
    if tiling.horizontal != horizontal or tiling.count(reduced=True) > 1:
        return None
    chunk = tiling.slices
    row_tiles = Blank(slices, _SLICES, shift=chunk - 1, divisor=chunk)
    jumps = Table([[0] * FIRST_ARRAY, _pitches(work, length, chunk)])
    job = written_out(
        tiling,
        Schedule(tiling, work.stages(whole=True), shared=False),
        length=Blank(length, _LENGTH),
        row_tile_axes=Table([AxisRecord(row_tiles, chunk, Blank(slices, _SLICES), jumps)]),
        column_tile_axes=0,
    )
    return parallel.launcher(traced_routine(driver.run_row_tiles).address, job, row_tiles, 0)


def plan_any_size(work: Work) -> Callable[[int, int], OpenLauncher | None] | None:
    """For work on arrays in C order, a function from the number and length of the slices to their launcher.

    The launcher's numbers start with those two. There is none where the work deserves a plan of its own.
    """
    run, *others = work.axes
    if not (run.reduced and run.extent > 1 and len(others) == 1 and work.size):
        return None
    if work.offsets != tuple((run.extent - 1) * max(-stride, 0) for stride in run.strides):
        return None
    itemsize, plans = work.precision.itemsize, dict[int, OpenLauncher | None]()
    short, most = SHORT_SLICE_BYTES // itemsize, parallel.SERIAL_BYTES // itemsize

    def launcher_for(slices: int, length: int) -> OpenLauncher | None:
        if slices * length >= most and slices > 1:
            return None
        horizontal, rounded = runs_along(slices, length, itemsize), 1 << (length - 1).bit_length()
        # The stand-in must go in the same direction, which it then also tells.
        stand_in = max(rounded, short) if horizontal else min(rounded, short - 1)
        if stand_in not in plans:
            plans[stand_in] = _plan(work, horizontal, stand_in)
        return plans[stand_in]

    return launcher_for
