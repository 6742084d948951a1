"""Run a kernel on rows. A thread has one item, and of a row as many columns as one load brings."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from numkern._ir.rows import Constants, RowWork, item_offset
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes.statements import steps, when
from numkern._lanes.values import FLOAT_TYPES, INT32, INT64, Mask, Vector, Word, splat

from ..runtime import toolkit
from ..runtime.toolkit import cuda, intrinsic, types
from .fragments import Unroller
from .memory import PACK_BYTES, Format, Run, Walk
from .thread_groups import divide

_THREADS = 128
_loaded: dict[tuple[Any, ...], Any] = {}


def _lanes_of(x: Vector | Mask) -> list[ir.Value]:
    return [x.builder.extract_element(x.llvm, INT32(k)) for k in range(x.llvm.type.count)]


class _Array:
    """An operand, as `Numbers` or as `Rows`."""

    def __init__(self, code: Unroller, dtype: np.dtype, view: ir.Value, thread: _Thread) -> None:
        self._code, self._builder, self._stored = code, code.builder, Format(code, dtype)
        self._first, *self._fields = (Word(code.builder, field) for field in code.unpack(view))
        self._thread = thread

    def _address(self, item: Word) -> Word:
        return self._first + item_offset(item, self._fields)

    def _run(self, item: Word, column: Word) -> Run:
        stride, pack = self._fields[0], self._thread.zero.lanes
        cursor = self._code.pack(
            [(self._thread.row_length - column).minimum(pack).llvm, INT64(pack), INT64(1)]
        )
        address = self._address(item) + column * stride
        return Run(
            self._stored, Walk(self._code, cursor, pack, pack), address.llvm, stride.llvm, mirrored=False
        )

    def integer(self, item: Word) -> Word:
        widen = self._builder.sext if self._stored.dtype.kind == "i" else self._builder.zext
        return Word(self._builder, widen(self._stored.read(self._address(item).llvm), INT64))

    def set_integer(self, item: Word, integer: Word) -> None:
        self._stored.write(self._address(item).llvm, integer.llvm)

    def number(self, item: Word) -> Vector:
        number = self._stored.decode(self._stored.read(self._address(item).llvm))
        return Vector(self._builder, splat(self._builder, number, self._thread.zero.lanes))

    def set_number(self, item: Word, x: Vector) -> None:
        self._stored.write(self._address(item).llvm, self._stored.encode(_lanes_of(x)[0]))

    def load(self, item: Word, column: Word) -> Vector:
        builder, run, x = self._builder, self._run(item, column), self._thread.zero.llvm
        for k, number in enumerate(run.load()):
            x = builder.insert_element(x, builder.select(run.walk.has(k), number, number.type(0)), INT32(k))
        return Vector(builder, x)

    def store(self, item: Word, column: Word, x: Vector) -> None:
        self._run(item, column).store(_lanes_of(x))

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


def _write_kernel(work: RowWork, pack: int) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        code = Unroller(context, builder, types.float32 if work.precision == np.float32 else types.float64)
        n = Constants(*(Word(builder, field) for field in code.unpack(arguments[0])))
        zero = Vector(builder, ir.VectorType(FLOAT_TYPES[work.precision], pack)(None))
        thread = _Thread(Word(builder, arguments[2]), Word(builder, arguments[3]), n.columns, zero)
        operands = {
            operand.name: _Array(code, operand.dtype, view, thread)
            for operand, view in zip(work.operands, code.unpack(arguments[1]), strict=True)
        }
        work.kernel(thread, n, operands).run()
        return context.get_dummy_value()

    @intrinsic
    def body(typing_context: Any, n: Any, views: Any, item: Any, column: Any) -> Any:
        return types.none(n, views, types.int64, types.int64), lower

    splits_rows = any(work.kernel.operands().values()) and not work.kernel.whole_rows

    @cuda.jit
    def kernel(packs: int, n: Constants, views: Any) -> None:
        thread = types.int64(cuda.blockIdx.x) * _THREADS + cuda.threadIdx.x
        item, part = divide(thread, packs if splits_rows else 1)
        if item < n.items:
            body(n, views, item, part * pack)

    return kernel


def _function(work: RowWork, pack: int, gpu: Any) -> Any:
    label = f"{work.kernel.label()}_{work.precision}"
    variant = (
        work.kernel,
        work.precision,
        tuple((each.name, each.dtype, len(each.strides)) for each in work.operands),
    )
    if (gpu, variant) not in _loaded:
        arguments = 0, work.n, tuple((0, *operand.fields) for operand in work.operands)
        write = functools.partial(_write_kernel, work, pack)
        _loaded[gpu, variant] = gpu.load(
            toolkit.build(label, variant, write, arguments, _THREADS, gpu.capability())
        )
    return _loaded[gpu, variant]


def plan_rows(work: RowWork, gpu: Any) -> Launcher:
    tables = [each.dtype.itemsize for each in work.operands if each.name == "table"]
    pack = PACK_BYTES // max(min([work.precision.itemsize, *tables]), 2)
    packs = 1 if work.kernel.whole_rows else ceil_div(work.n.columns, pack)
    function, blocks = _function(work, pack, gpu), ceil_div(work.n.items * packs, _THREADS)

    def launch(arrays: tuple[Any, ...]) -> None:
        arguments: tuple[int, ...] = packs, *work.n
        for array, operand in zip(arrays, work.operands, strict=True):
            arguments += (gpu.address(array), *operand.fields)
        gpu.launch(function, blocks, _THREADS, arguments)

    return launch
