"""Groups in traced code: made from labels, visited in turn, and with their entries put side by side."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from numkern._cpu.runtime.native import WORD, Words, read_fields
from numkern._lanes import Mask, select
from numkern._lanes.statements import Variable, rolled, when
from numkern._lanes.values import FLOAT64, Word, each
from numkern._runtime.numba_internals import Code

from .arrays import INDEX, NdArray, bits_of, larger
from .driver import Location, SweepOperand
from .frames import BadIndex, BadValue, Frame
from .linking import linked_routine
from .slices import copy, drive
from .strided import convert


@dataclass
class Grouping:
    count: Word
    size: Word  # of the axis
    lengths: Words
    order: Words  # the positions, sorted by group. It holds nothing if they are so already.
    is_shuffled: Mask

    def runs(self) -> Iterator[tuple[Word, Word, Word]]:
        """For a `for` statement over each group's number, start and length, with the entries in order."""
        start = Variable(self.count.like(0))
        for group in rolled(self.count):
            yield group, start.value, self.lengths[group]
            start.value += self.lengths[group]

    def check_size(self, frame: Frame, name: str, size: Word) -> None:
        template = f"{name} is for {{}} entries, but there are {{}}"
        frame.misfit(~self.size.equals(size), BadValue, template, self.size, size)

    def check_runs(self, frame: Frame, name: str, size: Word) -> None:
        frame.refuse(
            self.is_shuffled, BadValue, f"{name} must be consecutive runs, but its labels are not in order"
        )
        self.check_size(frame, name, size)


def grouping_of(frame: Frame, given: NdArray) -> Grouping:
    """From 1-D labels. They are copied first, so that no other thread can change them after the check."""
    copy(frame, given, copied := frame.temporary(given.shape, INDEX))
    labels, (size,) = Words(copied.address), given.shape
    largest, is_shuffled = Variable(frame.zero - 1), Variable(frame.zero > 0)
    for k in rolled(size):
        frame.refuse(
            labels[k] < 0, BadIndex, "groups[{}] is {}, but labels must not be negative", k, labels[k]
        )
        is_shuffled.value |= labels[k] < largest.value
        largest.value = larger(largest.value, labels[k])
    count = largest.value + 1
    lengths = Words(frame.temporary((count,), INDEX).address)
    for group in rolled(count):
        lengths[group] = 0
    for k in rolled(size):
        lengths[labels[k]] += 1
    order, free = (Words(frame.temporary((n,), INDEX, is_shuffled.value).address) for n in (size, count))
    grouping = Grouping(count, size, lengths, order, is_shuffled.value)
    with when(grouping.is_shuffled):  # a counting sort
        for group, start, _ in grouping.runs():
            free[group] = start
        for k in rolled(size):
            order[free[labels[k]]] = k
            free[labels[k]] += 1
    return grouping


@functools.cache
def _sorter(stored: np.dtype, wanted: np.dtype, inward: bool) -> Code:
    """A sweep over the shuffled array, the sorted one and the order. `inward` fills the sorted one."""

    def reorder(places: Word, slices: Word, length: Word) -> None:
        shuffled, in_order, order = (read_fields(Location, places, k) for k in range(3))
        for line in each(slices):
            for k in each(length):
                far = (
                    shuffled.address
                    + line * shuffled.slice_stride
                    + Words(order.address)[k] * shuffled.entry_stride
                )
                near = in_order.address + line * in_order.slice_stride + k * in_order.entry_stride
                source, target = (far, near) if inward else (near, far)
                convert(source, stored, target, wanted)

    return linked_routine(reorder, "", stored, wanted, inward)


def reorder(
    frame: Frame, grouping: Grouping, along: list[Mask], shuffled: NdArray, in_order: NdArray, inward: bool
) -> None:
    """Copy between two arrays of one shape, of which one has each group's entries side by side."""
    source, target = (shuffled, in_order) if inward else (in_order, shuffled)
    sweep = frame.address_of(_sorter(source.dtype, target.dtype, inward))
    order = grouping.order.address, [select(chosen, WORD, frame.zero) for chosen in along]
    places = (shuffled.address, shuffled.strides), (in_order.address, in_order.strides), order
    operands = [SweepOperand(address, frame.table(strides)) for address, strides in places]
    drive(frame, FLOAT64, (sweep, sweep, 0), operands, in_order.shape, bits_of(along, frame.zero))
