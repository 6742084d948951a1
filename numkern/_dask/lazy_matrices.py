"""A lazy matrix in chunks. Each block is a *piece*: the lazy matrix of a chunk of `x` and a chunk of `y`."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from .._dispatch import Arguments, Slicing
from .._op_types.lazy.blocks import Pass, Placing
from .._op_types.lazy.matrix import LazyMatrix, parts_of
from .._op_types.lazy.rule import slice_axis, tiles_of
from .._op_types.lazy.stages import BlockStages
from .._op_types.lazy.tiles import PARTS
from .arguments import Chunks, chunked_as, chunks_of, common_chunks, read
from .graphs import Placed, device_of, per_block

_NUMBERS = float, int, bool


def lazy_among(given: dict[str, Any], lazy: tuple[str, ...]) -> dict[str, LazyMatrix]:
    """The lazy matrices among an op's arguments, with their parts read."""
    matrices = {name: given[name] for name in lazy if isinstance(given[name], LazyMatrix)}
    parts = read(parts_of(matrices, lazy), (), on_any_device=True)
    return {name: matrix._with_parts(parts, f"{name}.") for name, matrix in matrices.items()}


def outline(matrix: LazyMatrix) -> Any:
    """An array with the matrix's shape and dtype and its parts' chunks, which is never computed."""
    parts = matrix._parts()
    batch = common_chunks(parts, dict.fromkeys(parts, 2))
    chunks = *batch, chunks_of(matrix.x)[-2], chunks_of(matrix.y)[-2]
    return da.empty(matrix.shape, dtype=matrix.dtype, chunks=chunks)


def _piece(matrix: LazyMatrix, top: np.ndarray, first: np.ndarray, **parts: Any) -> LazyMatrix:
    device = device_of(parts)
    piece = matrix._with_parts(
        {k: device.upload(x) if type(x) is np.ndarray else x for k, x in parts.items()}
    )
    piece._diagonal = top.item() - first.item()
    return piece


def pieces(matrix: LazyMatrix, chunks: Chunks) -> Any:
    """`chunks` are those of a shape that the matrix broadcasts to."""
    own = tuple(
        (1,) if n == 1 else sizes for n, sizes in zip(matrix.shape, chunks[-matrix.ndim :], strict=True)
    )
    ndim, placed = len(own), Placed()
    parts = {name: part for name, part in matrix._parts().items() if type(part) not in _NUMBERS}
    for name, part in parts.items():
        rows, columns = PARTS[name].value
        if columns is None:
            array = chunked_as(part, (*own[:-2], own[rows]), core=1)
            # Its last axis is one chunk, which broadcasts along the matrix's other axis.
            placed[name] = array, (*range(ndim - array.ndim, ndim - 2), ndim + rows, ndim - 3 - rows)
        else:
            array = chunked_as(part, own)
            placed[name] = array, range(ndim - array.ndim, ndim)
    for name, axis in (("top", ndim - 2), ("first", ndim - 1)):
        placed[name] = da.from_array(np.array([0, *itertools.accumulate(own[axis][:-1])]), 1), [axis]
    without_arrays = matrix._with_parts(dict.fromkeys(parts))
    return per_block(partial(_piece, without_arrays), placed, own, like=parts.values())


def run_on_pieces(slicing: Slicing, blocks: dict[str, Any], wanted: tuple[str, ...]) -> dict[str, Any]:
    """An op's stages on one block of its arguments and states. `slicing` is that block's."""
    device, flat = device_of(blocks), parts_of(blocks, tuple(blocks))
    arguments = Arguments({k: device.upload(x) if type(x) is np.ndarray else x for k, x in flat.items()}, ())
    names = dict(slicing.operands)
    operands = {names.get(name, name): tiles_of(name, block, Placing()) for name, block in blocks.items()}
    width = max(each.width(arguments) for each in operands.values())
    whole = Pass(device, slicing.precision, (1, *slicing.shape), slice_axis(slicing), width)
    results = [slicing.result(name) for name in wanted]
    for operand in operands.values():
        operand.read(whole, arguments)
    for result in results:
        whole.make(result.name, result.shape, Placing())
    for block in whole:
        for name, made in BlockStages(block, slicing, operands, {}).run(wanted).items():
            block.add(name, made)
    return {result.name: whole.result(result.name, result.shape, result.dtype) for result in results}
