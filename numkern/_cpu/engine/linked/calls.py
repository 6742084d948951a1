"""From Numba's arrays to a table of operands on the stack, and a call to a sweep by its symbol."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from numkern._cpu.runtime.compiler import routine
from numkern._cpu.runtime.memory import on_stack, read, write
from numkern._cpu.runtime.native import WORD, invoke
from numkern._lanes import select
from numkern._lanes.values import FLOAT_TYPES, INT64, Word
from numkern._runtime.numba_internals import Code, as_dtype, borrowed, declared_function, unpack_tuple

from .driver import OPERAND, drive
from .sweeps import Sweep, row_routine, sweep_routine


class Plan(NamedTuple):
    """A call that has been checked. One dimension counts as one row."""

    result: Any  # an array, or None for a number
    rows: int
    columns: int
    axis: int


def words_of(builder: ir.IRBuilder, values: ir.Value) -> list[Word]:
    return [Word(builder, each) for each in unpack_tuple(builder, values)]


@intrinsic
def extents(typing: Any, inputs: Any) -> Any:
    """The rows and columns that a tuple of inputs broadcasts to, with -1 where it does not."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        common = [Word(builder, INT64(1))] * 2
        for kind, value in zip(inputs, unpack_tuple(builder, arguments[0]), strict=True):
            if isinstance(kind, types.Array):
                shape = words_of(builder, context.make_array(kind)(context, builder, value).shape)
                for k, extent in enumerate(shape, 2 - kind.ndim):
                    fits = extent.equals(1) | extent.equals(common[k])
                    common[k] = select(common[k].equals(1), extent, select(fits, common[k], -1))
        return context.make_tuple(builder, signature.return_type, [extent.llvm for extent in common])

    return types.UniTuple(types.int64, 2)(inputs), lower


def linked_address(context: Any, builder: ir.IRBuilder, wanted: Code, count: int = 3) -> Word:
    """Link a routine of `count` words into the function being compiled, and give its address there."""
    context.add_linking_libs([wanted.library])
    signature = ir.FunctionType(INT64, [INT64] * count)
    return Word(builder, builder.ptrtoint(declared_function(builder.module, signature, wanted.symbol), INT64))


class _Array(NamedTuple):
    address: Word
    strides: list[Word]  # from row to row and from column to column; 0 where it is broadcast
    dtype: np.dtype


def _array(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value, precision: np.dtype) -> _Array:
    zero = Word(builder, INT64(0))
    if not isinstance(kind, types.Array):
        address = on_stack(builder, FLOAT_TYPES[precision])
        if kind != types.none:
            write(address, context.cast(builder, value, kind, from_dtype(precision)))
        return _Array(address, [zero, zero], precision)
    array = context.make_array(kind)(context, builder, value)
    axes = zip(words_of(builder, array.shape), words_of(builder, array.strides), strict=True)
    strides = [zero] * (2 - kind.ndim) + [select(extent.equals(1), zero, stride) for extent, stride in axes]
    return _Array(Word(builder, builder.ptrtoint(array.data, INT64)), strides, as_dtype(kind.dtype))


def _table(builder: ir.IRBuilder, operands: list[_Array]) -> Word:
    table = on_stack(builder, ir.ArrayType(INT64, len(operands) * OPERAND.itemsize // WORD))
    for k, (address, strides, dtype) in enumerate(operands):
        for field, value in enumerate((address, *strides, dtype.itemsize, 0)):
            write(table + (k * OPERAND.itemsize + field * WORD), table.like(value).llvm)
    return table


@functools.cache
def launcher(sweep: Sweep, precision: np.dtype, ndim: int, driven: bool) -> Any:
    """A function `(inputs, plan, reverse, exclusive)` for `@njit` code, which gives the sweep's result.

    A call that is not `driven` goes straight to the sweep: it is
    one slice, in order, into a new result.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        result, *numbers = unpack_tuple(builder, arguments[1])
        rows, columns, axis = (Word(builder, number) for number in numbers)
        result_kind = signature.args[1][0]
        given = zip(signature.args[0], unpack_tuple(builder, arguments[0]), strict=True)
        inputs = [_array(context, builder, kind, x, precision) for kind, x in given]
        out = _array(context, builder, result_kind, result, precision)
        if ndim == 2 and getattr(result_kind, "ndim", 0) == 1:  # it lies along the axis that was kept
            stride = out.strides[1]
            out = out._replace(strides=[select(axis.equals(k), stride, 0) for k in (1, 0)])
        operands = [*inputs, out]
        table, dtypes = _table(builder, operands), tuple(operand.dtype for operand in operands)
        link = functools.partial(linked_address, context, builder)
        if driven:
            horizontal = link(sweep_routine(sweep, dtypes, True))
            vertical = link(sweep_routine(sweep, dtypes, False)) if ndim == 2 else horizontal
            flags = (Word(builder, builder.zext(flag, INT64)) for flag in arguments[2:])
            job = horizontal, vertical, table, table.like(len(operands)), rows, columns, axis, *flags
            with builder.if_then((invoke(link(routine(drive), len(job)), job) > 0).llvm, likely=False):
                context.call_conv.return_user_exc(builder, MemoryError, ("no memory for a copy",))
        else:
            is_row = dtypes == (precision, precision) and getattr(signature.args[0][0], "layout", "") == "C"
            direct = row_routine(sweep, precision) if is_row else sweep_routine(sweep, dtypes, True)
            invoke(link(direct), (table, rows, columns))
        if result_kind == types.none:
            return read(out.address, FLOAT_TYPES[precision])
        return borrowed(context, builder, result_kind, result)

    def launch(typing: Any, inputs: Any, plan: Any, reverse: Any, exclusive: Any) -> Any:
        result = from_dtype(precision) if plan[0] == types.none else plan[0]
        return result(inputs, plan, types.boolean, types.boolean), lower

    return intrinsic(launch)
