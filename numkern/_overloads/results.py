"""Where a call's results are written: in new arrays, in numbers, or in `out`, which may overlap an input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from .._cpu.engine.linked import Extents, Frame, NdArray, copy, either
from .._lanes import Mask
from .._lanes.statements import when
from .._runtime.numba_internals import borrowed
from .call import ResultType


def new_results(
    frame: Frame,
    results: Sequence[ResultType],
    shapes: Sequence[Extents],
    fill: Callable[[list[NdArray]], None],
) -> list[ir.Value]:
    made = [frame.new_result(shape, result.dtype) for result, shape in zip(results, shapes, strict=True)]
    fill([array for _, array in made])
    return [value or frame.read(array) for value, array in made]


def stored_results(
    frame: Frame,
    outs: Sequence[tuple[Any, ir.Value]],
    shapes: Sequence[Extents],
    fill: Callable[[list[NdArray]], None],
    inputs: Sequence[NdArray],
    in_place: Mask,
    may_fail: bool,
) -> list[ir.Value]:
    """`outs` are types and values. If `in_place` holds, a single one may coincide with an input.

    If `fill` `may_fail` after it has begun to write, it gets temporaries.
    """
    arrays, targets, detours = [frame.array(*out) for out in outs], [], []
    for array, shape in zip(arrays, shapes, strict=True):  # all of them, before any is written
        frame.check_shape("out", array.shape, "the result has", shape)
    in_place &= in_place.like(len(outs) == 1)
    for array in arrays:
        clashes = (array.overlaps(each) & ~(in_place & array.coincides_with(each)) for each in inputs)
        detour = either(clashes, frame.zero) | in_place.like(may_fail)
        targets.append(frame.temporary(array.shape, array.dtype, detour).if_else(detour, array))
        detours.append(detour)
    fill(targets)
    for array, target, detour in zip(arrays, targets, detours, strict=True):
        with when(detour, likely=False):
            copy(frame, target, array)
    return [borrowed(frame.context, frame.builder, *out) for out in outs]
