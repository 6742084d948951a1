"""A batch of Gaussians in blocks. Each block is a plain distribution, which all its points' tasks share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from .._dispatch.arrays.dtypes import FLOAT64
from .._dispatch.plans.task import Shape
from .._distributions.normal import from_origins
from .._distributions.parameters import CORES, ORIGIN_CORES
from .arguments import Chunks, chunked_as, common_chunks, require_sizes
from .graphs import Placed, per_block, trailing


def _placed_with_cores(arrays: dict[str, Any], cores: dict[str, int], chunks: Chunks, taken: int) -> Placed:
    """Batch axes line up with `chunks`. The others are whole, and come after the result's `taken` axes."""
    placed: Placed = {}
    for name, array in arrays.items():
        batch_axes = range(len(chunks) - (array.ndim - cores[name]), len(chunks))
        core_axes = range(taken, taken + cores[name])
        placed[name] = chunked_as(array, chunks, cores[name]), (*batch_axes, *core_axes)
    return placed


def _from_origins(loc: np.ndarray, **origins: np.ndarray) -> Any:
    return from_origins(loc, origins)


class Batch(NamedTuple):
    plain: Callable[..., Any]  # the class
    parameters: dict[str, Any]
    shape: Shape  # which `expand` may have made larger than the parameters'
    dtype: np.dtype
    origins: dict[str, Any] = {}  # noqa: RUF012 (never changed)

    @property
    def arrays(self) -> dict[str, Any]:
        """What a block is made from. A result that may be singular has `origins` beside its mean."""
        return {"loc": self.parameters["loc"], **self.origins} if self.origins else self.parameters

    @property
    def cores(self) -> dict[str, int]:
        return {name: len((CORES | ORIGIN_CORES)[name]) for name in self.arrays}

    def blocks(self, chunks: Chunks) -> Any:
        cores = self.cores
        lined_up = {name: chunked_as(array, chunks, cores[name]) for name, array in self.arrays.items()}
        own = common_chunks(lined_up, cores)
        return per_block(
            _from_origins if self.origins else self.plain,
            _placed_with_cores(lined_up, cores, own, len(own)),
            own,
        )


def _lined_up(batches: dict[str, Batch], points: dict[str, Any], core_ndim: int) -> tuple[Placed, Chunks]:
    """For a result that has `core_ndim` axes after the batch's."""
    arrays, cores = dict(points), {name: 2 if name == "matrix" else 1 for name in points}
    for side, batch in batches.items():
        for name, array in batch.arrays.items():
            arrays[f"{side}'s {name}"], cores[f"{side}'s {name}"] = array, batch.cores[name]
    chunks = common_chunks(arrays, cores)
    placed = trailing({side: batch.blocks(chunks) for side, batch in batches.items()}, len(chunks))
    return placed | _placed_with_cores(points, cores, chunks, len(chunks) + core_ndim), chunks


def over_batches(
    f: Callable[..., Any], batches: dict[str, Batch], points: dict[str, Any], core: Shape, dtype: np.dtype
) -> Any:
    """`f(**distributions, **points)` over their broadcast batch, where it gives arrays of shape `core`."""
    placed, chunks = _lined_up(batches, points, len(core))
    result = per_block(f, placed, (*chunks, *((extent,) for extent in core)), dtype)
    for batch in batches.values():
        result = expanded(result, batch.shape + core)
    return result


def parts_over_batches(
    f: Callable[..., dict[str, Any]],
    batches: dict[str, Batch],
    points: dict[str, Any],
    cores: dict[str, Shape],
    dtype: np.dtype,
) -> dict[str, Any]:
    """As `over_batches`, for an `f` that gives several arrays by name. They are not expanded."""
    placed, chunks = _lined_up(batches, points, 0)
    whole = trailing({"parts": per_block(f, placed, chunks)}, len(chunks))
    return {
        name: per_block(
            partial(_part, name),
            whole,
            (*chunks, *((extent,) for extent in core)),
            FLOAT64 if name in ORIGIN_CORES else dtype,
        )
        for name, core in cores.items()
    }


def _part(name: str, parts: dict[str, Any]) -> Any:
    return parts[name]


def expanded(result: Any, shape: Shape) -> Any:
    pairs = zip(result.shape[::-1], shape[::-1], strict=False)
    if len(shape) <= result.ndim and all(wanted == 1 for extent, wanted in pairs if extent == 1):
        return result
    require_sizes("value", result.shape)
    # Dask has no `broadcast_to` under query planning.
    full = np.broadcast_shapes(result.shape, shape)
    own = (((1,),) * len(full) + result.chunks)[-len(full) :]
    chunks = tuple(
        sizes if sum(sizes) == extent else (extent,) for sizes, extent in zip(own, full, strict=True)
    )
    arrays = {"block": chunked_as(result, chunks), "like": da.empty(full, dtype=bool, chunks=chunks)}
    return per_block(_broadcast, trailing(arrays, len(full)), chunks, result.dtype)


def _broadcast(block: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.broadcast_to(block, like.shape)
