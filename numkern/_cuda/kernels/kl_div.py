"""kl_div and its derivatives, entry by entry: for a `target` of probabilities, and of their logarithms.

A kernel's terms are summed wherever its result is asked for per slice. `share` is 1 over a mean's count.
"""

from __future__ import annotations

import math

from ..engine.kernel import Kernel, entrywise, slicewise
from ..engine.scalars import INF, ONE, ZERO, exp_scaled
from ..runtime.toolkit import device


@device
def _unless_dropped(term: float, p: float) -> float:
    return ZERO if p == ZERO else term


@entrywise("out")
def _term(input: float, target: float, share: float) -> float:
    return _unless_dropped(target * (math.log(target) - input) * share, target)


@entrywise("out")
def _vjp_input(target: float, g: float, share: float) -> float:
    return _unless_dropped(-target * (g * share), target)


@entrywise("out")
def _vjp_target(input: float, target: float, g: float, share: float) -> float:
    return _unless_dropped((math.log(target) - input + ONE) * (g * share), target)


@entrywise("out")
def _jvp(
    input: float,
    target: float,
    share: float,
    v_input: float | None = None,
    v_target: float | None = None,
) -> float:
    change = ZERO
    if v_input is not None:
        change -= target * v_input
    if v_target is not None:
        change += (math.log(target) - input + ONE) * v_target
    return _unless_dropped(change * share, target)


@entrywise("out")
def _hvp_input(target: float, g: float, share: float, v_target: float | None = None) -> float:
    if v_target is None:
        return ZERO
    return _unless_dropped(-v_target * (g * share), target)


@entrywise("out")
def _hvp_target(
    target: float, g: float, share: float, v_target: float, v_input: float | None = None
) -> float:
    change = v_target / target if v_input is None else v_target / target - v_input
    return _unless_dropped(change * (g * share), target)


@device
def _times_p(factor: float, log_p: float) -> float:
    """`factor * exp(log_p)`, right also where the exp alone would underflow."""
    return ZERO if log_p == -INF else exp_scaled(log_p, factor, ZERO)


@entrywise("out")
def _log_term(input: float, target: float, share: float) -> float:
    return _times_p((target - input) * share, target)


@entrywise("out")
def _log_vjp_input(target: float, g: float, share: float) -> float:
    return _times_p(-g * share, target)


@entrywise("out")
def _log_vjp_target(input: float, target: float, g: float, share: float) -> float:
    return _times_p((target - input + ONE) * (g * share), target)


@entrywise("out")
def _log_jvp(
    input: float,
    target: float,
    share: float,
    v_input: float | None = None,
    v_target: float | None = None,
) -> float:
    change = ZERO
    if v_input is not None:
        change -= v_input
    if v_target is not None:
        change += (target - input + ONE) * v_target
    return _times_p(change * share, target)


@entrywise("out")
def _log_hvp_input(target: float, g: float, share: float, v_target: float | None = None) -> float:
    if v_target is None:
        return ZERO
    return _times_p(-v_target * (g * share), target)


@entrywise("out")
def _log_hvp_target(
    input: float, target: float, g: float, share: float, v_target: float, v_input: float | None = None
) -> float:
    change = (target - input + (ONE + ONE)) * v_target
    return _times_p((change if v_input is None else change - v_input) * (g * share), target)


@slicewise("out")
def _without_terms(mean_of_nothing: float) -> float:
    return mean_of_nothing


value, log_value = Kernel(_term, _without_terms), Kernel(_log_term, _without_terms)
vjp_input, log_vjp_input = Kernel(_vjp_input), Kernel(_log_vjp_input)
vjp_target, log_vjp_target = Kernel(_vjp_target), Kernel(_log_vjp_target)
jvp, log_jvp = Kernel(_jvp), Kernel(_log_jvp)
hvp_input, log_hvp_input = Kernel(_hvp_input), Kernel(_log_hvp_input)
hvp_target, log_hvp_target = Kernel(_hvp_target), Kernel(_log_hvp_target)
