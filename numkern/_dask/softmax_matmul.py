"""softmax_matmul on chunks: each gives its own average, and those are averaged by the chunks' weights."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from .._dispatch import Arguments
from .._dispatch.arrays.arguments import examined, layouts_key
from .._dispatch.arrays.axes import common_shape
from .._dispatch.arrays.dtypes import FLOAT64
from .._op_types.lazy.softmax_matmul import SoftmaxMatmulOp, Weighting, examine
from .._op_types.op import OPS, Call
from .arguments import chunked_as, chunks_of, common_chunks, read, require_sizes, shape_of, stand_ins
from .graphs import collapsed, device_of, merge_blocks, per_block, trailing, without
from .lazy_matrices import lazy_among, outline, pieces, run_on_pieces

State = dict[str, Any]  # the `mean`, and the normaliser's `x_max` and `rest`


def _summarise(described: tuple[Any, ...], is_whole: bool, values: Any, **blocks: Any) -> State:
    slicing, device = examined(examine, (), *described).slicing, device_of(blocks, values)
    given = {
        k: device.upload(x) if type(x) is np.ndarray else x for k, x in (blocks | {"values": values}).items()
    }
    values = device.convert(given.pop("values"), slicing.precision)
    values = values[:, None] if values.ndim == 1 else values
    mean = OPS["softmax_matmul"].function(values=values, **given)
    shape = common_shape((1, 1), *(getattr(block, "shape", ()) for block in given.values()))
    state = {
        "mean": mean.reshape((*common_shape(shape[:-2], values.shape[:-2]), shape[-2], values.shape[-1]))
    }
    if is_whole:
        return state
    slicing = slicing._replace(shape=shape, axes=(len(shape) - 1,), keepdims=True)
    state |= run_on_pieces(slicing, given, slicing.kernel.state)
    return {name: device.convert(x, FLOAT64) for name, x in state.items()}


def _merge(earlier: State, later: State) -> State:
    with device_of(earlier).computing():
        x_max = np.maximum(earlier["x_max"], later["x_max"])
        masses = [
            (1 + each["rest"]) * np.exp(np.where(each["x_max"] == x_max, 0.0, each["x_max"] - x_max))
            for each in (earlier, later)
        ]
        total = masses[0] + masses[1]
        first, second = (
            np.where(mass == 0, 0.0, mass / total * each["mean"])
            for mass, each in zip(masses, (earlier, later), strict=True)
        )
        return {"mean": first + second, "x_max": x_max, "rest": total - 1}


def _mean(state: State) -> Any:
    return state["mean"]


def softmax_matmul_result(op: SoftmaxMatmulOp, call: Call) -> Any:
    matrices = lazy_among(call.arrays, op.lazy)
    arrays = read(call.arrays | {name: outline(x) for name, x in matrices.items()}, op.required, True)
    for name, array in arrays.items():
        require_sizes(name, shape_of(array))
    gathered = Arguments(stand_ins(arrays), op.required)
    weighting: Weighting = gathered.examine(examine)
    numbers, values = {name: arrays.pop(name) for name in gathered.weak}, arrays.pop("values")

    own = chunks_of(values)
    *batch, terms, columns = own if len(own) > 1 else (*own, (1,))
    as_row = (*batch, (1,), terms)
    shape = tuple(map(sum, as_row))
    like = da.empty(shape, chunks=as_row) if isinstance(values, da.Array) else np.broadcast_to(0, shape)
    chunks = common_chunks(arrays | {"values": like})
    ndim = len(chunks)
    blocks = {
        k: pieces(matrices[k], chunks) if k in matrices else chunked_as(x, chunks) for k, x in arrays.items()
    }
    values = chunked_as(values, (*chunks[:-2], chunks[-1]), core=int(len(own) > 1))
    places = (*range(ndim - 2 - len(batch), ndim - 2), ndim - 1, ndim - 2)[: len(own)]

    task = partial(_summarise, (gathered.weak, layouts_key(gathered.arrays)), len(chunks[-1]) == 1, **numbers)
    parts = per_block(
        task, trailing(blocks, ndim) | {"values": (values, places)}, collapsed(chunks, (ndim - 1,))
    )
    whole = trailing({"state": merge_blocks(parts, _merge, (ndim - 1,))}, ndim)
    shaped = (*chunks[:-1], (sum(columns),))
    result = per_block(_mean, whole, shaped, weighting.slicing.dtype, [*blocks.values(), values])
    return without(result, tuple(ndim + axis for axis in weighting.lacks))
