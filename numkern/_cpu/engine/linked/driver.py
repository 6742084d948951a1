"""What the dispatcher settles in Python, settled at run time: the axis, the direction, and any copies.

`drive` is compiled once and serves every sweep.
"""

from __future__ import annotations

from math import inf
from typing import Any

from numkern._cpu.runtime.compiler import inline
from numkern._cpu.runtime.native import allocate, copy_bytes, invoke, pointer_reader, reader, record, release
from numkern._lanes.target import VECTOR_BYTES
from numkern._lanes.values import FLOAT32, FLOAT64

# Rows count as slices until `drive` turns them. `copied` is its own note, and starts at 0.
OPERAND = record("address", "slice_stride", "entry_stride", "itemsize", "copied")
_operand_at, _singles, _doubles = reader(OPERAND), pointer_reader(FLOAT32), pointer_reader(FLOAT64)

# Besides the axes 0 and 1: one slice of all the entries, and slices that make no difference.
BOTH_AXES, ANY_AXIS = 2, 3

Strides = tuple[int, int, int]


@inline
def _strides(operand: Any) -> Strides:
    return operand.address, operand.slice_stride, operand.entry_stride


@inline
def _copy(target: Strides, source: Strides, size: int, slices: int, length: int) -> None:
    for k in range(slices):
        to, start = target[0] + k * target[1], source[0] + k * source[1]
        if target[2] == size and source[2] == size:
            copy_bytes(to, start, length * size)
        else:
            for entry in range(length):
                copy_bytes(to + entry * target[2], start + entry * source[2], size)


@inline
def _bounds(operand: Any, slices: int, length: int) -> tuple[int, int]:
    down, sideways = (slices - 1) * operand.slice_stride, (length - 1) * operand.entry_stride
    low, high = min(down, 0) + min(sideways, 0), max(down, 0) + max(sideways, 0) + operand.itemsize
    return operand.address + low, operand.address + high


@inline
def _is_overwritten(operand: Any, out: Any, slices: int, length: int) -> bool:
    """A result may replace an input entry for entry, but must not overlap it otherwise."""
    (low, high), (out_low, out_high) = _bounds(operand, slices, length), _bounds(out, slices, length)
    same = _strides(operand) == _strides(out) and operand.itemsize == out.itemsize
    return low < out_high and out_low < high and not same


@inline
def _is_flat(operand: Any, slices: int, length: int) -> bool:
    flat: bool = slices == 1 or operand.slice_stride == length * operand.entry_stride
    return flat


@inline
def _goes_vertically(first: Any, size: int, slices: int, length: int) -> bool:
    """Slices go in the lanes if there are enough of them, and they are short or lie side by side."""
    lanes = VECTOR_BYTES // size
    suited = length < lanes or abs(first.slice_stride) < abs(first.entry_stride)
    return suited and slices > 1 and slices >= min(length, lanes // 2)


@inline
def _sweep(
    horizontal: int, vertical: int, operands: int, count: int, slices: int, length: int, axis: int
) -> int:
    """Run a sweep, on a contiguous copy of each operand that cannot be used where it is."""
    out, nbytes, flat = _operand_at(operands, count - 1), 0, axis >= BOTH_AXES
    for k in range(count if slices and length else 0):
        operand = _operand_at(operands, k)
        joins = _is_flat(operand, slices, length)
        flat &= joins or axis == BOTH_AXES
        if (axis == BOTH_AXES and not joins) or _is_overwritten(operand, out, slices, length):
            operand.copied = slices * length * operand.itemsize
            nbytes += operand.copied
    memory = allocate(nbytes) if nbytes else 0
    if nbytes and not memory:
        return 1
    destination, unused = _strides(out), memory
    for k in range(count):
        operand = _operand_at(operands, k)
        if operand.copied:
            place = unused, length * operand.itemsize, operand.itemsize
            if k < count - 1:
                _copy(place, _strides(operand), operand.itemsize, slices, length)
            operand.address, operand.slice_stride, operand.entry_stride = place
            unused += operand.copied
    if flat:
        invoke(horizontal, (operands, 1, slices * length))
    else:
        sideways = _goes_vertically(_operand_at(operands, 0), out.itemsize, slices, length)
        invoke(vertical if sideways else horizontal, (operands, slices, length))
    if out.copied:
        _copy(destination, _strides(out), out.itemsize, slices, length)
    if memory:
        release(memory)
    return 0


def drive(
    horizontal: int,
    vertical: int,
    operands: int,
    count: int,
    rows: int,
    columns: int,
    axis: int,
    reverse: int,
    exclusive: int,
) -> int:
    """Run one of two sweeps on `count` operands. Returns 0, or 1 if it ran out of memory."""
    first, out = _operand_at(operands, 0), _operand_at(operands, count - 1)
    by_columns = rows > 1 and (columns == 1 or 0 < abs(first.slice_stride) < abs(first.entry_stride))
    turned = axis == 0 or (axis >= BOTH_AXES and by_columns)
    slices, length = (columns, rows) if turned else (rows, columns)
    for k in range(count):
        operand = _operand_at(operands, k)
        if turned:
            operand.slice_stride, operand.entry_stride = operand.entry_stride, operand.slice_stride
        if reverse:
            operand.address += (length - 1) * operand.entry_stride
            operand.entry_stride = -operand.entry_stride
    # An exclusive scan leaves out the last input and the first output, which is filled in afterwards.
    edge, skipped = out.address, min(exclusive, length)
    out.address += skipped * out.entry_stride
    if _sweep(horizontal, vertical, operands, count, slices, length - skipped, axis):
        return 1
    for k in range(slices * skipped):
        if out.itemsize == 4:
            _singles(edge + k * out.slice_stride)[0] = -inf
        else:
            _doubles(edge + k * out.slice_stride)[0] = -inf
    return 0
