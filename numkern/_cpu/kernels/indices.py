"""Sort the entries of a lookup into runs that hit one row."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from numkern._ir.placeholders import OpenLauncher, Placeholder
from numkern._ir.rows import PADDING, RowWork
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import select
from numkern._lanes.statements import Variable, when
from numkern._lanes.values import Word, branch, each

from ..runtime import parallel
from ..runtime.compiler import traced_task
from ..runtime.native import Table, Words, array_data

DIGIT_BITS = 11  # at most, so that a pass's counters and the lines that it writes stay in cache


def _sort_by_digit(
    digit_of: Callable[[Word], Word], source: Words, target: Words, places: Words, entries: Word, digits: Word
) -> None:
    """A counting sort, which keeps the order of equal digits."""
    for digit in each(digits):
        places[digit] = 0
    for k in each(entries):
        places[digit_of(source[k])] += 1
    place = Variable(entries.like(0))
    for digit in each(digits):
        place.value, places[digit] = place.value + places[digit], place.value
    for k in each(entries):
        digit = digit_of(tagged := source[k])
        target[free := places[digit]] = tagged
        places[digit] = free + 1


def sort_entries(job: Word, arrays: Word, start: Word, stop: Word) -> None:
    """A radix sort from the lowest digit, so its cost follows the entries and not the table's length.

    Each entry's number is tagged with its row in the bits above it, so that no pass reads `ids` out of order.
    """
    entries, passes, bits = (Words(job)[k] for k in range(3))
    ids, order, starts, targets, found, spare, places = (Words(array_data(arrays, k)) for k in range(7))
    one, builder = entries.like(1), entries.builder
    entry_bits = 64 - Word(builder, builder.ctlz(entries.llvm, ir.IntType(1)(0)))
    digits, entry_mask = one << bits, (one << entry_bits) - 1

    def key_of(tagged: Word) -> Word:
        """0 for padding. A row that is too large for its tag is looked up after all."""
        is_cut = entry_bits + passes * bits > 64
        return branch(is_cut, lambda: ids[tagged & entry_mask] - PADDING, lambda: tagged >> entry_bits)

    def digit_of(shift: Word, tagged: Word) -> Word:
        return (key_of(tagged) >> shift) & (digits - 1)

    def with_passes_left(count: Word) -> Words:
        """The passes go to and fro, and end in `order`."""
        return Words(select((count & 1) > 0, spare.address, order.address))

    for entry in each(entries):
        with_passes_left(passes)[entry] = ((ids[entry] - PADDING) << entry_bits) | entry
    for done in each(passes):
        source, target = with_passes_left(passes - done), with_passes_left(passes - done - 1)
        _sort_by_digit(functools.partial(digit_of, done * bits), source, target, places, entries, digits)
    runs, last = Variable(entries.like(0)), Variable(entries.like(PADDING))
    for k in each(entries):
        row, order[k] = key_of(order[k]) + PADDING, order[k] & entry_mask
        with when(~row.equals(last.value)):
            starts[runs.value], targets[runs.value], last.value = k, row, row
            runs.value += 1
    found[0] = runs.value


@functools.lru_cache
def _sorter(passes: int, bits: int) -> OpenLauncher:
    """A launch's number is that of its entries."""
    return parallel.launcher(traced_task(sort_entries), Table([[Placeholder(1, 0), passes, bits]]), 1, 0)


def plan_sort(work: RowWork) -> Launcher:
    entries, key_bits = int(work.n.entries), max(work.n.rows.bit_length(), 1)
    passes = ceil_div(key_bits, DIGIT_BITS)
    run = _sorter(passes, bits := ceil_div(key_bits, passes))
    return lambda arrays: run(entries, (*arrays, np.empty(entries, np.int64), np.empty(1 << bits, np.int64)))
