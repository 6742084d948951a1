"""Entries of any stride and dtype, read and written where they are, for code that has no buffers."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import (
    first_lanes,
    load_first,
    load_last,
    on_stack,
    store_first,
    store_last,
    write,
)
from numkern._lanes import Vector, select
from numkern._lanes.values import INT32, INT64, Word, branch, call_llvm, llvm_suffix, splat

from ..formats import read_as
from ..parts import Entries, Part


def _pointers(address: Word, stride: Word, vector: ir.VectorType) -> ir.Value:
    builder, count = address.builder, vector.count
    offsets = builder.mul(splat(builder, stride.llvm, count), ir.VectorType(INT64, count)(list(range(count))))
    addresses = builder.add(splat(builder, address.llvm, count), offsets)
    return builder.inttoptr(addresses, ir.VectorType(vector.element.as_pointer(), count))


def _gather(address: Word, stride: Word, count: Word, fill: Vector, stored: np.dtype) -> Vector:
    builder, wanted = fill.builder, first_lanes(select(count < fill.lanes, count, fill.lanes), fill)
    raw = ir.VectorType(ir.IntType(8 * stored.itemsize), fill.lanes)
    name = f"llvm.masked.gather.{llvm_suffix(raw)}.v{raw.count}p0"
    packed = on_stack(builder, raw)
    write(
        packed,
        call_llvm(builder, name, raw, _pointers(address, stride, raw), INT32(1), wanted.llvm, raw(None)),
    )
    return select(wanted, read_as(packed, fill.lanes, stored, fill.dtype), fill)


def _scatter(address: Word, stride: Word, count: Word, x: Vector) -> None:
    vector, wanted = x.llvm.type, first_lanes(select(count < x.lanes, count, x.lanes), x)
    name = f"llvm.masked.scatter.{llvm_suffix(vector)}.v{x.lanes}p0"
    call_llvm(
        x.builder, name, ir.VoidType(), x.llvm, _pointers(address, stride, vector), INT32(1), wanted.llvm
    )


@dataclass
class Strided(Entries):
    """With a stride between the lanes that is known only at run time."""

    address: Word
    stride: Word  # from step to step
    lane_stride: Word
    stored: np.dtype

    def _by_stride(self, forward: Any, backward: Any, otherwise: Any) -> Any:
        size, stride = self.stored.itemsize, self.lane_stride
        return branch(stride.equals(size), forward, lambda: branch(stride.equals(-size), backward, otherwise))

    def read(self, part: Part, step: Word) -> Vector:
        address, count, missing = self.address + step * self.stride, part.left(step), part.zero.like(-inf)
        gather = functools.partial(_gather, address, self.lane_stride, count, missing, self.stored)
        if self.stored != missing.dtype:
            return gather()
        loaded: Vector = self._by_stride(
            lambda: load_first(address, count, missing),
            lambda: load_last(address, count, missing).reversed(),
            gather,
        )
        return loaded

    def write(self, part: Part, step: Word, x: Vector) -> None:
        address, count = self.address + step * self.stride, part.left(step)
        self._by_stride(
            lambda: store_first(address, count, x),
            lambda: store_last(address, count, x.reversed()),
            lambda: _scatter(address, self.lane_stride, count, x),
        )
