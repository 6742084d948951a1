"""The products on Dask arrays. A task has whole inner axes, so no partial results need merging."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from dask.base import compute

from .._ops import chain_logsumexp as plain_chain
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
from .graphs import Placed, per_block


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
    placed: Placed = {
        "a": _placed(a, batch, dict(enumerate(rows, len(batch))) | inner),
        "b": _placed(b, batch, inner | dict(enumerate(columns, len(batch) + len(rows)))),
    }
    return per_block(plain_matmul.log_matmul, placed, chunks, dtype)


def chain_logsumexp(
    emission: Any, transition: Any, initial: Any = None, *, groups: Any = None, out: Any = None
) -> Any:
    """Lazy `numkern.chain_logsumexp`. It keeps the chunks of the batch, and joins those of the steps."""
    refuse_out(out)
    given = {"emission": emission, "transition": transition, "initial": initial}
    arrays, cores = _sized(given, ("emission", "transition")), plain_chain.CORE_AXES
    rule = plain_chain.ChainRule(**stand_ins(arrays), groups=compute(groups)[0])
    batch = common_chunks(arrays, cores)
    chunks = batch if rule.groups is None else (*batch, (rule.groups.count,))
    # Every array's last axes get places of their own, which the result lacks.
    places = itertools.count(len(chunks))
    placed: Placed = {
        name: _placed(x, batch, {next(places): (extent,) for extent in shape_of(x)[-cores[name] :]})
        for name, x in arrays.items()
    }
    return per_block(partial(plain_chain.chain_logsumexp, groups=rule.groups), placed, chunks, rule.dtype)
