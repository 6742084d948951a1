"""An op on slices with `groups` in `@njit` code: the op's own passes run on each group in turn."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._cpu.engine.linked import Extents, Frame, Grouping, NdArray, reorder
from .._lanes import Mask, select
from .._lanes.statements import when
from .call import Arrays


def _in_order(frame: Frame, grouping: Grouping, along: list[Mask], array: NdArray, is_input: bool) -> NdArray:
    """The array itself or, if the groups are shuffled, one that has each group's entries side by side."""
    shape = array.shape
    if is_input:  # what is broadcast stays so
        extents = (select(x.equals(0), n.minimum(1), n) for n, x in zip(shape, array.strides, strict=True))
        array = array._replace(shape=tuple(extents))
    spare = frame.temporary(array.shape, array.dtype, grouping.is_shuffled)
    if is_input:
        with when(grouping.is_shuffled):
            reorder(frame, grouping, along, array, spare, inward=True)
    return spare.broadcast_to(shape).if_else(grouping.is_shuffled, array)


def fill_by_group(
    frame: Frame,
    grouping: Grouping,
    along: list[Mask],
    is_per_group: Callable[[str], bool],
    fill: Callable[[Arrays, Arrays, np.dtype, Extents], None],
    inputs: Arrays,
    results: Arrays,
    precision: np.dtype,
    shape: Extents,
) -> None:
    """`fill(inputs, results, precision, shape)` for each group. The arrays are aligned with `shape`."""
    arrays = inputs | results
    for name, array in arrays.items():
        if not is_per_group(name):
            arrays[name] = _in_order(frame, grouping, along, array, name in inputs)
    for group, start, length in grouping.runs():
        own = {
            name: x.stretch(along, group, length, 0)
            if is_per_group(name)
            else x.stretch(along, start, length)
            for name, x in arrays.items()
        }
        extents = tuple(select(chosen, length, extent) for chosen, extent in zip(along, shape, strict=True))
        with frame.scope():
            fill(
                {name: own[name] for name in inputs},
                {name: own[name] for name in results},
                precision,
                extents,
            )
    for name, result in results.items():
        if not is_per_group(name):
            with when(grouping.is_shuffled):
                reorder(frame, grouping, along, result, arrays[name], inward=False)
