"""A Gaussian's fit to points in chunks: each gives its moments, and those merge."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from .._dispatch import Arguments
from .._dispatch.arrays.dtypes import FLOAT64
from .._dispatch.devices import CPU
from .._dispatch.plans.task import Shape
from .._distributions.fitting import pooling
from .._distributions.fitting.fit import (
    BadWeight,
    checked_ridge,
    examine_fit,
    moments_of,
    parameters_from,
    rounding_hides_ridge,
)
from .arguments import chunked_as, common_chunks, read, require_sizes, shape_of, stand_ins
from .graphs import collapsed, corners, merge_blocks, per_block, without

# A summary of consecutive points: their `count`, and their `moments` or else the first `bad` weight and its
# index. The index counts from the first of them, because the lengths of earlier chunks may be unknown.
State = dict[str, Any]


def _moments(ridge: float, dtype: np.dtype, full: bool, **blocks: np.ndarray) -> State:
    state: State = {"count": len(blocks["x"])}
    try:
        moments = moments_of(arguments := Arguments(blocks, ()), ridge, dtype, full)
    except BadWeight as error:
        return state | {"bad": error.args}
    if rounding_hides_ridge(CPU, moments, ridge, dtype):
        moments = moments_of(arguments, ridge, FLOAT64, full)
    return state | {"moments": moments}


def _merge_moments(first: State, second: State) -> State:
    count = {"count": first["count"] + second["count"]}
    if "bad" in first:
        return first | count
    if "bad" in second:
        found, (point, *others) = second["bad"]
        return count | {"bad": (found, (first["count"] + point, *others))}
    return count | {"moments": pooling.merged_in_range(first["moments"], second["moments"])}


def _parameters(ridge: float, dtype: np.dtype, weights: Shape | None, state: State, **starts: Any) -> State:
    """`weights` is the shape of the batch of weights, as they were given."""
    corner = tuple(int(start[0]) for start in starts.values())
    if weights is not None and "bad" in state:
        found, (point, *others) = state["bad"]
        own = np.add(others, corner)[len(corner) - len(weights) :].astype(int)
        raise BadWeight(found, (point, *np.where(np.equal(weights, 1), 0, own).tolist()))
    loc, spread = parameters_from(CPU, state["moments"], ridge, dtype, weights is not None, corner)
    return {"loc": loc, "spread": spread}


def _parameter(name: str, state: State) -> Any:
    return state[name][None]


def fit(x: Any, weights: Any, ridge: Any, full: bool) -> tuple[Any, Any]:
    """The lazy mean, and the covariance's Cholesky factor or the variances."""
    ridge, arrays = checked_ridge(ridge), read({"x": x, "weights": weights}, ("x",))
    for name, array in arrays.items():
        require_sizes(name, shape_of(array)[1:])
    dtype, batch = Arguments(stand_ins(arrays), ()).examine(examine_fit)
    ndim, d, cores = 1 + len(batch), arrays["x"].shape[-1], {"x": 1, "weights": 0}
    weights_batch = shape_of(arrays["weights"])[1:] if "weights" in arrays else None
    for name, array in arrays.items():  # the first axes are aligned, and the others broadcast
        arrays[name] = array[(slice(None), *[None] * (ndim + cores[name] - array.ndim))]
    chunks = common_chunks(arrays, cores)
    placed = {
        name: (chunked_as(array, chunks, cores[name]), range(array.ndim)) for name, array in arrays.items()
    }
    states = per_block(partial(_moments, ridge, dtype, full), dict(placed), collapsed(chunks, (0,)))
    chunks = ((1,), *chunks[1:])
    whole = merge_blocks(states, _merge_moments, (0,))
    finish = partial(_parameters, ridge, dtype, weights_batch)
    fitted = per_block(finish, {"state": (whole, range(ndim))} | corners(chunks, first=1), chunks)

    def parameter(name: str, core_ndim: int) -> Any:
        shape = chunks + ((d,),) * core_ndim
        return without(
            per_block(partial(_parameter, name), {"state": (fitted, range(ndim))}, shape, dtype), (0,)
        )

    return parameter("loc", 1), parameter("spread", 2 if full else 1)
