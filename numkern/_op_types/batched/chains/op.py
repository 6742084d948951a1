"""What the declarations of the ops on chains have in common."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numkern._dispatch.devices import CPU
from numkern._dispatch.plans.shortcuts import Values
from numkern._dispatch.plans.task import Shape
from numkern._formulas.chains.chain import ByTimeVarying

from ...examples import Build, Example, log_probabilities, logits
from ...op import Call
from ...options import as_flag
from ..op import BatchedOp
from ..point import Fault, Kernels, Point, Site
from ..signature import BATCHES, Batching
from .points import SummedAlone
from .sweeps import FEW_STATES

_CORES = {
    "emission": "(steps,states)",
    "transition": "(states,states)",
    "initial": "(states)",
    "final": "(states)",
    "lengths": "()int",
    "uniform": "(steps)",
}
_BAD_LENGTH = Fault("lengths must be from 0 to the number of steps, {step}", is_numerical=False)
# Multiply-adds that one lane does in about the time that a large call takes to set up. An exp counts as 20.
_SMALL_WORK, _EXP = 250_000, 20
_SHARED_STEPS = 512  # of one sequence, whose forward sweep then costs more than keeping it does


def _is_empty(batching: Batching) -> bool:
    """Such a call is left to the complete kernels."""
    return not batching.items * batching.sizes["steps"] * batching.sizes["states"]


def _is_small(batching: Batching) -> bool:
    steps, states = batching.sizes["steps"], batching.sizes["states"]
    moves = batching.signature.inputs["transition"].shape(batching.sizes)
    work = steps * (states + _EXP) * (states + 1) + _EXP * math.prod(moves)
    return batching.items * work <= _SMALL_WORK or _is_empty(batching)


class ChainOp(BatchedOp):
    """`kernels` are those of `Kernels`, in order, and `results` is the end of the signature."""

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: tuple[str, ...],
        results: str,
        kernels: tuple[ByTimeVarying, ...],
        point: Callable[[Site], Point],
        examples: Iterable[Example],
    ) -> None:
        def cores(time_varying: bool) -> str:
            known = _CORES | {"transition": "(steps-1,states,states)"} if time_varying else _CORES
            return f"{','.join(known[name] for name in arrays)}->{results}"

        def complete(time_varying: bool) -> Kernels:
            value, *derivatives = (each[time_varying] for each in kernels)
            return Kernels(value, *derivatives, faults=(_BAD_LENGTH,))  # type: ignore[misc, arg-type]

        super().__init__(
            function,
            arrays,
            cores,
            complete,
            examples,
            options={"time_varying": as_flag},
            fills={"initial": 0, "final": 0, "lengths": np.inf},
            order=2 if len(kernels) > 1 else 0,
            point=point,
            is_small=_is_small,
            runs="steps",
            hints={BATCHES: "a transition with an axis of time needs time_varying=True"},
        )

    def point_at(self, site: Site) -> Point:
        if "lengths" not in site.batching.kept:  # then there is no fault to look for
            site = site._replace(kernels=site.kernels._replace(faults=()))
        # One thread of a GPU is far too slow for what the CPU finds small.
        if site.device is not CPU and not _is_empty(site.batching):
            return self.point(site)
        if self.order and site.groups is None and site.batching.items == 1 and _is_small(site.batching):
            return SummedAlone(site)
        return super().point_at(site)

    def shares_work(self, call: Call) -> bool:
        batching = self.rule(call).batching
        return super().shares_work(call) or (batching.items == 1 and batching.sizes["steps"] >= _SHARED_STEPS)

    def sort(self, values: Values) -> Call:
        call = super().sort(values)
        if call.groups is not None and call.arrays["lengths"] is not None:
            raise ValueError("lengths cannot be used with groups, whose runs have lengths of their own")
        return call


def _transition(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return log_probabilities(rng, (shape[-1], shape[-1]))


def _transition_to_a_faint_state(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Only the sweeps in logs can tell how improbable that state is."""
    transition = _transition(rng, shape)
    transition[:, 0] -= 300
    return transition


def _transition_by_step(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Many states have a kernel of their own for the sweeps in logs, which a faint state reaches."""
    transition = log_probabilities(rng, (shape[-2] - 1, shape[-1], shape[-1]))
    transition[..., 0] -= 300 * (shape[-1] > FEW_STATES)
    return transition


def _initial(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return logits(rng, shape[-1:])


def examples(**options: Any) -> list[Example]:
    """They reach the kernels for a batch, a small call, pieces, many states and moves that vary."""
    usual: dict[str, Build] = {"emission": logits, "transition": _transition, "initial": _initial}
    faint: dict[str, Build] = {"emission": logits, "transition": _transition_to_a_faint_state}
    varying: dict[str, Build] = {"emission": logits, "transition": _transition_by_step}
    return [
        Example(usual, options, shapes=((20, 9, 5), (9, 3), (2800, 3)), timed_core=(64, 8)),
        Example(faint, options, "large", shapes=((40, 60),), timed_core=(16, 64)),
        Example(
            varying,
            options | {"time_varying": True},
            "time_varying",
            shapes=((20, 9, 5), (9, 3), (12, 36)),
            timed_core=(64, 8),
        ),
    ]
