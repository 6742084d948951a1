"""Choose which axis of a batch goes in the lanes, and lay out the job that the driver reads.

A *piece* is one vector of items at one position on the outer axes. It takes *steps* along an axis on which
its largest buffer stays the same, as a vector of points does through the components of a mixture.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.runtime.native import Table
from numkern._ir.matrices import PADDED_BYTES, MatrixOperand, MatrixWork, Shape, packed_strides
from numkern._ir.placeholders import count_pieces, times
from numkern._ir.slices import ceil_div
from numkern._lanes.target import REGISTER_BYTES

from .buffers import CoreRuns, mover
from .storage import ENTRY_BYTES

_MOST_BUFFER_BYTES = 2**22  # beyond this, lanes are left idle instead
_MOST_SCRATCH_BYTES = 2**25  # the same for a padded kernel, whose wide form needs no scratch for each lane
_MOST_STEPPED_BYTES = 2**20  # every piece reads all of this again, so it must stay in a cache
# A job has entries of twice the width only if it uses this many numbers and its buffers fit these bytes.
_LEAST_PAIRED_NUMBERS, _MOST_PAIRED_BYTES = 2**20, 2**19
ALONE_BYTES = 16  # a short vector is as quick as one number, and its `select` never becomes a branch
# Copying a number into a buffer costs as much as using it this many times in every lane.
_BUFFERING_COST = 3


class BatchJob(NamedTuple):
    space_bytes: Any
    lane_extent: Any
    steps: Any
    outer_rank: Any
    outer_axes: Any  # a row for each, fastest first: its extent, then every operand's stride
    layouts: Any  # a `CoreLayout` for each operand, and then for each scratch core
    constants: Any  # the bits of each, in the precision of the work


class CoreLayout(NamedTuple):
    lane_stride: Any
    step_stride: Any
    buffer: Any  # its offset in the work space
    mover: Any
    runs: Any
    moves: Any  # calls of the mover: one, or one for each layer if they do not follow each other evenly
    layers: Any  # 1 unless the core has three axes
    rows: Any  # 1 for a vector
    columns: Any
    layer_stride: Any
    row_stride: Any
    column_stride: Any


class BatchSchedule(NamedTuple):
    job: Table
    pieces: int
    shared: tuple[bool, ...]  # for each operand
    entry_bytes: int
    alone: bool  # whether a large kernel takes its items one by one, so that its scratch needs no lanes


class _BatchAxis(NamedTuple):
    extent: int
    strides: Shape


def _buffered(work: MatrixWork, axis: _BatchAxis) -> list[int]:
    return [
        operand.size if stride else 0 for operand, stride in zip(work.operands, axis.strides, strict=True)
    ]


def _cost_in_lanes(work: MatrixWork, axis: _BatchAxis, lanes: int) -> float:
    buffered = sum(_buffered(work, axis))
    if buffered * ENTRY_BYTES > _MOST_BUFFER_BYTES and not work.kernel.large:
        return math.inf
    used = sum(operand.size for operand in work.operands)
    return (used + _BUFFERING_COST * buffered) * ceil_div(axis.extent, lanes) / axis.extent


def _suits_lanes(work: MatrixWork, axis: _BatchAxis, scratch: list[Shape]) -> bool:
    """A padded kernel loses little by taking items one by one, so it does that to save memory."""
    return not work.kernel.padded or (
        sum(_buffered(work, axis)) * ENTRY_BYTES <= _MOST_BUFFER_BYTES
        and sum(map(math.prod, scratch)) * ENTRY_BYTES <= _MOST_SCRATCH_BYTES
    )


def _suits_steps(work: MatrixWork, axis: _BatchAxis, largest: int) -> bool:
    stepped = axis.extent * sum(_buffered(work, axis)) * work.precision.itemsize
    return axis.strides[largest] == 0 and stepped <= _MOST_STEPPED_BYTES


def _entry_bytes(work: MatrixWork, across: _BatchAxis, scratch: list[Shape]) -> int:
    """A pair of registers shares each load of a shared number, and hides the latency of sums."""
    pair, buffered = max(2 * REGISTER_BYTES, ENTRY_BYTES), _buffered(work, across)
    used, lanes = sum(operand.size for operand in work.operands), pair // work.precision.itemsize
    filled = 8 * (-across.extent % lanes) < across.extent and work.items >= 8 * lanes
    fits = (sum(buffered) + sum(map(math.prod, scratch))) * pair <= _MOST_PAIRED_BYTES
    shares = 2 * (used - sum(buffered)) > used
    shares &= not work.kernel.padded  # its many sums would not fit in registers
    return pair if shares and filled and fits and work.items * used >= _LEAST_PAIRED_NUMBERS else ENTRY_BYTES


def _as_layers(shape: Shape, strides: Shape) -> Shape:
    return *(1, 1, 1, *shape)[-3:], *(0, 0, 0, *strides)[-3:]


def _runs(operand: MatrixOperand, lane_stride: int) -> tuple[CoreRuns, int]:
    """What one call of the mover takes, and how many calls there are."""
    layers, rows, columns, layer_stride, row_stride, column_stride = _as_layers(
        operand.core, operand.core_strides
    )
    if layer_stride == rows * row_stride:
        layers, rows = 1, times(layers, rows)
    if columns == 1:
        return CoreRuns(lane_stride, 1, 0, rows, row_stride), layers
    if row_stride == columns * column_stride:
        return CoreRuns(lane_stride, 1, 0, times(rows, columns), column_stride), layers
    return CoreRuns(lane_stride, rows, row_stride, columns, column_stride), layers


def schedule(work: MatrixWork, scratch: list[Shape]) -> BatchSchedule:
    lanes, still = ENTRY_BYTES // work.precision.itemsize, _BatchAxis(1, (0,) * len(work.operands))
    axes = [
        _BatchAxis(n, tuple(each.strides[k] for each in work.operands)) for k, n in enumerate(work.extents)
    ]
    choices = (
        [still] if work.kernel.is_wide else [still, *(a for a in axes if _suits_lanes(work, a, scratch))]
    )
    across = min(choices, key=lambda axis: _cost_in_lanes(work, axis, lanes))
    buffered, alone = _buffered(work, across), across is still and work.kernel.large
    entry = ALONE_BYTES if alone else _entry_bytes(work, across, scratch)
    others = [axis for axis in axes[::-1] if axis is not across]
    largest = buffered.index(max(buffered))
    along = next((axis for axis in others if any(buffered) and _suits_steps(work, axis, largest)), still)
    outer = [axis for axis in others if axis is not along]

    layouts, space = [], 0
    for operand, size, lane_stride, step in zip(
        work.operands, buffered, across.strides, along.strides, strict=True
    ):
        moves = lane_stride and operand.core
        move = mover(operand.dtype, work.precision, not operand.written, entry) if moves else 0
        (runs, calls), core = _runs(operand, lane_stride), _as_layers(operand.core, operand.core_strides)
        layouts.append(CoreLayout(lane_stride, step, space, move, Table([runs]), calls, *core))
        space += size * entry
    for shape in scratch:
        room = shape
        if alone and work.kernel.padded:
            room = *shape[:-1], shape[-1] + -shape[-1] % (PADDED_BYTES // work.precision.itemsize)
        strides = packed_strides(room, work.precision.itemsize)  # if the lanes share it
        layouts.append(CoreLayout(0, 0, space, 0, 0, 0, *_as_layers(shape, strides)))
        size = math.prod(room) * (work.precision.itemsize if alone else entry)
        space += ceil_div(size, ENTRY_BYTES) * ENTRY_BYTES

    bits = np.array(work.constants, work.precision).view(f"i{work.precision.itemsize}").tolist()
    tables = Table([(axis.extent, *axis.strides) for axis in outer]), Table(layouts), Table([bits])
    job = BatchJob(space + ENTRY_BYTES, across.extent, along.extent, len(outer), *tables)
    pieces = count_pieces(across.extent, entry // work.precision.itemsize, (axis.extent for axis in outer))
    return BatchSchedule(Table([job]), pieces, tuple(stride == 0 for stride in across.strides), entry, alone)
