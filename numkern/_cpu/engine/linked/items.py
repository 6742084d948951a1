"""Turn a matrix kernel into a routine `(table, count)` that runs it on a line of items.

The table has a row for each input, constant and result. It holds the address, the stride from item to item, a
`ResultUse` if it is a result, and then the core's extents and strides.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import on_stack, read, write
from numkern._cpu.runtime.native import WORD, Words, allocate, release
from numkern._formulas.matrices import View
from numkern._ir.matrices import PADDED_BYTES, MatrixKernel
from numkern._lanes import Vector, select
from numkern._lanes.statements import rolled, steps, when
from numkern._lanes.values import FLOAT64, FLOAT_TYPES, INT64, Word, branch
from numkern._runtime.numba_internals import Code

from ..formats import read_as, write_as
from ..matrices.schedule import ALONE_BYTES
from ..matrices.storage import ENTRY_BYTES, InLanes
from ..matrices.wide import AlongRows
from .arrays import NdArray, either, packed_strides
from .linking import linked_routine
from .strided import convert

_STACK_BYTES = 4096
# The limit on the lanes' buffers, unless a kernel does enough with each number to be worth more.
_MOST_BYTES = 2**25
_MOST_EXTENT = 2**24  # kernels count in their own precision, and float32 holds no more than this exactly
NO_MEMORY, DECLINED = 1, 2


class ResultUse(enum.IntEnum):
    DROPPED = 0
    WRITTEN = 1
    ADDED = 2  # to float64 numbers, whatever the result's dtype is


class ItemsVariant(NamedTuple):
    """Everything that the code of a routine depends on."""

    kernel: MatrixKernel
    precision: np.dtype
    inputs: tuple[np.dtype, ...]  # the constants' dtypes follow the arrays'
    results: tuple[np.dtype, ...]
    shared: tuple[bool, ...] | None  # for each input, whether all items have one core; None for one at a time

    @property
    def lanes(self) -> int:
        return 1 if self.shared is None else ENTRY_BYTES // self.precision.itemsize

    @property
    def is_wide(self) -> bool:
        return self.shared is None and self.kernel.padded

    def storage(self, dtype: np.dtype, buffered: bool) -> InLanes:
        precision = self.precision
        widened = dtype.kind == "f" and dtype.itemsize < precision.itemsize
        if self.shared is not None:
            return InLanes(precision, None if buffered else dtype, widened)
        if self.is_wide:
            return AlongRows(precision, dtype, widened, PADDED_BYTES)
        return InLanes(precision, dtype, widened, ALONE_BYTES if self.kernel.large else precision.itemsize)


class _Row(NamedTuple):
    first: NdArray  # the first item's core
    item_stride: Word
    role: Word

    def core(self, item: Word) -> NdArray:
        return self.first._replace(address=self.first.address + item * self.item_stride)


def _addresses(source: NdArray, target: NdArray) -> Iterator[tuple[Word, Word]]:
    """For a `for` statement over the entries of two arrays of one shape."""
    if not source.ndim:
        yield source.address, target.address
        return
    for k in rolled(source.shape[0]):
        yield from _addresses(
            *(x.viewed(x.shape[1:], x.strides[1:], k * x.strides[0]) for x in (source, target))
        )


def _store(source: NdArray, target: NdArray, role: Word) -> None:
    builder = role.builder
    with when(role.equals(ResultUse.WRITTEN.value)):
        for start, end in _addresses(source, target):
            if target.dtype.kind == "i":  # kernels hold integers as floats
                write(end, builder.fptosi(read(start, FLOAT_TYPES[source.dtype]), INT64))
            else:
                convert(start, source.dtype, end, target.dtype)
    with when(role.equals(ResultUse.ADDED.value)):
        for start, end in _addresses(source, target):
            write_as(
                end, read_as(end, 1, FLOAT64, FLOAT64) + read_as(start, 1, source.dtype, FLOAT64), FLOAT64
            )


class _BufferedItems:
    """Runs a kernel on items in the lanes.

    Each result, and each input that the lanes do not share, has a buffer in the work space.
    """

    def __init__(self, form: ItemsVariant, table: Word) -> None:
        self._form, kernel, cells = form, form.kernel, map(Words(table).__getitem__, itertools.count())
        self._zero = self._nbytes = table.like(0)

        def row(axes: tuple[str, ...], dtype: np.dtype) -> _Row:
            address, item_stride, role, *rest = itertools.islice(cells, 3 + 2 * len(axes))
            shape, strides = tuple(rest[: len(axes)]), tuple(rest[len(axes) :])
            return _Row(NdArray(address, shape, strides, dtype), item_stride, role)

        cores = kernel.inputs + [()] * (len(form.inputs) - len(kernel.inputs))
        self._inputs = list(map(row, cores, form.inputs))
        self._results = list(map(row, kernel.results, form.results))
        self._sizes = {"block": table.like(InLanes.block)}
        for axes, each in zip(cores + kernel.results, self._inputs + self._results, strict=True):
            self._sizes |= {
                name: n for name, n in zip(axes, each.first.shape, strict=True) if name not in self._sizes
            }
        shared = form.shared or [True] * len(cores)
        self._incoming = [
            None if one else self._buffer(x.first.shape) for x, one in zip(self._inputs, shared, strict=True)
        ]
        self._outgoing = [self._result_buffer(each) for each in self._results]
        self._scratch = [self._scratch_buffer(axes) for axes in kernel.scratch]

    def _buffer(self, shape: Sequence[Word], room: Sequence[Word] = (), needed: Word | int = 1) -> NdArray:
        """Of the first lane, with its offset in the work space for an address. It may have more `room`."""
        form, room = self._form, tuple(room or shape)
        entry = self._zero.like(form.lanes * form.precision.itemsize)
        buffer = NdArray(self._nbytes, tuple(shape), packed_strides(room, entry), form.precision)
        self._nbytes += (math.prod(room, start=entry) * needed + (ENTRY_BYTES - 1)) & -ENTRY_BYTES
        return buffer

    def _scratch_buffer(self, axes: tuple[str, ...]) -> NdArray:
        shape = [self._zero.like(int(name)) if name.isdigit() else self._sizes[name] for name in axes]
        vector = PADDED_BYTES // self._form.precision.itemsize if self._form.is_wide else 1
        return self._buffer(shape, [*shape[:-1], (shape[-1] + (vector - 1)) & -vector])

    def _may_skip_buffer(self, result: _Row) -> bool:
        return self._form.shared is None and result.first.dtype == self._form.precision

    def _result_buffer(self, result: _Row) -> NdArray:
        if not self._may_skip_buffer(result):
            return self._buffer(result.first.shape)
        return self._buffer(
            result.first.shape, needed=select(result.role.equals(ResultUse.WRITTEN.value), 0, self._zero + 1)
        )

    def _view(self, array: NdArray, dtype: np.dtype, buffered: bool) -> View:
        return View(self._form.storage(dtype, buffered), array.address, array.shape, array.strides)

    def _lane(self, buffer: NdArray, offset: Word, lane: Word | int = 0) -> NdArray:
        return buffer._replace(address=offset + buffer.address + lane * buffer.dtype.itemsize)

    def _argument(self, k: int, item: Word, count: Word, space: Word) -> View | Vector:
        given, buffer = self._inputs[k], self._incoming[k]
        if buffer is None:
            view = self._view(given.core(item), given.first.dtype, False)
        else:
            with when(item.equals(0) | ~given.item_stride.equals(0)):
                for lane in rolled(item.like(self._form.lanes)):  # lanes beyond the last item repeat it
                    core = given.core((item + lane).minimum(count - 1))
                    for start, end in _addresses(core, self._lane(buffer, space, lane)):
                        convert(start, core.dtype, end, buffer.dtype)
            view = self._view(self._lane(buffer, space), given.first.dtype, True)
        return view if view.shape else view.storage.read(view.address)

    def _take_step(self, item: Word, count: Word, space: Word) -> None:
        form, own = self._form, len(self._form.kernel.inputs)
        arguments = [self._argument(k, item, count, space) for k in range(len(self._inputs))]
        targets, roles = [], []
        for result, buffer in zip(self._results, self._outgoing, strict=True):
            target, role = self._lane(buffer, space), result.role
            if self._may_skip_buffer(result):
                in_place = role.equals(ResultUse.WRITTEN.value)
                target, role = result.core(item).if_else(in_place, target), select(in_place, 0, role)
            targets.append(self._view(target, form.precision, True))
            roles.append(role)
        scratch = [self._view(self._lane(each, space), form.precision, True) for each in self._scratch]
        filled = [view for view in targets if view.shape]
        numbers = form.kernel.trace([*arguments[:own], *filled, *scratch, *arguments[own:]])
        for view, number in zip((view for view in targets if not view.shape), numbers, strict=True):
            view.storage.write(view.address, number)
        for result, buffer, role in zip(self._results, self._outgoing, roles, strict=True):
            for lane in rolled((count - item).minimum(form.lanes)) if form.lanes > 1 else [0]:
                _store(self._lane(buffer, space, lane), result.core(item + lane), role)

    def _decline_if_too_large(self) -> None:
        kernel, zero = self._form.kernel, self._zero
        too_large = [extent > _MOST_EXTENT - 1 for extent in self._sizes.values()]
        if kernel.padded or not kernel.large:
            too_large.append(self._nbytes > _MOST_BYTES)
        with when(either(too_large, zero)):
            zero.builder.ret(INT64(DECLINED))

    def run(self, count: Word) -> Word:
        if self._form.shared is not None:
            self._decline_if_too_large()
        nbytes = self._nbytes + ENTRY_BYTES
        stack = on_stack(count.builder, ir.ArrayType(INT64, _STACK_BYTES // WORD))
        memory: Word = branch(nbytes > _STACK_BYTES, lambda: allocate(nbytes), lambda: stack)
        for item in steps(0, select(memory.equals(0), 0, count), self._form.lanes):
            self._take_step(item, count, (memory + (ENTRY_BYTES - 1)) & -ENTRY_BYTES)
        with when(nbytes > _STACK_BYTES):
            release(memory)
        return select(memory.equals(0), NO_MEMORY, self._zero)


@functools.cache
def items_routine(form: ItemsVariant) -> Code:
    """It returns 0 or `NO_MEMORY`. A form with lanes may have `DECLINED` items that are too large."""

    def on_items(table: Word, count: Word) -> Word:
        return _BufferedItems(form, table).run(count)

    return linked_routine(on_items, form.kernel.name, form)
