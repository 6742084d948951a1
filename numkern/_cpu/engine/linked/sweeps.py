"""Turn a kernel into a routine `(places, slices, length)` that finds some results for every slice."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.runtime.memory import load_splat
from numkern._cpu.runtime.native import read_fields
from numkern._ir.stages import Kernel, Kind, Stage, Way
from numkern._lanes import Vector
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import Bits, Word, branch, each, splat, zeros
from numkern._runtime.numba_internals import Code

from ..parts import Entries, Part, vectors_in
from .driver import Location
from .linking import linked_routine
from .strided import Strided
from .whole import run_stages

_SHORT_REGISTERS = 3  # up to this length, whole vectors spend more on their empty lanes than they save
_POSITION, _LABEL = "position", "label"


def _first_mark(precision: np.dtype) -> int:
    return 1 << int(np.finfo(precision).nmant)


def _mark(position: Bits) -> Vector:
    """The number whose bits are `position` more than those of the smallest normal number.

    Kernels only ask whether a position equals a label, and marks tell apart far more of them than float32
    would. So a sweep takes the labels as integers, in an array that has its precision as dtype.
    """
    return (position + _first_mark(position.as_floats().dtype)).as_floats()


def most_positions(precision: np.dtype) -> int:
    return int(np.finfo(precision).max.view(f"i{precision.itemsize}")) - _first_mark(precision)


@dataclass
class _Positions(Entries):
    def read(self, part: Part, step: Word) -> Vector:
        builder, lanes, integers = step.builder, part.zero.lanes, part.zero.bits().llvm.type
        first = builder.trunc((step * (lanes if part.horizontal else 1)).llvm, integers.element)
        own = Bits(builder, integers([lane * part.horizontal for lane in range(lanes)]))
        return _mark(Bits(builder, splat(builder, first, lanes)) + own)


class Sweep(NamedTuple):
    """What to compute. Its operands are the inputs and then the results."""

    kernel: Kernel
    precision: np.dtype
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    per_slice: tuple[str, ...]  # those of both that have one number for each slice, as a constant does

    def stages(self) -> list[Stage]:
        given = self.inputs + (_POSITION,) * (_POSITION in self.kernel.names)
        entries = [name for name in given + self.results if name not in self.per_slice]
        return self.kernel.resolve(given, self.results, entries, Way.WHOLE)

    @property
    def mirrors(self) -> bool:
        """A scan often runs backwards, and must not pay for a copy each time."""
        return any(stage.kind is Kind.SCAN for stage in self.stages())


def _run_part(sweep: Sweep, part: Part, places: Word, index: Word) -> None:
    lanes, found = part.zero.lanes, {}
    for k, name in enumerate(sweep.inputs + sweep.results):
        address, slice_stride, entry_stride = read_fields(Location, places, k)
        if part.horizontal:
            layout = address + index * slice_stride, entry_stride * lanes, entry_stride
        else:
            layout = address + index * slice_stride * lanes, entry_stride, slice_stride
        found[name] = Strided(*layout, sweep.mirrors)

    def operand(name: str) -> Strided | Vector:
        own = found[name]
        if name not in sweep.per_slice:
            return own
        x = load_splat(own.address, part.zero) if part.horizontal else own.read(part, index.like(0))
        return _mark(x.bits()) if name == _LABEL else x

    given: dict[str, Any] = {_POSITION: _Positions()} | {name: operand(name) for name in sweep.inputs}
    run_stages(part, sweep.stages(), given, {name: found[name] for name in sweep.results})


@functools.cache
def sweep_routine(sweep: Sweep, horizontal: bool) -> Code:
    def on_slices(places: Word, slices: Word, length: Word) -> None:
        zero = zeros(length.builder, sweep.precision)
        if horizontal:
            for index in each(slices):
                _run_part(sweep, Part.along(zero, length), places, index)
        else:
            for index in each(vectors_in(slices, zero.lanes)):
                _run_part(sweep, Part(zero, length, slices - index * zero.lanes, False), places, index)

    return linked_routine(on_slices, sweep.kernel.name, sweep, horizontal)


@functools.cache
def row_routine(sweep: Sweep) -> Code:
    """The horizontal sweep of one slice, which may be short. An inner loop's call has no time for more."""
    narrow = REGISTER_BYTES // sweep.precision.itemsize

    def on_row(places: Word, slices: Word, length: Word) -> None:
        def run(zero: Vector) -> None:
            _run_part(sweep, Part.along(zero, length), places, length.like(0))

        whole = zeros(length.builder, sweep.precision)
        branch(length > _SHORT_REGISTERS * narrow, lambda: run(whole), lambda: run(whole.pick(range(narrow))))

    return linked_routine(on_row, sweep.kernel.name, sweep)
