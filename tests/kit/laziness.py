"""Dask arrays for tests: random chunks, and proof that building a graph computes nothing."""

import dask
import dask.array as da
import numpy as np
from dask.core import flatten


def _refuse(*args, **options):
    raise AssertionError("something was computed while the graph was built")


def nothing_computed():
    """A context in which only a scheduler that is asked for by name will compute."""
    return dask.config.set(scheduler=_refuse)


def computed(result):
    """Its value, once every block has proved to be of the shape and dtype that the array declares."""
    if isinstance(result, tuple):
        return tuple(map(computed, result))
    assert isinstance(result, da.Array)
    keys = list(flatten(result.__dask_keys__()))
    whole, parts = result.compute(scheduler="sync"), dask.get(dict(result.__dask_graph__()), keys)
    for index, part in zip(np.ndindex(result.numblocks), parts, strict=True):
        declared = [sizes[k] for sizes, k in zip(result.chunks, index, strict=True)]
        assert part.dtype == result.dtype
        assert all(
            size == extent or np.isnan(size) for size, extent in zip(declared, part.shape, strict=True)
        )
    return whole


def scattered(rng, x, in_memory=0.0):
    """In chunks of random sizes, empty ones included, or with some probability as it is."""
    if not isinstance(x, np.ndarray) or rng.random() < in_memory:
        return x
    cuts = (np.sort(rng.integers(0, extent + 1, rng.integers(4))) for extent in x.shape)
    chunks = [tuple(np.diff([0, *at, extent]).tolist()) for at, extent in zip(cuts, x.shape, strict=True)]
    return da.from_array(x, tuple(chunks))
