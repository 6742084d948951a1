"""Turn a body into a routine `(operands, slices, length)` that runs it on every slice."""

from __future__ import annotations

import functools
from math import inf
from typing import Any

import numpy as np

from numkern._cpu.runtime.compiler import routine
from numkern._cpu.runtime.memory import read_word
from numkern._cpu.runtime.native import WORD
from numkern._cpu.runtime.tracing import traced
from numkern._lanes.target import REGISTER_BYTES, lanes
from numkern._lanes.values import zeros
from numkern._runtime.numba_internals import Code

from ..tiles import Along, Entries, Group
from ..tiles.groups import Short
from ..tiles.strided import Strided, strided
from .bodies import BODIES
from .driver import OPERAND

_SHORT_REGISTERS = 3  # up to this length, whole vectors spend more on their empty lanes than they save


def _vectors(count: Any, width: int) -> Any:
    return (count + (width - 1)) >> (width.bit_length() - 1)


@functools.cache
def sweep_routine(name: str, dtypes: tuple[np.dtype, ...], along: bool) -> Code:
    """`dtypes` are the operands'. The last is the result's, and the precision."""
    body, precision = BODIES[name], dtypes[-1]
    width = lanes(precision)

    def entries(record: Any, index: Any, stored: np.dtype) -> Strided:
        address, slice_stride, entry_stride = (read_word(record + k * WORD) for k in range(3))
        if along:
            between, within, lane_stride = slice_stride, entry_stride * width, entry_stride
        else:
            between, within, lane_stride = slice_stride * width, entry_stride, slice_stride
        missing = zeros(index.builder, precision).like(-inf)
        return strided(stored, precision)(address + index * between, within, between, missing, lane_stride)

    @traced
    def groups_in(slices: Any) -> Any:
        return slices if along else _vectors(slices, width)

    @traced
    def arguments_at(operands: Any, slices: Any, length: Any, index: Any) -> tuple[Any, ...]:
        group = Along(_vectors(length, width), length) if along else Group(length, slices - index * width)
        return group, *(
            entries(operands + k * OPERAND.itemsize, index, each) for k, each in enumerate(dtypes)
        )

    def sweep(operands: int, slices: int, length: int) -> int:
        for index in range(groups_in(slices)):
            body(*arguments_at(operands, slices, length, index))
        return 0

    return routine(sweep, name, dtypes, along)


@functools.cache
def row_routine(name: str, precision: np.dtype) -> Code:
    """The sweep of one contiguous input that is one slice. An inner loop's call has no time for more."""
    body, narrow = BODIES[name], REGISTER_BYTES // precision.itemsize

    def arguments_in(group: type[Group], width: int) -> Any:
        @traced
        def arguments(operands: Any, length: Any) -> tuple[Any, ...]:
            missing = zeros(length.builder, precision).pick(range(width)).like(-inf)
            x, out = (
                Entries(read_word(record), length.like(width * precision.itemsize), length.like(0), missing)
                for record in (operands, operands + OPERAND.itemsize)
            )
            return group(_vectors(length, width), length), x, out

        return arguments

    short, long = arguments_in(Short, narrow), arguments_in(Along, lanes(precision))

    def row(operands: int, slices: int, length: int) -> int:
        if length <= _SHORT_REGISTERS * narrow:
            body(*short(operands, length))
        else:
            body(*long(operands, length))
        return 0

    return routine(row, name, precision)
