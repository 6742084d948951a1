"""The arguments of one call: read and checked without computing anything, then chunked alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.array.utils import meta_from_array
from dask.base import is_dask_collection

from .._dispatch.arrays.dtypes import check_numeric
from .._dispatch.arrays.kinds import PYTHON_NUMBERS, identify, stand_in
from .._dispatch.devices import CPU
from .._op_types.options import as_generator

Sizes = tuple[Any, ...]  # of the chunks along one axis; NaN where Dask does not know them
Chunks = tuple[Sizes, ...]


def refuse_out(out: Any) -> None:
    if out is not None:
        raise ValueError("out cannot be used with a lazy result; write it with result.store(out)")


def _in_memory(name: str, value: Any, has_where: bool) -> np.ndarray:
    found = identify(name, value, has_where)
    if found.device not in (None, CPU):
        raise TypeError(f"{name} is on {found.device}, but here numkern.dask takes only arrays on the CPU")
    return found.array


def _is_lazy(value: Any) -> bool:
    return any(map(_is_lazy, value)) if isinstance(value, list | tuple) else is_dask_collection(value)


def _read(name: str, value: Any, has_where: bool, on_any_device: bool = False) -> Any:
    if type(value) in PYTHON_NUMBERS:  # as an array it would take part in promotion
        return value
    if not _is_lazy(value):
        return _in_memory(name, value, has_where)
    if isinstance(value, list | tuple):
        return da.stack([da.asarray(_read(name, item, has_where)) for item in value])
    # Under query planning, Dask's own arrays have no `__array__`.
    if not (isinstance(value, da.Array) or hasattr(type(value), "__array__")):
        raise TypeError(f"{name} must be an array, not {type(value).__name__}")
    array = da.asanyarray(value)
    check_numeric(name, array.dtype)
    (identify if on_any_device else _in_memory)(name, meta_from_array(array), has_where)
    return array


def read(given: dict[str, Any], required: tuple[str, ...], on_any_device: bool = False) -> dict[str, Any]:
    """Dask arrays, NumPy arrays and numbers. None is left out, unless it is `required`."""
    return {
        name: _read(name, value, "where" in given, on_any_device)
        for name, value in given.items()
        if value is not None or name in required
    }


def stand_ins(arrays: dict[str, Any]) -> dict[str, Any]:
    """Arrays of the same shapes and dtypes that take no memory, for the plain ops' checks."""
    lazy = {name: x for name, x in arrays.items() if isinstance(x, da.Array)}
    shapes = {name: [1 if math.isnan(n) else n for n in x.shape] for name, x in lazy.items()}
    return arrays | {name: stand_in(shapes[name], x.dtype) for name, x in lazy.items()}


def random_array(distribution: str, rng: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Lazy draws by the generator's method of that name. The last axis is one chunk."""
    seed = np.random.SeedSequence(as_generator(rng).integers(2**63, size=2))
    chunks = -1 if 0 in shape else ("auto",) * (len(shape) - 1) + (-1,)
    # Settled now, because query planning would read "auto" again under whatever settings hold later.
    sizes = normalize_chunks(chunks, shape, dtype=dtype)
    return getattr(da.random.default_rng(seed), distribution)(size=shape, chunks=sizes, dtype=dtype)


def require_sizes(name: str, shape: Iterable[Any]) -> None:
    if any(map(math.isnan, shape)):
        raise ValueError(f"the chunk sizes of {name} are needed here; call compute_chunk_sizes() first")


def _common_sizes(axes: dict[str, Sizes], lazy: set[str]) -> Sizes:
    """Chunks for one axis that end wherever any Dask array's do."""
    axes = {name: sizes for name, sizes in axes.items() if sum(sizes) != 1}
    unknown = [name for name, sizes in axes.items() if math.isnan(sum(sizes))]
    if unknown and (len(unknown) < len(axes) or len(set(map(len, axes.values()))) > 1):
        require_sizes(unknown[0], axes[unknown[0]])
    choices = [sizes for name, sizes in axes.items() if name in lazy] or [*axes.values()] or [(1,)]
    if unknown or len(set(choices)) == 1:
        return choices[0]
    ends = sorted({0, *itertools.chain.from_iterable(map(itertools.accumulate, choices))})
    return tuple(stop - start for start, stop in itertools.pairwise(ends)) or (0,)


def shape_of(array: Any) -> tuple[Any, ...]:
    """Under query planning, a Dask array refuses every NumPy function, even `np.shape`."""
    return tuple(array.shape if isinstance(array, da.Array) else np.shape(array))


def chunks_of(array: Any) -> Chunks:
    return array.chunks if isinstance(array, da.Array) else tuple((extent,) for extent in np.shape(array))


def common_chunks(arrays: dict[str, Any], cores: dict[str, int] | None = None) -> Chunks:
    """The chunks of the arrays' broadcast shape, without the last `cores[name]` axes of each."""
    lazy = {name for name, array in arrays.items() if isinstance(array, da.Array)}
    backwards = {name: chunks_of(array)[::-1][(cores or {}).get(name, 0) :] for name, array in arrays.items()}
    return tuple(
        _common_sizes({name: chunks[k] for name, chunks in backwards.items() if k < len(chunks)}, lazy)
        for k in reversed(range(max(map(len, backwards.values()))))
    )


def chunked_as(array: Any, chunks: Chunks, core: int = 0) -> Any:
    """A Dask array whose blocks line up with `chunks`. Broadcast axes and the last `core` are one chunk."""
    shape = shape_of(array)
    outer = len(shape) - core
    wanted = tuple(
        (extent,) if extent == 1 or k >= outer else chunks[k - outer] for k, extent in enumerate(shape)
    )
    if not isinstance(array, da.Array):
        return da.from_array(np.asarray(array), wanted)
    if array.size == 0:  # which `rechunk` may leave as it is
        return da.empty(shape, dtype=array.dtype, chunks=wanted)
    return array.rechunk({k: sizes for k, sizes in enumerate(wanted) if not math.isnan(shape[k])})
