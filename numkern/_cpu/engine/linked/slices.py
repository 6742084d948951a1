"""Launch a kernel's stages, or a copy, on arrays of any dimensions, from a `Frame`."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import on_stack
from numkern._ir.stages import Kernel
from numkern._lanes import Mask, select
from numkern._lanes.statements import rolled, when
from numkern._lanes.values import FLOAT64, INT64, Word, branch

from .arrays import Extents, NdArray, differ
from .driver import EVERY_AXIS, Location, SweepJob, SweepOperand, driver
from .frames import Frame
from .strided import convert, mover
from .sweeps import Sweep, row_routine, sweep_routine

_FEW = 64  # entries


def drive(
    frame: Frame,
    precision: np.dtype,
    sweeps: Sequence[Word | int],
    operands: list[SweepOperand],
    shape: Extents,
    along: Word | None,
) -> None:
    """`sweeps` are the first fields of the `SweepJob`."""
    table = frame.table([cell for operand in operands for cell in operand])
    places = on_stack(frame.builder, ir.ArrayType(INT64, len(operands) * len(Location._fields)))
    axes = (EVERY_AXIS, EVERY_AXIS) if along is None else (along, EVERY_AXIS - along)
    job = SweepJob._make((*sweeps, table, len(operands), places, frame.table(shape), len(shape), *axes))
    frame.needs_memory(frame.call(driver(precision), frame.table(job)) > 0)


def copy(frame: Frame, source: NdArray, target: NdArray) -> None:
    """`source` broadcasts to `target`, and they do not overlap."""
    if not target.ndim:
        convert(source.address, source.dtype, target.address, target.dtype)
        return
    arrays = source.broadcast_to(target.shape), target
    move = frame.address_of(mover(source.dtype, target.dtype))
    operands = [SweepOperand(array.address, frame.table(array.strides)) for array in arrays]
    drive(frame, FLOAT64, (move, move, 0), operands, target.shape, None)


def converted(frame: Frame, array: NdArray, dtype: np.dtype) -> NdArray:
    """The array itself if it has this dtype, and otherwise a copy."""
    return array if array.dtype == dtype else packed(frame, array, dtype)


def packed(frame: Frame, array: NdArray, dtype: np.dtype) -> NdArray:
    """The array itself if it is known to be in C order and has this dtype, and otherwise a copy."""
    if array.is_packed and array.dtype == dtype:
        return array
    copy(frame, array, spare := frame.temporary(array.shape, dtype))
    return spare


def _as_one_slice(array: NdArray, precision: np.dtype) -> tuple[Location, Mask]:
    """With whether it is one: its entries are side by side in C order, or are all one number."""
    zero, shape = array.address.like(0), array.shape
    is_number = ~differ(array.strides, [zero] * array.ndim, zero)
    adjacent = NdArray.packed(zero, shape, precision).broadcast_to(shape).strides
    is_flat = is_number | ~differ(array.broadcast_to(shape).strides, adjacent, zero)
    place = Location(array.address, zero, select(is_number, zero, precision.itemsize))
    return place, is_flat & is_flat.like(array.dtype == precision)


def _gathered(frame: Frame, row: NdArray, place: Location, is_flat: Mask, precision: np.dtype) -> Location:
    """The place of a short input, which is copied to the stack unless it is flat."""
    room = on_stack(frame.builder, ir.ArrayType(INT64, _FEW))
    with when(~is_flat):
        for k in rolled(row.shape[0]):
            convert(row.address + k * row.strides[0], row.dtype, room + k * precision.itemsize, precision)
    return Location(select(is_flat, place.address, room), 0, place.entry_stride)


def run_sweep(
    frame: Frame,
    kernel: Kernel,
    precision: np.dtype,
    inputs: dict[str, NdArray],
    results: dict[str, NdArray],
    per_slice: Collection[str],
    shape: Extents,
    along: Word | None,
    is_one_slice: bool = False,
) -> None:
    """Fill the `results`. Every array has a stride for each axis of `shape`: 0 where it is broadcast.

    `along` has a bit for each axis of the slices, or is None if any entries may form a slice.
    `is_one_slice` says that it is worth looking whether that makes a single one.
    """
    arrays = inputs | results
    own = tuple(name for name in arrays if name in per_slice)
    sweep = Sweep(kernel, precision, tuple(inputs), tuple(results), own)
    is_row = (not shape or len(shape) == len(inputs) == 1) and not sweep.mirrors
    horizontal = row_routine(sweep) if is_row else sweep_routine(sweep, True)

    def driven() -> None:
        vertical = sweep_routine(sweep, False) if len(shape) > 1 else horizontal
        operands = []
        for name, (address, _, strides, dtype, _) in arrays.items():
            move = frame.address_of(mover(precision, dtype) if name in results else mover(dtype, precision))
            flags = dtype != precision, name in results, name in own
            operands.append(SweepOperand(address, frame.table(strides), move, *map(int, flags)))
        sweeps = frame.address_of(horizontal), frame.address_of(vertical), int(sweep.mirrors)
        drive(frame, precision, sweeps, operands, shape, along)

    if any(array.dtype != precision for array in results.values()) or not (is_one_slice or len(shape) < 2):
        driven()
        return
    # One slice needs no driver if its entries are side by side, or are few enough to be gathered here.
    length, awkward = math.prod(shape, start=frame.zero + 1), frame.zero > 0
    layouts = {name: _as_one_slice(array, precision) for name, array in arrays.items()}
    for name, (_, is_flat) in layouts.items():
        awkward |= ~is_flat & (length > _FEW) if len(shape) == 1 and name in inputs else ~is_flat
    if along is not None:
        awkward |= ~along.equals(2 ** len(shape) - 1)

    def direct() -> None:
        cells: list[Word | int] = []
        for name, (place, is_flat) in layouts.items():
            cells += (
                _gathered(frame, inputs[name], place, is_flat, precision)
                if len(shape) == 1 and name in inputs
                else place
            )
        frame.call(horizontal, frame.table(cells), 1, length)

    branch(awkward, driven, direct)
