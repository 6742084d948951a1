"""A formula's entries as vectors, and sums of outer products in tiles of registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from llvmlite import ir

from numkern._cpu.runtime.memory import load_first, load_splat, store_first, write
from numkern._formulas.matrices import Storage, Variable, View, Word, span, when
from numkern._formulas.matrices.band import Band
from numkern._lanes import Mask, Vector, fma
from numkern._lanes.statements import rolled, steps
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import FLOAT_TYPES, INT32

from ..formats import read_as, write_as
from ..transposing import lane_sums

# A cache line. On AVX2 that is two registers, which leaves room to sum four rows at once.
ENTRY_BYTES = 64

# The rows of a tile, and the columns of one under the diagonal. AVX-512 has twice as many registers.
_ROWS, _STRIP = 4, 4 if REGISTER_BYTES == 64 else 2
_FEW_ROWS = 15  # one item gains nothing by vectors along so few
_RECTANGLE = [(j, k) for j in range(_ROWS) for k in range(_STRIP)]
_TRIANGLE = [(j, k) for j in range(_ROWS) for k in range(j + 1)]


@dataclass(frozen=True)
class InLanes(Storage):
    rows = _ROWS
    block = 33  # they stay in the first-level cache, and an odd number spreads their columns over it

    precision: np.dtype
    shared: np.dtype | None  # the dtype in memory if the lanes share each number, and None in a buffer
    widened: bool
    entry_bytes: int = ENTRY_BYTES  # more if there are many items, and fewer for a view of some lanes

    @property
    def lanes(self) -> int:
        return self.entry_bytes // self.precision.itemsize

    @property
    def is_alone(self) -> bool:
        return self.shared is not None

    def zero(self, builder: ir.IRBuilder) -> Vector:
        return Vector(builder, ir.VectorType(FLOAT_TYPES[self.precision], self.lanes)(None))

    def read(self, address: Word) -> Vector:
        if self.shared is None:
            return read_as(address, self.lanes, self.precision, self.precision)
        if self.shared == self.precision:
            return load_splat(address, self.zero(address.builder))
        return read_as(address, 1, self.shared, self.precision).pick([0] * self.lanes)

    def write(self, address: Word, x: Vector) -> None:
        if self.shared is None:
            write_as(address, x, self.precision)
        else:  # not as a vector of one lane, which LLVM 22 may abort on when it comes from a `select`
            write(address, x.builder.extract_element(x.llvm, INT32(0)))

    def apply(self, view: View, function: Callable[[Vector], Vector]) -> None:
        entries = view.flattened()
        if self.is_alone:
            whole = InLanes(self.precision, None, False)
            vectors = divmod(entries.length, whole.lanes)[0]
            whole.apply(View(whole, view.address, [vectors], [vectors.like(ENTRY_BYTES)]), function)
            entries = entries.rows_from(vectors * whole.lanes)
        super().apply(entries, function)

    def multiply_alone(self, matrix: View, x: View, y: View, band: Band) -> Mask:
        size, zero = self.precision.itemsize, InLanes(self.precision, None, False).zero(x.address.builder)
        pays = (matrix.length > _FEW_ROWS) & (band.below + band.above > _FEW_ROWS)
        for view in matrix, x, y:
            assert isinstance(view.storage, InLanes)
            is_adjacent = x.address.like(view.strides[-1]).equals(size)
            pays &= is_adjacent & pays.like(view.storage.shared == self.precision)
        with when(pays):
            for first in span(0, matrix.length, _ROWS):
                rows = [matrix[(first + k).minimum(matrix.length - 1)] for k in range(_ROWS)]
                (start, stop), totals = band.columns(first, _ROWS), [Variable(zero) for _ in rows]
                for j in steps(start, stop, zero.lanes):
                    entries, *parts = (
                        load_first(row.address + j * size, stop - j, zero) for row in (x, *rows)
                    )
                    for part, total in zip(parts, totals, strict=True):
                        total.value = fma(part, entries, total.value)
                sums = lane_sums([total.value for total in totals])
                store_first(y.address + first * size, matrix.length - first, sums)
        return pays

    def add_outer_products(self, matrix: View, rows: View, weights: View, count: Word) -> None:
        """A register's lanes at a time, which leaves room for a tile of sums that share their loads."""
        # Shared: all lanes are alike.
        registers = self.entry_bytes // REGISTER_BYTES if self.shared is None else 1

        def add_tile(corner: Word, first: Word, tile: list[tuple[int, int]]) -> None:
            for register in rolled(count.like(registers)):  # the second finds its entries in the cache
                sums, some_rows, some_weights = (
                    _one_register(view, register) for view in (matrix, rows, weights)
                )
                _add_tile(sums, some_rows, some_weights, count, corner, first, tile)

        for corner in span(0, matrix.length, _ROWS):
            for first in span(0, corner, _STRIP):
                add_tile(corner, first, _RECTANGLE)
            add_tile(corner, corner, _TRIANGLE)


def _one_register(view: View, register: Word) -> View:
    assert isinstance(view.storage, InLanes)
    address = view.address + register * (REGISTER_BYTES if view.storage.shared is None else 0)
    return View(replace(view.storage, entry_bytes=REGISTER_BYTES), address, view.shape, view.strides)


def _add_tile(
    matrix: View,
    rows: View,
    weights: View,
    count: Word,
    corner: Word,
    first: Word,
    tile: list[tuple[int, int]],
) -> None:
    """Add to the entries `(corner + j, first + k)` that lie in the matrix."""
    left = {j: rows.T[(corner + j).minimum(matrix.length - 1)] for j, _ in tile}
    right = {k: rows.T[(first + k).minimum(matrix.length - 1)] for _, k in tile}
    totals = {entry: Variable(matrix.zero) for entry in tile}
    for i in rolled(count):
        weighted = {k: column[i] * weights[i] for k, column in right.items()}
        for (j, k), total in totals.items():
            total.value = fma(left[j][i], weighted[k], total.value)
    for (j, k), total in totals.items():
        with when(corner + j < matrix.length):
            matrix[corner + j, first + k] += total.value
