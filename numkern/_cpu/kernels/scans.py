"""The running sums of a scan, a vector of entries at a time.

Along a slice each step is a prefix over the lanes. Across slices a lane has no neighbour, and the carry
is all. Each sum has a compensation for what its rounding lost.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from numkern._formulas.slices.logcumsumexp import decay, decayed
from numkern._formulas.slices.normaliser import combine, gap
from numkern._ir.stages import Stage, State, several
from numkern._lanes import Vector, any_lane, exp_nonpositive, fma, maximum, minimum, select
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import branch

from ..engine.parts import Entries, Part

# The larger margin still leaves tangents and cotangents nearly their whole range.
_LEAST_MARGIN, _MOST_MARGIN = 0.5, 12.0


class _Running(abc.ABC):
    """The running sums of a scan. `state` is what a step goes on from, and what it leaves for the next."""

    def __init__(self, part: Part, carry: State) -> None:
        self._part, self.state = part, carry

    @staticmethod
    @abc.abstractmethod
    def identity(sums: int) -> tuple[float, ...]: ...

    @staticmethod
    @abc.abstractmethod
    def combine(earlier: State, later: State) -> State: ...

    def _pick(self, x: Vector, picks: list[int], other: Any = 0) -> Vector:
        """`x.pick`, with lanes numbered in the slice's order."""
        return x.pick([pick ^ (x.lanes - 1) for pick in picks[::-1]] if self._part.backward else picks, other)

    def _prefix(
        self, fields: State, identity: tuple[float, ...], join: Callable[[State, State], State]
    ) -> State:
        """Sklansky's network: most of its shuffles stay inside 128 bits."""
        width, reach = fields[0].lanes if self._part.horizontal else 1, 1
        while reach < width:
            picks = [(lane & -reach) - 1 if lane & reach else width + lane for lane in range(width)]
            joined = join(
                tuple(self._pick(x, picks, n) for x, n in zip(fields, identity, strict=True)), fields
            )
            if reach * fields[0].dtype.itemsize >= REGISTER_BYTES:  # whole registers then need no instruction
                kept = [lane if lane & reach else width + lane for lane in range(width)]
                joined = tuple(self._pick(new, kept, old) for new, old in zip(joined, fields, strict=True))
            fields, reach = joined, 2 * reach
        return fields

    def _latest(self, x: Vector) -> Vector:
        return self._pick(x, [x.lanes - 1] * x.lanes) if self._part.horizontal else x

    def _previous(self, x: Vector, carried: Vector) -> Vector:
        """`x` one entry earlier."""
        return self._pick(x, [x.lanes, *range(x.lanes - 1)], carried) if self._part.horizontal else carried

    def _sums(self, terms: Vector) -> Vector:
        return self._prefix((terms,), (0,), lambda a, b: (a[0] + b[0],))[0]

    def _recurrence(self, factors: Vector, terms: Vector) -> State:
        """For `s = decayed(factor, s) + term`: what scales the carried `s` so far, and what is added."""

        def compose(earlier: State, later: State) -> State:
            (factor, term), (next_factor, next_term) = earlier, later
            return factor * next_factor, select(
                next_factor == next_factor, fma(next_factor, term, next_term), next_term
            )

        return self._prefix((factors, terms), (1, 0), compose)

    def _settle(self, base: Vector, recent: Vector) -> State:
        """`base + recent` at each entry, and at the last as a sum and its compensation."""
        sums = base + recent
        return sums, self._latest(sums), self._latest(recent - (sums - base))


class _LogSum(_Running):
    """The level is raised only when an entry passes it by a margin.

    Most steps are then plain sums, and the rounding of each rescaling fades before the next, even on a ramp.
    """

    def __init__(self, part: Part, carry: State) -> None:
        super().__init__(part, (*carry, self._margin(carry[0])))

    @staticmethod
    def identity(sums: int) -> tuple[float, ...]:
        return -inf, 0, 0

    @staticmethod
    def combine(earlier: State, later: State) -> State:
        level, rest = combine(
            *((level, rest + compensation) for level, rest, compensation in (earlier, later))
        )
        return level, rest, rest.like(0)

    @staticmethod
    def _margin(level: Vector) -> Vector:
        """A negative level cancels against the log, so entries may only take a quarter off it."""
        return select(level < 0, minimum(maximum(-0.25 * level, _LEAST_MARGIN), _MOST_MARGIN), _MOST_MARGIN)

    def add(self, x: Vector) -> State:
        level, rest, compensation, margin = self.state

        def rising() -> State:
            now = select(x - level > margin, x, level)
            if self._part.horizontal:
                (now,) = self._prefix((maximum(level, x),), (-inf,), lambda a, b: (maximum(a[0], b[0]),))
            before = self._previous(now, level)
            # Where the level rises, the old level's entry joins the rest, and both shrink.
            terms = exp_nonpositive(select(now > before, before - now, gap(x, now)))
            factors, recent = self._recurrence(select(now > before, terms, 1), terms)
            last = self._latest(now)
            return now, factors * rest, factors * compensation + recent, last, self._margin(last)

        def steady() -> State:
            return level, rest, compensation + self._sums(exp_nonpositive(x - level)), level, margin

        levels, base, recent, last, new_margin = branch(any_lane(~(x - level <= margin)), rising, steady)
        rests, *carried = self._settle(base, recent)
        self.state = last, *carried, new_margin
        return levels, rests


class _Sums(_Running):
    """The state is the level, and then each sum and its compensation."""

    @staticmethod
    def identity(sums: int) -> tuple[float, ...]:
        return -inf, *(0, 0) * sums

    @staticmethod
    def combine(earlier: State, later: State) -> State:
        factor, state = decay(earlier[0], later[0]), [later[0]]
        for k in range(1, len(later), 2):
            state += decayed(factor, earlier[k] + earlier[k + 1]) + (later[k] + later[k + 1]), factor.like(0)
        return tuple(state)

    def _add_one(self, level: Vector, term: Vector, carried: Vector, compensation: Vector) -> State:
        before = self.state[0]

        def rising() -> State:
            factors, recent = self._recurrence(decay(self._previous(level, before), level), term)
            return decayed(factors, carried), decayed(factors, compensation) + recent

        sums, last, error = self._settle(
            *branch(any_lane(level != before), rising, lambda: (carried, compensation + self._sums(term)))
        )
        return sums, last, select(abs(last) < inf, error, 0)

    def add(self, level: Vector, *terms: Vector) -> State:
        running = zip(terms, self.state[1::2], self.state[2::2], strict=True)
        results = [self._add_one(level, *each) for each in running]
        self.state = self._latest(level), *(half for _, *carried in results for half in carried)
        return tuple(sums for sums, *_ in results)


def running_of(stage: Stage) -> type[_Running]:
    return _Sums if stage.sums else _LogSum


def run_scan(
    part: Part, stage: Stage, carry: State, operands: Sequence[Any], targets: Sequence[Entries | None]
) -> State:
    """Go on from `carry`, store the results that have a target, and return the next carry."""
    running = running_of(stage)(part, carry)

    def advance(values: list[Any], state: State) -> State:
        running.state = state
        for target, x in zip(targets, several(stage.formula(running, *values)), strict=True):
            if target is not None:
                part.put(target, x)
        return running.state

    return part.loop(operands, running.state, advance)[: len(carry)]
