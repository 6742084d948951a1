"""Formulas on the entries that one thread holds in registers, unrolled while the code is generated."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from numkern._ir.stages import Formula, State, several
from numkern._lanes import Mask, Vector, largest_like, select
from numkern._lanes.values import branch

from .memory import Walk


def _tree(combine: Callable[[Vector, Vector], Vector], items: Sequence[Vector]) -> Vector:
    half = len(items) // 2
    return combine(_tree(combine, items[:half]), _tree(combine, items[half:])) if half else items[0]


def _larger(x: Vector, y: Vector) -> Vector:
    return x.call("fmax", y)  # in which NaN loses


def rows_of(operands: Sequence[Any], count: int) -> list[list[Any]]:
    """The operands at each entry. A list has a number for each, and anything else serves them all."""
    return [[each[k] if isinstance(each, list) else each for each in operands] for k in range(count)]


def mapped(formula: Formula, operands: Sequence[Any], count: int) -> list[list[Vector]]:
    """A list of entries for each of the formula's results."""
    results = [several(formula(*row)) for row in rows_of(operands, count)]
    return [list(each) for each in zip(*results, strict=True)]


def _one_or_all(results: Sequence[Vector]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


class Part:
    """A GPU's `_ir.stages.Part`."""

    def __init__(self, walk: Walk, zero: Vector) -> None:
        self._walk, self._zero = walk, zero

    def _terms(self, formula: Formula, operands: Sequence[Any], identity: float) -> list[list[Vector]]:
        """With `identity` past the slice's end. Operands already read as -inf there."""
        has = [self._walk.has(k) for k in range(self._walk.size)]
        loaded = {id(each[0]) for each in operands if isinstance(each, list)} if identity < 0 else set()
        return [
            terms
            if id(terms[0]) in loaded
            else [select(*pair, identity) for pair in zip(has, terms, strict=True)]
            for terms in mapped(formula, operands, self._walk.size)
        ]

    def max(self, formula: Formula, *operands: Any) -> Any:
        lowest = -largest_like(self._zero)
        results = self._terms(formula, operands, -float("inf"))
        return _one_or_all([_larger(_tree(_larger, terms), lowest) for terms in results])

    def sum(self, formula: Formula, *operands: Any, needed: Mask | None = None) -> Any:
        def totals() -> State:
            found.extend(_tree(operator.add, terms) for terms in self._terms(formula, operands, 0))
            return tuple(found)

        found: list[Vector] = []
        return _one_or_all(
            totals() if needed is None else branch(needed, totals, lambda: (self._zero,) * len(found))
        )

    def sum_but_largest(self, formula: Formula, *operands: Any, largest: Vector | None = None) -> State:
        (terms,) = self._terms(formula, operands, 0)
        top = _tree(_larger, terms) if largest is None else largest
        ties = _tree(operator.add, [select(term == top, top.like(1), 0) for term in terms])
        return top, _tree(operator.add, [select(term == top, 0, term) for term in terms]) + (ties - 1) * top

    def if_any(self, condition: Mask, general: Callable[[], Any], quick: Callable[[], Any]) -> Any:
        return general()
