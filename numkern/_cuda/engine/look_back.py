"""How the parts of a scanned slice learn what came before them, in the launch that also stores their results.

A slice's parts are the leaves of a tree, in which a node has as many children as a thread group has
members. The block with a node's last leaf publishes that node's total. At each level, a block waits for
the earlier siblings of the node that it is under, and combines them. So the input is read once, and no
block waits on a chain that is longer than the tree is high.

The usual decoupled look-back takes whichever totals are ready, so its rounding changes from run to run.
Here what is combined with what depends only on the layout.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from numkern._ir.stages import State
from numkern._lanes import Mask
from numkern._lanes.statements import Variable, repeat_while, when
from numkern._lanes.values import INT32, INT64, Word, branch

from .geometry import Grid
from .instructions import States, barrier, block_index, log2, shared_pointer, thread_index
from .thread_groups import Assignment, Group, StateVariable

# The first signal counts the blocks that have started, and each of the others says that a node is published.
SIGNAL = np.dtype(np.uint32)
# A block sleeps between reads of a signal, to leave the memory system to the blocks that work.
_NAP_NANOSECONDS = 64


def scratch_sizes(grid: Grid, fields: int) -> tuple[int, int]:
    """How many numbers and how many signals a launch needs, for totals of `fields` numbers."""
    nodes: int = grid.slices * (grid.parts + grid.parts // (grid.group_size - 1))
    return nodes * fields, 1 + nodes


def _on_signal(instruction: str, address: Word) -> Word:
    """The value that a PTX instruction gives. No other access may be moved across it."""
    builder = address.builder
    value = builder.asm(ir.FunctionType(INT32, [INT64]), instruction, "=r,l,~{memory}", [address.llvm], True)
    return Word(builder, builder.zext(value, INT64))


def _signal_of(grid: Grid, node: Word) -> Word:
    return grid.signals + (1 + node) * SIGNAL.itemsize


def block_by_arrival(grid: Grid) -> Word:
    """A GPU may start blocks in any order. Numbered as they start, none waits for one that has not."""
    builder = grid.parts.builder

    def take_ticket() -> Word:
        ticket = shared_pointer(builder, INT64, 1)
        with when(thread_index(builder).equals(0)):
            builder.store(
                _on_signal("atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", grid.signals).llvm, ticket
            )
        barrier(builder)
        return Word(builder, builder.load(ticket))

    return branch(grid.parts > 1, take_ticket, lambda: grid.first_block + block_index(builder))


def _publish(grid: Grid, node: Word, total: State) -> None:
    """A thread that acquires a signal sees whatever the thread that released it had written before."""
    States.at(grid.partials, total[0]).write(node * len(total), 1, total)
    kind, signal = ir.FunctionType(ir.VoidType(), [INT64]), _signal_of(grid, node)
    node.builder.asm(kind, "st.release.gpu.global.u32 [$0], 1;", "l,~{memory}", [signal.llvm], True)


def _wait_for(grid: Grid, node: Word, like: State) -> State:
    builder, signal = node.builder, _signal_of(grid, node)
    for _ in repeat_while(
        builder, lambda: _on_signal("ld.acquire.gpu.global.u32 $0, [$1];", signal).equals(0)
    ):
        nap = ir.FunctionType(ir.VoidType(), [INT32])
        builder.asm(nap, "nanosleep.u32 $0;", "r", [INT32(_NAP_NANOSECONDS)], True)
    return States.at(grid.partials, like[0]).read(node * len(like), 1, len(like))


def earlier_parts(group: Group, own: Assignment, total: State, identity: State) -> State:
    """The total of the parts before this one, whose own is `total`. All the block must call it."""
    grid, builder = group.grid, own.part.builder
    before, has_last_leaf = StateVariable(identity), Variable(own.active.like(True))
    # Nodes lie level by level from the leaves, then by their place in the level, then by slice.
    level_start, level_nodes, place = Variable(own.part.like(0)), Variable(grid.parts), Variable(own.part)

    def node_at(index: Word) -> Word:
        return (level_start.value + index) * grid.slices + own.slice

    def publish_and_go_on() -> Mask:
        with when(has_last_leaf.value & own.leads):
            _publish(grid, node_at(place.value), group.combine(before.value, total))
        return ~place.value.equals(0)

    for _ in repeat_while(builder, publish_and_go_on):
        earlier_siblings, sibling = place.value & (grid.group_size - 1), StateVariable(identity)
        with when(own.active & (own.member < earlier_siblings)):
            sibling.value = _wait_for(grid, node_at(place.value - earlier_siblings + own.member), identity)
        before.value = group.combine(group.total(sibling.value), before.value)
        has_last_leaf.value &= earlier_siblings.equals(grid.group_size - 1)
        level_start.value += level_nodes.value
        level_nodes.value >>= log2(grid.group_size)
        place.value >>= log2(grid.group_size)
    return before.value
