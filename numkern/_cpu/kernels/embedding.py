"""Kernels on the rows of tables. They take a vector of columns at a time, which stays in registers."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir

from numkern._formulas.segments import Segments
from numkern._ir.rows import CHUNK, PADDING, Sizes
from numkern._lanes import Mask, Vector, fma, select, two_sum
from numkern._lanes.arithmetic import reduce_lanes
from numkern._lanes.target import VECTOR_BYTES
from numkern._lanes.values import Bits, splat

from ..engine.rows import Body, Operands, RowKernel
from ..runtime.compiler import inline
from ..runtime.memory import first_lanes, on_stack, read, write
from ..runtime.tracing import traced

_AHEAD = 16  # entries between asking for a row and using it, since no processor can guess the next row
_PLAIN_TERMS = 16  # added with no compensation, which keeps them within a few eps
_PANEL = 16  # vectors of columns whose sums are kept at once
_STRIPES = 16  # a long segment's chunks are dealt out in turn, so that up to this many threads share it
Sum = tuple[Vector, Vector]  # the rounded total, and what rounding has lost


@inline
def _add(total: Sum, term: Vector) -> Sum:
    rounded, lost = two_sum(total[0], term)
    return rounded, total[1] + lost


@inline
def _rounded(total: Sum) -> Vector:
    """What was lost is NaN beside an infinite total."""
    return select(total[1] == total[1], total[0] + total[1], total[0])


@traced
def _mark(position: Any, like: Vector) -> Vector:
    """A position as the bits of every lane. A bag's positions differ in their low 32 bits."""
    bits = position.builder.trunc(position.llvm, like.bits().llvm.type.element)
    return Bits(position.builder, splat(position.builder, bits, like.lanes)).as_floats()


@traced
def _is_marked(winners: Vector, position: Any) -> Mask:
    return winners.bits().equals(_mark(position, winners).bits())


@traced
def _first(x: Vector, count: Any) -> Vector:
    """With zeros from lane `count` on."""
    return select(first_lanes(count, x), x, 0)


@traced
def _across_lanes(x: Vector) -> Vector:
    return reduce_lanes(x, lambda low, high: low + high)


@RowKernel
def clear(operands: Operands) -> Body:
    store, zero, lanes = operands.store("out"), operands.zero(), operands.lanes

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        for row in range(start, stop):
            for column in range(0, n.columns, lanes):
                store(at, row, column, n.columns - column, zero(0))

    return body


@RowKernel
def gather(operands: Operands) -> Body:
    row_of, factor, zero = operands.integer("ids"), operands.number("factors"), operands.zero()
    load, prefetch, store = operands.load("table"), operands.prefetch("table"), operands.store("out")
    lanes, scaled = operands.lanes, "factors" in operands

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        for entry in range(start, stop):
            row, coming = row_of(at, entry), row_of(at, min(entry + _AHEAD, stop - 1))
            for column in range(0, n.columns, lanes):
                prefetch(at, coming, column)
                x = zero(0)
                if row != PADDING:
                    x = load(at, row, column, n.columns - column)
                    x = x * factor(at, entry) if scaled else x
                store(at, entry, column, n.columns - column, x)

    return body


@traced
def _new_panel(like: Vector) -> Any:
    """Room on the stack for the sums of `_PANEL` vectors of columns."""
    return on_stack(like.builder, ir.ArrayType(like.llvm.type, 2 * _PANEL))


def _sum_addresses(panel: Any, k: Any, like: Vector) -> list[Any]:
    return [panel + (2 * k + half) * (like.lanes * like.dtype.itemsize) for half in (0, 1)]


@traced
def _get_sum(panel: Any, k: Any, like: Vector) -> Sum:
    total, lost = (Vector(like.builder, read(at, like.llvm.type)) for at in _sum_addresses(panel, k, like))
    return total, lost


@traced
def _set_sum(panel: Any, k: Any, total: Sum) -> None:
    for address, half in zip(_sum_addresses(panel, k, total[0]), total, strict=True):
        write(address, half.llvm)


@inline
def _column(n: Sizes, columns: range, k: int) -> int:
    """Where vector `k` of a panel starts. The row's last overlaps the one before, and so needs no mask."""
    return min(columns.start + k * columns.step, max(n.columns - columns.step, 0))


def _adder(operands: Operands) -> Any:
    """`(n, at, panel, fresh, segment, first, end, columns)`: add those entries' terms to the panel's sums.

    A few entries go through all the columns together, so that each row is read in order.
    """
    position_of, pick = map(operands.integer, ("order", "picks"))
    load, load_other, load_winners = map(operands.load, ("table", "other", "winners"))
    factor, other_factor = map(operands.number, ("factors", "other_factors"))
    prefetch, zero = operands.prefetch("table"), operands.zero()
    by_row, has_other, masked = (name in operands for name in ("order", "other", "winners"))

    @inline
    def plain_sum(n: Sizes, at: Any, segment: int, first: int, end: int, column: int, left: int) -> Vector:
        plain: Vector = zero(0)
        for entry in range(first, end):
            prefetch(at, pick(at, position_of(at, min(entry + _AHEAD, n.entries - 1))), column)
            position = position_of(at, entry)
            row = pick(at, position)
            if row != PADDING:
                more = fma(load(at, row, column, left), factor(at, position), plain)
                if has_other:
                    more = fma(load_other(at, row, column, left), other_factor(at, position), more)
                if masked:
                    winners = load_winners(at, row if by_row else segment, column, left)
                    more = select(_is_marked(winners, position), more, plain)
                plain = more
        return plain

    @inline
    def add_entries(
        n: Sizes, at: Any, panel: int, fresh: bool, segment: int, first: int, end: int, columns: range
    ) -> None:
        while fresh or first < end:
            for k in range(len(columns)):
                column = _column(n, columns, k)
                plain = plain_sum(
                    n, at, segment, first, min(first + _PLAIN_TERMS, end), column, n.columns - column
                )
                _set_sum(panel, k, (plain, zero(0)) if fresh else _add(_get_sum(panel, k, plain), plain))
            first, fresh = first + _PLAIN_TERMS, False

    return add_entries


_pooling = functools.partial(RowKernel, widths=(VECTOR_BYTES // 2, VECTOR_BYTES, 2 * VECTOR_BYTES))


@_pooling
def pool_chunks(operands: Operands) -> Body:
    """The sum of each chunk of entries that lies within one segment."""
    segments, add_entries, store = Segments(operands), _adder(operands), operands.store("chunks")
    span, holding, zero, lanes = segments.span, segments.holding, operands.zero(), operands.lanes

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        panel = _new_panel(zero(0))
        for stripe in range(start * _STRIPES // n.items, stop * _STRIPES // n.items):
            for chunk in range(stripe, n.items, _STRIPES):
                first, end = chunk * CHUNK, (chunk + 1) * CHUNK
                segment = holding(n, at, first)
                if segment >= 0 and end <= span(n, at, segment)[1]:
                    for edge in range(0, n.columns, _PANEL * lanes):
                        columns = range(edge, min(edge + _PANEL * lanes, n.columns), lanes)
                        add_entries(n, at, panel, True, segment, first, end, columns)
                        for k in range(len(columns)):
                            column = _column(n, columns, k)
                            store(
                                at, chunk, column, n.columns - column, _rounded(_get_sum(panel, k, zero(0)))
                            )

    return body


@_pooling
def pool(operands: Operands) -> Body:
    segments, add_entries = Segments(operands), _adder(operands)
    target, count_of = operands.integer("targets"), operands.number("counts")
    load_chunk, store, zero = operands.load("chunks"), operands.store("out"), operands.zero()
    span, found, lanes = segments.span, segments.count, operands.lanes
    chunked, averaged = "chunks" in operands, "counts" in operands

    @inline
    def add_segment(n: Sizes, at: Any, panel: int, segment: int, columns: range) -> None:
        first, end = span(n, at, segment)
        first_chunk, end_chunk = (first + CHUNK - 1) // CHUNK, end // CHUNK
        has_chunks = chunked and first_chunk < end_chunk
        add_entries(n, at, panel, True, segment, first, first_chunk * CHUNK if has_chunks else end, columns)
        if has_chunks:
            for chunk in range(first_chunk, end_chunk):
                for k in range(len(columns)):
                    column = _column(n, columns, k)
                    term = load_chunk(at, chunk, column, n.columns - column)
                    _set_sum(panel, k, _add(_get_sum(panel, k, term), term))
            add_entries(n, at, panel, False, segment, end_chunk * CHUNK, end, columns)

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        panel = _new_panel(zero(0))
        for segment in range(start * found(n, at) // n.items, stop * found(n, at) // n.items):
            for edge in range(0, n.columns, _PANEL * lanes):
                columns = range(edge, min(edge + _PANEL * lanes, n.columns), lanes)
                add_segment(n, at, panel, segment, columns)
                for k in range(len(columns)):
                    column = _column(n, columns, k)
                    x = _rounded(_get_sum(panel, k, zero(0)))
                    if averaged:
                        count = count_of(at, segment)
                        x = select(count > 0, x / count, x)
                    store(at, target(at, segment), column, n.columns - column, x)

    return body


@RowKernel
def peak(operands: Operands) -> Body:
    span, row_of, zero, lanes = (
        Segments(operands).span,
        operands.integer("ids"),
        operands.zero(),
        operands.lanes,
    )
    load, prefetch = operands.load("table"), operands.prefetch("table")
    store, store_winners = map(operands.store, ("out", "winners"))

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        for bag in range(start, stop):
            first, end = span(n, at, bag)
            for column in range(0, n.columns, lanes):
                left, best, winners, empty = n.columns - column, zero(0), zero(0), True
                for entry in range(first, end):
                    prefetch(at, row_of(at, min(entry + _AHEAD, n.entries - 1)), column)
                    if row_of(at, entry) != PADDING:
                        x, mark = load(at, row_of(at, entry), column, left), _mark(entry, best)
                        wins = ~(x <= best) & (best == best)
                        best = x if empty else select(wins, x, best)
                        winners = mark if empty else select(wins, mark, winners)
                        empty = False
                store(at, bag, column, left, best)
                store_winners(at, bag, column, left, winners)

    return body


@RowKernel
def dots(operands: Operands) -> Body:
    """`g[bag] . table[row] / counts[bag]` for each entry."""
    row_of, owner = map(operands.integer, ("ids", "owners"))
    load_g, load = map(operands.load, ("g", "table"))
    count_of, store, prefetch = (
        operands.number("counts"),
        operands.set_number("out"),
        operands.prefetch("table"),
    )
    zero, lanes = operands.zero(), operands.lanes

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        for entry in range(start, stop):
            row, bag, x = row_of(at, entry), owner(at, entry), zero(0)
            if row != PADDING:
                total = x, x
                for column in range(0, n.columns, lanes):
                    prefetch(at, row_of(at, min(entry + _AHEAD, stop - 1)), column)
                    left = min(n.columns - column, lanes)
                    total = _add(
                        total, _first(load_g(at, bag, column, left) * load(at, row, column, left), left)
                    )
                x = _across_lanes(_rounded(total)) / count_of(at, bag)
            store(at, entry, x)

    return body
