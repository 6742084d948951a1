"""All of a kernel's stages, in order, on one part that holds whole slices.

Sums are compensated, so even the longest slice needs no tiles and no combining.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from numkern._cpu.kernels.scans import run_scan, running_of
from numkern._cpu.runtime.memory import on_stack, write
from numkern._ir.stages import Kind, Stage, State, several
from numkern._lanes import Vector
from numkern._lanes.values import Word, counted

from ..parts import Adjacent, Entries, Part, vectors_in

_SCAN_STEPS = 32  # vectors in each of a scan's buffers


@dataclass
class _Computed(Entries):
    """An elementwise stage's result is never stored: it is computed wherever it is read."""

    stage: Stage
    operands: list[Any]
    number: int

    def read(self, part: Part, step: Word) -> Vector:
        return several(self.stage.formula(*part.values(self.operands, step)))[self.number]


@dataclass
class _From(Entries):
    """Entries from a later step on."""

    entries: Entries
    whole: Part
    start: Word

    def read(self, part: Part, step: Word) -> Vector:
        return self.entries.read(self.whole, self.start + step)

    def write(self, part: Part, step: Word, x: Vector) -> None:
        self.entries.write(self.whole, self.start + step, x)


def _scan(
    part: Part, stage: Stage, later: list[Stage], values: dict[Any, Any], targets: dict[str, Any]
) -> None:
    """Through buffers, because a scan and a log in one loop are too long a chain to overlap."""
    zero = part.zero
    room = ir.ArrayType(zero.llvm.type, _SCAN_STEPS)
    buffers = [Adjacent(on_stack(zero.builder, room), zero.lanes * zero.dtype.itemsize) for _ in stage.makes]

    def one_stretch(number: Word, *carry: Vector) -> State:
        start = number * _SCAN_STEPS
        stretch = Part(zero, (part.steps - start).minimum(_SCAN_STEPS), part.left(start), part.horizontal)
        near = {name: _From(x, part, start) if isinstance(x, Entries) else x for name, x in values.items()}
        carry = run_scan(stretch, stage, carry, [near[name] for name in stage.takes], buffers)
        near |= zip(stage.makes, buffers, strict=True)
        run_stages(stretch, later, near, {name: _From(out, part, start) for name, out in targets.items()})
        return carry

    identity = running_of(stage).identity(stage.sums)
    counted(vectors_in(part.steps, _SCAN_STEPS), tuple(map(zero.like, identity)), one_stretch)


def run_stages(part: Part, stages: list[Stage], given: dict[Any, Any], targets: dict[str, Any]) -> None:
    """Store the stages' results in the `targets` of their names: all per entry, or all per slice."""
    values: dict[str | None, Any] = {None: None, **given}
    for k, stage in enumerate(stages):
        operands = [values[name] for name in stage.takes]
        if stage.kind is Kind.SCAN:
            return _scan(part, stage, stages[k + 1 :], values, targets)
        if stage.kind is Kind.ELEMENTWISE:
            results = tuple(_Computed(stage, operands, number) for number in range(len(stage.makes)))
        elif stage.kind is Kind.SLICEWISE:
            results = several(stage.formula(*operands))
        elif stage.writes:
            (written,) = stage.writes
            values[written] = targets[written]
            results = several(stage.formula(part, *operands[:-1], targets[written]))
        else:
            results = several(stage.formula(part, *operands))
        values.update(zip(stage.makes, results, strict=True))
    if all(isinstance(values[name], Entries) for name in targets):
        return part.store(lambda *x: x, [values[name] for name in targets], list(targets.values()))
    for name, out in targets.items():
        if part.horizontal:
            write(out.address, values[name].pick([0]).llvm)
        else:
            out.write(part, part.steps.like(0), values[name])
