"""An embedding table in blocks. Each block of indices meets each of them, and takes its rows from there."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from .arguments import Sizes, chunked_as, common_chunks
from .graphs import Placed


def starts_of(sizes: Sizes) -> Any:
    """Where each chunk starts, as a Dask array with one entry to a block."""
    return da.from_array(np.cumsum((0, *sizes[:-1])), 1)


class TableLimits(NamedTuple):
    """What a task must know of the whole table."""

    length: int
    padding: int | None

    def held(self, indices: np.ndarray, weight: np.ndarray, first_row: np.ndarray) -> tuple[Any, Any]:
        """Which indices are not padding and lie in this block of the table, and their rows in it."""
        outside = (indices < 0) | (indices >= self.length)
        if outside.any():
            raise IndexError(f"indices holds {indices[outside][0]}, outside a table of {self.length} rows")
        rows = indices.astype(np.int64) - first_row.item()
        held = np.asarray((rows >= 0) & (rows < len(weight)) & (indices != self.padding))
        return held, rows[held]


class ChunkedTable:
    def __init__(self, weight: Any, padding_idx: int | None) -> None:
        self.chunks = common_chunks({"weight": weight})
        self._weight = chunked_as(weight, self.chunks)
        count = weight.shape[0]
        self.rows = TableLimits(count, None if padding_idx is None else operator.index(padding_idx) % count)

    def placed(self, axis: int) -> Placed:
        """With its rows along `axis` of the result, and its columns along the next."""
        return {"weight": (self._weight, (axis, axis + 1)), "first_row": (starts_of(self.chunks[0]), (axis,))}
