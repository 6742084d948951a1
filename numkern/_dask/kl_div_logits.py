"""kl_div_logits as a tree reduction, by the chain rule.

If a slice is cut into parts that hold the shares `P` of p and `Q` of q, and `u = log(Q / P)`,

    KL = sum(P * KL of the part) + sum(P * (exp(u) - 1 - u)).

No term is negative. When p and q nearly agree `u` is tiny, and two rounded logsumexps would lose it. So it is
put together from an exact difference of peaks and each part's `shift`, which keeps its relative accuracy.
"""

from __future__ import annotations

from functools import partial
from math import factorial, inf, nan
from typing import Any, NamedTuple

import numpy as np

import numkern as nk

from .._dispatch.axes import AxisLike
from .arguments import refuse_out
from .graphs import Axes
from .slices import Slices, gap, itself, lowered, peak_of, widened

_EXCESS_SERIES = [1 / factorial(k) for k in range(19, 1, -1)]


def kl_div_logits(
    input: Any,
    target: Any,
    axis: AxisLike = -1,
    *,
    temperature: float = 1.0,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """`numkern.kl_div_logits` as a lazy Dask array."""
    refuse_out(out)
    slices = Slices({"input": input, "target": target}, axis, keepdims, real=True)
    # Checks the temperature, and computes nothing.
    nk.linearize(nk.kl_div_logits, **slices.stand_ins, axis=axis, temperature=temperature)
    options: dict[str, Any] = {"temperature": float(temperature)}
    if not slices.cross_chunks:
        return slices.per_slice(itself, slices.parts(partial(nk.kl_div_logits, **options, keepdims=True)))
    return slices.per_slice(_kl, slices.states(partial(_part, **options), partial(_merge_parts, **options)))


class _Part(NamedTuple):
    """`x` is the input and `t` the target. A total is of `exp((logit - peak) / temperature)`."""

    x_peak: Any
    t_peak: Any
    x_log_total: Any
    t_log_total: Any
    shift: Any  # x_log_total - t_log_total, without their rounding
    kl: Any


def _exact_difference(x: Any, t: Any) -> tuple[Any, Any]:
    """`x - t`, and what rounding took from it."""
    head = x - t
    moved = head - x
    return head, (x - (head - moved)) - (t + moved)


def _difference_of_gaps(x: Any, t: Any, x_peak: Any, t_peak: Any) -> Any:
    """Without rounding `x - t`, which may be large where the result is tiny."""
    (head, tail), (peak_head, peak_tail) = _exact_difference(x, t), _exact_difference(x_peak, t_peak)
    exact = (head - peak_head) + (tail - peak_tail)
    infinite = np.isnan(exact)
    return np.where(infinite, gap(x, x_peak) - gap(t, t_peak), exact) if infinite.any() else exact


def _part(input: np.ndarray, target: np.ndarray, axis: Axes, temperature: float) -> _Part:
    x, t = np.broadcast_arrays(input, target)
    x_peak, t_peak = peak_of(x, axis), peak_of(t, axis)
    kl = nk.kl_div_logits(x, t, axis, temperature=temperature, keepdims=True)
    x_log_total = nk.logsumexp(gap(x, x_peak) / temperature, axis, keepdims=True)
    t_log_total = nk.linearize(nk.logsumexp, gap(t, t_peak) / temperature, axis, keepdims=True)
    mean_difference = t_log_total.jvp(_difference_of_gaps(x, t, x_peak, t_peak)) / temperature  # under p
    shift = kl + mean_difference
    shift = np.where((kl < 1) & np.isfinite(shift), shift, x_log_total - t_log_total.value)
    return _Part(*map(widened, (x_peak, t_peak, x_log_total, t_log_total.value, shift, kl)))


def _excess(u: Any) -> Any:
    """`exp(u) - 1 - u`, for `|u| < 1`."""
    return np.polyval(_EXCESS_SERIES, u) * u * u


def _share(log: Any, log_total: Any) -> Any:
    return np.exp(lowered(-log_total, log))


def _merge_parts(parts: _Part, temperature: float) -> _Part:
    x_peak, t_peak = parts.x_peak.max(0), parts.t_peak.max(0)
    x_fall, t_fall = gap(parts.x_peak, x_peak), gap(parts.t_peak, t_peak)
    x_logs = lowered(parts.x_log_total, x_fall / temperature)
    t_logs = lowered(parts.t_log_total, t_fall / temperature)
    x_log_total, t_log_total = nk.logsumexp(x_logs, 0), nk.logsumexp(t_logs, 0)
    q, p = _share(x_logs, x_log_total), _share(t_logs, t_log_total)

    d = _difference_of_gaps(parts.x_peak, parts.t_peak, x_peak, t_peak) / temperature + parts.shift
    growth = np.where(abs(d) < 1, p * np.expm1(d), _share(x_logs, t_log_total) - p).sum(0)
    shift = np.where(abs(growth) < 0.5, np.log1p(growth), x_log_total - t_log_total)

    u = d - shift
    terms = np.where(p == 0, q, p * parts.kl + np.where(abs(u) < 1, p * _excess(u), (q - p) - p * u))
    # A share that only underflows still makes the KL infinite where q has nothing.
    terms = np.where((t_fall > -inf) & ((x_fall == -inf) | (parts.kl == inf)), inf, terms)
    kl = np.where(t_peak == -inf, 0, np.where(np.isnan(x_peak) | np.isnan(t_peak), nan, terms.sum(0)))
    return _Part(x_peak, t_peak, x_log_total, t_log_total, shift, kl)


def _kl(state: _Part) -> Any:
    return state.kl
