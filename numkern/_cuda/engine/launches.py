"""Plan a kernel's launches for one layout. Its stages are fused into one kernel."""

from __future__ import annotations

import functools
from typing import Any

from numkern._ir.slices import Launcher, Work
from numkern._ir.stages import Kind, Stage

from ..runtime import toolkit
from ..runtime.toolkit import Fixed
from . import geometry, look_back, skeleton
from .geometry import Access, Geometry, Grid
from .wiring import identity_of


def _constants(work: Work) -> tuple[float, ...]:
    return tuple(float(number) for _, number in work.constants)


def _value_count(work: Work, stages: list[Stage]) -> int:
    """How many numbers each slice has one of, given or made."""
    given = len(work.constants) + sum(each.per_slice and not each.written for each in work.operands)
    return given + sum(len(identity_of(stage)) for stage in stages if stage.kind is not Kind.ELEMENTWISE)


def _launches(shape: Geometry, reductions: int, writes_entries: bool) -> list[tuple[int, tuple[int, ...]]]:
    """The blocks of each launch, and its `Grid` after the two addresses."""
    parts = shape.grid.parts
    # With parts, each reduction is a launch. The last launch needs a block for each only to store entries.
    phases = [(phase, parts) for phase in range(reductions if parts > 1 else 0)]
    launches = []
    for phase, block_parts in (*phases, (reductions, parts if writes_entries else 1)):
        blocks = shape.grid.slice_blocks * block_parts
        for first in range(0, blocks, geometry.LARGEST_GRID):
            grid = shape.grid._replace(first_block=first, phase=phase)
            launches.append((min(blocks - first, geometry.LARGEST_GRID), tuple(toolkit.flat(grid[2:]))))
    return launches


def _fixed(work: Work, shape: Geometry, reductions: int) -> tuple[Grid, tuple[Access, ...]]:
    """The kernel's arguments, with those fixed that take few values, so that many shapes share the code."""

    def among(number: int, *usual: int) -> Fixed | int:
        return Fixed(number) if number in usual else number

    grid = shape.grid
    counts = {
        name: among(getattr(grid, name), 1) for name in ("run_chunks", "chunks", "parts", "part_chunks")
    }
    powers_of_two = "chunk_length", "group_size", "columns", "member_step", "pack_step", "entry_step"
    grid = grid._replace(
        first_block=Fixed(0) if grid.slice_blocks * grid.parts <= geometry.LARGEST_GRID else 0,
        phase=Fixed(reductions) if grid.parts == 1 else 0,
        kept_extents=tuple(among(extent, 1) for extent in grid.kept_extents),
        outer_extents=tuple(among(extent, 1) for extent in grid.outer_extents),
        **counts,
        **{name: Fixed(getattr(grid, name)) for name in powers_of_two},
    )
    sizes = (operand.dtype.itemsize for operand in work.operands)
    return grid, tuple(
        access._replace(run_stride=among(access.run_stride, 0, size, -size))
        for access, size in zip(shape.accesses, sizes, strict=True)
    )


def _function(work: Work, stages: list[Stage], shape: Geometry, gpu: Any) -> Any:
    ranks = len(shape.grid.kept_extents), len(shape.grid.outer_extents)
    constants = tuple(name for name, _ in work.constants)
    variant = (
        tuple(stages),
        work.precision,
        work.operands,
        constants,
        shape.fragment,
        shape.pack,
        shape.mirrored,
        ranks,
    )
    result = next(operand.name for operand in work.operands if operand.written)
    label = f"{work.kernel.name}_{result}_{work.precision}"
    write = functools.partial(skeleton.write_kernel, work, stages, shape)
    layout = shape.grid, shape.accesses
    if geometry.is_large(work):
        layout = _fixed(work, shape, len(skeleton.reductions(stages)))
    return toolkit.function_on(
        gpu, label, variant, write, (*layout, _constants(work)), geometry.LARGEST_BLOCK
    )


def _scratch_sizes(stages: list[Stage], grid: Grid) -> tuple[int, int]:
    """How many numbers and how many signals the parts of all the slices pass to each other."""
    if grid.parts == 1:
        return 0, 0
    if scan := skeleton.scan_among(stages):
        return look_back.scratch_sizes(grid, len(identity_of(scan)))
    return sum(len(identity_of(stage)) for stage in skeleton.reductions(stages)) * grid.slices * grid.parts, 0


def plan(work: Work, gpu: Any) -> Launcher:
    stages = work.stages()
    reductions, scanning = len(skeleton.reductions(stages)), skeleton.scan_among(stages) is not None
    writes_entries = any(operand.written and not operand.per_slice for operand in work.operands)
    shape = geometry.choose(work, reductions + writes_entries, _value_count(work, stages), scanning)
    function, launches = _function(work, stages, shape, gpu), _launches(shape, reductions, writes_entries)
    numbers, signals = _scratch_sizes(stages, shape.grid)
    strides, constants = [tuple(toolkit.flat(access[1:])) for access in shape.accesses], _constants(work)

    def launch(arrays: tuple[Any, ...]) -> None:
        # The pool hands this memory out again only in stream order, so it need not outlive the call.
        scratch = (
            gpu.scratch(numbers, work.precision) if numbers else None,
            gpu.zeroed(signals, look_back.SIGNAL) if signals else None,
        )
        addresses = [0 if each is None else gpu.address(each) for each in scratch]
        accesses: list[int] = []
        for array, offset, fixed in zip(arrays, work.offsets, strides, strict=True):
            accesses += gpu.address(array) + offset, *fixed
        for blocks, grid in launches:
            gpu.launch(function, blocks, shape.threads, (*addresses, *grid, *accesses, *constants))

    return launch
