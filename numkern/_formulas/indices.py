"""Kernels on indices that both back ends compile. Each gives the step that one item takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._ir.rows import PADDING, Sizes
from .segments import Segments

Step = Callable[[Sizes, Any, int, int], None]


def check_offsets(operands: Any) -> Step:
    offset, set_id, set_fault = operands.integer("indices"), *map(operands.set_integer, ("ids", "fault"))

    def step(n: Sizes, at: Any, bag: int, column: int) -> None:
        first = offset(at, bag)
        if not (0 <= first < n.rows and (first >= offset(at, bag - 1) if bag else first == 0)):
            set_fault(at, 0, 1)
        set_id(at, bag, first)

    return step


def count(operands: Any) -> Step:
    segments, row_of, set_count = Segments(operands), operands.integer("ids"), operands.set_integer("counts")
    span, found, padded = segments.span, segments.count, "ids" in operands

    def step(n: Sizes, at: Any, segment: int, column: int) -> None:
        if segment < found(n, at):
            entry, end = span(n, at, segment)
            live = end - entry
            while padded and entry < end:
                live -= row_of(at, entry) == PADDING
                entry += 1
            set_count(at, segment, live)

    return step


def share(operands: Any) -> Step:
    row_of, owner = map(operands.integer, ("ids", "owners"))
    weight, count_of = map(operands.number, ("weights", "counts"))
    set_factor = operands.set_number("factors")

    def step(n: Sizes, at: Any, entry: int, column: int) -> None:
        if row_of(at, entry) != PADDING:
            set_factor(at, entry, weight(at, entry) / count_of(at, owner(at, entry)))

    return step
