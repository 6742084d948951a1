"""The running sums of a scan, an entry at a time. Threads combine their results as a tree."""

from __future__ import annotations

from math import inf, nan

from numkern._formulas.slices.logcumsumexp import decay, decayed
from numkern._formulas.slices.normaliser import combine, gap
from numkern._ir.stages import Stage, State
from numkern._lanes import Vector, exp_nonpositive, select

_MARGIN = 0.5


class _LogSum:
    """The level is raised only when an entry passes it by a margin.

    The rounding of each rescaling then fades before the next, even on a slow ramp.
    """

    combine = staticmethod(combine)

    def __init__(self, state: State) -> None:
        self.state = state

    @staticmethod
    def identity(sums: int) -> tuple[float, ...]:
        return -inf, 0

    def add(self, x: Vector) -> State:
        level, rest = self.state
        rise = gap(x, level)
        term = exp_nonpositive(select(rise > _MARGIN, -rise, rise))
        self.state = select(rise > _MARGIN, x, level), select(rise > _MARGIN, rest * term, rest) + term
        return self.state


class _Sums:
    """The state is the level and then each sum. A level of NaN stands for no entries."""

    def __init__(self, state: State) -> None:
        self.state = state

    @staticmethod
    def identity(sums: int) -> tuple[float, ...]:
        return nan, *(0,) * sums

    @staticmethod
    def _joined(earlier: State, later: State) -> State:
        factor = decay(earlier[0], later[0])
        return later[0], *(decayed(factor, a) + b for a, b in zip(earlier[1:], later[1:], strict=True))

    @staticmethod
    def combine(earlier: State, later: State) -> State:
        pairs = zip(_Sums._joined(earlier, later), earlier, strict=True)
        return tuple(select(later[0] == later[0], *pair) for pair in pairs)

    def add(self, level: Vector, *terms: Vector) -> State:
        self.state = self._joined(self.state, (level, *terms))
        return self.state[1:]


def running_of(stage: Stage) -> type[_LogSum | _Sums]:
    return _Sums if stage.sums else _LogSum
