"""Kernels on the rows of tables. Each number of a result is summed by one thread, in a fixed order."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir

from numkern._formulas.segments import Segments
from numkern._ir.rows import CHUNK, PADDING, Sizes

from ..engine.fragments import Fragment, total
from ..engine.rows import Body, Operands, RowKernel, lanewise
from ..engine.scalars import ZERO
from ..runtime.toolkit import device, intrinsic, types

Sum = tuple[Fragment, Fragment]  # the rounded total, and what rounding has lost


@intrinsic
def _same_bits(typing_context: Any, x: Any, y: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.icmp_signed(
            "==", *(builder.bitcast(each, ir.IntType(x.bitwidth)) for each in arguments)
        )

    return types.boolean(x, x), lower


@device
def _plus(x: float, y: float) -> float:
    return x + y


@device
def _times(x: float, y: float) -> float:
    return x * y


@device
def _plus_product(x: float, y: float, z: float) -> float:
    return x + y * z


@device
def _mean(x: float, count: float) -> float:
    return x / count if count > ZERO else x


@device
def _with_loss(lost: float, x: float, y: float, rounded: float) -> float:
    share = rounded - x
    return lost + ((x - (rounded - share)) + (y - share))


@device
def _rounded(x: float, lost: float) -> float:
    """What was lost is NaN beside an infinite total."""
    return x + lost if lost == lost else x


@device
def _add(so_far: Sum, term: Fragment) -> Sum:
    rounded = lanewise(_plus, (so_far[0], term))
    return rounded, lanewise(_with_loss, (so_far[1], so_far[0], term, rounded))


@device
def _if_marked(x: float, winner: float, mark: float) -> float:
    return x if _same_bits(winner, mark) else ZERO


@device
def _if_ahead(x: float, best: float, new: float, old: float) -> float:
    return new if best == best and not x <= best else old


@device
def _replaced(old: float, new: float) -> float:
    return new


@RowKernel
def clear(operands: Operands) -> Body:
    store, zero = operands.store("out"), operands.zero()

    def body(n: Sizes, at: Any, row: int, column: int) -> None:
        store(at, row, column, n.columns - column, zero(at, 0))

    return body


@RowKernel
def gather(operands: Operands) -> Body:
    row_of, factor, zero = operands.integer("ids"), operands.number("factors"), operands.zero()
    load, store, scaled = operands.load("table"), operands.store("out"), "factors" in operands

    def body(n: Sizes, at: Any, entry: int, column: int) -> None:
        row, left, x = row_of(at, entry), n.columns - column, zero(at, 0)
        if row != PADDING:
            x = load(at, row, column, left)
            x = lanewise(_times, (x, factor(at, entry))) if scaled else x
        store(at, entry, column, left, x)

    return body


def _adder(operands: Operands) -> Any:
    """`(n, at, so_far, segment, entry, end, column)`: `so_far` with those entries' terms added."""
    position_of, pick = map(operands.integer, ("order", "picks"))
    load, load_other, load_winners = map(operands.load, ("table", "other", "winners"))
    factor, other_factor = map(operands.number, ("factors", "other_factors"))
    by_row, has_other, masked = (name in operands for name in ("order", "other", "winners"))
    mark = operands.mark()

    @device
    def add_entries(n: Sizes, at: Any, so_far: Sum, segment: int, entry: int, end: int, column: int) -> Sum:
        left = n.columns - column
        while entry < end:
            position = position_of(at, entry)
            row = pick(at, position)
            if row != PADDING:
                term = lanewise(_times, (load(at, row, column, left), factor(at, position)))
                if has_other:
                    other = load_other(at, row, column, left)
                    term = lanewise(_plus_product, (term, other, other_factor(at, position)))
                if masked:
                    winners = load_winners(at, row if by_row else segment, column, left)
                    term = lanewise(_if_marked, (term, winners, mark(at, position)))
                so_far = _add(so_far, term)
            entry += 1
        return so_far

    return add_entries


@RowKernel
def pool_chunks(operands: Operands) -> Body:
    """The sum of each chunk of entries that lies within one segment."""
    segments, add_entries, store = Segments(operands), _adder(operands), operands.store("chunks")
    span, holding, zero = segments.span, segments.holding, operands.zero()

    def body(n: Sizes, at: Any, chunk: int, column: int) -> None:
        first, end = chunk * CHUNK, (chunk + 1) * CHUNK
        segment = holding(n, at, first)
        if segment >= 0 and end <= span(n, at, segment)[1]:
            so_far = add_entries(n, at, (zero(at, 0), zero(at, 0)), segment, first, end, column)
            store(at, chunk, column, n.columns - column, lanewise(_rounded, so_far))

    return body


@RowKernel
def pool(operands: Operands) -> Body:
    segments, add_entries = Segments(operands), _adder(operands)
    target, count_of = operands.integer("targets"), operands.number("counts")
    load_chunk, store, zero = operands.load("chunks"), operands.store("out"), operands.zero()
    span, found = segments.span, segments.count
    chunked, averaged = "chunks" in operands, "counts" in operands

    def body(n: Sizes, at: Any, segment: int, column: int) -> None:
        if segment >= found(n, at):
            return
        (first, end), left, so_far = span(n, at, segment), n.columns - column, (zero(at, 0), zero(at, 0))
        chunk, end_chunk = (first + CHUNK - 1) // CHUNK, end // CHUNK
        if chunked and chunk < end_chunk:
            so_far = add_entries(n, at, so_far, segment, first, chunk * CHUNK, column)
            while chunk < end_chunk:
                so_far = _add(so_far, load_chunk(at, chunk, column, left))
                chunk += 1
            first = end_chunk * CHUNK
        x = lanewise(_rounded, add_entries(n, at, so_far, segment, first, end, column))
        store(
            at,
            target(at, segment),
            column,
            left,
            lanewise(_mean, (x, count_of(at, segment))) if averaged else x,
        )

    return body


@RowKernel
def peak(operands: Operands) -> Body:
    span, row_of, load = Segments(operands).span, operands.integer("ids"), operands.load("table")
    store, store_winners = map(operands.store, ("out", "winners"))
    zero, mark = operands.zero(), operands.mark()

    def body(n: Sizes, at: Any, bag: int, column: int) -> None:
        entry, end = span(n, at, bag)
        left, best, winners, empty = n.columns - column, zero(at, 0), zero(at, 0), True
        while entry < end:
            if row_of(at, entry) != PADDING:
                x = load(at, row_of(at, entry), column, left)
                if empty:
                    best, winners, empty = x, lanewise(_replaced, (winners, mark(at, entry))), False
                winners = lanewise(_if_ahead, (x, best, mark(at, entry), winners))
                best = lanewise(_if_ahead, (x, best, x, best))
            entry += 1
        store(at, bag, column, left, best)
        store_winners(at, bag, column, left, winners)

    return body


@functools.partial(RowKernel, whole_rows=True)
def dots(operands: Operands) -> Body:
    """`g[bag] . table[row] / counts[bag]` for each entry."""
    row_of, owner = map(operands.integer, ("ids", "owners"))
    load_g, load = map(operands.load, ("g", "table"))
    count_of, store, zero, pack = (
        operands.number("counts"),
        operands.set_number("out"),
        operands.zero(),
        operands.pack,
    )

    def body(n: Sizes, at: Any, entry: int, column: int) -> None:
        row, bag, so_far = row_of(at, entry), owner(at, entry), (zero(at, 0), zero(at, 0))
        while row != PADDING and column < n.columns:
            left = n.columns - column
            so_far = _add(
                so_far, lanewise(_times, (load_g(at, bag, column, left), load(at, row, column, left)))
            )
            column += pack
        store(at, entry, _mean(total(_rounded, so_far), count_of(at, bag)))

    return body
