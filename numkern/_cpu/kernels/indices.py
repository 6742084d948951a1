"""Kernels on indices: check them, sort them into runs, and count and weigh the entries of segments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from numkern._formulas import indices as _index_steps
from numkern._formulas.segments import Segments
from numkern._ir.rows import PADDING, RowWork, Sizes
from numkern._ir.slices import Launcher, ceil_div

from ..engine.rows import Body, Operands, RowKernel
from ..runtime import parallel
from ..runtime.compiler import routine
from ..runtime.native import Table, array_data, words

_DIGIT_BITS = 11  # at most, so that a pass's counters and the lines that it writes stay in cache


def _item_by_item(write_step: Callable[[Operands], _index_steps.Step]) -> RowKernel:
    def write(operands: Operands) -> Body:
        step = operands.compiled(write_step(operands))

        def body(n: Sizes, at: Any, start: int, stop: int) -> None:
            for item in range(start, stop):
                step(n, at, item, 0)

        return body

    return RowKernel(write)


check_offsets = _item_by_item(_index_steps.check_offsets)
count = _item_by_item(_index_steps.count)
share = _item_by_item(_index_steps.share)


@RowKernel
def check(operands: Operands) -> Body:
    index, set_id, set_fault = operands.integer("indices"), *map(operands.set_integer, ("ids", "fault"))

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        signs = 0  # turns negative at any index out of range, with no branch
        for entry in range(start, stop):
            row = index(at, entry)
            signs |= row | (n.rows - 1 - row)
            set_id(at, entry, PADDING if row == n.padding else row)
        if signs < 0:
            set_fault(at, 0, 1)

    return body


@RowKernel
def own(operands: Operands) -> Body:
    segments, position, set_owner = (
        Segments(operands),
        operands.integer("order"),
        operands.set_integer("owners"),
    )
    span, holding = segments.span, segments.holding

    def body(n: Sizes, at: Any, start: int, stop: int) -> None:
        segment, end = -1, start
        for entry in range(start, stop):
            if entry >= end:
                segment = holding(n, at, entry)
                end = span(n, at, segment)[1] if segment >= 0 else entry
            set_owner(at, position(at, entry), segment)

    return body


def _sort(job: int, arrays: int, start: int, stop: int) -> int:
    """A radix sort from the lowest digit, so its cost follows the entries and not the table's length."""
    entries, passes, bits = words(job)[0], words(job)[1], words(job)[2]
    ids, order, starts = (
        words(array_data(arrays, 0)),
        words(array_data(arrays, 1)),
        words(array_data(arrays, 2)),
    )
    targets, found = words(array_data(arrays, 3)), words(array_data(arrays, 4))
    spare, places = words(array_data(arrays, 5)), words(array_data(arrays, 6))
    source, target, mask = (spare if passes & 1 else order), (order if passes & 1 else spare), (1 << bits) - 1
    for entry in range(entries):
        source[entry] = entry
    for shift in range(0, passes * bits, bits):
        for digit in range(mask + 1):
            places[digit] = 0
        for entry in range(entries):
            places[(ids[entry] - PADDING) >> shift & mask] += 1
        place = 0
        for digit in range(mask + 1):
            place, places[digit] = place + places[digit], place
        for k in range(entries):
            digit = (ids[source[k]] - PADDING) >> shift & mask
            target[places[digit]] = source[k]
            places[digit] += 1
        source, target = target, source
    runs, last = 0, PADDING
    for k in range(entries):
        if ids[order[k]] != last:
            last = ids[order[k]]
            starts[runs], targets[runs] = k, last
            runs += 1
    found[0] = runs
    return 0


class _Sort:
    def plan(self, work: RowWork) -> Launcher:
        entries, key_bits = work.sizes.entries, max(work.sizes.rows.bit_length(), 1)
        passes = ceil_div(key_bits, _DIGIT_BITS)
        bits = ceil_div(key_bits, passes)
        run = parallel.launcher(routine(_sort).address, Table([[entries, passes, bits]]), 1, 0)
        return lambda arrays: run((*arrays, np.empty(entries, np.int64), np.empty(1 << bits, np.int64)))


sort = _Sort()
