"""Groups that may span chunks. As in memory, each bucket of them is taken out as dense slices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from dask.base import compute

from .._op_types.groups import as_groups
from .._op_types.slices.groups.grouped import grouped_axis
from .arguments import require_sizes
from .slices import Slices


def grouped(op: Callable[..., Any], slices: Slices, call: dict[str, Any]) -> Any:
    """`op(**call)`, whose arrays `slices` holds."""
    slicing, groups = slices.slicing, as_groups(*compute(call.pop("groups")))
    require_sizes("the input", map(sum, slices.chunks))
    axis, buckets = grouped_axis(slicing, groups, call.get("axis")), groups._buckets
    before, after = slicing.shape[:axis], slicing.shape[axis + 1 :]
    arrays = {name: da.broadcast_to(x, slicing.shape) for name, x in slices.arrays.items()}
    arrays |= {
        name: x.astype(slicing.dtype)
        for name, x in arrays.items()
        if name in slices.worker.weak and name != "where"
    }
    call |= {"axis": axis + 1} | ({"keepdims": False} if slicing.reduces else {})

    def on_bucket(own: np.ndarray) -> tuple[Any, ...]:
        shape = (*before, *own.shape, *after)
        dense = {
            name: da.take(x, np.maximum(own.ravel(), 0), axis).reshape(shape)
            if own.size
            else da.empty(shape, dtype=x.dtype)
            for name, x in arrays.items()
        }
        present = (own >= 0).reshape(own.shape + (1,) * len(after))
        results = op(**call | dense | {"where": dense["where"] & present if "where" in dense else present})
        flat = (*before, len(own) if slicing.reduces else own.size, *after)
        results = results if isinstance(results, tuple) else (results,)
        return tuple(x.reshape(flat) if x.size else da.empty(flat, dtype=x.dtype) for x in results)

    places = [
        buckets.picks.packed_entries[each.entries].reshape(each.slices, each.length) for each in buckets.each
    ] or [np.empty((0, 0), int)]
    back = buckets.picks.groups if slicing.reduces else buckets.picks.entries
    results = [da.concatenate(each, axis) for each in zip(*map(on_bucket, places), strict=True)]
    results = [
        da.take(x, back, axis) if x.size else da.empty((*before, len(back), *after), dtype=x.dtype)
        for x in results
    ]
    return tuple(results) if len(results) > 1 else results[0]
