"""logcumsumexp and its derivatives. Each is one scan; the dispatcher turns the arrays round as needed.

A prefix is `level + log1p(rest)`, where the level is one of its entries and `rest` sums the others'
`exp(x - level)`. The level is raised only when an entry passes it by a margin, so that the rounding of each
rescaling fades before the next, even on a slow ramp.

The derivatives start from each entry's `levels` and `rests`, and are linear recurrences.
"""

from __future__ import annotations

import math
from math import inf, nan

from ..engine.kernel import Kernel, scan
from ..engine.scalars import HALF, INF, ONE, ZERO
from ..runtime.toolkit import device
from .logsumexp import Pair, gap, is_dropped, merge

Three = tuple[float, float, float]


@scan({"level": -inf, "rest": 0.0}, ("out", "levels", "rests"), merge)
def _prefixes(level: float, rest: float, x: float) -> tuple[float, float, float, float, float]:
    rise = gap(x, level)
    term = math.exp(-rise if rise > HALF else rise)
    rest = (rest * term if rise > HALF else rest) + term
    level = x if rise > HALF else level
    return level, rest, level + math.log1p(rest), level, rest


@device
def _decayed(carried: float, before: float, now: float) -> float:
    """A sum moved from one level to the next. An infinite step is a cut, which not even NaN crosses."""
    fall = gap(before, now)
    return carried * math.exp(fall) if fall > -INF else ZERO


@device
def _weighted(term: float, x: float, level: float) -> float:
    product = math.exp(gap(x, level)) * term
    return ZERO if is_dropped(x, level) else product


@device
def _merge_sums(level: float, carried: float, later_level: float, later: float) -> Pair:
    """A level of NaN stands for no entries."""
    if later_level != later_level:
        return level, carried
    return later_level, _decayed(carried, level, later_level) + later


@scan({"level": nan, "carried": 0.0}, ("out",), _merge_sums)
def _tangents(level: float, carried: float, x: float, levels: float, rests: float, v: float) -> Three:
    """The running mean of `v`, weighted by `exp(x)`."""
    carried = _decayed(carried, level, levels) + _weighted(v, x, levels)
    return levels, carried, carried / (ONE + rests)


@scan({"level": nan, "carried": 0.0}, ("out",), _merge_sums)
def _gradients(level: float, carried: float, x: float, levels: float, rests: float, g: float) -> Three:
    """Runs from the end, where the levels fall: negated, they make it the same recurrence."""
    carried = _decayed(carried, level, -levels) + g / (ONE + rests)
    return -levels, carried, _weighted(carried, x, levels)


@device
def _merge_pairs(
    level: float, carried: float, moved: float, later_level: float, later: float, later_moved: float
) -> Three:
    new_level, carried = _merge_sums(level, carried, later_level, later)
    return new_level, carried, _merge_sums(level, moved, later_level, later_moved)[1]


@scan({"level": nan, "carried": 0.0, "moved": 0.0}, ("out",), _merge_pairs)
def _curvatures(
    level: float,
    carried: float,
    moved: float,
    x: float,
    levels: float,
    rests: float,
    g: float,
    v: float,
    means: float,
) -> tuple[float, float, float, float]:
    """As `_gradients`, with each cotangent times `v - means`, where `means` is what `_tangents` gives."""
    term = g / (ONE + rests)
    carried, moved = _decayed(carried, level, -levels) + term, _decayed(moved, level, -levels) + term * means
    return -levels, carried, moved, _weighted(v * carried - moved, x, levels)


logcumsumexp = Kernel(_prefixes)
jvp = Kernel(_tangents)
vjp = Kernel(_gradients)
hvp = Kernel(_curvatures)
