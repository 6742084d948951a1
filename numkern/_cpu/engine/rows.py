"""What a kernel on rows is written with: readers and writers made for its operands' dtypes and layouts.

Each takes `at`, the operands' addresses and strides. An operand that the work lacks reads as a default and
ignores writes, so one kernel serves every set of options and the compiler drops the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._ir.rows import RowOperand, RowWork, Sizes
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import Vector
from numkern._lanes.target import VECTOR_BYTES
from numkern._lanes.values import INT64, Word, branch, call_llvm, zeros
from numkern._runtime.numba_internals import for_range

from ..runtime import parallel
from ..runtime.compiler import inline, routine
from ..runtime.memory import (
    CACHE_LINE,
    load_first,
    on_stack,
    prefetch_line,
    read,
    read_word,
    store_first,
    write,
)
from ..runtime.native import WORD, Table, array_data
from ..runtime.tracing import traced
from .formats import read_as, write_as

Body = Callable[[Sizes, Any, int, int], None]
Reader = Callable[..., Any]
_STEP_BYTES = 96  # finding a row costs as much as reading this much of it
_SIZES = len(Sizes._fields)


class Form(NamedTuple):
    """All of an operand that shapes the code."""

    dtype: np.dtype
    rank: int
    adjacent: bool  # whether a row's numbers are
    constant: bool  # whether a row repeats one number
    packed: bool  # whether it is single numbers, side by side

    @classmethod
    def of(cls, operand: RowOperand) -> Form:
        stride, size = operand.column_stride, operand.dtype.itemsize
        packed = not operand.has_columns and operand.strides == (size,)
        return cls(operand.dtype, len(operand.strides), stride == size, stride == 0, packed)


def _item_address(view: tuple[Word, ...], item: Word) -> Word:
    address, rank, builder = view[0], (len(view) - 1) // 2, item.builder
    strides, extents = view[2 : 2 + rank], view[2 + rank :]
    for stride, extent in zip(strides, extents, strict=False):
        rest = Word(builder, builder.udiv(item.llvm, extent.llvm))
        address, item = address + (item - rest * extent) * stride, rest
    return address + item * strides[-1]


def _packed_address(first: Word, item: Word, dtype: np.dtype) -> Word:
    """By indexing a pointer, because LLVM vectorises no loop over addresses that are sums of integers."""
    builder = item.builder
    numbers = builder.inttoptr(first.llvm, ir.IntType(8 * dtype.itemsize).as_pointer())
    return Word(builder, builder.ptrtoint(builder.gep(numbers, [item.llvm], inbounds=True), INT64))


def _stage(builder: ir.IRBuilder, dtype: np.dtype, count: int) -> Word:
    """Zeroed room on the stack, for numbers that cannot move as one vector."""
    room = ir.VectorType(ir.IntType(8 * dtype.itemsize), count)
    address = on_stack(builder, room)
    write(address, room(None))
    return address


def _move(source: Word, source_stride: Any, target: Word, target_stride: Any, count: Word, size: int) -> None:
    with for_range(count.builder, count.llvm) as loop:
        lane = Word(count.builder, loop.index)
        write(target + lane * target_stride, read(source + lane * source_stride, ir.IntType(8 * size)))


class Operands:
    compiled = staticmethod(inline)

    def __init__(self, precision: np.dtype, lanes: int, forms: tuple[tuple[str, Form], ...]) -> None:
        self.precision, self.lanes, self._forms = precision, lanes, dict(forms)

    def _zeros(self, anchor: Word) -> Vector:
        return zeros(anchor.builder, self.precision).pick([0] * self.lanes)

    def __contains__(self, name: str) -> bool:
        return name in self._forms

    def _address(self, name: str, at: Any, item: Word, column: Word | None = None) -> Word:
        form, view = self._forms[name], at[list(self._forms).index(name)]
        address = _packed_address(view[0], item, form.dtype) if form.packed else _item_address(view, item)
        return (
            address
            if column is None
            else address + column * (form.dtype.itemsize if form.adjacent else view[1])
        )

    def opener(self) -> Reader:
        """`(job, arrays)`: the sizes and `at`, read once so that loops keep them in registers."""

        def open_job(job: Word, arrays: Word) -> tuple[Sizes, Any]:
            cells = (read_word(job + WORD * k) for k in range(2**16))
            sizes = Sizes(*(next(cells) for _ in range(_SIZES)))  # type: ignore[arg-type]
            return sizes, tuple(
                (array_data(arrays, k), *(next(cells) for _ in range(2 * form.rank)))
                for k, form in enumerate(self._forms.values())
            )

        return traced(open_job)

    def integer(self, name: str) -> Reader:
        """`(at, item)`. The default is `item` itself."""

        def get(at: Any, item: Word) -> Word:
            if name not in self:
                return item
            dtype, builder = self._forms[name].dtype, item.builder
            raw = read(self._address(name, at, item), ir.IntType(8 * dtype.itemsize))
            if not dtype.isnative:
                raw = call_llvm(builder, f"llvm.bswap.{raw.type}", raw.type, raw)
            return Word(builder, (builder.sext if dtype.kind == "i" else builder.zext)(raw, INT64))

        return traced(get)

    def set_integer(self, name: str) -> Reader:
        """`(at, item, integer)`, as int64."""
        return traced(lambda at, item, integer: write(self._address(name, at, item), integer.llvm))

    def number(self, name: str) -> Reader:
        """`(at, item)`, in every lane. The default is 1."""

        def get(at: Any, item: Word) -> Vector:
            if name not in self:
                return self._zeros(item).like(1)
            number = read_as(self._address(name, at, item), 1, self._forms[name].dtype, self.precision)
            return number.pick([0] * self.lanes)

        return traced(get)

    def set_number(self, name: str) -> Reader:
        """`(at, item, x)`, from the first lane."""
        dtype = self._forms[name].dtype
        return traced(lambda at, item, x: write_as(self._address(name, at, item), x.pick([0]), dtype))

    def zero(self) -> Reader:
        """`(any integer)`."""
        return traced(lambda anchor: self._zeros(anchor))

    def load(self, name: str) -> Reader:
        """`(at, item, column, left)`: a vector of the `left` numbers from `column` on. The default is 0."""

        def get(at: Any, item: Word, column: Word, left: Word) -> Any:
            if name not in self:
                return self._zeros(item)
            (dtype, _, adjacent, constant, _), address = (
                self._forms[name],
                self._address(name, at, item, column),
            )
            if constant:
                return read_as(address, 1, dtype, self.precision).pick([0] * self.lanes)
            if adjacent and dtype == self.precision:
                return load_first(address, left, self._zeros(item))

            def decode(source: Word) -> Vector:
                return read_as(source, self.lanes, dtype, self.precision)

            def staged() -> Vector:
                stage, stride = _stage(item.builder, dtype, self.lanes), at[list(self._forms).index(name)][1]
                _move(address, stride, stage, dtype.itemsize, self._in_vector(left), dtype.itemsize)
                return decode(stage)

            return branch(left < self.lanes, staged, lambda: decode(address)) if adjacent else staged()

        return traced(get)

    def store(self, name: str) -> Reader:
        """`(at, item, column, left, x)`."""

        def put(at: Any, item: Word, column: Word, left: Word, x: Vector) -> None:
            if name not in self:
                return
            (dtype, _, adjacent, *_), address = self._forms[name], self._address(name, at, item, column)

            def staged() -> None:
                stage, stride = _stage(item.builder, dtype, self.lanes), at[list(self._forms).index(name)][1]
                write_as(stage, x, dtype)
                _move(stage, dtype.itemsize, address, stride, self._in_vector(left), dtype.itemsize)

            if not adjacent:
                staged()
            elif dtype == self.precision:
                store_first(address, left, x)
            else:
                branch(left < self.lanes, staged, lambda: write_as(address, x, dtype))

        return traced(put)

    def prefetch(self, name: str) -> Reader:
        """`(at, item, column)`: what `load` will read. Any item is harmless."""

        def fetch(at: Any, item: Word, column: Word) -> None:
            if (form := self._forms[name]).adjacent and form.rank == 1:
                address = self._address(name, at, item, column)
                nbytes = self.lanes * form.dtype.itemsize
                for offset in (*range(0, nbytes, CACHE_LINE), nbytes - 1):  # rows seldom start on a line
                    prefetch_line(address + offset)

        return traced(fetch)

    def _in_vector(self, left: Word) -> Word:
        return Word(left.builder, left.builder.select((left < self.lanes).llvm, left.llvm, INT64(self.lanes)))


class RowKernel:
    """`write(operands)` gives the function `(n, at, start, stop)` that does some of the `n.items` items.

    Its vectors have whichever of `widths`, in bytes, covers a row with the least work.
    """

    def __init__(self, write: Callable[[Operands], Body], widths: tuple[int, ...] = (VECTOR_BYTES,)) -> None:
        self._write, self._widths = write, widths
        self._task = functools.cache(self._compile)

    def _compile(
        self, kernel: str, precision: np.dtype, lanes: int, forms: tuple[tuple[str, Form], ...]
    ) -> int:
        operands = Operands(precision, lanes, forms)
        body, open_job = inline(self._write(operands)), operands.opener()

        def rows(job: int, arrays: int, start: int, stop: int) -> int:
            n, at = open_job(job, arrays)
            body(n, at, start, stop)
            return 0

        return routine(rows, kernel, precision, lanes, forms).address

    def plan(self, work: RowWork) -> Launcher:
        sizes, forms = work.sizes, tuple((operand.name, Form.of(operand)) for operand in work.operands)
        job = Table([[*sizes, *(field for operand in work.operands for field in operand.fields)]])
        row_bytes = sizes.columns * work.precision.itemsize
        width = min(self._widths, key=lambda each: ceil_div(row_bytes, each) * (each + _STEP_BYTES))
        task = self._task(work.kernel, work.precision, width // work.precision.itemsize, forms)
        return parallel.launcher(task, job, sizes.items, max(sizes.items, sizes.entries) * row_bytes)
