"""The `@cuda.jit` kernel that every list of stages becomes: its reductions in turn, then its stores.

A step is a device function
`(grid, seat, accesses, shared_memory, stack, entries, values) -> entries, values`.
"""

from __future__ import annotations

import functools
from typing import Any

from numkern._ir.slices import Work
from numkern._ir.stages import Kind, Stage

from ..runtime.toolkit import cuda, device
from .geometry import LARGEST_BLOCK, TREE_LEVELS, Geometry, Grid
from .look_back import block_by_arrival, looking_back
from .memory import read_state, write_state
from .thread_groups import Seat, combining, divide, locate, open_window
from .wiring import Wiring, identity_of

Held = tuple[Any, Any]


def reductions(stages: list[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage.kind is Kind.REDUCTION]


def scan_among(stages: list[Stage]) -> Stage | None:
    return next((stage for stage in stages if stage.kind is Kind.SCAN), None)


def _reduction(wiring: Wiring, stage: Stage, number: int, earlier_fields: int) -> Any:
    load, summarise, identity = wiring.load_entries(), wiring.summarise(stage), wiring.identity(stage)
    push, across_group, _ = combining(wiring.combine(stage))
    keep = wiring.keep(stage)

    @device
    def step(
        grid: Grid, seat: Seat, accesses: Any, shared_memory: Any, stack: Any, entries: Any, values: Any
    ) -> Held:
        """Reduce this block's chunks or, if an earlier launch has done that for every part, their results."""
        if grid.phase < number:
            return entries, values
        computing = grid.parts == 1 or grid.phase == number
        items = seat.chunks if computing else divide(grid.parts + grid.group_size - 1, grid.group_size)[0]
        field_stride = grid.slices * grid.parts
        first_partial = earlier_fields * field_stride + seat.slice * grid.parts
        state, item = identity(), 0
        while item < items:
            if computing:
                window = open_window(grid, seat, item)
                if number == 0 or grid.chunks > 1:
                    entries = load(accesses, seat, window)
                state = summarise(entries, values, window)
            else:
                part = seat.member * items + item
                present = seat.active and part < grid.parts
                state = (
                    read_state(grid.partials, first_partial + part, field_stride, state)
                    if present
                    else identity()
                )
            state = push(stack, state, item, item == items - 1)
            item += 1
        state = across_group(grid, shared_memory, state)
        if computing and grid.parts > 1 and seat.active and seat.member == 0:
            write_state(grid.partials, first_partial + seat.part, field_stride, state)
        return entries, keep(values, state)

    return step


def _then(first: Any, second: Any) -> Any:
    @device
    def step(
        grid: Grid, seat: Seat, accesses: Any, shared_memory: Any, stack: Any, entries: Any, values: Any
    ) -> Held:
        entries, values = first(grid, seat, accesses, shared_memory, stack, entries, values)
        held: Held = second(grid, seat, accesses, shared_memory, stack, entries, values)
        return held

    return step


def _slicewise(update: Any) -> Any:
    @device
    def step(
        grid: Grid, seat: Seat, accesses: Any, shared_memory: Any, stack: Any, entries: Any, values: Any
    ) -> Held:
        return entries, update(values)

    return step


def _stores(wiring: Wiring, last_phase: int) -> Any:
    load, store_entries, store_values = wiring.load_entries(), wiring.store_entries(), wiring.store_values()
    no_entries = wiring.no_entries()
    writes_entries = any(operand.written and not operand.per_slice for operand in wiring.work.operands)

    @device
    def step(
        grid: Grid, seat: Seat, accesses: Any, shared_memory: Any, stack: Any, entries: Any, values: Any
    ) -> Held:
        if grid.phase < last_phase:
            return entries, values
        if seat.active and seat.member == 0 and seat.part == 0:
            store_values(accesses, seat, values)
        chunk = 0
        while writes_entries and chunk < seat.chunks:
            window = open_window(grid, seat, chunk)
            if last_phase == 0 or grid.chunks > 1:
                entries = load(accesses, seat, window)
            store_entries(accesses, seat, window, entries, values)
            entries = (
                no_entries()
            )  # any next chunk loads its own, so their registers are free for the results
            chunk += 1
        return entries, values

    return step


def _scan(wiring: Wiring, stage: Stage) -> Any:
    load, summarise, identity = wiring.load_entries(), wiring.summarise(stage), wiring.identity(stage)
    combine, store = wiring.combine(stage), wiring.store_scan(stage)
    _, across_group, before_and_total = combining(combine)
    earlier_parts = looking_back(combine, identity, across_group)

    @device
    def step(
        grid: Grid, seat: Seat, accesses: Any, shared_memory: Any, stack: Any, entries: Any, values: Any
    ) -> Held:
        """Each thread goes on from the parts and the members before it."""
        window = open_window(grid, seat, 0)
        entries = load(accesses, seat, window)
        before, total = before_and_total(grid, shared_memory, summarise(entries, values, window), identity())
        if grid.parts > 1:
            before = combine(earlier_parts(grid, seat, shared_memory, total), before)
        store(accesses, seat, window, entries, before)
        return entries, values

    return step


@device
def _block_by_index(grid: Grid) -> int:
    block: int = grid.first_block + cuda.blockIdx.x
    return block


def write_kernel(work: Work, stages: list[Stage], shape: Geometry) -> Any:
    wiring, scan = Wiring(work, stages, shape), scan_among(stages)
    steps = []
    sizes: list[int] = []  # of each reduction's state
    for stage in stages:
        if stage.kind in (Kind.ELEMENTWISE, Kind.SCAN):
            wiring.define(stage)
        elif stage.kind is Kind.SLICEWISE:
            steps.append(_slicewise(wiring.slicewise(stage)))
        else:
            steps.append(_reduction(wiring, stage, len(sizes), sum(sizes)))
            sizes.append(len(identity_of(stage)))
    run = functools.reduce(_then, [*steps, _scan(wiring, scan) if scan else _stores(wiring, len(sizes))])
    no_entries, load_values, real = wiring.no_entries(), wiring.load_values(), wiring.real
    number_block = block_by_arrival if scan else _block_by_index
    fields = len(identity_of(scan)) if scan else max(sizes, default=1)
    shared_memory_size, stack_size = LARGEST_BLOCK * fields, TREE_LEVELS * fields

    @cuda.jit
    def kernel(grid: Grid, accesses: Any, constants: Any) -> None:
        shared_memory, stack = cuda.shared.array(shared_memory_size, real), cuda.local.array(stack_size, real)
        seat = locate(grid, number_block(grid))
        run(grid, seat, accesses, shared_memory, stack, no_entries(), load_values(accesses, seat, constants))

    return kernel
