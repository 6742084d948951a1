"""kl_div and its derivatives, entry by entry: for a `target` of probabilities, and of their logarithms.

A kernel's terms are summed wherever its result is asked for per slice. `share` is 1 over a mean's count.
"""

from __future__ import annotations

from math import inf

from numkern._lanes import Vector, any_lane, exp_nonpositive, exp_scaled, full_like, log, select

from ..engine.tiles import Kernel, entrywise, slicewise
from ..runtime.compiler import inline

_ORDINARY = 87.0  # the exp of anything smaller is a normal number, even in float32


@entrywise("out")
def _term(input: Vector, target: Vector, share: Vector) -> Vector:
    return select(target == 0, 0, target * (log(target) - input) * share)


@entrywise("out")
def _vjp_input(target: Vector, g: Vector, share: Vector) -> Vector:
    return select(target == 0, 0, -target * (g * share))


@entrywise("out")
def _vjp_target(input: Vector, target: Vector, g: Vector, share: Vector) -> Vector:
    return select(target == 0, 0, (log(target) - input + 1) * (g * share))


@entrywise("out")
def _jvp(
    input: Vector,
    target: Vector,
    share: Vector,
    v_input: Vector | None = None,
    v_target: Vector | None = None,
) -> Vector:
    change = full_like(target, 0)
    if v_input is not None:
        change -= target * v_input
    if v_target is not None:
        change += (log(target) - input + 1) * v_target
    return select(target == 0, 0, change * share)


@entrywise("out")
def _hvp_input(target: Vector, g: Vector, share: Vector, v_target: Vector | None = None) -> Vector:
    if v_target is None:
        return full_like(target, 0)
    return select(target == 0, 0, -v_target * (g * share))


@entrywise("out")
def _hvp_target(
    target: Vector, g: Vector, share: Vector, v_target: Vector, v_input: Vector | None = None
) -> Vector:
    change = v_target / target if v_input is None else v_target / target - v_input
    return select(target == 0, 0, change * (g * share))


@inline
def _times_p(factor: Vector, log_p: Vector) -> Vector:
    """`factor * exp(log_p)`, right also where the exp alone would underflow."""
    if any_lane(~(abs(log_p) < _ORDINARY)):
        return select(log_p == -inf, 0, exp_scaled(log_p, factor, 0))
    return exp_nonpositive(log_p) * factor


@entrywise("out")
def _log_term(input: Vector, target: Vector, share: Vector) -> Vector:
    return _times_p((target - input) * share, target)


@entrywise("out")
def _log_vjp_input(target: Vector, g: Vector, share: Vector) -> Vector:
    return _times_p(-g * share, target)


@entrywise("out")
def _log_vjp_target(input: Vector, target: Vector, g: Vector, share: Vector) -> Vector:
    return _times_p((target - input + 1) * (g * share), target)


@entrywise("out")
def _log_jvp(
    input: Vector,
    target: Vector,
    share: Vector,
    v_input: Vector | None = None,
    v_target: Vector | None = None,
) -> Vector:
    change = full_like(target, 0)
    if v_input is not None:
        change -= v_input
    if v_target is not None:
        change += (target - input + 1) * v_target
    return _times_p(change * share, target)


@entrywise("out")
def _log_hvp_input(target: Vector, g: Vector, share: Vector, v_target: Vector | None = None) -> Vector:
    if v_target is None:
        return full_like(target, 0)
    return _times_p(-v_target * (g * share), target)


@entrywise("out")
def _log_hvp_target(
    input: Vector, target: Vector, g: Vector, share: Vector, v_target: Vector, v_input: Vector | None = None
) -> Vector:
    change = (target - input + 2) * v_target
    return _times_p((change if v_input is None else change - v_input) * (g * share), target)


@slicewise("out")
def _without_terms(mean_of_nothing: Vector) -> Vector:
    return mean_of_nothing


value, log_value = Kernel(_term, _without_terms), Kernel(_log_term, _without_terms)
vjp_input, log_vjp_input = Kernel(_vjp_input), Kernel(_log_vjp_input)
vjp_target, log_vjp_target = Kernel(_vjp_target), Kernel(_log_vjp_target)
jvp, log_jvp = Kernel(_jvp), Kernel(_log_jvp)
hvp_input, log_hvp_input = Kernel(_hvp_input), Kernel(_log_hvp_input)
hvp_target, log_hvp_target = Kernel(_hvp_target), Kernel(_log_hvp_target)
