"""The two shapes of graph that the ops are made of: a task for each block, and a tree over blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.utils import funcname

from .._dispatch.arrays.kinds import identify
from .._dispatch.devices import CPU, Device
from .._op_types.lazy.matrix import LazyMatrix
from .._runtime.numpy_warnings import NoWarnings
from .arguments import Chunks

Axes = tuple[int, ...]
Placed = dict[str, tuple[Any, Sequence[int]]]  # Dask arrays, each with the result's axes that it lies along


def _arrays_in(block: Any) -> Iterator[Any]:
    if isinstance(block, dict | LazyMatrix):
        for each in (block if isinstance(block, dict) else block._parts()).values():
            yield from _arrays_in(each)
    else:
        yield block


def device_of(*blocks: Any) -> Device:
    """Of the first array among them that is not in the host's memory, or else the CPU."""
    arrays = (x for block in blocks for x in _arrays_in(block))
    others = (x for x in arrays if hasattr(x, "strides") and not isinstance(x, np.ndarray | np.generic))
    return next((identify("a chunk", x).device for x in others), None) or CPU


def _run(f: Callable[..., Any], names: tuple[str, ...], dtype: np.dtype | None, *blocks: Any) -> Any:
    with device_of(*blocks).computing():
        result = f(**dict(zip(names, blocks, strict=True)))
        return result if dtype is None else result.astype(dtype, copy=False)


def trailing(arrays: dict[str, Any], ndim: int) -> Placed:
    """Arrays placed as broadcasting places them."""
    return {name: (array, range(ndim - array.ndim, ndim)) for name, array in arrays.items()}


def corners(chunks: Chunks, first: int = 0) -> Placed:
    """For each axis from the `first` on, where each block starts on it, for the index in an error."""
    return {
        f"axis{k}": (da.from_array(np.cumsum((0, *sizes[:-1])), 1), (k,))
        for k, sizes in enumerate(chunks[first:], first)
    }


def per_block(
    f: Callable[..., Any],
    placed: Placed,
    chunks: Chunks,
    dtype: np.dtype | None = None,
    like: Iterable[Any] = (),
) -> Any:
    """`f(**blocks)` for each block of `chunks`, with no warnings. Without a `dtype` it may return any object.

    An array's axis that the result lacks must be one chunk. The blocks are on a GPU if those of `like` are.
    """
    axes = range(len(chunks))
    metas = [meta for meta in map(meta_from_array, like) if not isinstance(meta, np.ndarray | np.generic)]
    reached = {axis for _, place in placed.values() for axis in place}
    return da.blockwise(
        partial(_run, f, tuple(placed), dtype),
        tuple(axes),
        *(part for array, place in placed.values() for part in (array, tuple(place))),
        token=funcname(f).lstrip("_"),
        adjust_chunks=dict(enumerate(chunks)),
        new_axes={axis: chunks[axis] for axis in axes if axis not in reached},
        align_arrays=False,
        concatenate=True,
        meta=meta_from_array(metas[0] if metas else np.empty(0), len(chunks), np.dtype(dtype)),
    )


def from_tasks(tasks: dict[Any, Any], name: str, like: Any, chunks: Chunks | None = None) -> Any:
    """The array whose blocks are the tasks `(name, *block)`. They may read the array `like`."""
    chunks = like.chunks if chunks is None else chunks
    if not hasattr(like, "expr"):
        return da.Array(HighLevelGraph.from_collections(name, tasks, [like]), name, chunks, like.dtype)
    # Under query planning, an array is made from a graph only in the way that `persist` does it.
    from_graph, (meta, *_) = like.__dask_postpersist__()
    keys = [(name, *block) for block in np.ndindex(*map(len, chunks))]
    return from_graph(dict(like.__dask_graph__()) | tasks, meta, chunks, keys, name)


def collapsed(chunks: Chunks, axes: Axes) -> Chunks:
    """The chunks of a result with one entry for each block along `axes`."""
    return tuple((1,) * len(sizes) if k in axes else sizes for k, sizes in enumerate(chunks))


def _unchanged(state: Any, **_: Any) -> Any:
    return state


def _merge_parts(merge: Callable[..., Any], parts: Any, computing_meta: bool = False, **_: Any) -> Any:
    if computing_meta:
        return parts
    states = list(flatten([parts]))
    with NoWarnings():
        if isinstance(states[0], dict):
            return reduce(merge, states)
        if isinstance(states[0], tuple):
            return merge(type(states[0])(*map(np.stack, zip(*states, strict=True))))
        return merge(np.stack(states))


def merge_blocks(states: Any, merge: Callable[..., Any], axes: Axes) -> Any:
    """The blocks along `axes` merged into one, a few at a time.

    A state is an array, or a named tuple of arrays. `merge` gets some, stacked along a new first axis.
    Or it is a dict of arrays, and `merge` gets an earlier and a later one.
    """
    step = partial(_merge_parts, merge)
    return da.reduction(
        states,
        _unchanged,
        step,
        axes,
        keepdims=True,
        dtype=states.dtype,
        name=funcname(merge).lstrip("_"),
        concatenate=False,
    )


def _squeeze(block: Any, axes: Axes) -> Any:
    return block.reshape([extent for k, extent in enumerate(block.shape) if k not in axes])[()]


def without(array: Any, axes: Axes) -> Any:
    """An array without some axes of length 1."""
    kept = [k for k in range(array.ndim) if k not in axes]
    place = [kept.index(k) if k in kept else array.ndim + k for k in range(array.ndim)]
    chunks = tuple(array.chunks[k] for k in kept)
    return per_block(partial(_squeeze, axes=axes), {"block": (array, place)}, chunks, array.dtype, [array])
