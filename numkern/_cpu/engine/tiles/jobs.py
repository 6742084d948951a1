"""Plan a kernel for one layout."""

from __future__ import annotations

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import traced_task
from numkern._ir.slices import Launcher, Work, ceil_div
from numkern._ir.stages import Kind

from . import any_size, driver
from .schedule import Schedule
from .tiling import choose
from .writing import written_out

_PIECES_PER_THREAD = 8  # enough that an odd one out costs little


def plan(work: Work) -> Launcher:
    if small := any_size.plan(work):
        return small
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
    schedule = Schedule(tiling, work.stages(tiling.way), shared)
    if not shared:
        return parallel.launcher(
            traced_task(driver.run_row_tiles), written_out(tiling, schedule), row_tiles, nbytes
        )
    # A power of two, so that a piece is a whole branch of the tree.
    piece_column_tiles = 1 << (ceil_div(column_tiles, 2 * workers * _PIECES_PER_THREAD) - 1).bit_length()
    pieces = ceil_div(column_tiles, piece_column_tiles)
    stretch = ceil_div(pieces, workers)
    sharing = {
        "piece_column_tiles": piece_column_tiles,
        "stretch_pieces": stretch,
        "piece_task": traced_task(driver.run_pieces),
    }
    job = written_out(
        tiling, schedule, pieces=(pieces - 1) // stretch * stretch if scanning else pieces, **sharing
    )
    return parallel.multi_phase(driver.share_row_tiles, job, row_tiles, nbytes)
