"""A plain lookup: each block of indices takes its rows from each block of the table."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import numkern as nk

from .arguments import chunked_as, common_chunks
from .graphs import collapsed, merge_blocks, per_block, without
from .table import ChunkedTable, TableLimits


def looked_up(table: ChunkedTable, indices: Any, dtype: np.dtype) -> Any:
    chunks = common_chunks({"indices": indices})
    axis = len(chunks)
    placed = {"indices": (chunked_as(indices, chunks), range(axis)), **table.placed(axis)}
    found = per_block(partial(_lookup, table.rows), placed, collapsed(chunks + table.chunks, (axis,)), dtype)
    if len(table.chunks[0]) > 1:  # all but one of the terms are zero
        found = merge_blocks(found, partial(np.sum, axis=0), (axis,))
    return without(found, (axis,))


def _lookup(rows: TableLimits, indices: Any, weight: np.ndarray, first_row: np.ndarray) -> Any:
    held, picks = rows.held(np.asarray(indices), weight, first_row)
    found, shape = nk.embedding(picks, weight), (*held.shape, 1, weight.shape[1])
    if held.all():
        return found.reshape(shape)
    spread = np.zeros(shape, found.dtype)
    spread[held] = found[:, None]
    return spread
