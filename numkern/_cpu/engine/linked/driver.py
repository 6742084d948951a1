"""The driver for `@njit` code, which chooses at run time the axes that a sweep runs over and what to copy.

A *sweep* is a routine `(places, slices, length)` over a plane of slices, with a `Location` for each operand.
The driver joins the axes into such planes. An operand that the sweep cannot read or write where it lies goes
through a buffer, a block of slices at a time. One driver for each precision serves every sweep.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import on_stack
from numkern._cpu.runtime.native import WORD, Words, allocate, invoke, read_fields, release, write_fields
from numkern._lanes import Mask, select
from numkern._lanes.statements import Variable, repeat_while, steps, when
from numkern._lanes.target import lanes
from numkern._lanes.values import INT64, Word, branch, each
from numkern._runtime.numba_internals import Code

from .arrays import larger, magnitude
from .linking import linked_routine

_STACK_BYTES = 16384  # for buffers, which then stay in the first-level cache. Longer slices get the heap.
EVERY_AXIS = -1


class Location(NamedTuple):
    address: Any
    slice_stride: Any
    entry_stride: Any


LOCATION_BYTES = WORD * len(Location._fields)


class SweepOperand(NamedTuple):
    address: Any
    strides: Any  # the address of one for each axis
    mover: Any = 0  # a sweep that copies it into a buffer, or out of one; 0 if it never needs that
    converted: Any = 0  # whether its dtype is not the sweep's
    written: Any = 0
    per_slice: Any = 0
    # The driver's own notes.
    slice_stride: Any = 0
    entry_stride: Any = 0
    buffer: Any = 0  # its number, from 1; 0 for none


class SweepJob(NamedTuple):
    horizontal: Any  # the sweep with one slice in the lanes
    vertical: Any  # and that with a slice in each lane
    mirrors: Any  # whether they take lanes that run backwards in memory
    operands: Any  # the address of their table
    count: Any
    places: Any  # the address of room for a `Location` for each
    extents: Any  # the address of one for each axis, which the driver uses up
    ndim: Any
    along: Any  # a bit for each axis that runs along the slices
    across: Any  # and for each that tells them apart. If any entries may form a slice, both are EVERY_AXIS.


class _AxesLeft:
    """The axes that the driver has yet to use. An axis that has been taken has an extent of 1."""

    def __init__(self, job: SweepJob) -> None:
        self._job, self._extents = job, Words(job.extents)

    def operands(self) -> Iterator[tuple[Word, SweepOperand]]:
        for k in each(self._job.count):
            yield k, read_fields(SweepOperand, self._job.operands, k)

    def note(self, k: Word, field: str, value: Word) -> None:
        Words(self._job.operands)[k * len(SweepOperand._fields) + SweepOperand._fields.index(field)] = value

    def _left(self, chosen: Word) -> Iterator[Word]:
        """Those of the chosen axes that have not been taken, from the last."""
        for done in each(self._job.ndim):
            axis = self._job.ndim - 1 - done
            with when(((chosen >> axis & 1) > 0) & ~self._extents[axis].equals(1)):
                yield axis

    def take(self, chosen: Word, field: str) -> Word:
        """The length of the closest chosen axis, with all that join it. `field` gets each one's stride."""
        first, farthest = Words(read_fields(SweepOperand, self._job.operands).strides), 2**63 - 1
        closest, distance = Variable(chosen.like(-1)), Variable(chosen.like(farthest))
        for axis in self._left(chosen):
            own = (magnitude(first[axis]) - 1) & farthest  # a stride of 0 comes last
            with when((closest.value < 0) | (own < distance.value)):
                closest.value, distance.value = axis, own
        length, grown = Variable(chosen.like(1)), Variable(closest.value > -1)
        with when(grown.value):
            length.value, self._extents[closest.value] = self._extents[closest.value], 1
            for k, operand in self.operands():
                self.note(k, field, Words(operand.strides)[closest.value])
        for _ in repeat_while(chosen.builder, lambda: grown.value):
            grown.value = grown.value.like(False)
            for axis in self._left(chosen):
                joins = Variable(grown.value.like(True))
                for _, operand in self.operands():
                    joins.value &= Words(operand.strides)[axis].equals(getattr(operand, field) * length.value)
                with when(joins.value | (length.value * self._extents[axis]).equals(0)):
                    length.value, self._extents[axis] = length.value * self._extents[axis], 1
                    grown.value = grown.value.like(True)
        return length.value

    def size(self, chosen: Word) -> Word:
        """Of the chosen axes that are left."""
        size = Variable(chosen.like(1))
        for axis in self._left(chosen):
            size.value *= self._extents[axis]
        return size.value

    def offset(self, chosen: Word, index: Word, operand: SweepOperand) -> Word:
        """The bytes to entry number `index` of the chosen axes that are left."""
        offset, rest = Variable(index.like(0)), Variable(index)
        with when(index > 0):
            for axis in self._left(chosen):
                rest.value, position = divmod(rest.value, self._extents[axis])
                offset.value += position * Words(operand.strides)[axis]
        return offset.value


class _Planes:
    """A slice whose axes do not join is in several pieces, which meet in the buffers."""

    def __init__(self, job: SweepJob, precision: np.dtype) -> None:
        self._job, self._axes, self._itemsize = job, _AxesLeft(job), precision.itemsize
        self._piece_length = self._axes.take(job.along, "entry_stride")
        self._slices = self._axes.take(job.across, "slice_stride")
        self._piece_axes = select(job.along.equals(job.across), 0, job.along)
        self._pieces = self._axes.size(self._piece_axes)
        self._length = self._piece_length * self._pieces
        self._vertical = self._goes_vertically(lanes(precision))
        self._buffers = self._number_buffers()
        least = select(self._vertical, lanes(precision), job.count.like(1))
        self._slice_bytes = larger(self._length, 1) * self._itemsize

        def fitting() -> Word:
            room = divmod(least.like(_STACK_BYTES), self._buffers * self._slice_bytes)[0]
            return larger(room & (0 - least), least).minimum(self._slices)

        self._block = larger(branch(self._buffers > 0, fitting, lambda: self._slices), 1)

    def _goes_vertically(self, width: int) -> Mask:
        """Slices go in the lanes if there are enough of them, and they are short or lie side by side."""
        first, slices, length = read_fields(SweepOperand, self._job.operands), self._slices, self._length
        suited = (length < width) | (magnitude(first.slice_stride) < magnitude(first.entry_stride))
        return suited & (slices > 1) & ~(slices < length.minimum(width // 2))

    def _number_buffers(self) -> Word:
        count, size = Variable(self._length.like(0)), self._itemsize
        for k, operand in self._axes.operands():
            stride = select(self._vertical, operand.slice_stride, operand.entry_stride)
            adjacent = stride.equals(size) | stride.equals(0) | stride.equals(self._job.mirrors * -size)
            whole = (operand.per_slice > 0) | (self._pieces < 2)
            with when((operand.mover > 0) & ~(adjacent & whole & operand.converted.equals(0))):
                count.value += 1
                self._axes.note(k, "buffer", count.value)
        return count.value

    def _in_array(self, operand: SweepOperand, plane: Word, first: Word) -> Location:
        offset = self._axes.offset(self._job.across, plane, operand) + first * operand.slice_stride
        return Location(operand.address + offset, operand.slice_stride, operand.entry_stride)

    def _in_buffer(self, operand: SweepOperand, space: Word) -> Location:
        address = space + (operand.buffer - 1) * self._block * self._slice_bytes
        slice_stride = select(self._vertical | (operand.per_slice > 0), self._itemsize, self._slice_bytes)
        return Location(address, slice_stride, select(self._vertical, self._block, 1) * self._itemsize)

    def _move(
        self, operand: SweepOperand, array: Location, buffer: Location, slices: Word, inward: bool
    ) -> None:
        places, per_slice = on_stack(slices.builder, ir.ArrayType(INT64, 6)), operand.per_slice > 0
        for piece in each(select(per_slice, 1, self._pieces)):
            own = array.address + self._axes.offset(self._piece_axes, piece, operand), *array[1:]
            spare = buffer.address + piece * self._piece_length * buffer.entry_stride, *buffer[1:]
            write_fields(places, own + spare if inward else spare + own)
            invoke(operand.mover, (places, slices, select(per_slice, 1, self._piece_length)))

    def _run_block(self, plane: Word, first: Word, space: Word) -> None:
        job, slices = self._job, (self._slices - first).minimum(self._block)
        for k, operand in self._axes.operands():
            write_fields(job.places + k * LOCATION_BYTES, array := self._in_array(operand, plane, first))
            with when(operand.buffer > 0):
                write_fields(job.places + k * LOCATION_BYTES, buffer := self._in_buffer(operand, space))
                with when(operand.written.equals(0)):
                    self._move(operand, array, buffer, slices, inward=True)
        invoke(select(self._vertical, job.vertical, job.horizontal), (job.places, slices, self._length))
        with when(self._buffers > 0):
            for _, operand in self._axes.operands():
                with when((operand.buffer > 0) & (operand.written > 0)):
                    array, buffer = self._in_array(operand, plane, first), self._in_buffer(operand, space)
                    self._move(operand, array, buffer, slices, inward=False)

    def run(self) -> Word:
        nbytes = self._buffers * self._block * self._slice_bytes
        stack = on_stack(nbytes.builder, ir.ArrayType(INT64, _STACK_BYTES // WORD))
        space: Word = branch(nbytes > _STACK_BYTES, lambda: allocate(nbytes), lambda: stack)
        for plane in each(select(space.equals(0), 0, self._axes.size(self._job.across))):
            for first in steps(0, self._slices, self._block):  # type: ignore[arg-type]
                self._run_block(plane, first, space)
        with when(nbytes > _STACK_BYTES):
            release(space)
        return select(space.equals(0), 1, space.like(0))


@functools.cache
def driver(precision: np.dtype) -> Code:
    """The routine takes the address of a `SweepJob`. It returns 0, or 1 if it ran out of memory."""

    def drive(job: Word) -> Word:
        return _Planes(read_fields(SweepJob, job), precision).run()

    return linked_routine(drive, "", precision)
