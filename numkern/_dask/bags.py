"""Bags: a task pools one block of indices from one block of the table, and a tree joins the pools.

The tasks' grid has four axes: bags, entries, rows and columns.
"""

from __future__ import annotations

import itertools
from functools import partial
from math import inf
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import numkern as nk

from .._dispatch.arrays.dtypes import FLOAT64, precision_for
from .._formulas.slices.sums import safe_scale
from .._op_types.tables.entries import check_offsets
from .arguments import Chunks, chunked_as, common_chunks
from .graphs import Placed, collapsed, merge_blocks, per_block, trailing, without
from .table import ChunkedTable, TableLimits, starts_of

_BAGS, _ENTRIES, _ROWS = range(3)
_POOLED = _ENTRIES, _ROWS
_SCALE = safe_scale(FLOAT64)


def pooled_bags(table: ChunkedTable, arrays: dict[str, Any], mode: str, dtype: np.dtype) -> Any:
    """A bag may span any number of chunks."""
    pooling = _BagPooling(table, mode, dtype)
    offsets = arrays.pop("offsets", None)
    chunks = common_chunks(arrays)
    entries = {name: chunked_as(array, chunks) for name, array in arrays.items()}
    if offsets is None:
        return pooling.pool(trailing(entries, 2), chunks)
    if isinstance(offsets, da.Array) and offsets.size:
        return pooling.pool_runs(entries, offsets)
    return pooling.pool_known_runs(entries, offsets if offsets.size else np.zeros(0, int))


class _BagPooling(NamedTuple):
    table: ChunkedTable
    mode: str
    dtype: np.dtype

    def pool(self, placed: Placed, chunks: Chunks) -> Any:
        pool = partial(_pool, self.table.rows, self.mode, precision_for(self.dtype))
        grid = collapsed(chunks + self.table.chunks, _POOLED)
        pools = per_block(pool, placed | self.table.placed(_ROWS), grid)
        pools = merge_blocks(pools, partial(_merge_pools, self.mode), _POOLED)
        values = per_block(partial(_value, self.mode), trailing({"pool": pools}, 4), pools.chunks, self.dtype)
        return without(values, _POOLED)

    def pool_runs(self, entries: dict[str, Any], offsets: Any) -> Any:
        """Each block of offsets is checked, and meets each block of entries."""
        length, (sizes,) = len(entries["indices"]), entries["indices"].chunks
        bags = (tuple(size for size in offsets.chunks[0] if size),)
        starts = chunked_as(offsets, bags)
        ends = da.concatenate([starts[1:].astype(np.int64), np.array([length])]).rechunk(bags)
        given = trailing({"starts": starts, "ends": ends, "first_bag": starts_of(bags[0])}, 1)
        placed: Placed = {name: (array, (_ENTRIES,)) for name, array in entries.items()}
        placed["first_entry"] = starts_of(sizes), (_ENTRIES,)
        placed["bounds"] = per_block(partial(_bounds, length), given, bags), (_BAGS,)
        return self.pool(placed, (*bags, sizes))

    def pool_known_runs(self, entries: dict[str, Any], offsets: np.ndarray) -> Any:
        """The bags that start in one block of entries are pooled together, from the blocks they reach."""
        if not len(offsets):
            return da.empty((0, sum(self.table.chunks[1])), dtype=self.dtype)
        length, (sizes,) = len(entries["indices"]), entries["indices"].chunks
        bounds = _bounds(length, offsets, np.append(offsets[1:].astype(np.int64), length), 0)
        cuts = np.unique([0, *np.searchsorted(bounds[:-1], np.cumsum(sizes[:-1])), len(offsets)])
        groups = []
        for first, last in itertools.pairwise(cuts):
            reached = {name: array[bounds[first] : bounds[last]] for name, array in entries.items()}
            groups.append(self.pool_runs(reached, da.from_array(bounds[first:last] - bounds[first], -1)))
        return da.concatenate(groups)


def _bounds(length: int, starts: np.ndarray, ends: np.ndarray, first_bag: Any) -> np.ndarray:
    """Where some neighbouring bags start, and where the last of them ends."""
    check_offsets(starts, length, first := np.asarray(first_bag).item())
    # Only this order is checked here. The next block checks its own first offset otherwise.
    if ends[-1] < starts[-1]:
        check_offsets(np.append(starts.astype(np.int64), ends[-1]), length, first)
    return np.append(starts.astype(np.int64), ends[-1])


class _PartialBags(NamedTuple):
    value: Any  # the sum or the maximum
    scaled: Any  # the sum times `_SCALE**2`, which stands in for one that overflows
    entries: Any


def _pool(
    rows: TableLimits,
    mode: str,
    precision: np.dtype,
    indices: np.ndarray,
    weight: np.ndarray,
    first_row: np.ndarray,
    per_sample_weights: np.ndarray | None = None,
    bounds: Any = None,
    first_entry: Any = 0,
) -> _PartialBags:
    if bounds is None:
        bounds = np.arange(len(indices) + 1) * indices.shape[1]
    bounds = np.clip(bounds - first_entry, 0, indices.size)
    reached = slice(bounds[0], bounds[-1])
    held, picks = rows.held(indices.ravel()[reached], weight, first_row)
    bounds = np.append(0, np.cumsum(held))[bounds - bounds[0]]
    factors = None
    if per_sample_weights is not None:
        factors = per_sample_weights.ravel()[reached][held].astype(precision)
    elif mode != "max" and weight.dtype.itemsize < 4:  # or the part's sum would be rounded to a half dtype
        factors = np.ones(len(picks), precision)
    kind = "max" if mode == "max" else "sum"
    value = nk.embedding_bag(picks, weight, bounds[:-1], mode=kind, per_sample_weights=factors)
    scaled = np.zeros((len(value), 1)) if mode == "max" else value.astype(FLOAT64) * _SCALE * _SCALE
    if not np.isfinite(scaled).all():
        scaled = _scaled_sums(weight[picks], np.ones(len(picks)) if factors is None else factors, bounds[:-1])
    return _PartialBags(value[:, None, None], scaled[:, None, None], np.diff(bounds)[:, None, None, None])


def _scaled_sums(rows: np.ndarray, factors: np.ndarray, starts: np.ndarray) -> Any:
    rows, factors = rows.astype(FLOAT64), factors.astype(FLOAT64)[:, None]
    terms = (rows * _SCALE) * (factors * _SCALE)
    terms = np.where(np.isnan(terms), rows * factors, terms)  # scaling may flush an infinity's factor to 0
    return nk.embedding_bag(np.arange(len(terms)), terms, starts, mode="sum")


def _merge_pools(mode: str, parts: _PartialBags) -> _PartialBags:
    if mode == "max":
        value = np.where(parts.entries > 0, parts.value, -inf).max(0)
    else:
        value = parts.value.sum(0, FLOAT64)
    return _PartialBags(value, parts.scaled.sum(0), parts.entries.sum(0))


def _value(mode: str, pool: _PartialBags) -> Any:
    value, count = pool.value, pool.entries if mode == "mean" else 1
    if mode != "max":
        value = np.where(np.isfinite(value), value / count, pool.scaled / count / _SCALE / _SCALE)
    return np.where(pool.entries == 0, 0, value)
