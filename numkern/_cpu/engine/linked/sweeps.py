"""Turn a kernel into a routine `(operands, slices, length)` that finds the value of every slice."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.memory import load_splat, read_word
from numkern._cpu.runtime.native import WORD
from numkern._ir.stages import Kernel, Stage
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import Word, branch, each, zeros
from numkern._runtime.numba_internals import Code

from ..parts import Adjacent, Part, vectors_in
from .driver import OPERAND
from .strided import Strided
from .whole import run_stages

_SHORT_REGISTERS = 3  # up to this length, whole vectors spend more on their empty lanes than they save


class Sweep(NamedTuple):
    """What to compute. Its operands are the arrays, then the constants, and last the result."""

    kernel: Kernel
    arrays: tuple[str, ...]
    constants: tuple[str, ...]
    reduces: bool

    def stages(self) -> list[Stage]:
        entries = self.arrays + ("value",) * (not self.reduces)
        return self.kernel.resolve(self.arrays + self.constants, ["value"], entries, whole=True)


def sweep_routine(sweep: Sweep, dtypes: tuple[np.dtype, ...], horizontal: bool) -> Code:
    """`dtypes` are the operands'. The last is the result's, and the precision."""

    def entries(record: Word, index: Word, stored: np.dtype, lanes: int) -> Strided:
        address, slice_stride, entry_stride = (read_word(record + k * WORD) for k in range(3))
        if horizontal:
            return Strided(address + index * slice_stride, entry_stride * lanes, entry_stride, stored)
        return Strided(address + index * slice_stride * lanes, entry_stride, slice_stride, stored)

    def on_slices(operands: Word, slices: Word, length: Word) -> None:
        zero = zeros(length.builder, dtypes[-1])
        for index in each(slices if horizontal else vectors_in(slices, zero.lanes)):
            part = (
                Part.along(zero, length)
                if horizontal
                else Part(zero, length, slices - index * zero.lanes, False)
            )
            found = [
                entries(operands + k * OPERAND.itemsize, index, own, zero.lanes)
                for k, own in enumerate(dtypes)
            ]
            given: dict[str, Any] = dict(zip(sweep.arrays + sweep.constants, found[:-1], strict=True))
            given |= {name: load_splat(given[name].address, zero) for name in sweep.constants}
            run_stages(part, sweep.stages(), given, {"value": found[-1]})

    return traced_routine(on_slices, sweep.kernel.name, sweep, dtypes, horizontal)


def row_routine(sweep: Sweep, precision: np.dtype) -> Code:
    """The sweep of one contiguous input that is one slice. An inner loop's call has no time for more."""
    narrow = REGISTER_BYTES // precision.itemsize

    def on_row(operands: Word, slices: Word, length: Word) -> None:
        def run(zero: Any) -> None:
            records = operands, operands + OPERAND.itemsize
            x, out = (Adjacent(read_word(record), zero.lanes * precision.itemsize) for record in records)
            run_stages(Part.along(zero, length), sweep.stages(), {sweep.arrays[0]: x}, {"value": out})

        whole = zeros(length.builder, precision)
        branch(length > _SHORT_REGISTERS * narrow, lambda: run(whole), lambda: run(whole.pick(range(narrow))))

    return traced_routine(on_row, sweep.kernel.name, sweep, precision)
