"""Entries in memory, as a sweep reads and writes them, and the sweep that copies any others."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from math import inf

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import (
    load_first,
    load_last,
    load_splat,
    store_first,
    store_last,
    write,
)
from numkern._cpu.runtime.native import copy_bytes, read_fields
from numkern._lanes import Vector, select
from numkern._lanes.values import Word, branch, each
from numkern._runtime.numba_internals import Code

from ..formats import read_as, write_as
from ..parts import Entries, Part
from .arrays import magnitude, read_integer
from .driver import Location
from .linking import linked_routine

_SHORT = 8  # entries. A loop over fewer spends its time on starting and ending.


@dataclass
class Strided(Entries):
    """The lanes are side by side, or share one number or, if it `mirrors`, run backwards."""

    address: Word
    stride: Word  # from step to step
    lane_stride: Word
    mirrors: bool

    def read(self, part: Part, step: Word) -> Vector:
        address, count, missing = self.address + step * self.stride, part.left(step), part.zero.like(-inf)

        def otherwise() -> Vector:
            shared = functools.partial(load_splat, address, missing)
            if not self.mirrors:
                return shared()
            return branch(self.lane_stride < 0, lambda: load_last(address, count, missing).reversed(), shared)

        return branch(self.lane_stride > 0, lambda: load_first(address, count, missing), otherwise)

    def write(self, part: Part, step: Word, x: Vector) -> None:
        address, count = self.address + step * self.stride, part.left(step)
        forward = functools.partial(store_first, address, count, x)
        if self.mirrors:
            branch(self.lane_stride < 0, lambda: store_last(address, count, x.reversed()), forward)
        else:
            forward()


def convert(source: Word, stored: np.dtype, target: Word, wanted: np.dtype) -> None:
    """Copy one number. Only an integer can become an integer."""
    if wanted.kind == "f" and stored != wanted:
        write_as(target, read_as(source, 1, stored, wanted), wanted)
    else:
        write(
            target, source.builder.trunc(read_integer(source, stored).llvm, ir.IntType(8 * wanted.itemsize))
        )


@functools.cache
def mover(stored: np.dtype, wanted: np.dtype) -> Code:
    """The sweep that copies its first operand to its second, with any strides."""

    def move(places: Word, slices: Word, length: Word) -> None:
        source, target = (read_fields(Location, places, k) for k in range(2))
        nearer = magnitude(target.slice_stride) < magnitude(target.entry_stride)
        turned = select((slices < _SHORT) | (length < _SHORT), length < slices, nearer)

        def outer_and_inner(by_slice: Word, by_entry: Word) -> tuple[Word, Word]:
            return select(turned, by_entry, by_slice), select(turned, by_slice, by_entry)

        lines, count = outer_and_inner(slices, length)
        (source_line, source_step), (target_line, target_step) = (
            outer_and_inner(*place[1:]) for place in (source, target)
        )

        def one_by_one() -> None:
            for line in each(lines):
                start, end = source.address + line * source_line, target.address + line * target_line
                for k in each(count):
                    convert(start + k * source_step, stored, end + k * target_step, wanted)

        def at_once() -> None:
            for line in each(lines):
                start, end = source.address + line * source_line, target.address + line * target_line
                copy_bytes(end, start, count * stored.itemsize)

        if stored == wanted:
            branch(source_step.equals(stored.itemsize) & target_step.equals(source_step), at_once, one_by_one)
        else:
            one_by_one()

    return linked_routine(move, "", stored, wanted)
