"""Run a formula for one matrix over a batch, with a thread for each item or, in its wide form, a block."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from llvmlite import ir

from numkern._formulas.matrices import Storage, View
from numkern._ir.matrices import MatrixWork, packed_strides
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import Vector
from numkern._lanes.statements import Variable, repeat_while, set_unrolling
from numkern._lanes.values import FLOAT_TYPES, Number, Scalar, Word, branch

from ..runtime import toolkit
from .geometry import LARGEST_BLOCK
from .instructions import block_count, block_index, global_pointer, in_precision, thread_index
from .wide import ThreadBlock, block_size

_THREADS = 128
_MOST_BLOCKS = 1024  # enough to fill any GPU, and a bound on the scratch memory
_MOST_SCRATCH_BYTES = 2**32  # unless one block needs more
_LEAST_RANK = 3  # batches are padded to this many axes, so that nearly all share their code
_SHORT_LOOP = 20  # instructions, as in a dot product. Such a loop is unrolled once, and others not at all.

_loaded: dict[tuple[Any, ...], Any] = {}


@dataclass(frozen=True)
class _CoreStorage(Storage):
    """Everything about an operand or a scratch core that the code depends on."""

    rows = block = 1  # other threads hide a sum's latency, and registers are scarce

    precision: np.dtype
    dtype: np.dtype  # in memory
    widened: bool
    ndim: int
    written: bool
    lane_group: ThreadBlock | None = field(default=None, repr=False)  # while a wide form is traced

    def _pointer(self, address: Word) -> ir.Value:
        return global_pointer(address, FLOAT_TYPES[self.dtype])

    def zero(self, builder: ir.IRBuilder) -> Vector:
        return Scalar(builder, FLOAT_TYPES[self.precision](0))

    def read(self, address: Word) -> Vector:
        return in_precision(address.builder, address.builder.load(self._pointer(address)), self.precision)

    def write(self, address: Word, x: Vector) -> None:
        address.builder.store(x.llvm, self._pointer(address))


def _position(item: Word, extents: Sequence[Word]) -> list[Word]:
    """A GPU divides slowly, so axes that the item does not go beyond are spared it."""
    if len(extents) == 1:
        return [item]
    rest, index = branch(item < extents[-1], lambda: (item.like(0), item), lambda: divmod(item, extents[-1]))
    return [*_position(rest, extents[:-1]), index]


def _limit_unrolling(function: ir.Function) -> None:
    """Left alone, the compilers unroll until the multiples of each stride take half of the registers."""
    order = {block: k for k, block in enumerate(function.blocks)}
    loops = [
        (order[block.terminator.operands[0]], k, block.terminator)
        for block, k in order.items()
        if isinstance(block.terminator, ir.Branch) and order[block.terminator.operands[0]] < k
    ]
    for first, last, jump_back in loops:
        short = sum(len(block.instructions) for block in function.blocks[first : last + 1]) <= _SHORT_LOOP
        set_unrolling(jump_back, 2 if short else 1)


def _run_item(
    work: MatrixWork,
    cores: Sequence[_CoreStorage],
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
    cores: Sequence[_CoreStorage],
    block_threads: int,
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
    item = Variable(slot)
    for _ in repeat_while(builder, lambda: item.value < items):
        numbers: list[Vector] = [in_precision(builder, each.llvm, work.precision) for each in constants]
        _run_item(work, cores, layouts, numbers, _position(item.value, extents), slot)
        _limit_unrolling(builder.function)
        item.value += slots


def plan(work: MatrixWork, gpu: Any) -> Launcher:
    wide, precision = work.kernel.is_wide, work.precision
    block_threads = block_size(work.operands[0].core[-1]) if wide else _THREADS
    block_slots = 1 if wide else block_threads
    padding, scratch = max(_LEAST_RANK - len(work.extents), 0), work.scratch_shapes(_CoreStorage.block)
    block_bytes = block_slots * sum(map(math.prod, scratch)) * precision.itemsize
    blocks = min(
        ceil_div(work.items, block_slots), _MOST_BLOCKS, ceil_div(_MOST_SCRATCH_BYTES, block_bytes or 1)
    )
    extents = (1,) * padding + work.extents
    cores = tuple(
        _CoreStorage(precision, each.dtype, each.dtype != precision, len(each.core), each.written)
        for each in work.operands
    ) + tuple(_CoreStorage(precision, precision, False, len(shape), True) for shape in scratch)
    layouts = [(*each.core, *each.core_strides, *(0,) * padding, *each.strides) for each in work.operands]
    # Neighbouring threads' scratch numbers are neighbours in memory.
    slots, itemsize = min(work.items, blocks * block_slots), precision.itemsize
    for shape in scratch:
        entry, slot_stride = (itemsize, math.prod(shape) * itemsize) if wide else (slots * itemsize, itemsize)
        layouts.append((*shape, *packed_strides(shape, entry), slot_stride))
    constants = tuple(map(float, work.constants))

    variant = work.kernel, block_threads, cores, len(extents), len(constants)
    if (gpu, variant) not in _loaded:
        label, write = (
            f"{work.kernel.name}_{precision}",
            functools.partial(_write_kernel, work, cores, block_threads),
        )
        like = 0, extents, tuple((0, *each) for each in layouts), constants
        bound = LARGEST_BLOCK if wide else _THREADS  # for a small block the assembler squanders registers
        _loaded[gpu, variant] = gpu.load(toolkit.build(label, variant, write, like, bound, gpu.capability()))
    function = _loaded[gpu, variant]

    def launch(arrays: tuple[Any, ...]) -> None:
        spaces = [gpu.scratch(math.prod(shape) * slots, precision) for shape in scratch]
        arguments: tuple[int | float, ...] = work.items, *extents
        for array, layout in zip((*arrays, *spaces), layouts, strict=True):
            arguments += (gpu.address(array), *layout)
        gpu.launch(function, blocks, block_threads, arguments + constants)

    return launch
