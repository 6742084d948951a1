"""What the three Kalman ops share: their arguments' shapes, `time_varying`, and the messages for faults."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ...._formulas.state_space.gradients import COSTLY
from ...._formulas.state_space.kernels import AXES, Names
from ...._formulas.state_space.model import COVARIANCES, FAULTS, Problem
from ...._ir.matrices import MatrixKernel
from ...examples import Example
from ..op import BatchedOp
from ..point import Fault, Kernels
from ..signature import BATCHES

# The kernels' axes as messages name them. An unbatched array may leave out those that are marked.
_WORDS = {"t": "steps", "u": "steps-1", "d": "states?", "m": "measurements?"}
_MAY_VARY = tuple(name for name, axes in AXES.items() if axes.time)
_VARIANCES = "for one variance use np.eye, and for one in each coordinate np.diag"
_HINTS = dict.fromkeys(COVARIANCES, f"{_VARIANCES}; for one at each step see time_varying") | {
    "initial_cov": _VARIANCES,
    "observation": "a batch of scalar series needs y[..., None]",
    BATCHES: "an array with an axis of time must be named in time_varying",
}

Maker = Callable[[Names], MatrixKernel]  # takes the names that vary with time


def _as_varying(option: str, given: Any) -> Names:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} must be the name of an argument or a tuple of names, not {given!r}")
    for name in names:
        if name not in _MAY_VARY:
            raise ValueError(f"{option} may name {', '.join(_MAY_VARY)}, but not {name!r}")
    return tuple(name for name in _MAY_VARY if name in names)


def _fault(name: str, problem: Problem, varying: Names) -> Fault:
    has_step = name in varying or problem is Problem.SINGULAR
    return Fault(f"{name} {problem.value}{' at step {step}' * has_step}")


class KalmanOp(BatchedOp):
    """`results` is the second half of its signature."""

    def __init__(
        self,
        function: Callable[..., Any],
        results: str,
        examples: Iterable[Example],
        value: Maker,
        vjp: Maker | None = None,
        jvp: Maker | None = None,
    ) -> None:
        @functools.cache
        def cores(varying: Names) -> str:
            each = (
                ",".join(map(_WORDS.__getitem__, axes.of(name in varying))) for name, axes in AXES.items()
            )
            return f"({'),('.join(each)})->{results}"

        @functools.cache
        def kernels(varying: Names) -> Kernels:
            faults = tuple(_fault(name, problem, varying) for name, problem in FAULTS)
            slopes = vjp and vjp(varying), jvp and jvp(varying)
            return Kernels(value(varying), *slopes, faults=faults, optional=COSTLY)

        super().__init__(
            function,
            AXES,
            cores,
            kernels,
            examples,
            options={"time_varying": _as_varying},
            order=1 if vjp else 0,
            is_small=lambda batching: True,  # there is no other way for large calls
            hints=_HINTS,
            judged=COVARIANCES,
        )
