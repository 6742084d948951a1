"""Run a kernel on rows. A thread has one item, and of a row as many columns as one load brings."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from numkern._ir.rows import Constants, RowWork, item_offset
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import select
from numkern._lanes.statements import steps, when
from numkern._lanes.values import FLOAT_TYPES, INT32, INT64, Mask, Scalar, Vector, Word, splat

from ..runtime import toolkit
from .instructions import block_index, divide, thread_index
from .memory import PACK_BYTES, Format, StoredFragment, Walk

_THREADS = 128


def _lanes_of(x: Vector | Mask) -> list[ir.Value]:
    return [x.builder.extract_element(x.llvm, INT32(k)) for k in range(x.llvm.type.count)]


class _Array:
    """An operand, as `Numbers` or as `Rows`."""

    def __init__(self, dtype: np.dtype, view: Sequence[Word], thread: _Thread) -> None:
        (self._first, *self._fields), self._thread, self._builder = view, thread, thread.zero.builder
        self._stored = Format(self._builder, dtype, thread.zero.dtype)

    def _address(self, item: Word) -> Word:
        return self._first + item_offset(item, self._fields)

    def _pack(self, item: Word, column: Word) -> tuple[Walk, StoredFragment]:
        stride, pack = self._fields[0], self._thread.zero.lanes
        left = (self._thread.row_length - column).minimum(pack)
        walk = Walk(pack, pack, left, left.like(pack), left.like(1))
        address = self._address(item) + column * stride
        return walk, StoredFragment(self._stored, walk, address, stride, mirrored=False)

    def integer(self, item: Word) -> Word:
        widen = self._builder.sext if self._stored.dtype.kind == "i" else self._builder.zext
        return Word(self._builder, widen(self._stored.read(self._address(item)).llvm, INT64))

    def set_integer(self, item: Word, integer: Word) -> None:
        self._stored.write(self._address(item), integer.llvm)

    def number(self, item: Word) -> Vector:
        number = self._stored.load(self._address(item))
        return Vector(self._builder, splat(self._builder, number.llvm, self._thread.zero.lanes))

    def set_number(self, item: Word, x: Vector) -> None:
        self._stored.store(self._address(item), Scalar(self._builder, _lanes_of(x)[0]))

    def load(self, item: Word, column: Word) -> Vector:
        (walk, stored), x = self._pack(item, column), self._thread.zero.llvm
        for k, number in enumerate(stored.load()):
            x = self._builder.insert_element(x, select(walk.has(k), number, 0).llvm, INT32(k))
        return Vector(self._builder, x)

    def store(self, item: Word, column: Word, x: Vector) -> None:
        self._pack(item, column)[1].store([Scalar(self._builder, lane) for lane in _lanes_of(x)])

    def prefetch(self, item: Word, column: Word) -> None:
        """A GPU runs other threads while one waits."""


class _Thread:
    tile_vectors = 1
    plain_terms = 0  # a thread waits for memory either way

    def __init__(self, item: Word, column: Word, row_length: Word, zero: Vector) -> None:
        self._item, self._column, self.row_length, self.zero = item, column, row_length, zero

    def items(self, count: Word | None = None) -> Iterator[Word]:
        if count is None:
            yield self._item
        else:
            with when(self._item < count):
                yield self._item

    dealt_items = items

    def columns(self) -> Iterator[Word]:
        yield self._column

    tiles = columns

    def vectors(self, tile: Word) -> Iterator[tuple[Word, Word]]:
        yield tile.like(0), tile

    def sparingly(self, column: Word) -> Iterator[Word]:
        whole, self.zero = self.zero, self.zero.pick([0])
        yield from steps(column, self.row_length.minimum(column + whole.lanes))
        self.zero = whole

    def any_lane(self, condition: Mask) -> Mask:
        return Mask(condition.builder, functools.reduce(condition.builder.or_, _lanes_of(condition)))


def _write_kernel(
    work: RowWork, pack: int, packs: Word, n: Constants, views: Sequence[Sequence[Word]]
) -> None:
    """The last three are the kernel's parameters."""
    builder = packs.builder
    number = block_index(builder) * _THREADS + thread_index(builder)
    splits_rows = any(work.kernel.operands().values()) and not work.kernel.whole_rows
    item, part = divide(number, packs) if splits_rows else (number, number.like(0))
    with when(item < n.items):
        zero = Vector(builder, ir.VectorType(FLOAT_TYPES[work.precision], pack)(None))
        thread = _Thread(item, part * pack, n.columns, zero)
        pairs = zip(work.operands, views, strict=True)
        work.kernel(thread, n, {each.name: _Array(each.dtype, view, thread) for each, view in pairs}).run()


def _function(work: RowWork, pack: int, gpu: Any) -> Any:
    label = f"{work.kernel.label()}_{work.precision}"
    variant = (
        work.kernel,
        work.precision,
        tuple((each.name, each.dtype, len(each.strides)) for each in work.operands),
    )
    arguments = 0, work.n, tuple((0, *operand.fields) for operand in work.operands)
    write = functools.partial(_write_kernel, work, pack)
    return toolkit.function_on(gpu, label, variant, write, arguments, _THREADS)


def plan_rows(work: RowWork, gpu: Any) -> Launcher:
    # One load brings a pack of the first operand that has rows, which is the table where there is one.
    first = next((name for name, has_columns in work.kernel.operands().items() if has_columns), None)
    sizes = [each.dtype.itemsize for each in work.operands if each.name == first]
    pack = PACK_BYTES // max(min([work.precision.itemsize, *sizes]), 2)
    packs = 1 if work.kernel.whole_rows else ceil_div(work.n.columns, pack)
    function, blocks = _function(work, pack, gpu), ceil_div(work.n.items * packs, _THREADS)

    def launch(arrays: tuple[Any, ...]) -> None:
        arguments: tuple[int, ...] = packs, *work.n
        for array, operand in zip(arrays, work.operands, strict=True):
            arguments += (gpu.address(array), *operand.fields)
        gpu.launch(function, blocks, _THREADS, arguments)

    return launch
