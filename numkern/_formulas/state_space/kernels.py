"""The kernels for one series, for each choice of the arguments that are `varying` with time.

Each takes the arrays of a `Model` first, works in float64, and returns the code of a fault or 0. The axes are
`t` steps, `u` moves between them, `d` states and `m` measurements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from numkern._ir.matrices import MatrixKernel
from numkern._lanes import Vector
from numkern._lanes.values import FLOAT64

from ..matrices import View, matrix_kernel
from .filtering import Filter
from .gradients import find_gradients
from .model import Model, Verdict
from .rows import Space
from .smoothing import smooth, write_state
from .tangents import find_tangents
from .tape import TAPE_CORES, Tape

Names = tuple[str, ...]


class Axes(NamedTuple):
    """An argument's own axes, and its axis of time if it may have one. Each is a letter."""

    own: str
    time: str = ""

    def of(self, varies: bool) -> str:
        return self.time * varies + self.own


AXES = {
    "y": Axes("tm"),
    "transition": Axes("dd", "u"),
    "transition_cov": Axes("dd", "u"),
    "observation": Axes("md", "t"),
    "observation_cov": Axes("mm", "t"),
    "initial_mean": Axes("d"),
    "initial_cov": Axes("dd"),
    "transition_offset": Axes("d", "u"),
    "observation_offset": Axes("m", "t"),
}
_FILTER_SPACE = {"d": 6, "d,d": 5, "m": 6, "m,d": 2, "m,m": 2}  # how many of each shape a `Filter` takes


def _cores(varying: Names) -> str:
    return ",".join(f"({','.join(axes.of(name in varying))})" for name, axes in AXES.items())


def _kernel(
    varying: Names, results: str, *, inputs: str = "", tape: str = "", more: dict[str, int] | None = None
) -> Callable[[Callable[..., Verdict]], MatrixKernel]:
    """For a formula of a `Model`, a `Space`, its further `inputs`, `results` and `tape`, and any constants.

    It takes `more` from the space than its filter does.
    """
    counts = {shape: count + (more or {}).get(shape, 0) for shape, count in _FILTER_SPACE.items()}
    stacks = ",".join(f"({count},{shape})" for shape, count in counts.items())
    first_result = len(AXES) + inputs.count("(")
    first_tape = first_result + results.count("(")
    first_stack = first_tape + tape.count("(")

    def make(formula: Callable[..., Verdict]) -> MatrixKernel:
        def run(*given: Any) -> Vector:
            model, rest = Model.of(given[: len(AXES)], varying), given[first_stack:]
            space, constants = Space(counts, rest[: len(counts)]), rest[len(counts) :]
            verdict = formula(model, space, *given[len(AXES) : first_stack], *constants)
            return verdict.deliver(given[first_result:first_tape])

        run.__name__ = formula.__name__
        signature = f"{_cores(varying)},{inputs}->{results},()"
        return matrix_kernel(signature, f"{tape},{stacks}", FLOAT64, large=True, padded=True)(run)

    return make


def log_prob(varying: Names) -> MatrixKernel:
    @_kernel(varying, "(t)")
    def kalman_log_prob(model: Model, space: Space, result: View) -> Verdict:
        kalman = Filter(model, space)
        for t in kalman.steps():
            result[t] = kalman.log_prob(t)
        return kalman.verdict

    return kalman_log_prob


def filtered(varying: Names) -> MatrixKernel:
    @_kernel(varying, "(t,d),(t,d,d)", more={"d,d": 1})
    def kalman_filter(model: Model, space: Space, means: View, covs: View) -> Verdict:
        kalman, spare = Filter(model, space), space.take("d,d")
        for t in kalman.steps():
            for _ in kalman.updates(t):
                pass
            write_state(kalman.mean, kalman.root, spare, means[t], covs[t])
        return kalman.verdict

    return kalman_filter


def smoothed(varying: Names) -> MatrixKernel:
    @_kernel(varying, "(t,d),(t,d,d)", tape=TAPE_CORES, more={"d": 3, "d,d": 8})
    def kalman_smooth(model: Model, space: Space, means: View, covs: View, *tape: View) -> Verdict:
        return smooth(model, space, Tape(*tape), means, covs)

    return kalman_smooth


def vjp(varying: Names) -> MatrixKernel:
    """It takes `g`, and gives a gradient for each argument. Any constants say which are `Wanted`."""
    more = {"d": 7, "d,d": 7, "m": 3, "m,d": 2, "m,m": 3}

    @_kernel(varying, _cores(varying), inputs="(t)", tape=TAPE_CORES, more=more)
    def kalman_vjp(model: Model, space: Space, g: View, *given: Any) -> Verdict:
        by, rest, count = Model.of(given[: len(AXES)], varying), given[len(AXES) :], len(Tape._fields)
        return find_gradients(model, space, Tape(*rest[:count]), g, by, rest[count:])

    return kalman_vjp


def jvp(varying: Names) -> MatrixKernel:
    """It takes a tangent for each argument."""

    @_kernel(varying, "(t)", inputs=_cores(varying), more={"d": 3, "d,d": 6, "m": 2, "m,d": 5, "m,m": 2})
    def kalman_jvp(model: Model, space: Space, *views: View) -> Verdict:
        return find_tangents(model, space, Model.of(views[:-1], varying), views[-1])

    return kalman_jvp
