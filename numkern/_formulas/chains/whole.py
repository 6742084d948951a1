"""The kernels that do all of a call for one sequence, from the op's own arrays.

A `length` of `inf` stands for all the steps. Each kernel's last result is 0 or, if the length does not fit, 1
more than the number of steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from numkern._lanes import Mask, Vector, any_lane, maximum, minimum, select
from numkern._lanes.statements import rolled, steps

from ..matrices import Variable, View, when
from ..slices.sums import CompensatedSum, empty_sum
from . import few, paths, sums, tangents
from .chain import (
    ByTimeVarying,
    Chain,
    Length,
    assign,
    band_of,
    for_both_kinds_of_moves,
)
from .scaled import ROWS, Exps

_SCORES = "(t,s),(u,s,s),(s),(s)"
_SWEEPING = f"(u,s,s),(u,2),{sums.WORK}"
_DIFFERENTIATING = f"{_SWEEPING},{sums.COUNTING}"
_SWEPT = "(t,s),(u,s,s),(t,s)"


def _whole(signature: str, scratch: str, final: bool = True) -> Callable[[Callable[..., Any]], ByTimeVarying]:
    """For a formula that takes a `Chain`, and then what `signature` lists. An op may lack a `final`."""

    def declare(formula: Callable[..., Any]) -> ByTimeVarying:
        @functools.wraps(formula)
        def on_arrays(emission: View, transition: View, initial: View, *rest: Any) -> tuple[Vector, ...]:
            ending, (given, *others) = (rest[0], rest[1:]) if final else (None, rest)
            most, arriving = given.like(emission.length), transition.mT
            chain = Chain(
                emission,
                arriving,
                initial,
                ending,
                Length.of(minimum(maximum(given, 0), most)),
                band_of(arriving),
            )
            numbers = formula(chain, *others)
            fault = select((given < 0) | (given > most) & (given < inf), 1 + most, 0)
            return *(() if numbers is None else numbers if isinstance(numbers, tuple) else (numbers,)), fault

        arrays = _SCORES if final else "(t,s),(u,s,s),(s)"
        return for_both_kinds_of_moves(on_arrays, f"{arrays},(),{signature},()", scratch)

    return declare


def _take_ends(chain: Chain, by_step: View, first: View, last: View) -> None:
    """The gradients for `initial` and `final`, from that for the emission."""
    first.fill(0)
    last.fill(0)
    with when(chain.steps > 0):
        assign(first, by_step[0])
    for t in steps(select(chain.length.shortest > 0, chain.length.shortest - 1, 0), chain.length.longest):
        for j in rolled(last.length):
            last[j] = select(chain.ends_at(t), by_step[t, j], last[j])


def _add_products(total: CompensatedSum, gradient: View, tangent: View) -> None:
    for k in rolled(gradient.length):
        if len(gradient.shape) > 1:
            _add_products(total, gradient[k], tangent[k])
        else:
            total.add(select(gradient[k] == 0, 0, gradient[k] * tangent[k]))


def _value(chain: Chain, swept: few.Swept, bounds: View, work: View) -> tuple[Vector, Mask]:
    """With whether the sweep for few states served."""
    quick, served = few.forward(chain, swept)
    total = Variable(quick)
    with when(~served):
        found = sums.evidence(chain, Exps.of(chain.arriving, swept.entering, bounds), work[ROWS], work)[0]
        total.value = paths.without_overflow(chain, found, work)
    return total.value, served


def _gradients(
    chain: Chain,
    g: Vector,
    gradients: Sequence[View],
    scratch: Sequence[View],
    kept: tuple[few.Swept, Mask] | None = None,
) -> None:
    """For the four arrays of scores."""
    (posterior, counts, first, last), (entering, bounds, work, joints, *counting) = gradients, scratch
    own = few.Swept(joints, entering, posterior)
    with when(~few.backward(chain, *(kept or (own, few.forward(chain, own)[1])), g, posterior, counts.mT)):
        exps = Exps.of(chain.arriving, entering, bounds)
        sums.posteriors(chain, exps, None, g, posterior, counts.mT, work, joints, *counting)
    _take_ends(chain, posterior, first, last)


@_whole("->()", f"{_SWEPT},(u,2),{sums.WORK}")
def value(
    chain: Chain, likelihoods: View, entering: View, filtered: View, bounds: View, work: View
) -> Vector:
    return _value(chain, few.Swept(likelihoods, entering, filtered), bounds, work)[0]


@_whole(f"()->{_SCORES}", _DIFFERENTIATING)
def vjp(chain: Chain, g: Vector, *arrays: View) -> None:
    _gradients(chain, g, arrays[:4], arrays[4:])


@_whole(f"->(),{_SWEPT},()", f"(u,2),{sums.WORK}")
def value_for_vjp(chain: Chain, *arrays: View) -> tuple[Vector, Vector]:
    """For one item. The results between the value and the fault are for `vjp_after_value`."""
    total, served = _value(chain, few.Swept(*arrays[:3]), *arrays[3:])
    return total, select(served, total.like(1), 0)


@_whole(f"(),{_SWEPT},()->{_SCORES}", _DIFFERENTIATING)
def vjp_after_value(
    chain: Chain, g: Vector, likelihoods: View, entering: View, filtered: View, served: Vector, *arrays: View
) -> None:
    kept = few.Swept(likelihoods, entering, filtered), any_lane(served > 0)
    _gradients(chain, g, arrays[:4], arrays[4:], kept)


@_whole(f"{_SCORES}->()", f"{_SCORES},{_DIFFERENTIATING}")
def jvp(chain: Chain, *arrays: View) -> Vector:
    v, gradients, total = arrays[:4], arrays[4:8], empty_sum(chain.emission.zero)
    _gradients(chain, chain.emission.zero.like(1), gradients, arrays[8:])
    for gradient, tangent in zip(gradients, v, strict=True):
        _add_products(total, gradient, tangent)
    return total.rounded()


@_whole(f"(),{_SCORES}->{_SCORES}", f"(s),{tangents.CURVING}")
def hvp(chain: Chain, g: Vector, *arrays: View) -> None:
    (v_emission, v_transition, v_initial, v_final), (v_posterior, v_counts, first, last) = (
        arrays[:4],
        arrays[4:8],
    )
    v = Chain(v_emission, v_transition.mT, v_initial, v_final, chain.length, chain.band)
    tangents.curvature(chain, v, None, None, g, v_posterior, v_counts.mT, *arrays[8:])
    _take_ends(chain, v_posterior, first, last)


@_whole("->(t),()", "(t,s),(2,s)")
def viterbi(chain: Chain, path: View, kept: View, work: View) -> Vector:
    return paths.best_path(chain, path, kept, work)


@_whole("(t)->(t)", f"(t,s),{_SWEEPING}")
def sample(
    chain: Chain, uniform: View, path: View, kept: View, entering: View, bounds: View, work: View
) -> None:
    sums.scores(chain, Exps.of(chain.arriving, entering, bounds), kept, work)
    paths.draw_path(chain, kept, uniform, path, work)


@_whole("->(t,s)", _SWEEPING, final=False)
def filtered(chain: Chain, result: View, entering: View, bounds: View, work: View) -> None:
    sums.scores(chain, Exps.of(chain.arriving, entering, bounds), result, work)
    for t in rolled(chain.steps):
        sums.normalise(result[t], result[t], work[0])
