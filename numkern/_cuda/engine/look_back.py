"""How the parts of a scanned slice learn what came before them, in the launch that also stores their results.

A slice's parts are the leaves of a tree, in which a node has as many children as a thread group has
members. The block with a node's last leaf publishes that node's total. At each level, a block waits for
the earlier siblings of the node that it is under, and combines them. So the input is read once, and no
block waits on a chain that is longer than the tree is high.

The usual decoupled look-back takes whichever totals are ready, so its rounding changes from run to run.
Here what is combined with what depends only on the layout.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from ..runtime.toolkit import cuda, device, intrinsic, types
from .geometry import Grid
from .memory import INT32, INT64, read_state, write_state
from .thread_groups import Seat, log2

# The first signal counts the blocks that have started, and each of the others says that a node is published.
SIGNAL = np.dtype(np.uint32)
_SIGNAL_BYTES = SIGNAL.itemsize
_NAP_NANOSECONDS = 64  # between looks at a signal, to leave the memory system to the blocks that work


def scratch_sizes(grid: Grid, fields: int) -> tuple[int, int]:
    """How many numbers and how many signals a launch needs, for totals of `fields` numbers."""
    nodes = grid.slices * (grid.parts + grid.parts // (grid.group_size - 1))
    return nodes * fields, 1 + nodes


def _on_signal(instruction: str, gives: bool) -> Any:
    """`(address) -> the signal's value`, by a PTX instruction that no other access may be moved across."""

    def typed(typing_context: Any, address: Any) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            kind = ir.FunctionType(INT32 if gives else ir.VoidType(), [INT64])
            value = builder.asm(kind, instruction, f"{'=r,' * gives}l,~{{memory}}", arguments, True)
            return value if gives else context.get_dummy_value()

        return (types.uint32 if gives else types.none)(types.int64), lower

    return intrinsic(typed)


_count = _on_signal("atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", gives=True)
# A thread that acquires a signal sees whatever the thread that released it had written before.
_release = _on_signal("st.release.gpu.global.u32 [$0], 1;", gives=False)
_acquire = _on_signal("ld.acquire.gpu.global.u32 $0, [$1];", gives=True)


@device
def block_by_arrival(grid: Grid) -> int:
    """A GPU may start blocks in any order. Numbered as they start, none waits for one that has not."""
    block: int = grid.first_block + cuda.blockIdx.x
    if grid.parts > 1:
        ticket = cuda.shared.array(1, types.int64)
        if cuda.threadIdx.x == 0:
            ticket[0] = _count(grid.signals)
        cuda.syncthreads()
        block = ticket[0]
    return block


@device
def _publish(grid: Grid, node: int, total: Any) -> None:
    write_state(grid.partials, node * len(total), 1, total)
    _release(grid.signals + (1 + node) * _SIGNAL_BYTES)


@device
def _wait_for(grid: Grid, node: int, like: Any) -> Any:
    while _acquire(grid.signals + (1 + node) * _SIGNAL_BYTES) == 0:
        cuda.nanosleep(types.uint32(_NAP_NANOSECONDS))
    return read_state(grid.partials, node * len(like), 1, like)


def looking_back(combine: Any, identity: Any, across_group: Any) -> Any:
    @device
    def earlier_parts(grid: Grid, seat: Seat, shared_memory: Any, total: Any) -> Any:
        """The total of the parts before this one, whose own is `total`. All the block must call it."""
        before, has_last_leaf = identity(), True
        # Nodes lie level by level from the leaves, then by their place in the level, then by slice.
        level_start, level_nodes, place = 0, grid.parts, seat.part
        while True:
            if has_last_leaf and seat.active and seat.member == 0:
                _publish(grid, (level_start + place) * grid.slices + seat.slice, combine(before, total))
            if place == 0:
                return before
            elders, sibling = place & (grid.group_size - 1), identity()
            if seat.active and seat.member < elders:
                node = level_start + place - elders + seat.member
                sibling = _wait_for(grid, node * grid.slices + seat.slice, sibling)
            before = combine(across_group(grid, shared_memory, sibling), before)
            has_last_leaf = has_last_leaf and elders == grid.group_size - 1
            level_start += level_nodes
            level_nodes >>= log2(grid.group_size)
            place >>= log2(grid.group_size)

    return earlier_parts
