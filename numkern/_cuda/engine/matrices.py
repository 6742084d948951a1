"""Run a formula for one matrix over a batch, with a thread for each item or, in its wide form, a block."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from llvmlite import ir

from numkern._formulas.matrices import Storage, View
from numkern._ir.matrices import MatrixWork, packed_strides
from numkern._ir.slices import Launcher, ceil_div
from numkern._lanes import Vector
from numkern._lanes.statements import set_unrolling
from numkern._lanes.values import FLOAT_TYPES, Scalar, Word, branch

from ..runtime import toolkit
from ..runtime.toolkit import cuda, intrinsic, types
from .geometry import LARGEST_BLOCK
from .wide import Block, block_size

_THREADS = 128
_MOST_BLOCKS = 1024  # they fill any GPU, and bound the scratch memory
_LEAST_RANK = 3  # batches are padded to this many axes, so that nearly all share their code
_SHORT_LOOP = 20  # instructions, as in a dot product. Such a loop is unrolled once, and others not at all.
_GLOBAL_MEMORY = 1  # its address space in NVVM

_loaded: dict[tuple[Any, ...], Any] = {}


def _in_precision(builder: ir.IRBuilder, number: ir.Value, precision: np.dtype) -> Scalar:
    convert = builder.fpext if precision.itemsize == 8 else builder.fptrunc
    return Scalar(builder, convert(number, FLOAT_TYPES[precision]))


@dataclass(frozen=True)
class _Core(Storage):
    """All of an operand or a scratch core that shapes the code."""

    rows = block = 1  # other threads hide a sum's latency, and registers are scarce

    precision: np.dtype
    dtype: np.dtype  # in memory
    widened: bool
    ndim: int
    written: bool
    sharers: Block | None = field(default=None, repr=False)  # while a wide form is traced

    def _pointer(self, address: Word) -> ir.Value:
        return address.builder.inttoptr(address.llvm, FLOAT_TYPES[self.dtype].as_pointer(_GLOBAL_MEMORY))

    def zero(self, builder: Any) -> Vector:
        return Scalar(builder, FLOAT_TYPES[self.precision](0))

    def read(self, address: Word) -> Vector:
        return _in_precision(address.builder, address.builder.load(self._pointer(address)), self.precision)

    def write(self, address: Word, x: Vector) -> None:
        address.builder.store(x.llvm, self._pointer(address))


def _unpack(builder: ir.IRBuilder, aggregate: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(aggregate, k) for k in range(len(aggregate.type.elements))]


def _position(item: Word, extents: list[Word]) -> list[Word]:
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


def _write_kernel(work: MatrixWork, cores: tuple[_Core, ...], block_threads: int) -> Any:
    item_threads = block_threads if work.kernel.is_wide else 1
    real = types.float32 if work.precision == np.float32 else types.float64

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        def words(aggregate: ir.Value) -> list[Word]:
            return [Word(builder, each) for each in _unpack(builder, aggregate)]

        item, seat, member, shared_memory, extents, layouts, constants = values
        block = Block(context, item_threads, Word(builder, member), (signature.args[3], shared_memory))
        position = _position(Word(builder, item), words(extents))
        arguments: list[View | Vector] = []
        targets = []
        for k, (core, layout) in enumerate(zip(cores, _unpack(builder, layouts), strict=True)):
            # An address, the core's extents and strides, and the strides from one item to the next.
            address, *fields = words(layout)
            indices = position if k < len(work.operands) else [Word(builder, seat)]
            for index, stride in zip(indices, fields[2 * core.ndim :], strict=True):
                address += index * stride
            if core.ndim:
                storage = replace(core, sharers=block) if work.kernel.is_wide else core
                arguments.append(
                    View(storage, address, fields[: core.ndim], fields[core.ndim : 2 * core.ndim])
                )
            elif core.written:
                targets.append((core, address))
            else:
                arguments.append(core.read(address))
        arguments += [
            _in_precision(builder, each, work.precision) for each in _unpack(builder, constants)[:-1]
        ]
        for (core, address), number in zip(targets, work.kernel.trace(arguments), strict=True):
            core.write(address, number)
        _limit_unrolling(builder.function)
        return context.get_dummy_value()

    @intrinsic
    def run(
        context: Any,
        item: Any,
        seat: Any,
        member: Any,
        memory: Any,
        extents: Any,
        layouts: Any,
        constants: Any,
    ) -> Any:
        return types.none(item, seat, member, memory, extents, layouts, constants), lower

    seats = block_threads // item_threads  # for items, in a block

    @cuda.jit
    def kernel(items: int, extents: Any, layouts: Any, constants: Any) -> None:
        shared_memory, thread = cuda.shared.array(LARGEST_BLOCK, real), types.int64(cuda.threadIdx.x)
        item = seat = types.int64(cuda.blockIdx.x) * seats + (thread if seats > 1 else 0)
        while item < items:
            run(item, seat, thread, shared_memory, extents, layouts, constants)
            item += types.int64(cuda.gridDim.x) * seats

    return kernel


def plan(work: MatrixWork, gpu: Any) -> Launcher:
    wide, precision = work.kernel.is_wide, work.precision
    block_threads = block_size(work.operands[0].core[-1]) if wide else _THREADS
    block_seats = 1 if wide else block_threads
    blocks = min(ceil_div(work.items, block_seats), _MOST_BLOCKS)
    padding, scratch = max(_LEAST_RANK - len(work.extents), 0), work.scratch_shapes(_Core.block)
    extents = (1,) * padding + work.extents
    cores = tuple(
        _Core(precision, each.dtype, each.dtype != precision, len(each.core), each.written)
        for each in work.operands
    ) + tuple(_Core(precision, precision, False, len(shape), True) for shape in scratch)
    layouts = [(*each.core, *each.core_strides, *(0,) * padding, *each.strides) for each in work.operands]
    # Neighbouring threads' scratch numbers are neighbours in memory.
    seats, itemsize = min(work.items, blocks * block_seats), precision.itemsize
    for shape in scratch:
        entry, seat = (itemsize, math.prod(shape) * itemsize) if wide else (seats * itemsize, itemsize)
        layouts.append((*shape, *packed_strides(shape, entry), seat))
    constants = *map(float, work.constants), 0.0  # an empty tuple would be no parameter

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
        spaces = [gpu.scratch(math.prod(shape) * seats, precision) for shape in scratch]
        arguments: tuple[int | float, ...] = work.items, *extents
        for array, layout in zip((*arrays, *spaces), layouts, strict=True):
            arguments += (gpu.address(array), *layout)
        gpu.launch(function, blocks, block_threads, arguments + constants)

    return launch
