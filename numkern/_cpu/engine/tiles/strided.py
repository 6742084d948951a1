"""Entries of any stride and dtype, read and written where they are, for code that has no buffers."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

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


class Strided(NamedTuple):
    """As `Entries`, with a stride between the lanes that is known only at run time."""

    address: Any
    stride: Any
    ahead: Any
    missing: Vector
    lane_stride: Any

    @property
    def stored(self) -> np.dtype:
        return self.missing.dtype

    def _by_stride(self, forward: Any, backward: Any, otherwise: Any) -> Any:
        size, stride = self.stored.itemsize, self.lane_stride
        return branch(stride.equals(size), forward, lambda: branch(stride.equals(-size), backward, otherwise))

    def read(self, address: Word, count: Word) -> Vector:
        gather = functools.partial(_gather, address, self.lane_stride, count, self.missing, self.stored)
        if self.stored != self.missing.dtype:
            return gather()
        loaded: Vector = self._by_stride(
            lambda: load_first(address, count, self.missing),
            lambda: load_last(address, count, self.missing).reversed(),
            gather,
        )
        return loaded

    def write(self, address: Word, count: Word, x: Vector) -> None:
        self._by_stride(
            lambda: store_first(address, count, x),
            lambda: store_last(address, count, x.reversed()),
            lambda: _scatter(address, self.lane_stride, count, x),
        )


@functools.cache
def strided(stored: np.dtype, precision: np.dtype) -> type[Strided]:
    """The class for numbers of dtype `stored`. Only a class takes a dtype through Numba's typing."""
    return Strided if stored == precision else type(f"Strided_{stored}", (Strided,), {"stored": stored})
