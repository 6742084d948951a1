"""Which entries a thread has, and how the threads of a group combine their results."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from ..runtime.toolkit import cuda, device, intrinsic, types
from .geometry import LARGEST_BLOCK, WARP, Grid
from .memory import INT64, Cursor, either, read_state, write_state

_ALL_LANES = 0xFFFFFFFF
_FAR = 2**30  # a cursor counts in 32 bits


class Seat(NamedTuple):
    """A thread's share of the work. Threads beyond the last slice hold nothing, but keep every barrier."""

    slice: int
    active: bool
    member: int
    part: int
    chunks: int
    position: tuple[int, ...]  # of the slice, on the kept axes


class Window(NamedTuple):
    """A thread's share of a chunk."""

    first: int  # its first entry along the run
    position: tuple[int, ...]  # on the other reduced axes
    cursor: Cursor


def divide_words(builder: ir.IRBuilder, number: ir.Value, divisor: ir.Value) -> list[ir.Value]:
    """Quotient and remainder. A GPU divides slowly, so the usual cases go round it."""

    def general() -> list[ir.Value]:
        quotient = builder.udiv(number, divisor)
        return [quotient, builder.sub(number, builder.mul(quotient, divisor))]

    def not_small() -> list[ir.Value]:
        return either(
            builder, builder.icmp_unsigned("==", divisor, INT64(1)), lambda: [number, INT64(0)], general
        )

    return either(builder, builder.icmp_unsigned("<", number, divisor), lambda: [INT64(0), number], not_small)


@intrinsic
def divide(typing_context: Any, number: Any, divisor: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return context.make_tuple(builder, signature.return_type, divide_words(builder, *arguments))

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), lower


@intrinsic
def _unravel(typing_context: Any, index: Any, extents: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        rest, position = arguments[0], []
        for k in range(len(extents) - 1):
            rest, remainder = divide_words(builder, rest, builder.extract_value(arguments[1], k))
            position.append(remainder)
        return context.make_tuple(builder, extents, [*position, rest])

    return extents(types.int64, extents), lower


@device
def log2(power_of_two: int) -> int:
    shift: int = cuda.popc(types.int32(power_of_two - 1))
    return shift


@device
def locate(grid: Grid, block: int) -> Seat:
    thread, group_size_shift, column_shift = cuda.threadIdx.x, log2(grid.group_size), log2(grid.columns)
    part, slice_block = divide(block, grid.slice_blocks)
    row = thread >> (column_shift + group_size_shift)
    index = (
        slice_block * (cuda.blockDim.x >> group_size_shift)
        + (row << column_shift)
        + (thread & (grid.columns - 1))
    )
    member = (thread >> column_shift) & (grid.group_size - 1)
    chunks = min(grid.part_chunks, grid.chunks - part * grid.part_chunks)
    position = _unravel(min(index, grid.slices - 1), grid.kept_extents)
    return Seat(index, index < grid.slices, member, part, chunks, position)


@device
def open_window(grid: Grid, seat: Seat, chunk: int) -> Window:
    """`chunk` counts from the start of the thread's part."""
    outer, along = divide(seat.part * grid.part_chunks + chunk, grid.run_chunks)
    first = along * grid.chunk_length + seat.member * grid.member_step
    left = min(grid.length - first, _FAR) if seat.active else 0
    return Window(first, _unravel(outer, grid.outer_extents), Cursor(left, grid.pack_step, grid.entry_step))


@device
def _shuffle(number: float, distance: int) -> float:
    swapped: float = cuda.shfl_xor_sync(_ALL_LANES, number, types.int32(distance))
    return swapped


@intrinsic
def _shuffle_state(typing_context: Any, state: Any, distance: Any) -> Any:
    shuffle = typing_context.resolve_value_type(_shuffle)
    one = typing_context.resolve_function_type(shuffle, (state.dtype, types.int64), {})

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        fields = [builder.extract_value(arguments[0], k) for k in range(len(state))]
        call = context.get_function(shuffle, one)
        return context.make_tuple(builder, state, [call(builder, [field, arguments[1]]) for field in fields])

    return state(state, types.int64), lower


@device
def exchange(shared_memory: Any, state: Any, distance: int) -> Any:
    """The state of the thread whose number differs in the bit `distance`. All the block must call it."""
    if distance < WARP:
        return _shuffle_state(state, distance)
    write_state(shared_memory, cuda.threadIdx.x, LARGEST_BLOCK, state)
    cuda.syncthreads()
    other = read_state(shared_memory, cuda.threadIdx.x ^ distance, LARGEST_BLOCK, state)
    cuda.syncthreads()
    return other


class Combining(NamedTuple):
    """Device functions that combine states in one way. Each keeps the order of earlier and later."""

    push: Any
    across_group: Any
    before_and_total: Any


def combining(combine: Any) -> Combining:
    """`combine(earlier, later)` takes and gives tuples."""

    @device
    def push(stack: Any, state: Any, earlier: int, last: bool) -> Any:
        """Add a state to a balanced tree of `earlier` ones, like the carries of a binary counter."""
        slot = 0
        while earlier & 1 or (last and earlier):
            if earlier & 1:
                state = combine(read_state(stack, slot, 1, state), state)
            earlier >>= 1
            slot += len(state)
        if not last:
            write_state(stack, slot, 1, state)
        return state

    @device
    def across_group(grid: Grid, shared_memory: Any, state: Any) -> Any:
        distance = grid.columns
        while distance < grid.columns * grid.group_size:
            other = exchange(shared_memory, state, distance)
            earlier, later = (other, state) if cuda.threadIdx.x & distance else (state, other)
            state = combine(earlier, later)
            distance *= 2
        return state

    @device
    def before_and_total(grid: Grid, shared_memory: Any, state: Any, before: Any) -> tuple[Any, Any]:
        """The states of the members before this one, added to the identity `before`, and those of all."""
        distance = grid.columns
        while distance < grid.columns * grid.group_size:
            other = exchange(shared_memory, state, distance)
            if cuda.threadIdx.x & distance:
                before, state = combine(other, before), combine(other, state)
            else:
                state = combine(state, other)
            distance *= 2
        return before, state

    return Combining(push, across_group, before_and_total)
