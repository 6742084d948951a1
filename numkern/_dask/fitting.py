"""A Gaussian's fit to points in chunks: each gives its moments, and those merge."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from .._dispatch import Arguments
from .._dispatch.devices import CPU
from .._distributions import fitting
from .._distributions.fitting import Moments
from .arguments import chunked_as, common_chunks, read, require_sizes, shape_of, stand_ins
from .graphs import collapsed, merged, per_block, without

State = dict[str, Any]  # the fields of `Moments`


def _moments(dtype: np.dtype, full: bool, **blocks: np.ndarray) -> State:
    return fitting.moments_of(Arguments(blocks, ()), dtype, full)._asdict()


def _merge_moments(first: State, second: State) -> State:
    return fitting.merged(Moments(**first), Moments(**second))._asdict()


def _parameters(ridge: float, dtype: np.dtype, state: State) -> State:
    loc, spread = fitting.parameters_from(CPU, Moments(**state), ridge, dtype)
    return {"loc": loc, "spread": spread}


def _parameter(name: str, state: State) -> Any:
    return state[name][None]


def fit(x: Any, weights: Any, ridge: Any, full: bool) -> tuple[Any, Any]:
    """The lazy mean, and the covariance's Cholesky factor or the variances."""
    ridge, arrays = fitting.checked_ridge(ridge), read({"x": x, "weights": weights}, ("x",))
    for name, array in arrays.items():
        require_sizes(name, shape_of(array)[1:])
    dtype, batch = Arguments(stand_ins(arrays), ()).examine(fitting.examine_fit)
    ndim, d, cores = 1 + len(batch), arrays["x"].shape[-1], {"x": 1, "weights": 0}
    for name, array in arrays.items():  # the first axes are aligned, and the others broadcast
        arrays[name] = array[(slice(None), *[None] * (ndim + cores[name] - array.ndim))]
    chunks = common_chunks(arrays, cores)
    placed = {
        name: (chunked_as(array, chunks, cores[name]), range(array.ndim)) for name, array in arrays.items()
    }
    states = per_block(partial(_moments, dtype, full), dict(placed), collapsed(chunks, (0,)))
    chunks = ((1,), *chunks[1:])
    whole = merged(states, _merge_moments, (0,))
    fitted = per_block(partial(_parameters, ridge, dtype), {"state": (whole, range(ndim))}, chunks)

    def parameter(name: str, core_ndim: int) -> Any:
        shape = chunks + ((d,),) * core_ndim
        return without(
            per_block(partial(_parameter, name), {"state": (fitted, range(ndim))}, shape, dtype), (0,)
        )

    return parameter("loc", 1), parameter("spread", 2 if full else 1)
