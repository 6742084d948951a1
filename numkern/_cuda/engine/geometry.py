"""Launch shapes, from the layout alone, so that a result has the same bits on every run.

A *thread group* takes a slice: one thread, part of a warp, or a whole block. What the group holds in
registers at once is a *chunk*; a slice of one chunk is read once. When there are too few slices to fill
the GPU, each is cut into *parts* for separate blocks, and every reduction becomes a launch of its own.
In a scan each chunk is a part, and the parts pass their totals on within one launch.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numkern._ir.slices import Axis, Work, ceil_div

WARP = 32
BLOCK, LARGEST_BLOCK = 256, 512
# A thread loads this much of each operand at once, or half as much if there are more than two inputs.
FRAGMENT_BYTES = 64
# By the size of a number: how many a thread can hold before the assembler spills registers to memory.
MOST_HELD = {4: 64, 8: 26}
ENOUGH_BLOCKS = 1024  # a few for each multiprocessor of the largest GPUs
TREE_LEVELS = 16  # a thread combines at most 2**TREE_LEVELS chunks
PARTS_PER_THREAD = 32  # a limit, since every block combines all its slice's parts again
LARGEST_GRID = 2**31 - 1
_PACK_BYTES = 16
LARGE = 2**21  # entries


class Grid(NamedTuple):
    """What every thread is told: integers here, and words in the kernel. The first four vary by launch."""

    partials: Any  # address of each part's results
    signals: Any  # address of the zeros through which a scan's blocks tell each other how far they are
    first_block: Any
    phase: Any  # the reduction that this launch works on; later ones are skipped
    slice_blocks: Any  # how many blocks it takes to cover one part of every slice
    slices: Any
    length: Any  # of the run, the reduced axis that fragments lie along
    run_chunks: Any
    chunks: Any  # in a slice: `run_chunks` for each position on its other reduced axes
    parts: Any
    part_chunks: Any
    chunk_length: Any
    group_size: Any
    columns: Any  # neighbouring threads that take neighbouring slices, for a strided run
    member_step: Any  # the entries between two members' first
    pack_step: Any
    entry_step: Any
    kept_extents: tuple[Any, ...]
    outer_extents: tuple[Any, ...]


class Access(NamedTuple):
    address: Any
    run_stride: Any
    kept_strides: tuple[Any, ...]
    outer_strides: tuple[Any, ...]


class Geometry(NamedTuple):
    grid: Grid
    accesses: tuple[Access, ...]  # one for each operand, still without its address
    fragment: int  # entries in a fragment
    pack: int  # entries in a wide load
    mirrored: bool  # whether a pack lies backwards in memory
    threads: int  # in a block


def is_large(work: Work) -> bool:
    """Whether it takes longer than its launch does, and so is worth a kernel compiled for its geometry."""
    return math.prod(axis.extent for axis in work.axes) >= LARGE


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _padded(axes: list[Axis], rank: int, operands: int) -> list[Axis]:
    """Most layouts then have the same rank, and share one compiled kernel."""
    return axes + [Axis(1, False, (0,) * operands)] * (rank - len(axes))


def _fragment_size(work: Work, length: int, columns: int, passes: int, values: int) -> tuple[int, int]:
    """The entries that a thread holds of each operand, and how many of them move at once."""
    entries = [operand for operand in work.operands if not operand.per_slice]
    sizes = [max(operand.dtype.itemsize, 2) for operand in entries if operand.dtype != bool]  # not of a mask
    narrowest = min(sizes, default=work.precision.itemsize)
    pack, inputs = _PACK_BYTES // narrowest, sum(not operand.written for operand in entries)
    usual = max(pack, FRAGMENT_BYTES // work.precision.itemsize // (2 if inputs > 2 else 1))
    if length <= pack:
        return pack, pack
    needed = _power_of_two(ceil_div(length, LARGEST_BLOCK // columns))
    # A value that the slice has one of counts twice, for what is derived from it outside the loops.
    room = (MOST_HELD[work.precision.itemsize] - 2 * values) // max(inputs, 1)
    most = max(pack, _power_of_two(room + 1) // 2)
    return needed if passes > 1 and usual < needed <= most else min(usual, most), pack


def _share_out(work: Work, length: int, neighbours: int, passes: int, values: int) -> tuple[int, ...]:
    """A fragment's entries, a pack's, a group's threads, the groups side by side, and a block's threads."""
    columns = 1 if work.axes[0].reduced else min(WARP, _power_of_two(neighbours))
    count, pack = _fragment_size(work, length, columns, passes, values)
    group_size = _power_of_two(ceil_div(length, count))
    if group_size * columns > LARGEST_BLOCK or (passes == 1 and group_size * columns > BLOCK):
        group_size = BLOCK // columns
    return count, pack, group_size, columns, max(BLOCK, group_size * columns)


def choose(work: Work, passes: int, values: int, scanning: bool) -> Geometry:
    """`passes` counts how often the kernel goes over a slice, and `values` what a slice has one of."""
    operands = len(work.operands)
    reduced = [axis for axis in work.axes if axis.reduced]
    kept = _padded([axis for axis in work.axes if not axis.reduced], 2, operands)
    run = reduced[0] if reduced[0].extent >= WARP else max(reduced, key=lambda axis: axis.extent)
    reduced.remove(run)
    outer = _padded(reduced, 1, operands)

    count, pack, group_size, columns, threads = _share_out(work, run.extent, kept[0].extent, passes, values)
    slice_blocks = ceil_div(work.slices, threads // group_size)

    run_chunks = max(1, ceil_div(run.extent, group_size * count))
    chunks = run_chunks * math.prod(axis.extent for axis in outer)
    wanted = (
        1
        if 2 * slice_blocks >= ENOUGH_BLOCKS
        else min(ENOUGH_BLOCKS // slice_blocks, PARTS_PER_THREAD * group_size)
    )
    part_chunks = 1 if scanning else min(ceil_div(chunks, wanted), 2**TREE_LEVELS)

    # Members take packs in turn if the main operand's packs can be aligned, and single entries if not.
    size = work.operands[0].dtype.itemsize
    aligned = all(axis.strides[0] % (pack * size) == 0 for axis in kept + outer)
    steps = (
        (pack, group_size * pack, 1)
        if run.strides[0] == size and aligned
        else (1, group_size * pack, group_size)
    )
    if scanning:  # each member then needs a stretch of its own
        steps = count, pack, 1
    grid = Grid(
        *(0, 0, 0, 0, slice_blocks, work.slices),
        *(run.extent, run_chunks, chunks, ceil_div(chunks, part_chunks), part_chunks),
        *(group_size * count, group_size, columns, *steps),
        tuple(axis.extent for axis in kept),
        tuple(axis.extent for axis in outer),
    )
    accesses = tuple(
        Access(
            0,
            run.strides[k],
            tuple(axis.strides[k] for axis in kept),
            tuple(axis.strides[k] for axis in outer),
        )
        for k in range(operands)
    )
    return Geometry(grid, accesses, count, pack, scanning and run.strides[0] < 0, threads)
