"""Run a formula for one matrix on a single item, from a user's `@njit` code."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from numkern._cpu.runtime.memory import on_stack, read, write
from numkern._cpu.runtime.native import allocate, invoke, read_fields, release, write_fields
from numkern._formulas.matrices import View, when
from numkern._ir.matrices import MatrixKernel
from numkern._lanes import Vector
from numkern._lanes.values import FLOAT_TYPES, INT64, Word
from numkern._runtime.numba_internals import Code, as_dtype, empty_array, unpack_tuple

from ..matrices.storage import InLanes
from .linking import linked_address, linked_routine


def words_of(builder: ir.IRBuilder, values: ir.Value) -> list[Word]:
    return [Word(builder, each) for each in unpack_tuple(builder, values)]


class _Core(NamedTuple):
    """A row of the table that a routine reads. A vector or a number uses only the fields that it needs."""

    address: Any
    rows: Any
    columns: Any
    row_stride: Any
    column_stride: Any


def _routine(kernel: MatrixKernel, precision: np.dtype, dtypes: tuple[np.dtype, ...]) -> Code:
    """Takes a table of cores: the inputs, the constants, the results and the scratch. `dtypes` are theirs."""
    constants = [()] * (len(dtypes) - len(kernel.inputs + kernel.results + kernel.scratch))
    axes = kernel.inputs + constants + kernel.results + kernel.scratch

    def emit(table: Word) -> None:
        operands: list[View | Vector] = []
        targets = []
        for k, (names, dtype) in enumerate(zip(axes, dtypes, strict=True)):
            core, ndim = read_fields(_Core, table, k), len(names)
            storage = InLanes(precision, dtype, dtype != precision, entry_bytes=precision.itemsize)
            if ndim:
                operands.append(View(storage, core.address, core[1 : 1 + ndim], core[3 : 3 + ndim]))
            elif k < len(kernel.inputs + constants):
                operands.append(storage.read(core.address))
            else:
                targets.append((storage, core.address))
        first, last = len(kernel.inputs), len(kernel.inputs + constants)
        numbers = kernel.trace(operands[:first] + operands[last:] + operands[first:last])
        for (storage, address), number in zip(targets, numbers, strict=True):
            storage.write(address, number)

    return linked_routine(emit, f"{kernel.name}.alone", kernel, precision, dtypes)


class _Call:
    """Writes the instructions that gather one call's cores."""

    def __init__(self, context: Any, builder: ir.IRBuilder, precision: np.dtype) -> None:
        self._context, self._builder, self._precision = context, builder, precision
        self._zero = Word(builder, INT64(0))
        self._sizes = {"block": self._zero.like(InLanes.block)}
        self.cores: list[_Core] = []
        self.dtypes: list[np.dtype] = []

    def _add(self, address: Word, shape: list[Word], strides: list[Word], dtype: np.dtype) -> None:
        unused = [self._zero] * (2 - len(shape))
        self.cores.append(_Core(address, *shape, *unused, *strides, *unused))
        self.dtypes.append(dtype)

    def _shape(self, names: tuple[str, ...]) -> list[Word]:
        return [self._sizes[name] if name in self._sizes else self._zero.like(int(name)) for name in names]

    def add_array(self, names: tuple[str, ...], kind: Any, value: ir.Value) -> None:
        array = self._context.make_array(kind)(self._context, self._builder, value)
        shape, strides = (words_of(self._builder, each) for each in (array.shape, array.strides))
        self._sizes.update(zip(names, shape, strict=True))
        self._add(
            Word(self._builder, self._builder.ptrtoint(array.data, INT64)),
            shape,
            strides,
            as_dtype(kind.dtype),
        )

    def add_number(self) -> Word:
        address = on_stack(self._builder, FLOAT_TYPES[self._precision])
        self._add(address, [], [], self._precision)
        return address

    def add_new_array(self, names: tuple[str, ...], kind: Any) -> ir.Value:
        shape = [extent.llvm for extent in self._shape(names)]
        value = empty_array(self._context, self._builder, kind, shape)
        self.add_array(names, kind, value)
        return value

    def add_scratch(self, cores: list[tuple[str, ...]]) -> Word:
        """Gives the memory to release, which is 0 if there was none to be had."""
        size, shapes = self._zero.like(self._precision.itemsize), list(map(self._shape, cores))
        memory: Word = allocate(sum((math.prod(shape, start=size) for shape in shapes), size))
        address = memory
        for shape in shapes:
            self._add(address, shape, [size * shape[-1], size][-len(shape) :], self._precision)
            address += math.prod(shape, start=size)
        return memory

    def run(self, kernel: MatrixKernel) -> None:
        cells = [cell for core in self.cores for cell in core]
        table = on_stack(self._builder, ir.ArrayType(INT64, len(cells)))
        write_fields(table, cells)
        code = _routine(kernel, self._precision, tuple(self.dtypes))
        invoke(linked_address(self._context, self._builder, code, 1), (table,))


@functools.cache
def on_one_item(kernel: MatrixKernel, precision: np.dtype) -> Any:
    """A function for `@njit` code that takes a tuple of the kernel's inputs and then its constants.

    It gives the result, or a tuple of them, as new arrays and numbers of `precision`. An input may have any
    strides and real dtype. The shapes must fit: kernels check nothing.
    """
    number = from_dtype(precision)
    results = [types.Array(number, len(names), "C") if names else number for names in kernel.results]

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        call, given = _Call(context, builder, precision), unpack_tuple(builder, arguments[0])
        for k, (kind, value) in enumerate(zip(signature.args[0], given, strict=True)):
            if isinstance(kind, types.Array):
                call.add_array(kernel.inputs[k], kind, value)
            else:
                write(call.add_number(), context.cast(builder, value, kind, number))
        places = [
            call.add_new_array(names, kind) if names else call.add_number()
            for names, kind in zip(kernel.results, results, strict=True)
        ]
        if kernel.scratch:
            memory = call.add_scratch(kernel.scratch)
            with when(memory.equals(0), likely=False):
                context.call_conv.return_user_exc(builder, MemoryError, ("no memory to work in",))
        call.run(kernel)
        if kernel.scratch:
            release(memory)
        values = [read(each, FLOAT_TYPES[precision]) if isinstance(each, Word) else each for each in places]
        return context.make_tuple(builder, signature.return_type, values) if len(values) > 1 else values[0]

    def launch(typing: Any, inputs: Any) -> Any:
        return (types.Tuple(results) if len(results) > 1 else results[0])(inputs), lower

    return intrinsic(launch)
