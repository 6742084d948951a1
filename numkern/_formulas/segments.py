"""Which entries each segment has. Both back ends compile this."""

from __future__ import annotations

from typing import Any

from .._ir.rows import Sizes


class Segments:
    """Pieces of a kernel, made by a back end's `Operands`."""

    def __init__(self, operands: Any) -> None:
        start_of, found = operands.integer("starts"), operands.integer("found")
        ragged, counted = "starts" in operands, "found" in operands

        @operands.compiled
        def count(n: Sizes, at: Any) -> int:
            return found(at, 0) if counted else n.segments

        @operands.compiled
        def span(n: Sizes, at: Any, segment: int) -> tuple[int, int]:
            if not ragged:
                return segment * n.length, (segment + 1) * n.length
            return start_of(at, segment), start_of(at, segment + 1) if segment + 1 < count(
                n, at
            ) else n.entries

        @operands.compiled
        def holding(n: Sizes, at: Any, entry: int) -> int:
            """The last segment to start at or before `entry`, or -1."""
            if not ragged:
                return entry // n.length
            low, high = -1, count(n, at)
            while high - low > 1:
                middle = (low + high) >> 1
                low, high = (middle, high) if start_of(at, middle) <= entry else (low, middle)
            return low

        self.count, self.span, self.holding = count, span, holding
