"""Sort the entries of a lookup into runs that hit one row."""

from __future__ import annotations

import numpy as np

from numkern._ir.rows import PADDING, RowWork
from numkern._ir.slices import Launcher, ceil_div

from ..runtime import parallel
from ..runtime.compiler import routine
from ..runtime.native import Table, array_data, words

_DIGIT_BITS = 11  # at most, so that a pass's counters and the lines that it writes stay in cache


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


def plan_sort(work: RowWork) -> Launcher:
    entries, key_bits = work.n.entries, max(work.n.rows.bit_length(), 1)
    passes = ceil_div(key_bits, _DIGIT_BITS)
    bits = ceil_div(key_bits, passes)
    run = parallel.launcher(routine(_sort).address, Table([[entries, passes, bits]]), 1, 0)
    return lambda arrays: run((*arrays, np.empty(entries, np.int64), np.empty(1 << bits, np.int64)))
