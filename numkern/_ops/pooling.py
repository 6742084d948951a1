"""Sums of rows over segments. Over bags that is the forward pass, and over sorted runs the backward."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._dispatch import Layouts, Operands
from .._dispatch.dtypes import floating, precision_for
from .._dispatch.rows import RowInput, RowResult, RowTask
from .._ir.rows import CHUNK
from .indices import Lookups, segment_inputs

_FEW_ENTRIES = 16 * CHUNK  # not worth a launch for their chunks


class Pool(NamedTuple):
    """`sum(factors * table[picks] + other_factors * other[picks]) / counts` for each segment.

    The fields name operands, and one that is missing is left out of the formula.
    """

    table: str
    picks: str
    factors: str = ""
    counts: str = ""
    other: str = ""
    other_factors: str = ""
    winners: str = ""  # with these, a column takes only the entry that won it
    by_row: bool = False


def _inputs(lookups: Lookups, pool: Pool) -> tuple[RowInput, ...]:
    return (
        RowInput("table", pool.table, lookups.value_shape if pool.by_row else lookups.table),
        RowInput("picks", pool.picks),
        RowInput("factors", pool.factors),
        RowInput("other", pool.other, lookups.table),
        RowInput("other_factors", pool.other_factors),
        RowInput("winners", pool.winners, lookups.value_shape),
        *segment_inputs(pool.by_row),
    )


def _chunks_shape(lookups: Lookups) -> tuple[int, int]:
    return lookups.entries // CHUNK, lookups.table[1]


def _describe_chunks(layouts: Layouts, lookups: Lookups, pool: Pool) -> RowTask:
    shape, precision = _chunks_shape(lookups), precision_for(lookups.dtype)
    sizes = lookups.segments(pool.by_row)._replace(items=shape[0], columns=shape[1])
    result = RowResult("chunks", shape, precision, has_columns=True)
    return RowTask("embedding.pool_chunks", precision, sizes, _inputs(lookups, pool), (result,))


def _describe_pool(layouts: Layouts, lookups: Lookups, pool: Pool, runs: int | None) -> RowTask:
    sizes = lookups.segments(pool.by_row)._replace(columns=lookups.table[1])
    inputs = (*_inputs(lookups, pool), RowInput("counts", pool.counts))
    inputs += (RowInput("chunks", "chunks", _chunks_shape(lookups)),)
    dtype = floating(layouts["weight"].dtype) if pool.by_row and "weight" in layouts else lookups.dtype
    result = RowResult("out", lookups.value_shape, dtype, has_columns=True)
    if runs is not None:
        sizes, result = sizes._replace(items=runs), result._replace(shape=(runs, sizes.columns))
    elif pool.by_row:
        inputs += (RowInput("targets", "targets"),)
        result = result._replace(shape=lookups.table, zeroed=True)
    return RowTask("embedding.pool", precision_for(lookups.dtype), sizes, inputs, (result,))


def pooled(operands: Operands, lookups: Lookups, pool: Pool, out: Any, runs: int | None = None) -> Any:
    """Sums by row fill a table or, given the number of `runs`, come one to a run."""
    short = not pool.by_row and len(lookups.shape) == 2 and lookups.shape[1] < 2 * CHUNK
    if lookups.entries > _FEW_ENTRIES and not short:
        operands = operands.with_arrays({"chunks": operands.run(_describe_chunks, (lookups, pool))[0]})
    return operands.call(_describe_pool, (lookups, pool, runs), out)
