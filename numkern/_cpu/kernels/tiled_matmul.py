"""Products of matrices, plain or in log space, a tile of registers at a time.

Both operands are first copied into *panels*: as many rows of `a`, or columns of `b`, as a vector has lanes.
In log space the exps are taken there and the logs as each tile ends, so neither costs a pass over memory.
Unlike BLAS, this leaves no threads spinning on the cores that the next kernel needs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from math import nan
from typing import Any, NamedTuple

import numpy as np

from numkern._formulas.matmul.large import quick_entry
from numkern._formulas.matmul.small import factors_of
from numkern._formulas.matrices import Variable, View, Word, when
from numkern._ir.matrices import packed_strides
from numkern._ir.slices import ceil_div
from numkern._lanes import any_lane, fma, select
from numkern._lanes.statements import rolled, steps
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import INT64

from ..engine.matrices.buffers import CoreRuns, mover
from ..engine.matrices.storage import ENTRY_BYTES, InLanes
from ..runtime import memory, parallel
from ..runtime.compiler import traced_task
from ..runtime.native import Table, Words, array_data, invoke, read_fields, release, work_space

# A tile's sums fill half of the registers.
_TILE_ROWS, _TILE_PANELS = (8, 2) if REGISTER_BYTES == 64 else (4, 1)
_ROWS = 32  # a thread multiplies this many rows of `a` by all of `b`
_SUMS_BYTES = _ROWS * _TILE_PANELS * ENTRY_BYTES

_A, _B, _PANELS, _OUT, _DOUBT = range(5)  # the arrays of a launch


class _MatrixStack(NamedTuple):
    """One side of a batch of products. Its *lines* are the rows of `a`, or the columns of `b`."""

    lines: Any
    line_stride: Any
    runs: Any
    offsets: Any  # a table of axes, that gives the bytes to each of its matrices


class _ProductJob(NamedTuple):
    terms: Any
    block: Any  # how many terms a tile adds in order
    reach: Any  # how many columns past the diagonal are wanted
    mover: Any
    left: Any
    right: Any
    rights: Any  # a table of axes, that gives each product of the batch the number of its matrix of `b`


def _table_of_axes(shape: tuple[int, ...], strides: tuple[int, ...], batch: tuple[int, ...]) -> Table:
    """The batch's rank, then each axis's extent and stride from the last. A broadcast axis has stride 0."""
    own = [stride if extent > 1 else 0 for extent, stride in zip(shape, strides, strict=True)]
    return Table([[len(batch)], *itertools.zip_longest(batch[::-1], own[::-1], fillvalue=0)])


def _offset(table: Word, item: Word) -> Word:
    """Of an item of the batch, from its number in C order and a `_table_of_axes`."""
    cells, rest, offset = Words(table), Variable(item), Variable(item.like(0))
    for axis in steps(0, cells[0]):
        rest.value, place = divmod(rest.value, cells[2 * axis + 1])
        offset.value += place * cells[2 * axis + 2]
    return offset.value


def _aligned(address: Word) -> Word:
    return address + ((0 - address) & (ENTRY_BYTES - 1))


def _ceil_div(x: Word, divisor: int) -> Word:
    return divmod(x + (divisor - 1), divisor)[0]


class _Product:
    """The traced code of one launch. A panel has an entry for each term, and then one for the shifts."""

    def __init__(self, precision: np.dtype, in_logs: bool, job: Word, arrays: Word) -> None:
        self.in_logs, self.job, self.arrays = in_logs, read_fields(_ProductJob, job), arrays
        self.left, self.right = (read_fields(_MatrixStack, each) for each in (self.job.left, self.job.right))
        self.vectors, self.numbers = (InLanes(precision, shared, False) for shared in (None, precision))
        self.lanes, self.itemsize = self.vectors.lanes, precision.itemsize
        self.panel_bytes = (self.job.terms + 1) * ENTRY_BYTES
        self.right_panels = _ceil_div(self.right.lines, self.lanes)

    def _entries(self, storage: InLanes, address: Word) -> View:
        return View(storage, address, (self.job.terms,), (ENTRY_BYTES,))

    def _fill(self, panel: Word, array: int, operand: _MatrixStack, matrix: Word, line: Word) -> None:
        start = array_data(self.arrays, array) + _offset(operand.offsets, matrix)
        count = (operand.lines - line).minimum(self.lanes)
        invoke(self.job.mover, (start + line * operand.line_stride, panel, count, operand.runs))
        if self.in_logs:
            entries = self._entries(self.vectors, panel)
            entries[self.job.terms] = factors_of(entries, entries)

    def _right_panel(self, number: Word) -> Word:
        return _aligned(array_data(self.arrays, _PANELS)) + number * self.panel_bytes

    def fill_right(self, number: Word) -> None:
        matrix, panel = divmod(number, self.right_panels)
        self._fill(self._right_panel(number), _B, self.right, matrix, panel * self.lanes)

    def _row(self, panels: Word, row: Word) -> View:
        panel, lane = divmod(row, self.lanes)
        return self._entries(self.numbers, panels + panel * self.panel_bytes + lane * self.itemsize)

    def _add_tile(self, first_row: View, columns: list[View], start: Word, sums: View) -> None:
        rows = [self._entries(self.numbers, first_row.address + i * self.itemsize) for i in range(_TILE_ROWS)]
        totals = [[Variable(sums.zero) for _ in columns] for _ in rows]
        for k in steps(start, self.job.terms.minimum(start + self.job.block)):
            ys = [column[k] for column in columns]
            for row, own in zip(rows, totals, strict=True):
                x = row[k]
                for y, total in zip(ys, own, strict=True):
                    total.value = fma(x, y, total.value)
        for i, own in enumerate(totals):
            for j, total in enumerate(own):
                sums[i, j] += total.value

    def _store(self, sums: View, panels: Word, column: View, out: Word, left: Word) -> None:
        """An entry that raised factors may have spoilt becomes NaN."""
        terms, doubt = self.job.terms, Variable(sums.zero != 0)
        for i in rolled(sums.length):
            entry = sums[i]
            if self.in_logs:
                entry, doubtful = quick_entry(entry, self._row(panels, i)[terms] + column[terms], terms)
                entry = select(doubtful, nan, entry)
                doubt.value |= doubtful
            memory.store_first(out + i * self.right.lines * self.itemsize, left, entry)
        with when(any_lane(doubt.value)):
            memory.write(array_data(self.arrays, _DOUBT), INT64(1))

    def multiply(self, piece: Word, space: Word) -> None:
        """Up to `_ROWS` rows of one product."""
        item, group = divmod(piece, _ceil_div(self.left.lines, _ROWS))
        first, panels = group * _ROWS, _aligned(space) + _SUMS_BYTES
        count, width = (self.left.lines - first).minimum(_ROWS), self.right.lines
        for row in steps(0, count, self.lanes):
            self._fill(self._row(panels, row).address, _A, self.left, item, first + row)
        sums = View(
            self.vectors,
            _aligned(space),
            (count, count.like(_TILE_PANELS)),
            (_TILE_PANELS * ENTRY_BYTES, ENTRY_BYTES),
        )
        out = array_data(self.arrays, _OUT) + (item * self.left.lines + first) * width * self.itemsize
        earlier = _offset(self.job.rights, item) * self.right_panels
        wanted = width.minimum(first + count + self.job.reach)
        for panel in steps(0, _ceil_div(wanted, self.lanes), _TILE_PANELS):
            numbers = [earlier + (panel + j).minimum(self.right_panels - 1) for j in range(_TILE_PANELS)]
            columns = [self._entries(self.vectors, self._right_panel(number)) for number in numbers]
            View(self.vectors, sums.address, (count.like(_SUMS_BYTES // ENTRY_BYTES),), (ENTRY_BYTES,)).fill(
                0
            )
            for start in steps(0, self.job.terms, self.job.block):
                for row in steps(0, count, _TILE_ROWS):
                    self._add_tile(self._row(panels, row), columns, start, sums.rows_from(row))
            for j, column in enumerate(columns):
                with when((done := (panel + j) * self.lanes) < width):
                    self._store(sums.T[j], panels, column, out + done * self.itemsize, width - done)


@functools.cache
def _tasks(precision: np.dtype, in_logs: bool) -> tuple[int, int]:
    def fill_panels(job: Word, arrays: Word, start: Word, stop: Word) -> None:
        product = _Product(precision, in_logs, job, arrays)
        for number in steps(start, stop):
            product.fill_right(number)

    def multiply_tiles(job: Word, arrays: Word, start: Word, stop: Word) -> None:
        product = _Product(precision, in_logs, job, arrays)
        space = work_space(product.panel_bytes * (_ROWS // product.lanes) + _SUMS_BYTES + ENTRY_BYTES)
        for piece in steps(start, stop):
            product.multiply(piece, space)
        release(space)

    fill, multiply = (traced_task(each, "", precision, in_logs) for each in (fill_panels, multiply_tiles))
    return fill, multiply


def plan(
    a: Any, b: Any, batch: tuple[int, ...], in_logs: bool, lower: bool
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, bool]]:
    """For the layouts `a` and `b`, neither empty. It gives the product, and whether any is in doubt.

    With `lower`, only the lower triangle is sure to be right.
    """
    (n, k), m, precision = a.shape[-2:], b.shape[-1], a.dtype
    lanes, items, own = ENTRY_BYTES // precision.itemsize, math.prod(batch), b.shape[:-2]

    def operand(x: Any, lines: int, axis: int, shape: tuple[int, ...]) -> Table:
        line_stride, stride = x.strides[axis], x.strides[-3 - axis]
        offsets = _table_of_axes(x.shape[:-2], x.strides[:-2], shape)
        runs = Table([CoreRuns(line_stride, 1, 0, k, stride)])
        return Table([_MatrixStack(lines, line_stride, runs, offsets)])

    left, right = operand(a, n, -2, batch), operand(b, m, -1, own)
    rights = _table_of_axes(own, packed_strides(own, 1), batch)
    block = 64 if k < 512 else 128  # its rounding must stay under `sqrt(k)` eps, and its panels in the cache
    job = Table(
        [
            _ProductJob(
                k,
                block,
                0 if lower else m,
                mover(precision, precision, True, ENTRY_BYTES),
                left,
                right,
                rights,
            )
        ]
    )
    panels = math.prod(own) * ceil_div(m, lanes)
    panel_bytes = panels * (k + 1) * ENTRY_BYTES
    # An exp, which the launcher counts in, takes about as long as 16 multiply-adds.
    work = items * (n * k + n * m + n * k * m // 16) * precision.itemsize
    fill_task, multiply_task = _tasks(precision, in_logs)
    fill = parallel.launcher(fill_task, job, panels, panel_bytes)
    multiply = parallel.launcher(multiply_task, job, items * ceil_div(n, _ROWS), work)

    def product(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, bool]:
        out, doubt = (np.zeros if lower else np.empty)((*batch, n, m), precision), np.zeros(1, np.int64)
        arrays = a, b, np.empty(panel_bytes + ENTRY_BYTES, np.uint8), out, doubt
        fill(arrays)
        multiply(arrays)
        return out, bool(doubt[0])

    return product
