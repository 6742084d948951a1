"""What a scan needs of a group: each entry's view of the entries before it in its slice.

Along a slice that is a prefix over the lanes. Across slices a lane has no neighbour, and the carry is all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numkern._cpu.runtime.tracing import traced
from numkern._lanes import Vector, fma, maximum, select
from numkern._lanes.target import REGISTER_BYTES

from .groups import Along, Backward, Group

Fields = tuple[Vector, ...]


def _if_along(group: Group, along: Callable[[], Any], otherwise: Any) -> Any:
    return along() if isinstance(group, Along) else otherwise


def _pick(group: Group, x: Vector, picks: list[int], other: Any = 0) -> Vector:
    """`x.pick`, with lanes numbered in the slice's order."""
    if isinstance(group, Backward):
        picks = [pick ^ (x.lanes - 1) for pick in picks[::-1]]
    return x.pick(picks, other)


def _prefix(
    group: Group, fields: Fields, identity: tuple[float, ...], combine: Callable[[Fields, Fields], Fields]
) -> Fields:
    """Sklansky's network: most of its shuffles stay inside 128 bits."""
    width, reach = fields[0].lanes, 1
    while reach < width:
        picks = [(lane & -reach) - 1 if lane & reach else width + lane for lane in range(width)]
        earlier = tuple(
            _pick(group, field, picks, number) for field, number in zip(fields, identity, strict=True)
        )
        combined = combine(earlier, fields)
        if reach * fields[0].dtype.itemsize >= REGISTER_BYTES:  # whole registers then need no instruction
            kept = [lane if lane & reach else width + lane for lane in range(width)]
            combined = tuple(_pick(group, new, kept, old) for new, old in zip(combined, fields, strict=True))
        fields, reach = combined, 2 * reach
    return fields


@traced
def latest(group: Group, x: Vector) -> Vector:
    """What the next step carries on from."""
    result: Vector = _if_along(group, lambda: _pick(group, x, [x.lanes - 1] * x.lanes), x)
    return result


@traced
def previous(group: Group, x: Vector, carried: Vector) -> Vector:
    """`x` one entry earlier."""
    result: Vector = _if_along(
        group, lambda: _pick(group, x, [x.lanes, *range(x.lanes - 1)], carried), carried
    )
    return result


@traced
def running_sum(group: Group, terms: Vector) -> Vector:
    result: Vector = _if_along(
        group, lambda: _prefix(group, (terms,), (0,), lambda a, b: (a[0] + b[0],))[0], terms
    )
    return result


@traced
def running_peak(group: Group, x: Vector, carried: Vector, otherwise: Vector) -> Vector:
    """Along a slice, the largest of `carried` and the entries so far, ignoring NaN."""

    def along() -> Vector:
        return _prefix(group, (maximum(carried, x),), (-float("inf"),), lambda a, b: (maximum(a[0], b[0]),))[
            0
        ]

    result: Vector = _if_along(group, along, otherwise)
    return result


@traced
def scaled(factor: Vector, x: Vector) -> Vector:
    """A product in which a NaN factor is a cut: it gives 0 even if `x` is infinite or NaN."""
    return select(factor == factor, factor * x, 0)


@traced
def running_recurrence(group: Group, factors: Vector, terms: Vector) -> tuple[Vector, Vector]:
    """For `s = scaled(factor, s) + term`: what the carried `s` is scaled by so far, and what is added."""

    def compose(earlier: Fields, later: Fields) -> Fields:
        (factor, term), (next_factor, next_term) = earlier, later
        return factor * next_factor, select(
            next_factor == next_factor, fma(next_factor, term, next_term), next_term
        )

    result: tuple[Vector, Vector] = _if_along(
        group, lambda: _prefix(group, (factors, terms), (1, 0), compose), (factors, terms)
    )
    return result
