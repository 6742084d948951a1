"""Plan a kernel's launches for one layout. Its stages are fused into one `@cuda.jit` kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from numkern._ir.slices import Launcher, Work
from numkern._ir.stages import Kind, Stage

from ..runtime import toolkit
from . import geometry, skeleton
from .geometry import Geometry
from .wiring import identity_of


def _flat(nested: Any) -> Iterator[Any]:
    """The scalars of nested tuples, in the order that a kernel's parameters have them."""
    for item in nested:
        yield from _flat(item) if isinstance(item, tuple) else (item,)


def _constants(work: Work) -> tuple[float, ...]:
    return tuple(float(number) for _, number in work.constants)


def _value_count(work: Work, stages: list[Stage]) -> int:
    """How many numbers each slice has one of, given or made."""
    given = len(work.constants) + sum(each.per_slice and not each.written for each in work.operands)
    return given + sum(len(identity_of(stage)) for stage in stages if stage.kind is not Kind.ELEMENTWISE)


def _launches(shape: Geometry, reductions: int, writes_entries: bool) -> list[tuple[int, tuple[int, ...]]]:
    """The blocks of each launch, and its `Grid` after the address of the partial results."""
    parts = shape.grid.parts
    # With parts, each reduction is a launch. The last launch needs a block for each only to store entries.
    phases = [(phase, parts) for phase in range(reductions if parts > 1 else 0)]
    launches = []
    for phase, block_parts in (*phases, (reductions, parts if writes_entries else 1)):
        blocks = shape.slice_blocks * block_parts
        for first in range(0, blocks, geometry.LARGEST_GRID):
            grid = shape.grid._replace(first_block=first, phase=phase, block_parts=block_parts)
            launches.append((min(blocks - first, geometry.LARGEST_GRID), tuple(_flat(grid[1:]))))
    return launches


_loaded: dict[tuple[Any, ...], Any] = {}


def _function(work: Work, stages: list[Stage], shape: Geometry, gpu: Any) -> Any:
    ranks = len(shape.grid.kept_extents), len(shape.grid.outer_extents)
    code = tuple((stage.label, stage.kind, stage.takes, stage.makes) for stage in stages)
    constants = tuple(name for name, _ in work.constants)
    variant = (
        code,
        work.precision,
        work.operands,
        constants,
        shape.fragment,
        shape.pack,
        shape.mirrored,
        ranks,
    )
    if (gpu, variant) not in _loaded:
        result = next(operand.name for operand in work.operands if operand.written)
        label = f"{work.kernel.name}_{result}_{work.precision}"
        write = functools.partial(skeleton.write_kernel, work, stages, shape)
        arguments = shape.grid, shape.accesses, _constants(work)
        binary = toolkit.build(label, variant, write, arguments, geometry.LARGEST_BLOCK, gpu.capability())
        _loaded[gpu, variant] = gpu.load(binary)
    return _loaded[gpu, variant]


def plan(work: Work, gpu: Any) -> Launcher:
    stages = work.stages()
    reductions, scanning = skeleton.reductions(stages), any(stage.kind is Kind.SCAN for stage in stages)
    writes_entries = any(operand.written and not operand.per_slice for operand in work.operands)
    passes = 1 if scanning else len(reductions) + writes_entries
    shape = geometry.choose(work, passes, _value_count(work, stages), scanning)
    function, launches = (
        _function(work, stages, shape, gpu),
        _launches(shape, len(reductions), writes_entries),
    )
    fields = sum(len(identity_of(stage)) for stage in reductions) if shape.grid.parts > 1 else 0
    strides, constants = [tuple(_flat(access[1:])) for access in shape.accesses], _constants(work)

    def launch(arrays: tuple[Any, ...]) -> None:
        # The pool hands this memory out again only in stream order, so it need not outlive the call.
        scratch = gpu.scratch(fields * work.slices * shape.grid.parts, work.precision) if fields else None
        partials = gpu.address(scratch) if fields else 0
        accesses: list[int] = []
        for array, offset, fixed in zip(arrays, work.offsets, strides, strict=True):
            accesses += gpu.address(array) + offset, *fixed
        for blocks, grid in launches:
            gpu.launch(function, blocks, shape.threads, (partials, *grid, *accesses, *constants))

    return launch
