"""Which entries a thread has, and how the threads of a group combine their results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numkern._ir.stages import State
from numkern._lanes import Mask, Vector, select
from numkern._lanes.statements import Variable, repeat_while, when
from numkern._lanes.values import Word, branch

from .geometry import LARGEST_BLOCK, WARP, Geometry, Grid
from .instructions import States, barrier, divide, log2, shuffle_xor, thread_index, threads_per_block
from .memory import Walk

Combine = Callable[[State, State], State]  # takes the earlier entries' state first

_FAR = 2**30  # a `Walk` counts in 32 bits


class Assignment(NamedTuple):
    """A thread's share of the work. Threads beyond the last slice hold nothing, but keep every barrier."""

    slice: Word
    active: Mask
    member: Word  # its number in the slice's group of threads
    part: Word
    chunks: Word
    position: list[Word]  # of the slice, on the kept axes

    @property
    def leads(self) -> Mask:
        """Whether it is the thread that stores what its group has in common."""
        return self.active & self.member.equals(0)


class Window(NamedTuple):
    """A thread's share of a chunk."""

    first: Word  # its first entry along the run
    position: list[Word]  # on the other reduced axes
    walk: Walk


class StateVariable:
    """A `Variable` for each number of a tuple."""

    def __init__(self, initial: Sequence[Vector]) -> None:
        self._fields = [Variable(number) for number in initial]

    @property
    def value(self) -> State:
        return tuple(field.value for field in self._fields)

    @value.setter
    def value(self, new: Sequence[Vector]) -> None:
        for field, number in zip(self._fields, new, strict=True):
            field.value = number


def _split(index: Word, extent: Word, next_extent: Word) -> tuple[Word, Word]:
    """`divide`. If the next axis is 1 long, so are all after it, and the index is under `extent`."""
    return branch(next_extent.equals(1), lambda: (index.like(0), index), lambda: divide(index, extent))


def _unravel(index: Word, extents: Sequence[Word]) -> list[Word]:
    """Any extents of 1 come last."""
    position = []
    for extent, following in itertools.pairwise(extents):
        index, place = _split(index, extent, following)
        position.append(place)
    return [*position, index]


def assign(grid: Grid, block: Word) -> Assignment:
    thread, group_shift, column_shift = thread_index(block.builder), log2(grid.group_size), log2(grid.columns)
    part, slice_block = _split(block, grid.slice_blocks, grid.parts)
    row = thread >> (column_shift + group_shift)
    earlier = slice_block * (threads_per_block(block.builder) >> group_shift)
    index = earlier + (row << column_shift) + (thread & (grid.columns - 1))
    member = (thread >> column_shift) & (grid.group_size - 1)
    chunks = (grid.chunks - part * grid.part_chunks).minimum(grid.part_chunks)
    position = _unravel((grid.slices - 1).minimum(index), grid.kept_extents)
    return Assignment(index, index < grid.slices, member, part, chunks, position)


def open_window(shape: Geometry, grid: Grid, own: Assignment, chunk: Word | int) -> Window:
    """`chunk` counts from the start of the thread's part."""
    outer, along = _split(own.part * grid.part_chunks + chunk, grid.run_chunks, grid.outer_extents[0])
    first = along * grid.chunk_length + own.member * grid.member_step
    left = select(own.active & (first < grid.length), (grid.length - first).minimum(_FAR), 0)
    # Both steps are powers of two.
    whole_packs, rest = left >> log2(grid.pack_step), left & (grid.pack_step - 1)
    in_last_pack = ((rest + grid.entry_step - 1) >> log2(grid.entry_step)).minimum(shape.pack)
    present = whole_packs * shape.pack + in_last_pack
    walk = Walk(shape.fragment, shape.pack, present, grid.pack_step, grid.entry_step)
    return Window(first, _unravel(outer, grid.outer_extents), walk)


def exchange(shared_memory: States, state: State, distance: Word) -> State:
    """The state of the thread whose number differs in the bit `distance`. All the block must call it."""
    builder = distance.builder

    def between_warps() -> State:
        thread = thread_index(builder)
        shared_memory.write(thread, LARGEST_BLOCK, state)
        barrier(builder)
        other = shared_memory.read(thread ^ distance, LARGEST_BLOCK, len(state))
        barrier(builder)
        return other

    return branch(
        distance < WARP, lambda: tuple(shuffle_xor(number, distance) for number in state), between_warps
    )


def push(combine: Combine, stack: States, state: State, earlier: Word, last: Mask) -> State:
    """Add a state to a balanced tree of `earlier` ones, like the carries of a binary counter."""
    total, bits, slot = StateVariable(state), Variable(earlier), Variable(earlier.like(0))
    for _ in repeat_while(last.builder, lambda: ((bits.value & 1) > 0) | (last & (bits.value > 0))):
        with when((bits.value & 1) > 0):
            total.value = combine(stack.read(slot.value, 1, len(state)), total.value)
        bits.value >>= 1
        slot.value += len(state)
    with when(~last):
        stack.write(slot.value, 1, total.value)
    return total.value


class Group(NamedTuple):
    """The threads of one slice, which combine their states in order. All the block must call its methods."""

    grid: Grid
    shared_memory: States
    combine: Combine

    def _rounds(self, state: StateVariable) -> Iterator[tuple[State, Mask]]:
        """For each round of a butterfly: the partner's state, and whether the partner comes earlier."""
        distance, builder = Variable(self.grid.columns), self.grid.columns.builder
        for _ in repeat_while(builder, lambda: distance.value < self.grid.columns * self.grid.group_size):
            other = exchange(self.shared_memory, state.value, distance.value)
            yield other, ~(thread_index(builder) & distance.value).equals(0)
            distance.value *= 2

    def total(self, state: State) -> State:
        total = StateVariable(state)
        for other, is_earlier in self._rounds(total):
            pairs = list(zip(other, total.value, strict=True))
            earlier = tuple(select(is_earlier, theirs, ours) for theirs, ours in pairs)
            later = tuple(select(is_earlier, ours, theirs) for theirs, ours in pairs)
            total.value = self.combine(earlier, later)
        return total.value

    def before_and_total(self, state: State, identity: State) -> tuple[State, State]:
        """The state of the members before this one, and that of all."""
        before, total = StateVariable(identity), StateVariable(state)
        for other, is_earlier in self._rounds(total):
            with is_earlier.builder.if_else(is_earlier.llvm) as (if_earlier, if_later):
                with if_earlier:
                    before.value = self.combine(other, before.value)
                    total.value = self.combine(other, total.value)
                with if_later:
                    total.value = self.combine(total.value, other)
        return before.value, total.value
