"""Sort the entries of a lookup into runs that hit one row."""

from __future__ import annotations

import numpy as np

from numkern._ir.rows import PADDING, RowWork
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import select
from numkern._lanes.statements import Variable, when
from numkern._lanes.values import Word, each

from ..runtime import parallel
from ..runtime.compiler import traced_task
from ..runtime.native import Table, Words, array_data

DIGIT_BITS = 11  # at most, so that a pass's counters and the lines that it writes stay in cache


def _sort_by_digit(
    ids: Words, source: Words, target: Words, places: Words, entries: Word, shift: Word, mask: Word
) -> None:
    """A counting sort, which keeps the order of equal digits."""

    def digit_of(entry: Word) -> Word:
        return (ids[entry] - PADDING) >> shift & mask

    for digit in each(mask + 1):
        places[digit] = 0
    for entry in each(entries):
        places[digit_of(entry)] += 1
    place = Variable(entries.like(0))
    for digit in each(mask + 1):
        place.value, places[digit] = place.value + places[digit], place.value
    for k in each(entries):
        digit = digit_of(entry := source[k])
        target[free := places[digit]] = entry
        places[digit] = free + 1


def sort_entries(job: Word, arrays: Word, start: Word, stop: Word) -> None:
    """A radix sort from the lowest digit, so its cost follows the entries and not the table's length."""
    entries, passes, bits = (Words(job)[k] for k in range(3))
    ids, order, starts, targets, found, spare, places = (Words(array_data(arrays, k)) for k in range(7))

    def with_passes_left(count: Word) -> Words:
        """The passes go to and fro, and end in `order`."""
        return Words(select((count & 1) > 0, spare.address, order.address))

    for entry in each(entries):
        with_passes_left(passes)[entry] = entry
    for done in each(passes):
        source, target = with_passes_left(passes - done), with_passes_left(passes - done - 1)
        _sort_by_digit(ids, source, target, places, entries, done * bits, (bits.like(1) << bits) - 1)
    runs, last = Variable(entries.like(0)), Variable(entries.like(PADDING))
    for k in each(entries):
        with when(~(row := ids[order[k]]).equals(last.value)):
            starts[runs.value], targets[runs.value], last.value = k, row, row
            runs.value += 1
    found[0] = runs.value


def plan_sort(work: RowWork) -> Launcher:
    entries, key_bits = work.n.entries, max(work.n.rows.bit_length(), 1)
    passes = ceil_div(key_bits, DIGIT_BITS)
    bits = ceil_div(key_bits, passes)
    run = parallel.launcher(traced_task(sort_entries), Table([[entries, passes, bits]]), 1, 0)
    return lambda arrays: run((*arrays, np.empty(entries, np.int64), np.empty(1 << bits, np.int64)))
