"""What every op on `softmax(x)` starts from.

A slice is summed up by `x_max` and its `rest`, the sum of `exp(x - x_max)` without the maximum's own 1.
Keeping that 1 apart is what makes results near zero and saturated derivatives accurate. A slice with
nothing in it has the lowest finite number as its maximum, and a rest of -1.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, nan
from operator import add, sub

from ..._ir.stages import (
    LOWEST,
    Entries,
    Formula,
    Part,
    Stage,
    State,
    elementwise,
    reduction,
    slicewise,
    summed,
)
from ..._lanes import Mask, Vector, exp_nonpositive, largest_like, log1p_moderate, maximum, minimum, select
from .inputs import add_bias, masked


def gap(x: Vector, x_max: Vector) -> Vector:
    """`x - x_max`, and 0 where both are infinite."""
    return select(x == x_max, 0, x - x_max)


def nonpositive_gap(x: Vector, x_max: Vector) -> Vector:
    """As `gap` in one instruction less, for where NaN may give 0 because the slice's `rest` carries it."""
    return minimum(x.like(0), x - x_max)


def is_dropped(x: Vector, x_max: Vector) -> Mask:
    """Whether an entry's weight is exactly 0: it is -inf, or finite beside +inf."""
    return x <= select(x_max == inf, largest_like(x), -inf)


def combine(earlier: State, later: State) -> State:
    swap = later[0] > earlier[0]
    high, high_rest = (select(swap, *pair) for pair in zip(later, earlier, strict=True))
    low, low_rest = (select(swap, *pair) for pair in zip(earlier, later, strict=True))
    return high, high_rest + (1 + low_rest) * exp_nonpositive(nonpositive_gap(low, high))


@dataclass
class Terms:
    """Each `exp(x + bias - x_max)` of a part. `kept` gets them, with -1 for a dropped entry."""

    part: Part
    x: Entries
    bias: Entries | None = None
    kept: Entries | None = None

    def largest_and_others(self, x_max: Vector, largest: Vector | None = None) -> State:
        """The largest term, which is 1 if the part holds `x_max`, and the sum of the others."""
        sums = partial(self._sums, x_max, largest, add_bias)
        return self.part.if_any(x_max == inf, partial(sums, gap), partial(sums, sub))

    def rest(self, x_max: Vector) -> Vector:
        return self.largest_and_others(x_max, x_max.like(1))[1]

    def _sums(self, x_max: Vector, largest: Vector | None, plus: Formula, minus: Formula) -> State:
        def term(x: Vector, bias: Vector | None = None) -> Vector:
            x = x if bias is None else plus(x, bias)
            result = exp_nonpositive(minus(x, x_max))
            if self.kept is not None:
                self.part.put(self.kept, select(x == -inf, -1, result))
            return result

        operands = (self.x,) if self.bias is None else (self.x, self.bias)
        return self.part.sum_but_largest(term, *operands, largest=largest)

    def state(self) -> State:
        part, x, bias = self.part, self.x, self.bias
        if bias is None:
            x_max = part.max(lambda x: x, x)
            return x_max, self.rest(x_max)
        # Plain `x + bias` is right unless the results say otherwise.
        plain_max = part.max(add, x, bias)
        usual = abs(plain_max) < largest_like(plain_max)
        x_max = part.if_any(~usual, lambda: part.max(add_bias, x, bias), lambda: plain_max)
        if self.kept is not None:  # it may replace `x`, so there is no second try
            return x_max, self.rest(x_max)
        plain = self._sums(x_max, x_max.like(1), add, sub)[1]
        return x_max, part.if_any(~(usual & (plain == plain)), lambda: self.rest(x_max), lambda: plain)


@reduction("x_max", "rest", combine=combine, identity=(LOWEST, -1))
def normalise(part: Part, x: Entries) -> State:
    return Terms(part, x).state()


@reduction("x_max", "rest", combine=combine, identity=(LOWEST, -1))
def normalise_biased(part: Part, x: Entries, bias: Entries | None = None) -> State:
    """Adding `bias` here saves a pass over the slice."""
    return Terms(part, x, bias).state()


@reduction("x_max", "rest", combine=combine, identity=(LOWEST, -1))
def _normalise_keeping_terms(
    part: Part, x: Entries, bias: Entries | None = None, kept: Entries | None = None
) -> State:
    return Terms(part, x, bias, kept).state()


def storing(stage: Stage, name: str) -> Stage:
    """A reduction that writes each exp to the result of this name, so that it is taken only once."""
    return replace(stage.renamed(kept=name), writes=(name,))


def normalise_into(name: str) -> Stage:
    return storing(_normalise_keeping_terms, name)


# A long slice can store its exps too, if a pass of its own first finds the maximum.


@reduction("x_max", combine=lambda earlier, later: (maximum(*earlier, *later),), identity=(LOWEST,))
def _largest(part: Part, x: Entries, bias: Entries | None = None) -> State:
    return (part.max(lambda x: x, x) if bias is None else part.max(add_bias, x, bias),)


def _join_terms(earlier: State, later: State) -> State:
    (top, others), (later_top, later_others) = earlier, later
    return maximum(top, later_top), others + later_others + minimum(top, later_top)


@reduction("top", "others", combine=_join_terms, identity=(0, 0))
def _sum_terms(
    part: Part, x: Entries, x_max: Vector, bias: Entries | None = None, kept: Entries | None = None
) -> State:
    return Terms(part, x, bias, kept).largest_and_others(x_max)


@slicewise("rest")
def _rest(top: Vector, others: Vector) -> Vector:
    return others + (top - 1)


def in_passes(into: str | None = None) -> tuple[Stage, ...]:
    """The stages that lead to `x_max` and `rest` in that way, and may store the exps."""
    return masked, _largest, storing(_sum_terms, into) if into else _sum_terms, _rest


@slicewise("scale")
def reciprocal_total(rest: Vector) -> Vector:
    return 1 / (1 + rest)


@slicewise("log_total")
def log_of_total(rest: Vector) -> Vector:
    return log1p_moderate(rest)


@dataclass
class Weights:
    """An entry's share of its slice: `softmax(x)`. It comes from what `Terms` has `kept`, if there is any."""

    x: Vector
    x_max: Vector
    rest: Vector
    scale: Vector
    kept: Vector | None = field(default=None, kw_only=True)

    @property
    def dropped(self) -> Mask:
        """With NaN in the slice, even +inf does not settle the other entries' weights."""
        x_max = select(self.rest == self.rest, self.x_max, nan)
        if self.kept is None:
            return is_dropped(self.x, x_max)
        return self.kept <= select(x_max == inf, x_max.like(0), -1)

    @property
    def dominates(self) -> Mask:
        """Whether the entry has over half the weight."""
        own, largest = (self.x, self.x_max) if self.kept is None else (self.kept, self.rest.like(1))
        return own == select(self.rest < 1, largest, nan)

    @property
    def term(self) -> Vector:
        """`exp(x - x_max)` of an entry that is not dropped."""
        if self.kept is not None:
            return self.kept
        # As `nonpositive_gap`, but LLVM spends two instructions on a minimum with 0, and one on this.
        return exp_nonpositive(minimum(self.x.like(-1e-30), self.x - self.x_max))

    @property
    def finite_term(self) -> Vector:
        """The same of any entry, in a slice whose maximum and total are finite."""
        return exp_nonpositive(self.x - self.x_max) if self.kept is None else maximum(self.kept, 0)

    def unmasked(self, factor: Vector | float = 1) -> Vector:
        """`factor` times the weight of an entry that is not dropped."""
        return self.term * (self.scale * factor)

    def times(self, term: Vector) -> Vector:
        """A dropped entry gives 0 whatever the term is."""
        return select(self.dropped, 0, self.unmasked(term))


@elementwise("kept")
def keep_term(weights: Weights) -> Vector:
    """What `Terms` would have kept."""
    return select(weights.dropped, -1, weights.term)


# Where one weight is nearly 1, `v - mean(v)` at that entry is tiny and would cancel to nothing. So a
# mean is kept in two parts: that entry's own `v`, the anchor, and the offset from it.


@summed("v_anchor")
def anchor(v_x: Vector, weights: Weights) -> Vector:
    return select(weights.dominates, v_x, 0)


@summed("v_offset")
def offset(v_x: Vector, v_anchor: Vector, weights: Weights) -> Vector:
    return weights.times(v_x - v_anchor)


@dataclass
class Tangent:
    v_x: Vector
    v_anchor: Vector
    v_offset: Vector

    @property
    def centred(self) -> Vector:
        """`v - mean(v)`."""
        return (self.v_x - self.v_anchor) - self.v_offset
