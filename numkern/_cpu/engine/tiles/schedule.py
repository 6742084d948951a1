"""Lay a kernel's stages out as phases of steps, with the copies and buffers that they need."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.kernels.scans import running_of
from numkern._cpu.runtime.memory import CACHE_LINE
from numkern._ir.placeholders import Placeholder
from numkern._ir.slices import ceil_div
from numkern._ir.stages import Kind, Stage, Summary, combining
from numkern._lanes.target import VECTOR_BYTES, lanes

from .copies import Pattern, copy_routine
from .loops import Role, stage_routine
from .records import (
    COMBINED,
    EACH_COLUMN_TILE,
    EARLIER,
    FIRST_ARRAY,
    LENGTH,
    ONCE,
    ONE,
    RESUMED,
    SCRATCH,
    SLICES,
    OperandRecord,
)
from .tiling import KIB, Tiling

_LEAD_BYTES = 4 * KIB  # prefetching this far ahead covers the memory's latency
_SKEW_BYTES = 256  # takes what is prefetched out of the cache sets that crowded lines are using


class Step(NamedTuple):
    routine: int
    views: tuple[OperandRecord, ...]
    lines: int
    width: int


@dataclass
class Phase:
    kind: int
    steps: list[Step] = field(default_factory=list)
    combine: Step | None = None
    result_offset: int = 0
    result_bytes: int = 0


@dataclass(eq=False)
class _Value:
    view: OperandRecord
    role: Role
    # Entries in a buffer last for one tile, so each phase that reads them repeats these first.
    recipe: tuple[Step, ...] = ()


_ABSENT = _Value(OperandRecord(SCRATCH, 0, 0, 0), Role.ABSENT)


@functools.cache
def _setting(count: int) -> Stage:
    """The stage that copies `count` constants to every slice."""
    return Stage(Kind.SLICEWISE, "start", lambda *numbers: numbers, (None,) * count, frozenset(), ())


def _carry_size(stage: Stage) -> int:
    """How many values each slice gets from a stage."""
    if stage.kind is Kind.SCAN:
        return len(running_of(stage).identity(stage.sums))
    return 0 if stage.kind is Kind.ELEMENTWISE else len(stage.makes)


def _constant(number: float) -> _Value:
    """It travels as the bits of a float64, which a launch supplies for a placeholder."""
    bits = number if isinstance(number, Placeholder) else int(np.float64(number).view(np.int64))
    return _Value(OperandRecord(SCRATCH, bits, 0, 0), Role.CONSTANT)


def _entries(view: OperandRecord) -> _Value:
    return _Value(view, Role.MIRRORED if view.lane_stride < 0 else Role.ENTRIES)


def _padded(nbytes: int) -> int:
    return ceil_div(nbytes, VECTOR_BYTES) * VECTOR_BYTES


class Schedule:
    def __init__(self, tiling: Tiling, stages: list[Stage], shared: bool) -> None:
        """`shared` says whether several threads will take the column tiles of one row tile."""
        self._tiling, self._work, self._shared = tiling, tiling.work, shared
        self._size = self._work.precision.itemsize
        self._whole = tiling.count(reduced=True) == 1
        self._shape = (SLICES, LENGTH) if tiling.horizontal else (LENGTH, SLICES)
        self._slot_bytes = _padded(tiling.slices * self._size)
        slots = sum(operand.per_slice for operand in self._work.operands)
        slots += sum(map(_carry_size, stages))
        self._used_state = 0
        self.state_bytes = self.scratch_bytes = slots * self._slot_bytes
        self.phases = [Phase(ONCE)]
        self._outputs = {operand.name: k for k, operand in enumerate(self._work.operands) if operand.written}
        self._values = {name: _constant(number) for name, number in self._work.constants}
        for k, operand in enumerate(self._work.operands):
            if not operand.written:
                self._values[operand.name] = (
                    self._slice_input(k) if operand.per_slice else self._entry_input(k)
                )
        for stage in stages:
            (self._add_scan if stage.kind is Kind.SCAN else self._add_stage)(stage)
        self._finish()

    def _append(self, kind: int, steps: tuple[Step, ...]) -> Phase:
        """Add steps to the last phase if they can share it, without repeating one that it has."""
        kind = ONCE if self._whole else kind
        last = EACH_COLUMN_TILE if self.phases[-1].kind == RESUMED else self.phases[-1].kind
        if kind == COMBINED or last != kind:
            self.phases.append(Phase(kind))
        phase = self.phases[-1]
        phase.steps += [step for step in dict.fromkeys(steps) if step not in phase.steps]
        return phase

    def _slot(self) -> OperandRecord:
        self._used_state += self._slot_bytes
        return OperandRecord(SCRATCH, self._used_state - self._slot_bytes, 0, self._size)

    def _buffer(self, lines: int, width: int) -> OperandRecord:
        pitch = _padded(width * self._size)
        pitch += CACHE_LINE if pitch % KIB == 0 else 0  # keeps a column out of a single cache set
        view = OperandRecord(SCRATCH, self.scratch_bytes, pitch if lines > 1 else 0, self._size)
        self.scratch_bytes += pitch * lines
        return view

    def _slice_array(self, operand: int) -> OperandRecord:
        return OperandRecord(
            FIRST_ARRAY + operand, 0, 0, self._work.axes[self._tiling.slice_axis].strides[operand]
        )

    def _entry_array(self, operand: int) -> OperandRecord:
        tiling = self._tiling
        line_stride, lane_stride = tiling.strides(operand)
        if not tiling.horizontal:
            ahead = tiling.next_tile(operand) + _SKEW_BYTES * tiling.is_crowded(operand)
        elif not self._whole:
            ahead = tiling.length * lane_stride
        else:
            ahead = line_stride * ceil_div(_LEAD_BYTES, max(tiling.length, 1) * self._size)
        return OperandRecord(
            FIRST_ARRAY + operand, self._work.offsets[operand], line_stride, lane_stride, ahead
        )

    def _is_one_block(self, operand: int) -> bool:
        """Whether each of its tiles has no gaps in memory, and is transposed on its way to a buffer."""
        tiling, (line_stride, lane_stride) = self._tiling, self._tiling.strides(operand)
        is_dense = (line_stride, lane_stride) == (self._size, tiling.lines * self._size)
        return is_dense and tiling.lines > 1 and not isinstance(lane_stride, Placeholder)

    def _fetching(self, buffer: OperandRecord, operand: int) -> OperandRecord:
        """A copy is too quick to hide the wait for memory, so the stages that use its buffer prefetch."""
        if not self._is_one_block(operand):
            return buffer
        return buffer._replace(ahead=self._tiling.next_tile(operand), fetched_origin=FIRST_ARRAY + operand)

    def _copy(
        self, operand: int, array: OperandRecord, buffer: OperandRecord, shape: tuple[int, int]
    ) -> Step:
        _, dtype, _, written = self._work.operands[operand]
        if buffer.lane_stride == 0:
            pattern, step = Pattern.SPREAD, 0
        elif abs(array.lane_stride) == dtype.itemsize:
            pattern, step = Pattern.LINES, array.lane_stride
        elif abs(array.line_stride) == dtype.itemsize:
            pattern, step = Pattern.TRANSPOSED, array.line_stride
        else:
            pattern, step = Pattern.SCATTERED, 0
        if self._is_one_block(operand):
            array = array._replace(ahead=0)
        address = copy_routine(pattern, dtype, self._work.precision, not written, step < 0)
        return Step(address, (buffer, array) if written else (array, buffer), *shape)

    def _is_direct_per_slice(self, operand: int) -> bool:
        adjacent = self._tiling.slices == 1 or self._slice_array(operand).lane_stride == self._size
        return adjacent and self._work.operands[operand].dtype == self._work.precision

    def _slice_input(self, operand: int) -> _Value:
        if self._is_direct_per_slice(operand):
            return _Value(self._slice_array(operand), Role.PER_SLICE)
        slot = self._slot()
        self._append(ONCE, (self._copy(operand, self._slice_array(operand), slot, (ONE, SLICES)),))
        return _Value(slot, Role.PER_SLICE)

    def _entry_input(self, operand: int) -> _Value:
        array, tiling = self._entry_array(operand), self._tiling
        if tiling.is_direct(operand):
            return _entries(array)
        # Along a broadcast axis, one line or one vector stands for all.
        lines, width = self._shape
        buffer = self._buffer(
            tiling.lines if array.line_stride else 1, tiling.width if array.lane_stride else 1
        )
        if not array.lane_stride:
            buffer, width = buffer._replace(lane_stride=0), ONE
        if not array.line_stride and tiling.lines:
            lines = ONE
        copy = self._copy(operand, array, buffer, (lines, width))
        return _Value(self._fetching(buffer, operand), Role.ENTRIES, (copy,))

    def _entry_target(self, name: str) -> OperandRecord:
        if name in self._outputs and name in self._values:  # a later stage finishes it in place
            return self._values[name].view
        if name in self._outputs and self._tiling.is_direct(self._outputs[name]):
            return self._entry_array(self._outputs[name])
        buffer = self._buffer(self._tiling.lines, self._tiling.width)
        return self._fetching(buffer, self._outputs[name]) if name in self._outputs else buffer

    def _slice_target(self, name: str, stage: Stage) -> OperandRecord:
        final = self._whole or stage.kind is Kind.SLICEWISE  # partial results must stay in scratch
        if final and name in self._outputs and self._is_direct_per_slice(self._outputs[name]):
            return self._slice_array(self._outputs[name])
        return self._slot()

    def _steps(self, stage: Stage, taken: list[_Value], made: list[_Value]) -> tuple[Step, ...]:
        """The step that runs a stage, after those that fill its operands' buffers."""
        roles, views = zip(*((value.role, value.view) for value in taken + made), strict=True)
        takes, makes, precision = roles[: len(taken)], roles[len(taken) :], self._work.precision
        if stage.kind is Kind.SLICEWISE:
            address = stage_routine(stage, takes, makes, precision, lanes(precision), horizontal=False)
            return (Step(address, views, ONE, SLICES),)
        address = stage_routine(stage, takes, makes, precision, self._tiling.lanes, self._tiling.horizontal)
        recipes = (step for value in taken for step in value.recipe)
        return *recipes, Step(address, views, *self._shape)

    def _operands(self, names: tuple[str | None, ...]) -> list[_Value]:
        return [self._values[name] if name else _ABSENT for name in names]

    def _targets(self, names: tuple[str, ...]) -> list[_Value]:
        targets = [_entries(self._entry_target(name)) for name in names]
        self._values.update(zip(names, targets, strict=True))
        return targets

    def _add_stage(self, stage: Stage) -> None:
        taken = self._operands(stage.takes[: len(stage.takes) - len(stage.writes)]) + self._targets(
            stage.writes
        )
        if stage.kind is Kind.ELEMENTWISE:
            made = self._targets(stage.makes)
            steps = self._steps(stage, taken, made)
            for value in made:
                value.recipe = steps
            return
        made = [_Value(self._slice_target(name, stage), Role.PER_SLICE) for name in stage.makes]
        self._values.update(zip(stage.makes, made, strict=True))
        if stage.kind is Kind.SLICEWISE or self._whole:
            self._append(ONCE, self._steps(stage, taken, made))
        else:
            self._add_combined(self._steps(stage, taken, made), stage.combine, made)

    def _add_combined(self, steps: tuple[Step, ...], combine: Any, made: list[_Value]) -> Phase:
        phase, start = self._append(COMBINED, steps), made[0].view.offset
        phase.result_offset, phase.result_bytes = start, len(made) * self._slot_bytes
        views = (value.view._replace(origin=EARLIER, offset=value.view.offset - start) for value in made)
        earlier = [_Value(view, Role.PER_SLICE) for view in views]
        (phase.combine,) = self._steps(combining(Summary(("",) * len(made), combine)), earlier + made, made)
        return phase

    def _add_scan(self, stage: Stage) -> None:
        running, taken = running_of(stage), self._operands(stage.takes)
        start = list(map(_constant, running.identity(stage.sums)))
        carry = [_Value(self._slot(), Role.PER_SLICE) for _ in start]
        if not self._whole:
            self._append(ONCE, self._steps(_setting(len(start)), start, carry))
            if self._shared:  # first each piece from a fresh start, writing nothing
                steps = self._steps(stage, start + taken + [_ABSENT] * len(stage.makes), carry)
                summary = self._add_combined(steps, running.combine, carry)
                self.phases.append(Phase(RESUMED, [], None, summary.result_offset, summary.result_bytes))
        taken = (start if self._whole else carry) + taken + self._targets(stage.makes)
        self._append(EACH_COLUMN_TILE, self._steps(stage, taken, carry))

    def _finish(self) -> None:
        """Compute the entries that were asked for, and copy out whatever was made in a buffer."""
        for name, operand in self._outputs.items():
            value = self._values[name]
            if value.role is not Role.PER_SLICE:
                kind, array, shape = EACH_COLUMN_TILE, self._entry_array(operand), self._shape
            else:
                kind, array, shape = ONCE, self._slice_array(operand), (ONE, SLICES)
            copies = (self._copy(operand, array, value.view, shape),) if value.view.origin == SCRATCH else ()
            if value.recipe or copies:
                self._append(kind, value.recipe + copies)
