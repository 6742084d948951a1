"""KL(p || q) from the logits `t` of p and `x` of q, and its derivatives. `beta` is 1 over the temperature.

With `d` the difference of the two logits, each measured from its maximum, and `excess(d) = exp(d) - 1 - d`,

    KL = mean(excess(d)) - excess(shift),    shift = log(mean(exp(d))),

with means under p. No term is negative, so nothing cancels as long as the shift is small beside the spread
of `d`. Where it is not, a second pass takes `mean(excess(d - shift))`, which is the KL itself. That pass
works in full range, and so also takes the slices that have a huge mask in the input.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ..._ir.stages import (
    LOWEST,
    Entries,
    Kernel,
    Part,
    State,
    Summary,
    elementwise,
    reduction,
    slicewise,
    summed,
)
from ..._lanes import (
    Mask,
    Vector,
    exp_excess,
    exp_nonpositive,
    exp_times,
    if_any,
    largest_like,
    log,
    log1p,
    maximum,
    minimum,
    select,
    two_sum,
)
from .normaliser import gap, is_dropped

_FAINT = 1e-25  # in a KL under this, terms whose probability underflows may count
_STEEP = 1e6  # and so they may in any KL, if `d` is larger than this
_CLOSE = 2.0**-5  # in a KL under this, `q - p` cancels


def _difference(x: Vector, t: Vector, x_max: Vector, t_max: Vector) -> Vector:
    """Without rounding `x - t`, which may be large where the result is tiny. NaN if anything is infinite."""
    (head, tail), (max_head, max_tail) = two_sum(x, -t), two_sum(x_max, -t_max)
    return (head - max_head) + (tail - max_tail)


@dataclass
class _Logits:
    x: Vector
    t: Vector
    x_max: Vector
    t_max: Vector
    beta: Vector

    @property
    def log_q(self) -> Vector:
        """Before normalising, as is `log_p`."""
        return gap(self.x, self.x_max) * self.beta

    @property
    def log_p(self) -> Vector:
        return gap(self.t, self.t_max) * self.beta

    @property
    def finite_d(self) -> Vector:
        return _difference(self.x, self.t, self.x_max, self.t_max) * self.beta

    @property
    def _eighth(self) -> Vector:
        """`d / (8 * beta)`, which no finite logits overflow."""
        x, t, x_max, t_max = (0.125 * each for each in (self.x, self.t, self.x_max, self.t_max))
        exact = _difference(x, t, x_max, t_max)
        return select(exact == exact, exact, gap(x, x_max) - gap(t, t_max))

    @property
    def d(self) -> Vector:
        return self._eighth * self.beta * 8

    def below(self, level: Vector) -> State:
        """`level - d` as two factors. Where q has nothing it is +inf, even if the level is -inf."""
        fits, eighth = abs(level - self.d) < inf, self._eighth
        scaled = select(eighth == -inf, inf, level * (0.125 / self.beta) - eighth)
        unit = minimum(8 * self.beta, largest_like(level))
        return select(fits, level - self.d, scaled), select(fits, 1, unit)


@dataclass
class _Distributions(_Logits):
    """A target with nothing in it drops the whole slice: both scales are then 0."""

    x_scale: Vector
    t_scale: Vector

    @property
    def p_dropped(self) -> Mask:
        return is_dropped(self.t, self.t_max) | (self.t_scale == 0)

    def p_times(self, term: Vector | float) -> Vector:
        return select(self.p_dropped, 0, exp_nonpositive(self.log_p) * (self.t_scale * term))

    def q_times(self, term: Vector | float) -> Vector:
        dropped = is_dropped(self.x, self.x_max) | (self.x_scale == 0)
        return select(dropped, 0, exp_nonpositive(self.log_q) * (self.x_scale * term))

    def p_in_full_range(self, factor: Vector, *others: Vector) -> Vector:
        """`p` times the factors, which may be a normal number where `p` is not."""
        return select(self.p_dropped, 0, exp_times(self.log_p, factor * self.t_scale, *others))


def _larger(earlier: State, later: State) -> State:
    return tuple(map(maximum, earlier, later))


@reduction("x_max", "t_max", "steepest", combine=_larger, identity=(LOWEST,) * 3)
def _maxima(part: Part, x: Entries, t: Entries) -> State:
    return part.max(lambda x, t: (x, t, t - x), x, t)


@summed("x_total", "t_total", "pull", "excess")
def _sums(logits: _Logits) -> State:
    """Of `q`, `p`, `p * d` and `p * excess(d)`, before normalising. A steep `d` waits for the next pass."""

    def with_masks() -> State:
        d = minimum(maximum(logits.d, -2 * _STEEP), 2 * _STEEP)
        q, p = exp_nonpositive(logits.log_q), exp_nonpositive(logits.log_p)
        return q, p, select(p == 0, 1, d)

    def ordinary() -> State:
        q = exp_nonpositive((logits.x - logits.x_max) * logits.beta)
        return q, exp_nonpositive((logits.t - logits.t_max) * logits.beta), finite_d

    finite_d = logits.finite_d
    q, p, d = if_any(~((finite_d > -2 * _STEEP) & (finite_d < inf)), with_masks, ordinary)
    return q, p, p * d, select(abs(d) < 1, p * exp_excess(d), (q - p) - p * d)


def _scales(x_total: Vector, t_total: Vector) -> State:
    return select((t_total == 0) | (x_total == 0), 0, 1 / x_total), select(t_total == 0, 0, 1 / t_total)


@slicewise("x_scale", "t_scale", "shift", "estimate", "unsure")
def _estimate(
    x_max: Vector,
    t_max: Vector,
    steepest: Vector,
    beta: Vector,
    x_total: Vector,
    t_total: Vector,
    pull: Vector,
    excess: Vector,
) -> State:
    x_scale, t_scale = _scales(x_total, t_total)
    spread, mean, rough_shift = excess * t_scale, pull * t_scale, log(x_total * t_scale)
    near = abs(rough_shift) < 0.9
    shift = select(near & (spread < 1), log1p(spread + mean), rough_shift)
    estimate = select(near, spread - exp_excess(shift), shift - mean)
    cancelled = select(near, exp_excess(shift), abs(shift)) > 2 * estimate
    steep = ~((abs(steepest) + abs(t_max - x_max)) * beta < _STEEP)
    unsure = (cancelled | steep | (abs(estimate) < _FAINT)) & (t_total > 0)
    return x_scale, t_scale, shift, select(t_total == 0, 0, estimate), select(unsure, shift.like(1), 0)


def _excess_term(at: _Distributions, shift: Vector) -> Vector:
    """`p * excess(log(q / p))`."""
    log_ratio, (number, unit) = at.d - shift, at.below(shift - 1)
    near = abs(log_ratio) < 1
    weighted = at.p_in_full_range(select(near, exp_excess(log_ratio), number), unit)
    return select(near, weighted, exp_nonpositive(at.log_q) * at.x_scale + weighted)


@slicewise("kl", "mean")
def _settled(
    estimate: Vector, centred: Vector, unsure: Vector, shift: Vector, pull: Vector, t_scale: Vector
) -> State:
    """`mean` is that of `d`."""
    kl = maximum(select(unsure != 0, centred, estimate), 0)
    return kl, select(unsure != 0, shift - kl, pull * t_scale)


@slicewise("value")
def _value(kl: Vector) -> Vector:
    return kl


class _Chunk(NamedTuple):
    x_max: Vector
    t_max: Vector
    x_total: Vector
    t_total: Vector
    shift: Vector
    kl: Vector

    @property
    def finite_shift(self) -> Vector:
        return select(abs(self.shift) < inf, self.shift, 0)

    def as_entry(self, x_max: Vector, t_max: Vector, beta: Vector, scales: State) -> _Distributions:
        """The chunk as one entry, whose probabilities are its shares of the whole."""
        x, t = select(self.x_total == 0, -inf, self.x_max), select(self.t_total == 0, -inf, self.t_max)
        return _Distributions(x, t, x_max, t_max, beta, self.x_total * scales[0], self.t_total * scales[1])


def _chain_rule(earlier: State, later: State, beta: Vector) -> State:
    """The KL of two chunks is the mean of their own, plus the KL between the chunks' shares of p and q."""
    chunks, (x_max, t_max) = (_Chunk(*earlier), _Chunk(*later)), _larger(earlier[:2], later[:2])
    x_total = t_total = growth = kl = beta.like(0)
    for chunk in chunks:
        at = chunk.as_entry(x_max, t_max, beta, (beta.like(1),) * 2)
        q, p = exp_nonpositive(at.log_q) * at.x_scale, exp_nonpositive(at.log_p) * at.t_scale
        d = at.d + chunk.finite_shift
        x_total, t_total = x_total + q, t_total + p
        growth += select(abs(d) < 1, p * (d + exp_excess(d)), q - p)
    x_scale, t_scale = _scales(x_total, t_total)
    shift = select(abs(growth * t_scale) < 0.5, log1p(growth * t_scale), log(x_total * t_scale))
    for chunk in chunks:
        at = chunk.as_entry(x_max, t_max, beta, (x_scale, t_scale))
        kl += at.p_in_full_range(chunk.kl) + _excess_term(at, shift - chunk.finite_shift)
    return _Chunk(x_max, t_max, x_total, t_total, shift, select(t_total == 0, 0, kl))


@dataclass
class _Slopes(_Distributions):
    shift: Vector
    kl: Vector
    mean: Vector

    def by_x(self, term: Vector) -> Vector:
        """`term * (q - p)`."""

        def plain() -> Vector:
            return self.q_times(term) - self.p_times(term)

        def without_cancelling() -> Vector:
            log_ratio = self.d - self.shift
            return select(
                abs(log_ratio) < 1, self.p_times(term) * (log_ratio + exp_excess(log_ratio)), plain()
            )

        return if_any(self.kl < _CLOSE, without_cancelling, plain)

    def by_t(self, term: Vector) -> Vector:
        """`term * p * (log(p / q) - KL)`."""
        surprise = self.mean - self.finite_d
        return if_any(
            ~(abs(surprise) < _STEEP),
            lambda: self.p_in_full_range(*self.below(self.mean), term),
            lambda: exp_nonpositive(self.log_p) * self.t_scale * surprise * term,
        )


@elementwise("vjp_x")
def _vjp_x(at: _Slopes, g: Vector) -> Vector:
    return at.by_x(g * at.beta)


@elementwise("vjp_t")
def _vjp_t(at: _Slopes, g: Vector) -> Vector:
    return at.by_t(g * at.beta)


@summed("jvp")
def _jvp(at: _Slopes, v_x: Vector | None = None, v_t: Vector | None = None) -> Vector:
    by_x = at.x.like(0) if v_x is None else at.by_x(v_x * at.beta)
    return by_x if v_t is None else by_x + at.by_t(v_t * at.beta)


@summed("v_x_under_q", "v_t_under_p")
def _means_for_x(at: _Distributions, v_x: Vector, v_t: Vector | None = None) -> State:
    return at.q_times(v_x), at.x.like(0) if v_t is None else at.p_times(v_t)


@elementwise("hvp_x")
def _hvp_x(
    at: _Distributions,
    g: Vector,
    v_x_under_q: Vector,
    v_t_under_p: Vector,
    v_x: Vector,
    v_t: Vector | None = None,
) -> Vector:
    factor = g * at.beta * at.beta
    change = at.q_times(factor * (v_x - v_x_under_q))
    return change if v_t is None else change - at.p_times(factor * (v_t - v_t_under_p))


@summed("v_x_mean", "v_t_mean", "slope")
def _means_for_t(at: _Slopes, v_t: Vector, v_x: Vector | None = None) -> State:
    """The tangents under p, and the change that the target's makes."""
    return at.x.like(0) if v_x is None else at.p_times(v_x), at.p_times(v_t), at.by_t(v_t)


@elementwise("hvp_t")
def _hvp_t(
    at: _Slopes,
    g: Vector,
    v_x_mean: Vector,
    v_t_mean: Vector,
    slope: Vector,
    v_t: Vector,
    v_x: Vector | None = None,
) -> Vector:
    factor, centred = g * at.beta * at.beta, v_t - v_t_mean
    moved = centred if v_x is None else centred - (v_x - v_x_mean)
    change = at.by_t(factor * centred) + factor * at.p_times(moved - slope)
    # Where the KL is infinite, so are the terms. A cotangent of 0 cancels them, but not an argument's NaN.
    return select(at.p_dropped, 0, select(g == 0, 0 * (moved + at.x_scale + at.t_scale), change))


KL_DIV_LOGITS = Kernel(
    "kl_div_logits",
    *(_maxima, _sums, _estimate, summed("centred", only_if="unsure")(_excess_term), _settled, _value),
    *(_vjp_x, _vjp_t, _jvp, _means_for_x, _hvp_x, _means_for_t, _hvp_t),
    inputs=("x", "t", "beta"),
    state=("x_max", "t_max", "x_scale", "t_scale", "shift", "kl", "mean"),
    summary=Summary(_Chunk._fields, _chain_rule),
)
