"""The kernel that every list of stages becomes: its reductions in turn, then its scan or its stores."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from numkern._ir.slices import Work
from numkern._ir.stages import Kind, Stage, State
from numkern._lanes.statements import steps, when
from numkern._lanes.values import Number, Word, branch

from ..kernels.scans import running_of
from .geometry import LARGEST_BLOCK, TREE_LEVELS, Access, Geometry, Grid
from .instructions import States, block_index, divide
from .look_back import block_by_arrival, earlier_parts
from .thread_groups import Assignment, Group, StateVariable, Window, assign, open_window, push
from .wiring import Wiring, identity_of


def reductions(stages: list[Stage]) -> list[Stage]:
    return [stage for stage in stages if stage.kind is Kind.REDUCTION]


def scan_among(stages: list[Stage]) -> Stage | None:
    return next((stage for stage in stages if stage.kind is Kind.SCAN), None)


class _SliceThread:
    """Writes what one thread does. No stage's state has more than `fields` numbers."""

    def __init__(self, shape: Geometry, grid: Grid, own: Assignment, wiring: Wiring, fields: int) -> None:
        self._shape, self._grid, self._own, self._wiring = shape, grid, own, wiring
        self._shared_memory = States.shared(wiring.zero, LARGEST_BLOCK * fields)
        self._stack = States.local(wiring.zero, TREE_LEVELS * fields)
        self.phase = 0  # how many reductions have been written
        self._earlier_fields = 0  # how many numbers those reductions' states hold

    def reduce(self, stage: Stage) -> None:
        """A launch for an earlier phase skips it, and never reads the zeros that it then gives."""
        fields = len(identity_of(stage))
        skipped = self._grid.phase < self.phase
        self._wiring.keep(
            stage, branch(skipped, lambda: (self._wiring.zero,) * fields, lambda: self._reduced(stage))
        )
        self.phase += 1
        self._earlier_fields += fields

    def _reduced(self, stage: Stage) -> State:
        """Reduce this block's chunks or, if an earlier launch has done that for every part, their results."""
        grid, own, wiring = self._grid, self._own, self._wiring
        identity, partials = wiring.identity(stage), States.at(grid.partials, wiring.zero)
        computing = grid.parts.equals(1) | grid.phase.equals(self.phase)
        items = branch(
            computing,
            lambda: own.chunks,
            lambda: divide(grid.parts + grid.group_size - 1, grid.group_size)[0],
        )
        field_stride = grid.slices * grid.parts
        first_partial = self._earlier_fields * field_stride + own.slice * grid.parts

        def of_chunk(chunk: Word) -> State:
            self._load_if_needed(window := open_window(self._shape, grid, own, chunk))
            return wiring.reduce(stage, window)

        def of_part(item: Word) -> State:
            part = own.member * items + item
            return branch(
                own.active & (part < grid.parts),
                lambda: partials.read(first_partial + part, field_stride, len(identity)),
                lambda: identity,
            )

        total = StateVariable(identity)
        for item in steps(0, items):
            state = branch(computing, partial(of_chunk, item), partial(of_part, item))
            total.value = push(stage.combine, self._stack, state, item, item.equals(items - 1))
        state = Group(grid, self._shared_memory, stage.combine).total(total.value)
        with when(computing & (grid.parts > 1) & own.leads):
            partials.write(first_partial + own.part, field_stride, state)
        return state

    def _load_if_needed(self, window: Window) -> None:
        """A slice of one chunk stays in the registers from its first pass on."""
        with when(self._grid.chunks > 1) if self.phase else nullcontext():
            self._wiring.load_entries(window)

    def store(self, writes_entries: bool) -> None:
        grid, own, wiring = self._grid, self._own, self._wiring
        with when(~(grid.phase < self.phase)):
            with when(own.leads & own.part.equals(0)):
                wiring.store_values()
            for chunk in steps(0, own.chunks) if writes_entries else ():
                self._load_if_needed(window := open_window(self._shape, grid, own, chunk))
                wiring.store_entries(window)
                wiring.forget_entries()  # any next chunk loads its own

    def scan(self, stage: Stage) -> None:
        """Each thread goes on from the parts and the members before it."""
        grid, own, wiring = self._grid, self._own, self._wiring
        group, identity = Group(grid, self._shared_memory, running_of(stage).combine), wiring.identity(stage)
        wiring.load_entries(window := open_window(self._shape, grid, own, 0))
        members, total = group.before_and_total(wiring.scan(stage, identity)[0], identity)
        before = branch(
            grid.parts > 1,
            lambda: group.combine(earlier_parts(group, own, total, identity), members),
            lambda: members,
        )
        wiring.store_entries(window, {stage: wiring.scan(stage, before)[1]})


def write_kernel(
    work: Work,
    stages: list[Stage],
    shape: Geometry,
    grid: Grid,
    accesses: Sequence[Access],
    constants: Sequence[Number],
) -> None:
    """The last three are the kernel's parameters."""
    scan = scan_among(stages)
    own = assign(
        grid, block_by_arrival(grid) if scan else grid.first_block + block_index(grid.slices.builder)
    )
    wiring = Wiring(work, shape, own, accesses, constants)
    fields = max((len(identity_of(stage)) for stage in ([scan] if scan else reductions(stages))), default=1)
    thread = _SliceThread(shape, grid, own, wiring, fields)
    for stage in stages:
        if stage.kind in (Kind.ELEMENTWISE, Kind.SCAN):
            wiring.define(stage)
        elif stage.kind is Kind.SLICEWISE:
            wiring.run_slicewise(stage)
        else:
            thread.reduce(stage)
    if scan:
        thread.scan(scan)
    else:
        thread.store(writes_entries=any(each.written and not each.per_slice for each in work.operands))
