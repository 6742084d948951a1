"""logcumsumexp and its derivatives. Each is one scan; the dispatcher turns the arrays round as needed.

A prefix is `level + log1p(rest)`, where the level is one of its entries and `rest` sums the others'
`exp(x - level)`. The level is raised only when an entry passes it by a margin. Most steps are then plain
sums, and the rounding of each rescaling fades before the next, even on a slow ramp.

The derivatives start from each entry's `levels` and `rests`, and are linear recurrences.
"""

from __future__ import annotations

from math import inf, nan

from numkern._lanes import (
    Vector,
    any_lane,
    exp_nonpositive,
    full_like,
    log1p_moderate,
    maximum,
    minimum,
    select,
)

from ..engine.tiles import Entries, Group, Kernel, entrywise, fetch_ahead, fetch_all, load, scan, store
from ..engine.tiles.prefixes import latest, previous, running_peak, running_recurrence, running_sum, scaled
from ..runtime.compiler import inline
from .logsumexp import is_dropped, merge
from .weighted_logsumexp import gap

Three = tuple[Vector, Vector, Vector]
Five = tuple[Vector, Vector, Vector, Vector, Vector]
_LEAST_MARGIN, _MOST_MARGIN = 0.5, 12.0  # the latter leaves tangents and cotangents nearly their whole range


@inline
def _margin(level: Vector) -> Vector:
    """A negative level cancels against the log, so entries may only take a quarter off it."""
    return select(level < 0, minimum(maximum(-0.25 * level, _LEAST_MARGIN), _MOST_MARGIN), _MOST_MARGIN)


@inline
def _settle(group: Group, base: Vector, recent: Vector) -> Three:
    """`base + recent` at each entry, and at the last as a sum and what its rounding lost."""
    sums = base + recent
    return sums, latest(group, sums), latest(group, recent - (sums - base))


@inline
def _merge_prefixes(
    level: Vector, rest: Vector, lost: Vector, other_level: Vector, other_rest: Vector, other_lost: Vector
) -> Three:
    level, rest = merge(level, rest + lost, other_level, other_rest + other_lost)
    return level, rest, full_like(rest, 0)


@scan({"level": -inf, "rest": 0, "lost": 0}, ("levels", "rests"), _merge_prefixes)
def _prefixes(
    group: Group,
    x: Entries,
    level: Vector,
    rest: Vector,
    lost: Vector,
    levels: Entries | None = None,
    rests: Entries | None = None,
) -> Three:
    margin = _margin(level)
    for step in range(group.steps):
        fetch_ahead(x, step)
        entry = load(group, x, step)
        if any_lane(~(entry - level <= margin)):
            now = running_peak(group, entry, level, select(entry - level > margin, entry, level))
            before = previous(group, now, level)
            # Where the level rises, the old level's entry joins the rest, and both shrink.
            terms = exp_nonpositive(select(now > before, before - now, gap(entry, now)))
            factors, recent = running_recurrence(group, select(now > before, terms, 1), terms)
            level, base, recent = latest(group, now), factors * rest, factors * lost + recent
            margin = _margin(level)
        else:
            now, base, recent = level, rest, lost + running_sum(group, exp_nonpositive(entry - level))
        sums, rest, lost = _settle(group, base, recent)
        if levels is not None:
            fetch_ahead(levels, step)
            store(group, levels, step, now)
        if rests is not None:
            fetch_ahead(rests, step)
            store(group, rests, step, sums)
    return level, rest, lost


@entrywise("out")
def _value(levels: Vector, rests: Vector) -> Vector:
    """Apart from the scan, because the two in one loop are too long a chain for the processor to overlap."""
    return levels + log1p_moderate(rests)


@inline
def _decay(before: Vector, now: Vector) -> Vector:
    """The factor from one level to the next. An infinite step is a cut, which not even NaN crosses."""
    fall = gap(before, now)
    return select(fall == -inf, nan, exp_nonpositive(fall))


@inline
def _recur(group: Group, level: Vector, now: Vector, terms: Vector, carried: Vector, lost: Vector) -> Three:
    """The running sum of `terms * exp(their level - now)`, as `_settle` gives it."""
    if any_lane(now != level):
        factors, recent = running_recurrence(group, _decay(previous(group, now, level), now), terms)
        base, recent = scaled(factors, carried), scaled(factors, lost) + recent
    else:
        base, recent = carried, lost + running_sum(group, terms)
    sums, carried, lost = _settle(group, base, recent)
    return sums, carried, select(abs(carried) < inf, lost, 0)


@inline
def _weighted(term: Vector, x: Vector, level: Vector) -> Vector:
    return select(is_dropped(x, level), 0, exp_nonpositive(gap(x, level)) * term)


@inline
def _merge_sums(
    level: Vector, first: Vector, lost: Vector, later_level: Vector, later: Vector, later_lost: Vector
) -> Three:
    return (
        later_level,
        scaled(_decay(level, later_level), first + lost) + (later + later_lost),
        full_like(lost, 0),
    )


_SUM = {"level": -inf, "carried": 0, "lost": 0}


@scan(_SUM, ("out",), _merge_sums)
def _tangents(
    group: Group,
    x: Entries,
    levels: Entries,
    rests: Entries,
    v: Entries,
    level: Vector,
    carried: Vector,
    lost: Vector,
    out: Entries | None = None,
) -> Three:
    """The running mean of `v`, weighted by `exp(x)`."""
    for step in range(group.steps):
        fetch_all(step, (x, levels, rests, v))
        now = load(group, levels, step)
        terms = _weighted(load(group, v, step), load(group, x, step), now)
        sums, carried, lost = _recur(group, level, now, terms, carried, lost)
        level = latest(group, now)
        if out is not None:
            store(group, out, step, sums / (1 + load(group, rests, step)))
    return level, carried, lost


@scan(_SUM, ("out",), _merge_sums)
def _gradients(
    group: Group,
    x: Entries,
    levels: Entries,
    rests: Entries,
    g: Entries,
    level: Vector,
    carried: Vector,
    lost: Vector,
    out: Entries | None = None,
) -> Three:
    """Runs from the end, where the levels fall: negated, they make it the same recurrence."""
    for step in range(group.steps):
        fetch_all(step, (x, levels, rests, g))
        now = -load(group, levels, step)
        sums, carried, lost = _recur(
            group, level, now, load(group, g, step) / (1 + load(group, rests, step)), carried, lost
        )
        level = latest(group, now)
        if out is not None:
            store(group, out, step, _weighted(sums, load(group, x, step), -now))
    return level, carried, lost


@inline
def _merge_pairs(
    level: Vector,
    plain: Vector,
    lost: Vector,
    moved: Vector,
    moved_lost: Vector,
    later_level: Vector,
    later_plain: Vector,
    later_lost: Vector,
    later_moved: Vector,
    later_moved_lost: Vector,
) -> Five:
    _, moved, moved_lost = _merge_sums(level, moved, moved_lost, later_level, later_moved, later_moved_lost)
    level, plain, lost = _merge_sums(level, plain, lost, later_level, later_plain, later_lost)
    return level, plain, lost, moved, moved_lost


@scan(_SUM | {"moved": 0, "moved_lost": 0}, ("out",), _merge_pairs)
def _curvatures(
    group: Group,
    x: Entries,
    levels: Entries,
    rests: Entries,
    g: Entries,
    v: Entries,
    means: Entries,
    level: Vector,
    carried: Vector,
    lost: Vector,
    moved: Vector,
    moved_lost: Vector,
    out: Entries | None = None,
) -> Five:
    """As `_gradients`, with each cotangent times `v - means`, where `means` is what `_tangents` gives."""
    for step in range(group.steps):
        fetch_all(step, (x, levels, rests, g, v, means))
        now, terms = -load(group, levels, step), load(group, g, step) / (1 + load(group, rests, step))
        sums, carried, lost = _recur(group, level, now, terms, carried, lost)
        moved_sums, moved, moved_lost = _recur(
            group, level, now, terms * load(group, means, step), moved, moved_lost
        )
        level = latest(group, now)
        if out is not None:
            store(
                group,
                out,
                step,
                _weighted(load(group, v, step) * sums - moved_sums, load(group, x, step), -now),
            )
    return level, carried, lost, moved, moved_lost


logcumsumexp = Kernel(_prefixes, _value)
jvp = Kernel(_tangents)
vjp = Kernel(_gradients)
hvp = Kernel(_curvatures)
