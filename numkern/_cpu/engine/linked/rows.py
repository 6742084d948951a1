"""Launch a kernel on the rows of tables, or the sort of their indices, from a `Frame`."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from numkern._cpu.kernels.indices import DIGIT_BITS, sort_entries
from numkern._ir.rows import Constants, RowKernel
from numkern._lanes.statements import when
from numkern._lanes.target import lanes
from numkern._lanes.values import INT64, Word, branch, call_llvm
from numkern._runtime.numba_internals import Code

from ..rows import OperandFormat, row_task
from .arrays import INDEX, NdArray, either
from .frames import Frame
from .linking import linked_routine
from .slices import packed


def _routine(kernel: type[RowKernel], precision: np.dtype, storages: tuple[OperandFormat, ...]) -> Code:
    variant = kernel, precision, lanes(precision), storages
    return linked_routine(row_task(*variant), kernel.label(), *variant)


def _as_rows(array: NdArray) -> NdArray:
    """With one axis of items, if that takes no copy."""
    if array.ndim == 1:
        return array.with_axis(0)
    if array.ndim > 2 and array.is_packed:
        items = array._replace(shape=array.shape[:-1]).size
        return NdArray.packed(array.address, (items, array.shape[-1]), array.dtype)
    return array


def run_rows(
    frame: Frame, kernel: type[RowKernel], precision: np.dtype, n: Constants, **given: NdArray | None
) -> None:
    """The keywords are the kernel's operands, or None. Numbers that it writes must be packed."""
    has_columns, zero = kernel.operands(), frame.zero
    operands = {
        name: _as_rows(array) if has_columns[name] else packed(frame, array, array.dtype).flat()
        for name, array in given.items()
        if array is not None
    }
    kernel.check_operands(list(operands))
    fields: list[Word | int] = []
    for name, (_, shape, strides, _, _) in operands.items():
        fields += [*strides[::-1], *shape[-2:0:-1]] if has_columns[name] else [0, *strides]
    unsure = {name: array for name, array in operands.items() if not array.is_packed}

    def launch(adjacent: bool) -> None:
        storages = tuple(
            OperandFormat(
                name,
                x.dtype,
                max(x.ndim - 1, 1),
                adjacent or name not in unsure,
                False,
                not has_columns[name],
            )
            for name, x in operands.items()
        )
        addresses = frame.table([array.address for array in operands.values()])
        frame.call(_routine(kernel, precision, storages), frame.table([*n, *fields]), addresses, 0, n.items)

    with when((zero.like(n.items) > 0) & (zero.like(n.columns) > 0)):
        if unsure:
            apart = either((~x.strides[-1].equals(x.dtype.itemsize) for x in unsure.values()), zero)
            branch(apart, lambda: launch(False), lambda: launch(True))
        else:
            launch(True)


def sorted_runs(frame: Frame, ids: NdArray, rows: Word) -> dict[str, NdArray]:
    """The results of the kernel `Sort`, by name."""
    entries, one = ids.size, frame.zero + 1
    unused = call_llvm(frame.builder, "llvm.ctlz.i64", INT64, (rows | 1).llvm, ir.IntType(1)(0))
    key_bits = 64 - Word(frame.builder, unused)
    passes = divmod(key_bits + (DIGIT_BITS - 1), DIGIT_BITS)[0]
    bits, most = divmod(key_bits + passes - 1, passes)[0], entries.minimum(rows)
    lengths = {
        "order": entries,
        "starts": most,
        "targets": most,
        "found": one,
        "spare": entries,
        "places": one << bits,
    }
    made = {name: frame.temporary((length,), INDEX) for name, length in lengths.items()}
    addresses = frame.table([array.address for array in (ids, *made.values())])
    frame.call(linked_routine(sort_entries), frame.table([entries, passes, bits]), addresses, 0, 1)
    return {name: made[name] for name in ("order", "starts", "targets", "found")}
