"""The loop around a formula: find each piece's items, fill the buffers, and empty them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import traced_task
from numkern._cpu.runtime.memory import read_word
from numkern._cpu.runtime.native import WORD, array_data, invoke, read_fields, release, work_space
from numkern._formulas.matrices import View, when
from numkern._ir.matrices import PADDED_BYTES, MatrixKernel, MatrixWork
from numkern._ir.slices import Launcher
from numkern._lanes import Vector, select
from numkern._lanes.values import Word, branch, counted, each

from .buffers import gather, item_addresses, scatter
from .schedule import BatchJob, CoreLayout, schedule
from .storage import ENTRY_BYTES, InLanes
from .wide import AlongRows


class _CoreFormat(NamedTuple):
    """Everything about an operand or a scratch core that the code depends on."""

    storage: InLanes
    ndim: int
    dtype: np.dtype  # in its array
    written: bool


def _layout(job: BatchJob, index: int) -> CoreLayout:
    return read_fields(CoreLayout, job.layouts, index)


def _view(core: _CoreFormat, layout: CoreLayout, address: Word, space: Word) -> View:
    shape = layout.layers, layout.rows, layout.columns
    strides = layout.layer_stride, layout.row_stride, layout.column_stride
    if core.storage.shared is None:
        size = core.storage.entry_bytes
        address = space + layout.buffer
        strides = layout.rows * layout.columns * size, layout.columns * size, size
    return View(core.storage, address, shape[-core.ndim :], strides[-core.ndim :])


def _move(core: _CoreFormat, layout: CoreLayout, address: Word, space: Word, count: Word) -> None:
    buffer = _view(core, layout, address, space)
    for layer in each(layout.moves) if core.ndim == 3 else [0]:
        ends = address + layer * layout.layer_stride, buffer.address + layer * buffer.strides[0]
        invoke(layout.mover, (*ends, count, layout.runs))


def _load_number(core: _CoreFormat, layout: CoreLayout, address: Word, count: Word) -> Vector:
    if core.storage.shared is not None:
        return core.storage.read(address)
    items = item_addresses(address, layout.lane_stride, 0, count, core.storage.lanes)
    return gather(items, core.dtype, core.storage.precision)


def _store_number(core: _CoreFormat, layout: CoreLayout, address: Word, count: Word, x: Vector) -> None:
    if core.storage.shared is not None:
        core.storage.write(address, x)
        return
    branch(
        count < x.lanes,
        lambda: scatter(item_addresses(address, layout.lane_stride, 0, count, x.lanes), x, x.dtype),
        lambda: scatter(tuple(address + k * layout.lane_stride for k in range(x.lanes)), x, x.dtype),
    )


@functools.cache
def _task(kernel: MatrixKernel, cores: tuple[_CoreFormat, ...], constants: int) -> int:
    precision, lanes = cores[0].storage.precision, cores[0].storage.lanes
    operands = len(cores) - len(kernel.scratch)

    def locate(job: BatchJob, arrays: Any, first_item: Any, outer: Any) -> tuple[Word, ...]:
        """Each operand's address at the first step."""

        def along_axis(axis: Word, rest: Word, *addresses: Word) -> tuple[Word, ...]:
            row = job.outer_axes + axis * (1 + operands) * WORD
            rest, index = divmod(rest, read_word(row))
            return rest, *(at + index * read_word(row + (1 + k) * WORD) for k, at in enumerate(addresses))

        firsts = [array_data(arrays, k) + first_item * _layout(job, k).lane_stride for k in range(operands)]
        return counted(job.outer_rank, (outer, *firsts), along_axis)[1:]

    def take_step(job: BatchJob, origins: Any, step: Any, count: Any, space: Any) -> None:
        arguments: list[View | Vector] = []
        for k, core in enumerate(cores):
            layout = _layout(job, k)
            address = origins[k] + step * layout.step_stride if k < operands else space + layout.buffer
            if core.ndim:
                if core.storage.shared is None and not core.written:
                    with when(step.equals(0) | ~layout.step_stride.equals(0)):
                        _move(core, layout, address, space, count)
                if k >= operands:  # a stride that the compiler knows takes no register
                    layout = layout._replace(column_stride=space.like(precision.itemsize))
                arguments.append(_view(core, layout, address, space))
            elif not core.written:
                arguments.append(_load_number(core, layout, address, count))
        constant = InLanes(precision, precision, False, lanes * precision.itemsize)
        arguments += [constant.read(job.constants + k * WORD) for k in range(constants)]
        numbers = iter(kernel.trace(arguments))
        for k, core in enumerate(cores[:operands]):
            layout = _layout(job, k)
            if core.written and not core.ndim:
                _store_number(core, layout, origins[k] + step * layout.step_stride, count, next(numbers))
            elif core.written and core.storage.shared is None:
                _move(core, layout, origins[k] + step * layout.step_stride, space, count)

    def matrices(address: Word, arrays: Word, start: Word, stop: Word) -> None:
        job = read_fields(BatchJob, address)
        memory = work_space(job.space_bytes)
        space = (memory + (ENTRY_BYTES - 1)) & -ENTRY_BYTES

        def take_piece(_: Word, outer: Word, item: Word) -> tuple[Word, Word]:
            origins, count = locate(job, arrays, item, outer), (job.lane_extent - item).minimum(lanes)
            for step in each(job.steps):
                take_step(job, origins, step, count, space)
            more = item + lanes < job.lane_extent
            return select(more, outer, outer + 1), select(more, item + lanes, 0)

        outer, vector = divmod(start, divmod(job.lane_extent + (lanes - 1), lanes)[0])
        counted(stop - start, (outer, vector * lanes), take_piece)
        release(memory)

    return traced_task(matrices, kernel.name, kernel, cores, constants)


def plan(work: MatrixWork) -> Launcher:
    precision, scratch = work.precision, work.scratch_shapes(InLanes.block)
    job, pieces, sharing, size, alone = schedule(work, scratch)
    cores = []
    for operand, shared in zip(work.operands, sharing, strict=True):
        storage = InLanes(precision, operand.dtype if shared else None, operand.dtype != precision, size)
        cores.append(_CoreFormat(storage, len(operand.core), operand.dtype, operand.written))
    storage = InLanes(precision, precision if alone else None, False, size)
    cores += [_CoreFormat(storage, len(shape), precision, True) for shape in scratch]
    if work.kernel.is_wide:
        cores = [core._replace(storage=AlongRows(precision, precision, False)) for core in cores]
    elif alone and work.kernel.padded:
        cores = [
            core._replace(storage=AlongRows(precision, core.dtype, core.storage.widened, PADDED_BYTES))
            for core in cores
        ]
    return parallel.launcher(_task(work.kernel, tuple(cores), len(work.constants)), job, pieces, work.cost)
