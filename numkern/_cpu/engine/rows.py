"""Run a kernel on rows. A thread has a range of items, and takes their columns a vector at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._ir.matrices import Shape
from numkern._ir.placeholders import OpenLauncher, Placeholder
from numkern._ir.rows import Constants, RowKernel, RowWork, item_offset
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import Vector, any_lane, select
from numkern._lanes.statements import steps
from numkern._lanes.target import REGISTER_BYTES, VECTOR_BYTES
from numkern._lanes.values import INT64, Word, branch, call_llvm, zeros

from ..runtime import memory, parallel
from ..runtime.compiler import traced_task
from ..runtime.memory import read, write
from ..runtime.native import WORD, Table, array_data
from .formats import read_as, write_as
from .transposing import joined

_STEP_BYTES = 96  # finding a row costs as much as reading this much of it
# The bytes of the two parts of a fitted kernel's vector. Up to eight registers of sums stay in registers.
_SPLITS = [
    split
    for split in [(4, 4), (8, 8), (16, 16), (32, 32), (64, 32), (64, 64), (128, 64), (128, 128)]
    if sum(split) <= 8 * REGISTER_BYTES
]
_KINDS_KEPT = 1024
_STRIPES = 16  # items that are dealt out in turn reach up to this many threads


class OperandFormat(NamedTuple):
    """All of an operand's layout that shapes the code."""

    name: str
    dtype: np.dtype
    rank: int
    adjacent: bool  # whether a row's numbers are
    constant: bool  # whether a row repeats one number
    packed: bool  # whether it is single numbers, side by side


def _storages(work: RowWork) -> Iterator[OperandFormat]:
    for name, dtype, stride, strides, _ in work.operands:
        packed = not work.kernel.operands()[name] and strides == (dtype.itemsize,)
        yield OperandFormat(name, dtype, len(strides), stride == dtype.itemsize, stride == 0, packed)


class _Part(NamedTuple):
    """Lanes of a vector that lie side by side in a row."""

    lanes: range
    column: Word  # of the first
    left: Word  # how many of them the row fills, or more


class _Array:
    """An operand, as `Numbers` or as `Rows`."""

    def __init__(self, storage: OperandFormat, first: Word, fields: list[Word], thread: _Thread) -> None:
        self._storage, self._dtype, self._first, self._fields = storage, storage.dtype, first, fields
        self._parts, self._zero, self._builder = thread.parts, thread.zero, first.builder
        self._raw = ir.IntType(8 * storage.dtype.itemsize)
        self._stride = storage.dtype.itemsize if storage.adjacent else fields[0]

    def _address(self, item: Word) -> Word:
        if not self._storage.packed:
            return self._first + item_offset(item, self._fields)
        # By indexing a pointer, because LLVM vectorises no loop over addresses that are sums of integers.
        builder = self._builder
        numbers = builder.inttoptr(self._first.llvm, self._raw.as_pointer())
        return Word(builder, builder.ptrtoint(builder.gep(numbers, [item.llvm], inbounds=True), INT64))

    def _in_every_lane(self, address: Word) -> Vector:
        return read_as(address, 1, self._dtype, self._zero.dtype).pick([0] * self._zero.lanes)

    def _stage(self, lanes: int) -> Word:
        """Zeroed room on the stack, for numbers that cannot move as one vector."""
        room = ir.VectorType(self._raw, lanes)
        write(address := memory.on_stack(self._builder, room), room(None))
        return address

    def _places(self, address: Word, stage: Word, part: _Part) -> Iterator[tuple[Word, Word]]:
        """Where each of a part's numbers is in the array, and on the stage."""
        for lane in steps(0, part.left.minimum(len(part.lanes))):
            yield address + lane * self._stride, stage + lane * self._dtype.itemsize

    def integer(self, item: Word) -> Word:
        builder, raw = self._builder, read(self._address(item), self._raw)
        if not self._dtype.isnative:
            raw = call_llvm(builder, f"llvm.bswap.{raw.type}", raw.type, raw)
        return Word(builder, (builder.sext if self._dtype.kind == "i" else builder.zext)(raw, INT64))

    def set_integer(self, item: Word, integer: Word) -> None:
        write(self._address(item), integer.llvm)

    def number(self, item: Word) -> Vector:
        return self._in_every_lane(self._address(item))

    def set_number(self, item: Word, x: Vector) -> None:
        write_as(self._address(item), x.pick([0]), self._dtype)

    def _start_of(self, item: Word, part: _Part) -> Word:
        """The column's offset comes first, so that a loop over items adds it once."""
        return (self._first + part.column * self._stride) + item_offset(item, self._fields)

    def _load_part(self, item: Word, part: _Part) -> Vector:
        address, left, zero = self._start_of(item, part), part.left, self._zero.pick(part.lanes)
        if self._storage.constant:
            x = self._in_every_lane(address).pick(part.lanes)
            return select(memory.first_lanes(left.minimum(zero.lanes), zero), x, 0)
        if self._storage.adjacent and self._dtype == zero.dtype:
            return memory.load_first(address, left, zero)

        def decode(source: Word) -> Vector:
            return read_as(source, zero.lanes, self._dtype, zero.dtype)

        def staged() -> Vector:
            for stored, spare in self._places(address, stage := self._stage(zero.lanes), part):
                write(spare, read(stored, self._raw))
            return decode(stage)

        return (
            branch(left < zero.lanes, staged, lambda: decode(address)) if self._storage.adjacent else staged()
        )

    def load(self, item: Word, column: Word) -> Vector:
        parts = [self._load_part(item, part) for part in self._parts(column)]
        # Lanes that no part has are -0, which the compiler need not add.
        return joined([x.pick([min(lane, x.lanes) for lane in range(parts[0].lanes)], -0.0) for x in parts])

    def _store_part(self, item: Word, part: _Part, x: Vector) -> None:
        address = self._start_of(item, part)

        def staged() -> None:
            write_as(stage := self._stage(x.lanes), x, self._dtype)
            for stored, spare in self._places(address, stage, part):
                write(stored, read(spare, self._raw))

        if not self._storage.adjacent:
            staged()
        elif self._dtype == x.dtype:
            memory.store_first(address, part.left, x)
        else:
            branch(part.left < x.lanes, staged, lambda: write_as(address, x, self._dtype))

    def store(self, item: Word, column: Word, x: Vector) -> None:
        for part in self._parts(column):
            self._store_part(item, part, x.pick(part.lanes))

    def prefetch(self, item: Word, column: Word) -> None:
        if self._storage.adjacent and self._storage.rank == 1:
            size, parts = self._dtype.itemsize, self._parts(column)
            for offset in range(0, parts[-1].lanes.stop * size, memory.CACHE_LINE):
                part = parts[offset >= len(parts[0].lanes) * size]
                memory.prefetch_line(self._start_of(item, part) + (offset - part.lanes.start * size), level=1)
            if len(parts) == 1:  # rows seldom start on a line, but sums have no load to spare for the last
                memory.prefetch_line(self._start_of(item, part) + (len(part.lanes) * size - 1), level=1)


class _Thread:
    tile_vectors = 16
    plain_terms = 16  # which keeps them within a few eps
    any_lane = staticmethod(any_lane)

    def __init__(
        self, n: Constants, start: Word, stop: Word, zero: Vector, overlaps: bool, split: Shape
    ) -> None:
        self._n, self._range, self.zero, self._overlaps, self._split = n, (start, stop), zero, overlaps, split
        self._span = sum(split) or zero.lanes  # the columns of a vector

    def parts(self, column: Word) -> list[_Part]:
        """Of the vector at `column`. In a row that is too short, two parts overlap and so need no mask."""
        columns = self._n.columns
        if not self._split:
            return [_Part(range(self._span), column, columns if self._overlaps else columns - column)]
        first, second = self._split
        later = column + (columns - second).minimum(first)
        return [
            _Part(range(first), column, column.like(first)),
            _Part(range(first, self._span), later, column.like(second)),
        ]

    def items(self, count: Word | None = None) -> Iterator[Word]:
        start, stop = self._range
        if count is not None:
            start, stop = (divmod(edge * count, self._n.items)[0] for edge in self._range)
        return steps(start, stop)

    def dealt_items(self) -> Iterator[Word]:
        for stripe in self.items(self._n.items.like(_STRIPES)):
            yield from steps(stripe, self._n.items, _STRIPES)

    def _overlapping(self, column: Word) -> Word:
        """A row's last vector overlaps the one before, and so needs no mask."""
        last = self._n.columns - self._span
        return column.minimum(select(last > 0, last, 0))

    def columns(self) -> Iterator[Word]:
        return map(self._overlapping, steps(0, self._n.columns, self._span))

    def tiles(self) -> Iterator[Word]:
        return steps(0, self._n.columns, self.tile_vectors * self._span)

    def vectors(self, tile: Word) -> Iterator[tuple[Word, Word]]:
        span = self._span
        for k in steps(0, divmod(self._n.columns - tile + (span - 1), span)[0].minimum(self.tile_vectors)):
            yield k, self._overlapping(tile + k * span)

    def sparingly(self, column: Word) -> Iterator[Word]:
        yield column


def row_task(
    kernel: type[RowKernel],
    precision: np.dtype,
    lanes: int,
    storages: tuple[OperandFormat, ...],
    split: Shape = (),
) -> Callable[[Word, Word, Word, Word], None]:
    """With a `split`, a vector has two parts of these many lanes, and a row must be as long as the first."""

    def body(job: Word, arrays: Word, start: Word, stop: Word) -> None:
        # The job is read once, so that loops keep it in registers.
        cells = (memory.read_word(job + WORD * k) for k in itertools.count())
        n = Constants(*itertools.islice(cells, len(Constants._fields)))
        zero, operands = zeros(job.builder, precision, lanes), {}
        thread = _Thread(n, start, stop, zero, not kernel.whole_rows, split)
        for k, storage in enumerate(storages):
            fields = list(itertools.islice(cells, 2 * storage.rank))
            operands[storage.name] = _Array(storage, array_data(arrays, k), fields, thread)
        kernel(thread, n, operands).run()

    return body


@functools.cache
def _compiled(kernel: type[RowKernel], *variant: Any) -> int:
    return traced_task(row_task(kernel, *variant), kernel.label(), kernel, *variant)


def _vector_for(work: RowWork) -> tuple[int, Shape]:
    """Its lanes, and those of its two parts if it is split."""
    size = work.precision.itemsize
    if not work.kernel.fitted:
        return VECTOR_BYTES // size, ()
    row_bytes = work.n.columns * size
    if not (fitting := [split for split in _SPLITS if size <= split[0] <= row_bytes]):
        return 1, ()  # the rows are empty
    first, second = min(
        fitting, key=lambda split: ceil_div(row_bytes, sum(split)) * (sum(split) + _STEP_BYTES)
    )
    return 2 * first // size, (first // size, second // size)


def _plan(work: RowWork, nbytes: int) -> OpenLauncher:
    lanes, split = _vector_for(work)
    task = _compiled(work.kernel, work.precision, lanes, tuple(_storages(work)), split)  # type: ignore[arg-type]
    job = Table([[*work.n, *(field for operand in work.operands for field in operand.fields)]])
    return parallel.launcher(task, job, work.n.items, nbytes)


@functools.lru_cache(_KINDS_KEPT)
def _open_plan(work: RowWork) -> OpenLauncher:
    n = Constants(*(Placeholder(1, k) for k in range(len(work.n))))
    return _plan(work._replace(n=n._replace(columns=work.n.columns)), 0)


def plan_any_count(work: RowWork) -> OpenLauncher:
    """On one thread, for any `n` that has these columns. A launch's numbers are that `n`."""
    return _open_plan(work._replace(n=Constants(0, work.n.columns)))  # type: ignore[arg-type]


def plan_rows(work: RowWork) -> Launcher:
    nbytes = max(work.n.items, work.n.entries) * work.n.columns * work.precision.itemsize
    if nbytes < parallel.SERIAL_BYTES:
        return functools.partial(plan_any_count(work), *map(int, work.n))
    return _plan(work, nbytes)
