"""What a stage loops over: the vectors of one slice, or of as many slices as there are lanes.

The same loop serves both. The only difference is whether its result is then folded across the lanes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from llvmlite import ir

from numkern._cpu.runtime.memory import first_lanes, load_first, load_last, prefetch, store_first, store_last
from numkern._cpu.runtime.tracing import traced
from numkern._lanes import Mask, Vector, maximum, select
from numkern._lanes.arithmetic import reduce_lanes, reduce_registers
from numkern._lanes.values import INT64, Word, branch

from .strided import Strided

_STRETCH = 8  # terms that a lane adds plainly before their rounding error is set aside


class Group(NamedTuple):
    """One slice in each lane."""

    steps: Any  # how many vectors
    width: Any  # the numbers left in the line at the first step


class Along(Group):
    """One slice, along the lanes."""


class Backward(Along):
    """One slice, from the last lane to the first. Mirrored entries then need no shuffles."""


class Short(Along):
    """One slice, in vectors of a single register."""


class Entries(NamedTuple):
    address: Any
    stride: Any
    ahead: Any
    missing: Vector  # what lanes past the end read as: -inf


class Mirrored(Entries):
    """Entries that run backwards in memory."""


class Sum(NamedTuple):
    settled: Vector
    recent: Vector


def _left(group: Group, step: Any, lanes: int) -> Any:
    return group.width - step * lanes if isinstance(group, Along) else group.width


def _turned(group: Group, x: Vector) -> Vector:
    """Between the order of mirrored entries in memory and their order in the group's lanes."""
    return x if isinstance(group, Backward) else x.reversed()


@traced
def load(group: Group, entries: Entries | Strided, step: Any) -> Vector:
    address, count = entries.address + step * entries.stride, _left(group, step, entries.missing.lanes)
    if isinstance(entries, Strided):
        return entries.read(address, count)
    if isinstance(entries, Mirrored):
        return _turned(group, load_last(address, count, entries.missing))
    return load_first(address, count, entries.missing)


@traced
def padded(entries: Entries, number: float) -> Entries:
    """The same entries, reading as `number` past the end."""
    return entries._replace(missing=entries.missing.like(number))


@traced
def fetch_ahead(entries: Entries, step: Any) -> None:
    """Have memory deliver later entries while this step computes."""
    prefetch(entries.address + entries.ahead + step * entries.stride)


@traced
def fetch_all(step: Any, operands: tuple[Any, ...]) -> None:
    """`fetch_ahead` for those of the operands that are entries."""
    for operand in operands:
        if isinstance(operand, Entries):
            fetch_ahead(operand, step)


@traced
def store(group: Group, entries: Entries | Strided, step: Any, x: Vector) -> None:
    address, count = entries.address + step * entries.stride, _left(group, step, x.lanes)
    if isinstance(entries, Strided):
        return entries.write(address, count, x)
    if isinstance(entries, Mirrored):
        return store_last(address, count, _turned(group, x))
    store_first(address, count, x)


@traced
def without_tail(group: Group, step: Any, x: Vector) -> Vector:
    """`x` with 0 in the lanes past its slice's end."""
    if not isinstance(group, Along):
        return x
    left = _left(group, step, x.lanes)

    def trimmed() -> Vector:
        present = ~first_lanes(x.lanes - left, x) if isinstance(group, Backward) else first_lanes(left, x)
        return select(present, x, 0)

    result: Vector = branch(left < x.lanes, trimmed, lambda: x)
    return result


def _over_slice(group: Group, x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    if isinstance(group, Short):
        return reduce_lanes(x, combine).pick(range(x.lanes))
    return reduce_lanes(x, combine) if isinstance(group, Along) else x


@traced
def highest(group: Group, x: Vector) -> Vector:
    """Each slice's maximum, from a running maximum without NaN."""
    return _over_slice(group, x, maximum)


@traced
def new_sum(group: Group, like: Vector) -> Sum:
    """Along a slice one register does, which leaves the others to the formula."""
    zero = reduce_registers(like.like(0), operator.add).like(0) if isinstance(group, Along) else like.like(0)
    return Sum(zero, zero)


@traced
def accumulate(running: Sum, step: Any, term: Vector) -> Sum:
    """Add `term` by Kahan's method, applied every few steps so that it costs next to nothing."""
    narrow = running.recent.lanes < term.lanes
    recent = running.recent + (reduce_registers(term, operator.add) if narrow else term)

    def settle() -> tuple[Vector, Vector]:
        settled = running.settled + recent
        return settled, select(abs(settled) < inf, (running.settled - settled) + recent, 0)

    due = (step & (_STRETCH - 1)).equals(_STRETCH - 1)
    return Sum(*branch(due, settle, lambda: (running.settled, recent)))


@traced
def total(group: Group, running: Sum | Vector) -> Vector:
    """Each slice's sum."""
    return _over_slice(
        group, running.settled + running.recent if isinstance(running, Sum) else running, operator.add
    )


@traced
def any_slice(group: Group, condition: Mask) -> Mask:
    """Whether a condition on slices holds for one of them, as a plain truth value for an `if`."""
    builder, width = condition.builder, condition.llvm.type.count
    present: Word = (group.width.like(1) << select(group.width < width, group.width, width)) - 1
    lanes = Word(builder, builder.zext(builder.bitcast(condition.llvm, ir.IntType(width)), INT64))
    return (lanes & present) > 0
