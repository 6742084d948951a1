"""The indices of one call: checked, grouped into bags, and sorted into runs for the backward pass."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._dispatch import Arguments
from ..._dispatch.arrays.dtypes import FLOAT32, INT64
from ..._dispatch.plans.rows import FaultError, RowResult, RowTask
from ..._dispatch.plans.task import Shape
from ..._formulas.tables.indices import Check, CheckOffsets, Count, Own, Share, Sort
from ..._ir.rows import Constants
from ..._ir.typing import Array
from .lookups import Lookups, remembered, run


@remembered
def _integer_task(kernel: Any, n: Constants, items: int, checks: bool = False) -> RowTask:
    """A kernel that gives an integer for each item."""
    out = RowResult("out", (items,), INT64)
    return RowTask(kernel, FLOAT32, n._replace(items=items, columns=1), (out,), checks=checks)


@remembered
def _sort_task(n: Constants) -> tuple[RowTask, Constants]:
    """With the constants of the runs that it finds."""
    most = min(n.entries, n.rows)
    results = (
        RowResult("order", (n.entries,), INT64),
        RowResult("starts", (most,), INT64),
        RowResult("targets", (most,), INT64),
        RowResult("found", (1,), INT64, zeroed=True),
    )
    task = RowTask(Sort, FLOAT32, n._replace(items=n.entries, columns=1), results)
    return task, Constants(most, n.columns, n.entries, most)


def first_integers(arguments: Arguments, array: Array, count: int) -> Array:
    """A copy of the first `count` integers of an array, as int64."""
    return run(arguments, _integer_task(Check, Constants(count), count), indices=array)[0]


def _on_host(arguments: Arguments, array: Array, count: int) -> np.ndarray:
    copy = arguments.device.download(first_integers(arguments, array, count))
    return copy.view(np.uint64) if array.dtype.kind == "u" else copy


def check_offsets(offsets: np.ndarray, entries: int, first_bag: int = 0) -> None:
    """Refuse bad offsets, which may be only those from `first_bag` on."""
    if first_bag == 0 and offsets[0] != 0:
        raise ValueError(f"offsets must start at 0, not {offsets[0]}")
    if len(falls := np.flatnonzero(offsets[1:] < offsets[:-1])):
        k = falls[0] + 1
        raise ValueError(
            f"offsets must never fall, but offsets[{first_bag + k}] is {offsets[k]} after {offsets[k - 1]}"
        )
    if offsets[-1] > entries:
        k = np.argmax(offsets > entries)
        raise ValueError(
            f"offsets[{first_bag + k}] is {offsets[k]}, which is past the end of {entries} indices"
        )


def _checked_ids(arguments: Arguments, n: Constants, shape: Shape, name: str) -> Array:
    indices, rows, count = arguments.arrays[name], n.rows, n.entries
    try:
        return run(arguments, _integer_task(Check, n, count, True), indices=indices)[0]
    except FaultError:
        found = _on_host(arguments, indices, count)
    first = int(np.argmax((found < 0) | (found >= rows)))
    place = ", ".join(map(str, np.unravel_index(first, shape))) or "()"
    raise IndexError(f"{name}[{place}] is {found[first]}, which is outside a table of {rows} rows")


def _checked_starts(arguments: Arguments, n: Constants) -> Array:
    offsets = arguments.arrays["offsets"]
    try:
        return run(arguments, _integer_task(CheckOffsets, n, n.items, True), starts=offsets)[0]
    except FaultError:
        found = _on_host(arguments, offsets, n.items)
    check_offsets(found, n.entries)
    raise ValueError("offsets changed while they were being read")


class Segments:
    """The bags of a call, or its runs of hits on one row. `bounds` are operands of `OverSegments`."""

    def __init__(
        self, arguments: Arguments, n: Constants, ids: Array, targets: Array | None = None, **bounds: Any
    ) -> None:
        self._arguments, self._ids, self.n, self.bounds = arguments, ids, n, bounds
        self.targets = targets  # each run's row; None for bags
        self._counts = self._owners = None

    def counts(self) -> Array:
        """How many entries of each segment are not padding."""
        if self._counts is None:
            task, ids = (
                _integer_task(Count, self.n, self.n.items),
                self._ids if self.targets is None else None,
            )
            (self._counts,) = run(self._arguments, task, ids=ids, **self.bounds)
        return self._counts

    def owners(self) -> Array:
        """The segment of each entry."""
        if self._owners is None:
            (self._owners,) = run(self._arguments, _integer_task(Own, self.n, self.n.entries), **self.bounds)
        return self._owners

    def shares(self, weights: Array | None, precision: np.dtype) -> Array:
        """Each entry's weight, or 1, over the count of its segment."""
        entries = self.n.entries
        task = RowTask(Share, precision, Constants(entries), (RowResult("out", (entries,), precision),))
        counts, owners = self.counts(), self.owners()
        return run(self._arguments, task, ids=self._ids, weights=weights, counts=counts, owners=owners)[0]

    def first_targets(self, count: int) -> Array:
        """For runs: a copy of the rows that the first `count` hit."""
        assert self.targets is not None
        return first_integers(self._arguments, self.targets, count)


class CheckedIndices:
    """Checked copies of the indices and offsets. No other thread can change these, so kernels trust them."""

    def __init__(self, arguments: Arguments, lookups: Lookups, name: str = "indices") -> None:
        self._arguments, n = arguments, lookups.constants()
        self.ids = _checked_ids(arguments, n, lookups.shape, name)
        starts = _checked_starts(arguments, n) if "offsets" in arguments.arrays else None
        self.bags = Segments(arguments, n, self.ids, starts=starts)
        self._runs: Segments | None = None

    def runs(self) -> Segments:
        """The entries in stable order of their rows, with a segment for each row that is hit."""
        if self._runs is None:
            task, n = _sort_task(self.bags.n)
            order, starts, targets, found = run(self._arguments, task, ids=self.ids)
            self._runs = Segments(
                self._arguments, n, self.ids, targets, order=order, starts=starts, found=found
            )
        return self._runs
