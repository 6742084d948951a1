"""Kernels on indices: check them, sort them into runs, and count and weigh the entries of segments."""

from __future__ import annotations

from typing import Any

import numpy as np

from numkern._formulas import indices as _index_steps
from numkern._formulas.segments import Segments
from numkern._ir.rows import PADDING, RowOperand, RowWork, Sizes
from numkern._ir.slices import Launcher

from ..engine.rows import Body, Operands, RowKernel

check_offsets = RowKernel(_index_steps.check_offsets)
count = RowKernel(_index_steps.count)
share = RowKernel(_index_steps.share)


@RowKernel
def check(operands: Operands) -> Body:
    index, set_id, set_fault = operands.integer("indices"), *map(operands.set_integer, ("ids", "fault"))

    def body(n: Sizes, at: Any, entry: int, column: int) -> None:
        row = index(at, entry)
        if not 0 <= row < n.rows:
            set_fault(at, 0, 1)
        set_id(at, entry, PADDING if row == n.padding else row)

    return body


@RowKernel
def own(operands: Operands) -> Body:
    holding, position, set_owner = (
        Segments(operands).holding,
        operands.integer("order"),
        operands.set_integer("owners"),
    )

    def body(n: Sizes, at: Any, entry: int, column: int) -> None:
        set_owner(at, position(at, entry), holding(n, at, entry))

    return body


@RowKernel
def flag_runs(operands: Operands) -> Body:
    """1 where a run starts in the sorted order."""
    row_of, position = map(operands.integer, ("ids", "order"))
    set_flag = operands.set_integer("flags")

    def body(n: Sizes, at: Any, k: int, column: int) -> None:
        before = row_of(at, position(at, k - 1)) if k else PADDING
        set_flag(at, k, row_of(at, position(at, k)) != before)

    return body


@RowKernel
def list_runs(operands: Operands) -> Body:
    """`begun` is the running sum of the flags."""
    row_of, position, begun = map(operands.integer, ("ids", "sorted", "begun"))
    set_order, set_start, set_target, set_found = map(
        operands.set_integer, ("order", "starts", "targets", "found")
    )

    def body(n: Sizes, at: Any, k: int, column: int) -> None:
        run = begun(at, k - 1) if k else 0
        if begun(at, k) > run:
            set_start(at, run, k)
            set_target(at, run, row_of(at, position(at, k)))
        if k == n.entries - 1:
            set_found(at, 0, begun(at, k))
        set_order(at, k, position(at, k))

    return body


class _Sort:
    """The sort itself, and the running sum, are the array library's."""

    def plan(self, work: RowWork, gpu: Any) -> Launcher:
        int64, (ids, *results) = np.dtype(np.int64), work.operands

        def step(name: str, added: tuple[str, ...], *last: RowOperand) -> Launcher:
            operands = ids, *(ids._replace(name=each) for each in added), *last
            launch: Launcher = work._replace(kernel=f"indices.{name}", operands=operands).plan(
                __package__, gpu
            )
            return launch

        flag, finish = step("flag_runs", ("order", "flags")), step("list_runs", ("sorted", "begun"), *results)

        def launch(arrays: tuple[Any, ...]) -> None:
            order, flags = gpu.argsort(arrays[0]), gpu.scratch(work.sizes.entries, int64)
            flag((arrays[0], order, flags))
            finish((arrays[0], order, gpu.cumsum(flags), *arrays[1:]))

        return launch


sort = _Sort()
