"""What a stage loops over: the vectors of one slice, or of as many slices as there are lanes.

The same loop serves both. The only difference is whether its result is then reduced across the lanes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from llvmlite import ir

from numkern._ir.stages import Formula, State, several
from numkern._lanes import Mask, Vector, largest_like, maximum, minimum, select
from numkern._lanes.arithmetic import reduce_lanes, reduce_registers
from numkern._lanes.values import INT64, Word, branch, counted

from ..runtime.memory import first_lanes, load_first, load_last, prefetch, store_first, store_last

_STRETCH = 8  # terms that a lane adds plainly before their rounding error is set aside


class Entries:
    """An operand that has a vector for each step of a part."""

    def read(self, part: Part, step: Word) -> Vector:
        raise NotImplementedError

    def write(self, part: Part, step: Word, x: Vector) -> None:
        raise NotImplementedError

    def fetch_ahead(self, step: Word) -> None:
        """Have memory deliver later entries while this step computes."""


@dataclass
class Adjacent(Entries):
    """In memory, with the lanes side by side. Lanes past the end read as -inf."""

    address: Word
    stride: Any  # from step to step
    ahead: Any = None

    def read(self, part: Part, step: Word) -> Vector:
        return load_first(self.address + step * self.stride, part.left(step), part.zero.like(-inf))

    def write(self, part: Part, step: Word, x: Vector) -> None:
        store_first(self.address + step * self.stride, part.left(step), x)

    def fetch_ahead(self, step: Word) -> None:
        if self.ahead is not None:
            prefetch(self.address + self.ahead + step * self.stride)


class Mirrored(Adjacent):
    """With lanes that run backwards in memory."""

    def read(self, part: Part, step: Word) -> Vector:
        x = load_last(self.address + step * self.stride, part.left(step), part.zero.like(-inf))
        return x if part.backward else x.reversed()

    def write(self, part: Part, step: Word, x: Vector) -> None:
        store_last(self.address + step * self.stride, part.left(step), x if part.backward else x.reversed())


def vectors_in(count: Word, lanes: int) -> Word:
    return (count + (lanes - 1)) >> (lanes.bit_length() - 1)


def _accumulate(running: Sequence[Vector], step: Word, term: Vector) -> State:
    """Add `term` by Kahan's method, applied every few steps so that it costs next to nothing."""
    settled, recent = running
    recent += reduce_registers(term, operator.add) if recent.lanes < term.lanes else term

    def settle() -> State:
        total = settled + recent
        return total, select(abs(total) < inf, (settled - total) + recent, 0)

    due = (step & (_STRETCH - 1)).equals(_STRETCH - 1)
    return branch(due, settle, lambda: (settled, recent))


class Part:
    """The CPU's `_ir.stages.Part`. A vertical one has a slice in each lane; a horizontal one is one slice.

    `width` counts the lanes' numbers from the first step on. A `backward` part runs from its last lane to its
    first, so that mirrored entries need no shuffles.
    """

    def __init__(
        self, zero: Vector, steps: Word, width: Word, horizontal: bool, backward: bool = False
    ) -> None:
        self.zero, self.steps, self.width, self.horizontal, self.backward = (
            zero,
            steps,
            width,
            horizontal,
            backward,
        )
        self.step = steps.like(0)  # the one that is being traced

    @classmethod
    def along(cls, zero: Vector, length: Word, backward: bool = False) -> Part:
        return cls(zero, vectors_in(length, zero.lanes), length, True, backward)

    def left(self, step: Word) -> Word:
        return self.width - step * self.zero.lanes if self.horizontal else self.width

    def values(self, operands: Sequence[Any], step: Word) -> list[Any]:
        return [each.read(self, step) if isinstance(each, Entries) else each for each in operands]

    def loop(
        self,
        operands: Sequence[Any],
        start: State,
        advance: Callable[[list[Any], State], Any],
        steps: Word | None = None,
        fetching: bool = True,
    ) -> State:
        """Replace the state by `advance(the operands' values, state)` at each step."""

        def one(step: Word, *state: Vector) -> State:
            self.step = step
            for each in operands:
                if fetching and isinstance(each, Entries):
                    each.fetch_ahead(step)
            return tuple(advance(self.values(operands, step), state) or ())

        return counted(self.steps if steps is None else steps, start, one)

    def put(self, target: Entries, x: Vector) -> None:
        target.fetch_ahead(self.step)
        target.write(self, self.step, x)

    def store(self, formula: Formula, operands: Sequence[Any], targets: Sequence[Entries]) -> None:
        def advance(values: list[Any], state: State) -> None:
            for target, x in zip(targets, several(formula(*values)), strict=True):
                self.put(target, x)

        self.loop(operands, (), advance)

    def _terms(self, formula: Formula, values: list[Any], identity: float) -> State:
        """The formula's results, with `identity` in the lanes past the slice's end."""
        terms, left, lanes = several(formula(*values)), self.left(self.step), self.zero.lanes
        if not self.horizontal:
            return terms

        def trimmed() -> State:
            present = ~first_lanes(lanes - left, self.zero) if self.backward else first_lanes(left, self.zero)
            return tuple(select(present, term, identity) for term in terms)

        return branch(left < lanes, trimmed, lambda: terms, likely=False)

    def _count(self, formula: Formula, operands: Sequence[Any]) -> int:
        """How many results it has, by a call whose code the compiler drops."""
        return len(several(formula(*(self.zero if isinstance(each, Entries) else each for each in operands))))

    def _reduced(self, x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        return reduce_lanes(x, combine).pick(range(self.zero.lanes)) if self.horizontal else x

    def _no_sum(self) -> State:
        """Along a slice one register does, which leaves the others to the formula."""
        return ((reduce_registers(self.zero, operator.add).like(0) if self.horizontal else self.zero),) * 2

    def _total(self, settled: Vector, recent: Vector) -> Vector:
        return self._reduced(settled + recent, operator.add)

    def max(self, formula: Formula, *operands: Any) -> Any:
        def advance(values: list[Any], maxima: State) -> State:
            return tuple(map(maximum, maxima, self._terms(formula, values, -inf)))

        start = (-largest_like(self.zero),) * self._count(formula, operands)
        maxima = [
            self._reduced(each, maximum) for each in self.loop(operands, start, advance, fetching=False)
        ]
        return tuple(maxima) if len(maxima) > 1 else maxima[0]

    def sum(self, formula: Formula, *operands: Any, needed: Mask | None = None) -> Any:
        def advance(values: list[Any], sums: State) -> State:
            pairs = zip(sums[::2], sums[1::2], self._terms(formula, values, 0), strict=True)
            return tuple(half for *running, term in pairs for half in _accumulate(running, self.step, term))

        steps = None if needed is None else select(self._any_slice(needed), self.steps, 0)
        sums = self.loop(operands, self._no_sum() * self._count(formula, operands), advance, steps)
        totals = tuple(map(self._total, sums[::2], sums[1::2]))
        return totals if len(totals) > 1 else totals[0]

    def sum_but_largest(self, formula: Formula, *operands: Any, largest: Vector | None = None) -> State:
        def advance(values: list[Any], state: State) -> State:
            """Each lane holds back its largest term so far, and adds up the others."""
            (held, settled, recent), (term,) = state, self._terms(formula, values, 0)
            return maximum(held, term), *_accumulate((settled, recent), self.step, minimum(term, held))

        held, settled, recent = self.loop(operands, (self.zero, *self._no_sum()), advance)
        top = self._reduced(held, maximum) if largest is None else largest
        if not self.horizontal:  # the lane has held back just that term, or nothing
            return top, self._total(settled, recent) + (held - top)
        ties = self._reduced(select(held == top, top.like(1), 0), operator.add)
        others = _accumulate((settled, recent), self.steps.like(0), select(held == top, 0, held))
        return top, self._total(*others) + (ties - 1) * top

    def _any_slice(self, condition: Mask) -> Mask:
        builder, lanes = condition.builder, self.zero.lanes
        flags = Word(builder, builder.zext(builder.bitcast(condition.llvm, ir.IntType(lanes)), INT64))
        return (flags & (1 if self.horizontal else (self.width.like(1) << self.width.minimum(lanes)) - 1)) > 0

    def if_any(self, condition: Mask, general: Callable[[], Any], quick: Callable[[], Any]) -> Any:
        return branch(self._any_slice(condition), general, quick, likely=False)
