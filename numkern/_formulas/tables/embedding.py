"""Kernels on the rows of tables. Each number of a result is summed by one thread, in a fixed order."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from math import inf

from ..._ir.rows import CHUNK, Numbers, RowKernel, Rows
from ..._lanes import Mask, Vector, fma, select, two_sum
from ..._lanes.arithmetic import reduce_lanes
from ..._lanes.statements import Variable, Variables, repeat_while, rolled, steps, when
from ..._lanes.values import Bits, Word, branch, splat
from ..slices.sums import Product, empty_sum, is_finite, repaired
from .segments import OverEntries, OverSegments

_AHEAD = 16  # entries


def _coming(entry: Word, entries: Word) -> Word:
    """The entry whose row to ask for now, since no processor can guess it."""
    return (entry + _AHEAD).minimum(entries - 1)


def _folded(x: Vector) -> Vector:
    """The sum of a wide vector's registers."""
    while x.lanes > 8:
        x = x.pick(range(x.lanes // 2)) + x.pick(range(x.lanes // 2, x.lanes))
    return x


def _mark(position: Word, like: Vector) -> Bits:
    """A position as the bits of every lane. A bag's positions differ in their low 32 bits."""
    bits = position.builder.trunc(position.llvm, like.bits().llvm.type.element)
    return Bits(position.builder, splat(position.builder, bits, like.lanes))


class Clear(RowKernel):
    out: Rows

    def run(self) -> None:
        for row in self.thread.items():
            for column in self.thread.columns():
                self.out.store(row, column, self.thread.zero)


class Gather(OverEntries):
    """`factors * table[ids]`, and zeros for padding."""

    fitted = True
    table: Rows
    ids: Numbers
    factors: Numbers | None = None
    out: Rows

    def _fill(self, entry: Word, row: Word | None) -> None:
        coming = self.ids.integer(_coming(entry, self.n.items))
        factor = self.factors.number(entry) if row is not None and self.factors else None
        for column in self.thread.columns():
            self.table.prefetch(coming, column)
            x = self.thread.zero if row is None else self.table.load(row, column)
            self.out.store(entry, column, x if factor is None else x * factor)

    def run(self) -> None:
        for entry in self.thread.items():
            row = self.ids.integer(entry)
            branch(self.picks(row), partial(self._fill, entry, row), partial(self._fill, entry, None))


class _Pooling(OverSegments):
    """Sums of `factors * table[ids] + other_factors * other[ids]` over entries."""

    fitted = True
    table: Rows
    ids: Numbers | None = None  # without them, each entry has a row of its own
    factors: Numbers | None = None
    other: Rows | None = None
    other_factors: Numbers | None = None
    winners: Rows | None = None  # with these, a column takes only the entry that won it
    chunks: Rows | None = None  # what `PoolChunks` gave

    def _row(self, position: Word) -> Word:
        return self.ids.integer(position) if self.ids else position

    def terms(
        self, segment: Word, first: Word, end: Word, column: Word
    ) -> Iterator[tuple[Vector, Vector | None]]:
        """The row and the factor of each term of these entries. A column that an entry lost has zero."""
        ahead = (self.n.entries - end).minimum(_AHEAD)
        for turn in rolled(end - first):  # unrolled, it would have too few registers for its addresses
            self.table.prefetch(self._row(self.position(first + ahead + turn)), column)
            position = self.position(first + turn)
            row = self._row(position)
            with when(self.picks(row), likely=True):
                x = self.table.load(row, column)
                if self.winners:
                    winners = self.winners.load(row if self.order else segment, column)
                    x = select(winners.bits().equals(_mark(position, x)), x, 0)
                yield x, self.factors.number(position) if self.factors else None
                if self.other and self.other_factors:
                    yield self.other.load(row, column), self.other_factors.number(position)

    def _plain_sum(self, segment: Word, first: Word, end: Word, column: Word) -> Vector:
        total = Variable(self.thread.zero)
        for x, factor in self.terms(segment, first, end, column):
            total.value = total.value + x if factor is None else fma(x, factor, total.value)
        return total.value

    def plain_sums(self, segment: Word, first: Word, end: Word) -> Iterator[tuple[Word, Vector]]:
        """As `sums`, for a segment that is too short to need compensation."""
        for column in self.thread.columns():
            yield column, self._plain_sum(segment, first, end, column)

    def sums(self, segment: Word, first: Word, end: Word) -> Iterator[tuple[Word, Vector]]:
        """The first column and the sum of each vector. A sum that is not finite may be wrong.

        A few entries at a time go through a whole tile, so that each row is read in order. Only the sums of
        those blocks are added with compensation.
        """
        thread, chunks, block = self.thread, self.chunks, max(self.thread.plain_terms, 1)
        totals, compensations = (Variables(thread.zero, thread.tile_vectors) for _ in range(2))
        entry = Variable(first)

        def add(k: Word, term: Vector) -> None:
            def later() -> tuple[Vector, Vector]:
                if block == 1:
                    total, error = two_sum(totals[k], term)
                    return total, compensations[k] + error
                # Kahan's sum is cheaper, and what it misses is no more than a block's own rounding.
                recent = term + compensations[k]
                total = totals[k] + recent
                return total, (totals[k] - total) + recent

            totals[k], compensations[k] = branch(entry.value > first, later, lambda: (term, thread.zero))

        def add_block(tile: Word) -> Word:
            stop = (entry.value | block - 1) + 1 if chunks else entry.value + block  # so as to meet a chunk
            for k, column in thread.vectors(tile):
                add(k, self._plain_sum(segment, entry.value, stop, column))
            return stop

        def add_chunk(tile: Word, chunks: Rows) -> Word:
            for k, column in thread.vectors(tile):
                add(k, chunks.load(divmod(entry.value, CHUNK)[0], column))
            return entry.value + CHUNK

        for tile in thread.tiles():
            entry.value = first
            for _ in repeat_while(first.builder, lambda: end - entry.value > thread.plain_terms):
                if chunks:
                    at_chunk = (entry.value & CHUNK - 1).equals(0) & (end - entry.value > CHUNK - 1)
                    arms = partial(add_chunk, tile, chunks), partial(add_block, tile)
                    entry.value = branch(at_chunk, *arms)
                else:
                    entry.value = add_block(tile)
            for k, column in thread.vectors(tile):
                x = Variable(self._plain_sum(segment, entry.value, end, column) if block > 1 else thread.zero)
                with when(entry.value > first):
                    x.value = totals[k] + (compensations[k] + x.value)
                yield column, x.value


class PoolChunks(_Pooling):
    """The sum of each chunk of entries that lies within one segment."""

    out: Rows

    def run(self) -> None:
        for chunk in self.thread.dealt_items():
            first, end = chunk * CHUNK, (chunk + 1) * CHUNK
            segment = self.holding(first)
            with when(segment > -1), when(~(end > self.span(segment)[1])):
                for column, x in self.sums(segment, first, end):
                    self.out.store(chunk, column, x)


class Pool(_Pooling):
    """The sum of each segment, over its count."""

    counts: Numbers | None = None
    targets: Numbers | None = None  # each segment's row of `out`
    out: Rows

    def _counted(self, first: Word, end: Word) -> Word | None:
        """What to divide by, in a launch that has none before it to give `counts`."""
        if not self.fault:
            return None
        return branch(self.n.mean > 0, lambda: self.count(self.ids, first, end), lambda: first.like(1))

    def _averaged(self, x: Vector, segment: Word, counted: Word | None) -> Vector:
        if self.counts:
            count = self.counts.number(segment)
            return x / select(count > 0, count, 1)
        return x if counted is None else branch(counted > 1, lambda: x / counted, lambda: x)

    def _row_of(self, segment: Word) -> Word:
        return self.targets.integer(segment) if self.targets else segment

    def _recompute(self, segment: Word, column: Word, product: Product) -> Vector:
        total, (first, end) = empty_sum(self.thread.zero), self.span(segment)
        for x, factor in self.terms(segment, first, end, column):
            total.add(product(x, x.like(1) if factor is None else factor))
        return self._averaged(total.rounded(), segment, self._counted(first, end))

    def _repair(self, segment: Word) -> None:
        row = self._row_of(segment)
        for column in self.thread.columns():
            for part in self.thread.sparingly(column):
                stored, again = self.out.load(row, part), partial(self._recompute, segment, part)
                self.out.store(row, part, repaired(self.thread, stored, self.n.derivative, again))

    def run(self) -> None:
        thread = self.thread
        check = Variable(_folded(thread.zero))  # 0, or NaN once a sum is not finite

        def store(segment: Word, counted: Word | None, sums: Iterator[tuple[Word, Vector]]) -> None:
            for column, total in sums:
                self.out.store(self._row_of(segment), column, self._averaged(total, segment, counted))
                check.value = fma(_folded(total), 0, check.value)

        for segment in thread.items(self.segment_count()):
            first, end = self.span(segment)
            counted = self._counted(first, end)
            long = partial(store, segment, counted, self.sums(segment, first, end))
            short = partial(store, segment, counted, self.plain_sums(segment, first, end))
            branch(end - first > thread.plain_terms, long, short) if thread.plain_terms else long()
        with when(thread.any_lane(~is_finite(check.value)), likely=False):
            for segment in thread.items(self.segment_count()):
                self._repair(segment)


class Max(OverSegments):
    """Each column's first maximum, or first NaN, in each bag."""

    table: Rows
    ids: Numbers
    out: Rows
    winners: Rows | None = None  # their positions, in the bits of floats so that they share the lanes

    def _after_padding(self, first: Word, end: Word) -> Word:
        entry = Variable(first)

        def at_padding() -> Mask:
            inside = entry.value < end
            return branch(inside, lambda: ~self.picks(self.ids.integer(entry.value)), lambda: inside)

        for _ in repeat_while(first.builder, at_padding):
            entry.value += 1
        return entry.value

    def run(self) -> None:
        zero = self.thread.zero
        for bag in self.thread.items():
            first, end = self.span(bag)
            first = self._after_padding(first, end)
            for column in self.thread.columns():
                best, winners = Variable(select(first < end, -inf, zero)), Variable(_mark(first, zero))
                for entry in steps(first, end):
                    self.table.prefetch(self.ids.integer(_coming(entry, self.n.entries)), column)
                    row = self.ids.integer(entry)
                    with when(self.picks(row)):
                        x = self.table.load(row, column)
                        wins = ~(x <= best.value) & (best.value == best.value)
                        best.value = select(wins, x, best.value)
                        winners.value = select(wins, _mark(entry, zero), winners.value)
                self.out.store(bag, column, best.value)
                if self.winners:
                    self.winners.store(bag, column, winners.value.as_floats())


class Dots(OverEntries):
    """`g[bag] . table[row] / counts[bag]` for each entry."""

    whole_rows = True
    table: Rows
    g: Rows
    ids: Numbers
    owners: Numbers
    counts: Numbers | None = None
    out: Numbers

    def _dot(self, entry: Word, product: Product) -> Vector:
        row, bag, zero = self.ids.integer(entry), self.owners.integer(entry), self.thread.zero
        total = empty_sum(zero)
        for column in steps(0, self.n.columns, zero.lanes):
            self.table.prefetch(self.ids.integer(_coming(entry, self.n.items)), column)
            total.add(product(self.g.load(bag, column), self.table.load(row, column)))
        x = reduce_lanes(total.rounded(), operator.add).pick([0])
        return x / self.counts.number(bag).pick([0]) if self.counts else x

    def run(self) -> None:
        for entry in self.thread.items():
            x, dot = Variable(self.thread.zero.pick([0])), partial(self._dot, entry)
            with when(self.picks(self.ids.integer(entry))):
                x.value = repaired(self.thread, dot(operator.mul), self.n.derivative, dot)
            self.out.set_number(entry, x.value)
