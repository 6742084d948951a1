"""The kernels that a large call is put together from, each for one sequence or one piece of a long one.

They take a `Chain`'s arrays first, and its band as constants. `following` is the next piece's first
posterior. The counts come out transposed, like `arriving`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import inf
from typing import Any

from numkern._lanes import Vector, any_lane, select
from numkern._lanes.statements import rolled

from ..matrices import View, matrix_kernel, when
from ..matrices.band import Band, largest_index
from ..matrices.wide import along
from . import paths, sums, tangents
from .chain import ByTimeVarying, Chain, Counts, Length, backwards, for_both_kinds_of_moves, reach
from .logs import total_of
from .scaled import ROWS, Exps, Scaled, is_moderate

_EXPS = "(u,s,s),(u,2)"


def _sweep(signature: str, scratch: str) -> Callable[[Callable[..., Any]], ByTimeVarying]:
    """For a formula that takes a `Chain`, and then what `signature` lists."""

    def declare(formula: Callable[..., Any]) -> ByTimeVarying:
        @functools.wraps(formula)
        def on_arrays(
            emission: View, arriving: View, initial: View, final: View, length: Vector, *rest: Any
        ) -> Any:
            band = Band(largest_index(rest[-2]), largest_index(rest[-1]), initial.length)
            return formula(Chain(emission, arriving, initial, final, Length.of(length), band), *rest[:-2])

        return for_both_kinds_of_moves(on_arrays, f"(t,s),(u,s,s),(s),(s),(),{signature}", scratch)

    return declare


@matrix_kernel("(s),()->(),()")
def row_reach(row: View, state: Vector) -> tuple[Vector, Vector]:
    return reach(row, state)


@matrix_kernel("(s,s)->(s,s),(2)")
def exps(scores: View, entering: View, bounds: View) -> None:
    """Of a matrix of moves, or of its transpose."""
    Exps.of(scores, entering, bounds)


@_sweep(f"{_EXPS}->(s),(),()", sums.WORK)
def forward(chain: Chain, entering: View, bounds: View, onward: View, work: View) -> tuple[Vector, Vector]:
    """The next piece's prior, and the evidence in two parts. A sequence that has ended rests in state 0."""
    parts = sums.evidence(chain, Exps(entering, bounds), onward, work)
    for j in rolled(onward.length):
        onward[j] = select(chain.has(chain.steps), onward[j], select(j.equals(0), onward.zero, -inf))
    return parts


@_sweep(f"{_EXPS},(s),()->(t,s),(u,s,s)", f"{sums.WORK},{sums.COUNTING}")
def forward_backward(
    chain: Chain, entering: View, bounds: View, following: View, g: Vector, *rest: View
) -> None:
    """`g` times the posteriors and the expected counts. Many states take the next two kernels instead."""
    sums.posteriors(chain, Exps(entering, bounds), following, g, *rest)


@_sweep(f"{_EXPS},(u,s,s),(s),()->(t,s),(t,s),(t,s),()", sums.WORK)
def scaled_sweeps(
    chain: Chain,
    entering: View,
    bounds: View,
    leaving: View,
    following: View,
    g: Vector,
    posterior: View,
    ratios: View,
    filtered: View,
    work: View,
) -> Vector:
    """The counts are `entering * (ratios.T @ filtered)`. Gives 1, and counts of 0, where logs are needed."""
    scaled, later = Scaled(chain, Exps(entering, bounds), work), sums.start_back(chain, following, work[ROWS])
    doubtful = scaled.forward(posterior, filtered)[1] | ~(total_of(later) < inf) | ~is_moderate(g)
    is_wanted = any_lane(~doubtful)
    for t in backwards(chain.steps):
        with when(is_wanted):
            scaled.retreat(t, leaving, g, later, posterior, filtered[t], ratios[t], filtered[t])
        for j in along(later):
            ratios[t, j], filtered[t, j] = (
                select(doubtful, 0, x) for x in (ratios[t, j], g * filtered[t, j])
            )
    return select(doubtful, 1, work.zero)


@_sweep("(s),()->(t,s),(u,s,s)", f"{sums.WORK},(s,s)")
def sweeps_in_logs(
    chain: Chain, following: View, g: Vector, posterior: View, totals: View, work: View, compensations: View
) -> None:
    counts = Counts(totals, compensations, chain.band)
    sums.posteriors_in_logs(chain, g, sums.start_back(chain, following, work[ROWS]), posterior, counts, work)
    counts.finish(g)


@_sweep("(s),(),(t,s),(u,s,s),(s),(s),(s)->(t,s),(u,s,s),(s)", tangents.CURVING)
def curvature(
    chain: Chain,
    following: View,
    g: Vector,
    v_emission: View,
    v_arriving: View,
    v_initial: View,
    v_final: View,
    v_following: View,
    *rest: View,
) -> None:
    v = Chain(v_emission, v_arriving, v_initial, v_final, chain.length, chain.band)
    tangents.curvature(chain, v, following, v_following, g, *rest)


@_sweep(f"{_EXPS}->(t,s)", sums.WORK)
def scores(chain: Chain, entering: View, bounds: View, kept: View, work: View) -> None:
    sums.scores(chain, Exps(entering, bounds), kept, work)


@matrix_kernel("(s)->(s)", scratch="(s)")
def normalised(scores: View, result: View, weights: View) -> None:
    sums.normalise(scores, result, weights)


@_sweep("->(t),()", "(t,s),(2,s)")
def best_path(chain: Chain, path: View, kept: View, work: View) -> Vector:
    return paths.best_path(chain, path, kept, work)


@_sweep("(t)->(t)", "(2,s)")
def draw_path(chain: Chain, uniform: View, path: View, work: View) -> None:
    """The chain has what `scores` gave in place of its emission."""
    paths.draw_path(chain, chain.emission, uniform, path, work)
