"""Run a formula for one matrix over a batch, with a thread for each item or, in its wide form, a block."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llvmlite import ir

from numkern._formulas.matrices import View
from numkern._ir.matrices import MatrixWork
from numkern._ir.placeholders import picker
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import Vector
from numkern._lanes.statements import Variable, repeat_while, set_unrolling
from numkern._lanes.values import Number, Word, branch

from ..runtime import toolkit
from ..runtime.toolkit import Fixed
from .cores import Cores, CoreStorage
from .geometry import LARGEST_BLOCK, LARGEST_GRID, WARP
from .instructions import States, block_count, block_index, in_precision, thread_index
from .wide import ThreadBlock, block_size

_THREADS = 128
_MOST_BLOCKS = 1024  # enough to fill any GPU, and a bound on the scratch memory
_MOST_SCRATCH_BYTES = 2**32  # unless one block needs more
_LEAST_RANK = 3  # batches are padded to this many axes, so that nearly all share their code
_SHORT_LOOP = 20  # instructions, as in a dot product. Such a loop is unrolled once, and others not at all.


def _position(item: Word, extents: Sequence[Word]) -> list[Word]:
    """A GPU divides slowly, so axes that the item does not go beyond are spared it."""
    if len(extents) == 1:
        return [item]
    rest, index = branch(item < extents[-1], lambda: (item.like(0), item), lambda: divmod(item, extents[-1]))
    return [*_position(rest, extents[:-1]), index]


def _limit_unrolling(function: ir.Function, fixed: bool) -> None:
    """Left alone, the compilers unroll until the multiples of each stride take half of the registers.

    Strides that are `fixed` take none.
    """
    order = {block: k for k, block in enumerate(function.blocks)}
    loops = [
        (order[block.terminator.operands[0]], k, block.terminator)
        for block, k in order.items()
        if isinstance(block.terminator, ir.Branch) and order[block.terminator.operands[0]] < k
    ]
    for first, last, jump_back in loops:
        short = sum(len(block.instructions) for block in function.blocks[first : last + 1]) <= _SHORT_LOOP
        set_unrolling(jump_back, None if fixed else 2 if short else 1)


def _run_item(
    work: MatrixWork,
    cores: Sequence[CoreStorage],
    layouts: Sequence[Sequence[Word]],
    constants: list[Vector],
    position: list[Word],
    slot: Word,
) -> None:
    """`slot` says which of the copies of the scratch cores is this item's."""
    arguments: list[View | Vector] = []
    targets = []
    # A layout is an address, the core's extents and strides, and the strides from one item to the next.
    for k, (core, (address, *fields)) in enumerate(zip(cores, layouts, strict=True)):
        indices = position if k < len(work.operands) else [slot]
        for index, stride in zip(indices, fields[2 * core.ndim :], strict=True):
            address += index * stride
        if core.ndim:
            arguments.append(View(core, address, fields[: core.ndim], fields[core.ndim : 2 * core.ndim]))
        elif core.written:
            targets.append((core, address))
        else:
            arguments.append(core.read(address))
    for (core, address), number in zip(targets, work.kernel.trace(arguments + constants), strict=True):
        core.write(address, number)


def _write_kernel(
    work: MatrixWork,
    cores: Sequence[CoreStorage],
    block_threads: int,
    fixed: bool,
    items: Word,
    extents: Sequence[Word],
    layouts: Sequence[Sequence[Word]],
    constants: Sequence[Number],
) -> None:
    """The last four are the kernel's parameters."""
    builder = items.builder
    if work.kernel.is_wide:
        block = ThreadBlock(block_threads, cores[0].zero(builder))
        cores = [replace(core, lane_group=block) for core in cores]
        slot, slots = block_index(builder), block_count(builder)
    else:
        slot = block_index(builder) * block_threads + thread_index(builder)
        slots = block_count(builder) * block_threads
        zero = cores[0].zero(builder)
        cores = [
            replace(core, local=States.local(zero, core.local_size)) if core.local_size else core
            for core in cores
        ]
    item = Variable(slot)
    for _ in repeat_while(builder, lambda: item.value < items):
        numbers: list[Vector] = [in_precision(builder, each.llvm, work.precision) for each in constants]
        _run_item(work, cores, layouts, numbers, _position(item.value, extents), slot)
        _limit_unrolling(builder.function, fixed)
        item.value += slots


def _reordered(work: MatrixWork) -> MatrixWork:
    """The batch's last axis becomes that along which least changes. A warp reads a shared core in one go."""

    def unshared_entries(axis: int) -> int:
        return sum(operand.size for operand in work.operands if operand.strides[axis])

    axes = range(len(work.extents))
    long_enough = [axis for axis in reversed(axes) if axis == axes[-1] or work.extents[axis] >= WARP]
    last = min(long_enough, key=unshared_entries, default=None)
    pick = picker(sorted(axes, key=lambda axis: axis == last))
    operands = tuple(each._replace(strides=pick(each.strides)) for each in work.operands)
    return work._replace(extents=pick(work.extents), operands=operands)


def plan(work: MatrixWork, gpu: Any) -> Launcher:
    work = _reordered(work)
    cores, wide = Cores(work), work.kernel.is_wide
    block_threads = block_size(work.operands[0].core[-1]) if wide else _THREADS
    block_slots = 1 if wide else block_threads
    blocks = min(ceil_div(work.items, block_slots), LARGEST_GRID)
    if block_bytes := block_slots * sum(cores.global_sizes) * work.precision.itemsize:
        blocks = min(blocks, _MOST_BLOCKS, ceil_div(_MOST_SCRATCH_BYTES, block_bytes))
    slots, padding = min(work.items, blocks * block_slots), max(_LEAST_RANK - len(work.extents), 0)
    extents = (*(Fixed(1) if cores.is_large else 1,) * padding, *work.extents)
    storages, layouts, constants = cores.storages(), cores.layouts(padding, slots), cores.constants()

    function = toolkit.function_on(
        gpu,
        f"{work.kernel.name}_{work.precision}",
        (work.kernel, block_threads, cores.is_large, storages, len(extents), len(constants)),
        functools.partial(_write_kernel, work, storages, block_threads, cores.is_large),
        (0, extents, layouts, constants),
        LARGEST_BLOCK if wide else _THREADS,  # for a small block the assembler squanders registers
    )
    first, last = toolkit.numbers((work.items, extents)), toolkit.numbers(constants)
    after_addresses = [toolkit.numbers(layout[1:]) for layout in layouts]

    def launch(arrays: tuple[Any, ...]) -> None:
        spaces = [gpu.scratch(size * slots, work.precision) if size else None for size in cores.global_sizes]
        arguments = first
        for array, fields in zip((*arrays, *spaces), after_addresses, strict=True):
            arguments += (0 if array is None else gpu.address(array), *fields)
        gpu.launch(function, blocks, block_threads, arguments + last)

    return launch
