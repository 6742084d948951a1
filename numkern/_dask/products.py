"""The products on Dask arrays. A task has whole inner axes, so no partial results need merging."""

from __future__ import annotations

from typing import Any

from .._ops import log_matmul as plain_matmul
from .arguments import (
    Chunks,
    chunked_as,
    chunks_of,
    common_chunks,
    read,
    refuse_out,
    require_sizes,
    shape_of,
    stand_ins,
)
from .graphs import per_block


def _sized(given: dict[str, Any], required: tuple[str, ...]) -> dict[str, Any]:
    arrays = read(given, required)
    for name, array in arrays.items():
        require_sizes(name, shape_of(array))
    return arrays


def _placed(array: Any, batch: Chunks, core: dict[int, Any]) -> tuple[Any, tuple[int, ...]]:
    """`core` has the chunks of each of the array's last axes, by its place among the result's."""
    own = len(shape_of(array)) - len(core)
    return chunked_as(array, (*batch, *core.values())), (*range(len(batch) - own, len(batch)), *core)


def log_matmul(a: Any, b: Any, *, out: Any = None) -> Any:
    """Lazy `numkern.log_matmul`. It keeps the chunks of the batch, of `a`'s rows and of `b`'s columns."""
    refuse_out(out)
    arrays = _sized({"a": a, "b": b}, ("a", "b"))
    dtype = plain_matmul.MatmulRule(**stand_ins(arrays)).dtype
    a, b = arrays.values()
    batch = common_chunks(arrays, {"a": 2, "b": 2})
    rows, columns = chunks_of(a)[-2:-1], chunks_of(b)[1:][-1:]
    chunks = *batch, *rows, *columns
    inner = {len(chunks): shape_of(a)[-1:]}
    placed = {
        "a": _placed(a, batch, dict(enumerate(rows, len(batch))) | inner),
        "b": _placed(b, batch, inner | dict(enumerate(columns, len(batch) + len(rows)))),
    }
    return per_block(plain_matmul.log_matmul, placed, chunks, dtype)
