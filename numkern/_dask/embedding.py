"""embedding over chunked indices."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import numkern as nk

from .arguments import chunked_as, common_chunks, read, refuse_out
from .graphs import collapsed, merged, per_block, without
from .table import Rows, Table, checked_dtype


def embedding(
    indices: Any,
    weight: Any,
    padding_idx: int | None = None,
    *,
    zero_padding: bool = True,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    out: Any = None,
) -> Any:
    """`numkern.embedding` as a lazy Dask array. A bad index raises when its block is computed.

    Examples
    --------
    >>> import dask.array as da, numkern.dask as nkd
    >>> nkd.embedding(da.from_array([2, 0], chunks=1), [[1.0], [2.0], [3.0]], padding_idx=0).compute()
    array([[3.],
           [0.]])
    """
    refuse_out(out)
    arrays = read({"indices": indices, "weight": weight}, ("indices", "weight"))
    flags = {"zero_padding": zero_padding, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
    dtype = checked_dtype(nk.embedding, arrays, padding_idx=padding_idx, **flags)
    table = Table(arrays.pop("weight"), padding_idx if zero_padding else None)
    chunks = common_chunks(arrays)
    axis = len(chunks)
    placed = {"indices": (chunked_as(arrays["indices"], chunks), range(axis)), **table.placed(axis)}
    found = per_block(partial(_lookup, table.rows), placed, collapsed(chunks + table.chunks, (axis,)), dtype)
    if len(table.chunks[0]) > 1:  # all but one of the terms are zero
        found = merged(found, partial(np.sum, axis=0), (axis,))
    return without(found, (axis,))


def _lookup(rows: Rows, indices: Any, weight: np.ndarray, first_row: np.ndarray) -> Any:
    held, picks = rows.held(np.asarray(indices), weight, first_row)
    found, shape = nk.embedding(picks, weight), (*held.shape, 1, weight.shape[1])
    if held.all():
        return found.reshape(shape)
    spread = np.zeros(shape, found.dtype)
    spread[held] = found[:, None]
    return spread
