"""The indices of one call: checked, grouped into bags, and sorted into runs for the backward pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .._dispatch import Layouts, Operands
from .._dispatch.dtypes import FLOAT32
from .._dispatch.rows import RowInput, RowResult, RowTask
from .._dispatch.task import Shape
from .._ir.rows import PADDING, Sizes

_INT64 = np.dtype(np.int64)
_FAULT = RowResult("fault", (1,), _INT64, zeroed=True)


class Lookups(NamedTuple):
    """What is known of a call from its layouts and options."""

    shape: Shape  # of the indices
    table: Shape
    dtype: np.dtype  # of the value
    padding: int = PADDING
    bags: int | None = None  # None for a plain lookup

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    @property
    def value_shape(self) -> Shape:
        return (*(self.shape if self.bags is None else (self.bags,)), self.table[1])

    def segments(self, by_row: bool) -> Sizes:
        """One item for each bag or, at most, for each row that is hit."""
        count = min(self.entries, self.table[0]) if by_row else self.bags or 0
        length = self.shape[1] if len(self.shape) == 2 and not by_row else 0
        return Sizes(count, 1, self.entries, count, length)


def segment_inputs(by_row: bool) -> tuple[RowInput, ...]:
    if by_row:
        return RowInput("starts", "run starts"), RowInput("found", "found"), RowInput("order", "order")
    return (RowInput("starts", "bag starts"),)


def check_integers(name: str, layouts: Layouts) -> None:
    shape, _, dtype, _ = layouts[name]
    if dtype.kind not in "iu" and not (0 in shape and dtype == np.float64):  # which `[]` becomes
        raise TypeError(f"{name} must hold integers, not {dtype}")


def _integers(name: str, count: int) -> RowResult:
    return RowResult(name, (count,), _INT64)


def _describe_check(layouts: Layouts, kernel: str, name: str, count: int, rows: int, padding: int) -> RowTask:
    sizes, results = Sizes(count, rows=rows, padding=padding), (_integers("ids", count), _FAULT)
    return RowTask(f"indices.{kernel}", FLOAT32, sizes, (RowInput("indices", name),), results)


def first_integers(operands: Operands, name: str, count: int) -> Any:
    """A copy of the first `count` integers of an argument, as int64."""
    return operands.run(_describe_check, ("check", name, count, 0, PADDING))[0]


def _on_host(operands: Operands, name: str, count: int) -> np.ndarray:
    copy = operands.device.download(first_integers(operands, name, count))
    return copy.view(np.uint64) if operands.arrays[name].dtype.kind == "u" else copy


def checked_ids(operands: Operands, lookups: Lookups, padding: int, name: str = "indices") -> Any:
    """The indices as flat int64. Kernels trust only this copy, which no other thread can change."""
    rows, count = lookups.table[0], lookups.entries
    ids, fault = operands.run(_describe_check, ("check", name, count, rows, padding))
    if operands.device.download(fault)[0]:
        found = _on_host(operands, name, count)
        first = int(np.argmax((found < 0) | (found >= rows)))
        place = ", ".join(map(str, np.unravel_index(first, lookups.shape))) or "()"
        raise IndexError(f"{name}[{place}] is {found[first]}, which is outside a table of {rows} rows")
    return ids


def _checked_starts(operands: Operands, bags: int, entries: int) -> Any:
    starts, fault = operands.run(_describe_check, ("check_offsets", "offsets", bags, entries + 1, PADDING))
    if not operands.device.download(fault)[0]:
        return starts
    found = _on_host(operands, "offsets", bags)
    if found[0] != 0:
        raise ValueError(f"offsets must start at 0, not {found[0]}")
    if len(falls := np.flatnonzero(found[1:] < found[:-1])):
        k = falls[0] + 1
        raise ValueError(f"offsets must never fall, but offsets[{k}] is {found[k]} after {found[k - 1]}")
    k = np.argmax(found > entries)
    raise ValueError(f"offsets[{k}] is {found[k]}, which is past the end of {entries} indices")


def checked(operands: Operands, lookups: Lookups) -> dict[str, Any]:
    arrays = {"ids": checked_ids(operands, lookups, lookups.padding)}
    if "offsets" in operands.arrays:
        arrays["bag starts"] = _checked_starts(operands, lookups.bags or 0, lookups.entries)
    return arrays


def _describe_sort(layouts: Layouts, lookups: Lookups) -> RowTask:
    sizes = lookups.segments(True)._replace(items=lookups.entries, rows=lookups.table[0])
    entries, runs = sizes.entries, sizes.segments
    results = _integers("order", entries), _integers("starts", runs), _integers("targets", runs)
    return RowTask(
        "indices.sort", FLOAT32, sizes, (RowInput("ids", "ids"),), (*results, _FAULT._replace(name="found"))
    )


def runs(operands: Operands, lookups: Lookups) -> dict[str, Any]:
    """The entries in stable order of their rows, padding first; each run's start and row; how many runs."""
    names = "order", "run starts", "targets", "found"
    return dict(zip(names, operands.run(_describe_sort, (lookups,)), strict=True))


def describe_counts(layouts: Layouts, lookups: Lookups, by_row: bool) -> RowTask:
    """How many entries of each segment are not padding."""
    sizes, ids = lookups.segments(by_row), () if by_row else (RowInput("ids", "ids"),)
    inputs = *ids, *segment_inputs(by_row)
    return RowTask("indices.count", FLOAT32, sizes, inputs, (_integers("counts", sizes.items),))


def describe_owners(layouts: Layouts, lookups: Lookups, by_row: bool) -> RowTask:
    """The segment of each entry."""
    sizes = lookups.segments(by_row)._replace(items=lookups.entries)
    return RowTask("indices.own", FLOAT32, sizes, segment_inputs(by_row), (_integers("owners", sizes.items),))
