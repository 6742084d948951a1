"""Launch a matrix kernel on one item or on a batch, from a `Frame` or from a user's `@njit` code."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

from numkern._ir.matrices import MatrixKernel
from numkern._lanes import Mask, select
from numkern._lanes.statements import rolled, when
from numkern._lanes.values import Word, branch
from numkern._runtime.numba_internals import unpack_tuple

from .arrays import Extents, NdArray
from .frames import Frame, call_in_frame
from .items import DECLINED, ItemsVariant, ResultUse, items_routine
from .slices import converted

_LEAST_ITEMS = 3  # from this many on, items are quicker side by side than one at a time


class Target(NamedTuple):
    """Where a kernel's result goes. Its batch may broadcast if the result is added or dropped."""

    array: NdArray
    role: Word | int = ResultUse.WRITTEN.value


def _longest(batch: Extents, zero: Word) -> list[Mask]:
    """Which one axis that is. A tie goes to the last."""
    best, most = zero, zero
    for k, extent in enumerate(batch):
        best, most = select(extent < most, best, k), select(extent < most, most, extent)
    return [best.equals(k) for k in range(len(batch))]


def _indices(shape: Sequence[Word]) -> Iterator[tuple[Word, ...]]:
    """For a `for` statement over every position."""
    if not shape:
        yield ()
        return
    for first in rolled(shape[0]):
        for rest in _indices(shape[1:]):
            yield first, *rest


def run_matrices(
    frame: Frame,
    kernel: MatrixKernel,
    precision: np.dtype,
    inputs: Sequence[NdArray],
    targets: Sequence[Target],
    batch: Extents,
    precision_alone: np.dtype | None = None,
) -> None:
    """The `inputs` end with any constants. Kernels check nothing, so the shapes must fit.

    The batch's longest axis goes in the lanes. Items that are too few or too large for that go one at a time,
    and then in `precision_alone` if that is given.
    """
    zero, in_lanes = frame.zero, _longest(batch, frame.zero)
    ranks = [*map(len, kernel.inputs), *[0] * (len(inputs) - len(kernel.inputs)), *map(len, kernel.results)]
    rows = [*(Target(array, 0) for array in inputs), *targets]
    shared = tuple(array.ndim == rank for array, rank in zip(inputs, ranks, strict=False))
    dtypes = tuple(array.dtype for array in inputs), tuple(array.dtype for array, _ in targets)
    count = sum((select(*pair, 0) for pair in zip(in_lanes, batch, strict=True)), zero) if batch else zero + 1

    def cells(array: NdArray, role: Word | int, rank: int, index: tuple[Word, ...]) -> list[Word | int]:
        split = array.ndim - rank
        strides = array.viewed(array.shape[:split], array.strides[:split]).broadcast_to(batch).strides
        address = sum((k * stride for k, stride in zip(index, strides, strict=True)), array.address)
        item_stride = sum((select(*pair, 0) for pair in zip(in_lanes, strides, strict=True)), zero)
        return [address, item_stride, role, *array.shape[split:], *array.strides[split:]]

    def run(table: Word, precision: np.dtype, shared: tuple[bool, ...] | None) -> Word:
        return frame.call(
            items_routine(ItemsVariant(kernel, kernel.precision or precision, *dtypes, shared)), table, count
        )

    for index in _indices(
        [select(chosen, 1, extent) for chosen, extent in zip(in_lanes, batch, strict=True)]
    ):
        table = frame.table(
            [x for row, rank in zip(rows, ranks, strict=True) for x in cells(*row, rank, index)]
        )
        status = declined = zero.like(DECLINED)
        if batch:
            together = functools.partial(run, table, precision, shared)
            status = branch(count < _LEAST_ITEMS, lambda: declined, together)  # noqa: B023 (called at once)
        with when(status.equals(DECLINED)):
            frame.needs_memory(run(table, precision_alone or precision, None) > 0)
        frame.needs_memory((status > 0) & ~status.equals(DECLINED))


def result_cores(kernel: MatrixKernel, inputs: Sequence[NdArray]) -> list[Extents]:
    sizes: dict[str, Word] = {}
    for axes, array in zip(kernel.inputs, inputs, strict=False):
        sizes |= zip(axes, array.shape[array.ndim - len(axes) :], strict=True)
    return [tuple(sizes[name] for name in axes) for axes in kernel.results]


@functools.cache
def on_items(kernel: MatrixKernel, precision: np.dtype) -> Any:
    """A function for `@njit` code that takes a tuple of the kernel's inputs and then its constants.

    It gives the result, or a tuple of them, as new arrays and numbers of `precision`. An input may have any
    strides and real dtype, and leading axes, which broadcast. The cores must fit: kernels check nothing.
    """

    def emit(kinds: Any, result: Any, frame: Frame, given: ir.Value) -> ir.Value:
        inputs = list(map(frame.array, kinds, unpack_tuple(frame.builder, given)))
        inputs = [array if array.ndim else converted(frame, array, precision) for array in inputs]
        pairs = enumerate(zip(inputs, kernel.inputs, strict=False))
        batch = frame.broadcast_shape({f"input {k}": x.shape[: x.ndim - len(axes)] for k, (x, axes) in pairs})
        made = [frame.new_result(batch + core, precision) for core in result_cores(kernel, inputs)]
        run_matrices(frame, kernel, precision, inputs, [Target(array) for _, array in made], batch)
        values = [value or frame.read(array) for value, array in made]
        return frame.context.make_tuple(frame.builder, result, values) if len(values) > 1 else values[0]

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        body = functools.partial(emit, signature.args[0], signature.return_type)
        return call_in_frame(context, builder, signature, arguments, body)

    def launch(typing: Any, inputs: Any) -> Any:
        number, pairs = from_dtype(precision), zip(inputs, kernel.inputs, strict=False)
        batch = max(getattr(kind, "ndim", 0) - len(axes) for kind, axes in pairs)
        ranks = [batch + len(axes) for axes in kernel.results]
        results = [types.Array(number, ndim, "C") if ndim else number for ndim in ranks]
        return (types.Tuple(results) if len(results) > 1 else results[0])(inputs), lower

    return intrinsic(launch)
