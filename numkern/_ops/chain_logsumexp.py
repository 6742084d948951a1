"""chain_logsumexp."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._dispatch import Arguments, Layouts
from .._dispatch.arrays.dtypes import FLOAT64
from .._dispatch.plans.task import Shape
from .._op_types.batched.chains.chain import Runs, Stepless, Whole
from .._op_types.batched.rule import Point, ProductRule, real_dtype
from .._op_types.groups import as_groups, run_starts
from .._op_types.linearize import rule_of
from .._op_types.registry import Example, declare, log_probabilities, logits

CORE_AXES = {"emission": 2, "transition": 2, "initial": 1}


def chain_logsumexp(
    emission: Any, transition: Any, initial: Any = None, *, groups: Any = None, out: Any = None
) -> Any:
    """The logsumexp over all paths through a chain of states.

    That is a hidden Markov model's log-likelihood, or a linear CRF's log-partition function. A path scores
    ``initial[s[0]] + sum(emission[t, s[t]]) + sum(transition[s[t], s[t + 1]])``. The gradients are the
    forward-backward algorithm: each step's posterior, and the expected count of each transition.

    Parameters
    ----------
    emission
        Of shape ``(..., T, K)``: the score of each of `K` states at each of `T` steps.
    transition
        Of shape ``(..., K, K)``: the score of a move from the row's state to the column's. The leading axes
        of all three arrays are a batch and broadcast together, so a leading axis here is never time.
    initial
        Of shape ``(..., K)``: the score of starting in each state. The default is zeros.
    groups
        A `Groups` of consecutive runs along `T`, or their labels. Each run is a sequence of its own, and the
        result gains a last axis with an entry for each.
    out
        An array of the result's shape and dtype to store it in.

    Returns
    -------
    An array of the batch's shape. An empty sequence gives 0, and one with no possible path ``-inf``.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> emission, transition = np.log([[0.9, 0.1], [0.5, 0.5]]), np.log([[0.8, 0.2], [0.2, 0.8]])
    >>> nk.linearize(nk.chain_logsumexp, emission, transition).vjp()
    array([[0.9 , 0.1 ],
           [0.74, 0.26]])
    """
    return ChainRule(emission, transition, initial, groups=groups).evaluate(out)


def _examine(layouts: Layouts) -> tuple[np.dtype, Shape]:
    dtype, shapes = real_dtype(layouts), {name: layout.shape for name, layout in layouts.items()}
    if len(shapes["emission"]) < 2:
        raise ValueError(f"emission must have shape (..., steps, states), not {shapes['emission']}")
    states = shapes["emission"][-1]
    for name, core in {"transition": (states, states), "initial": (states,)}.items():
        if name in shapes and shapes[name][-len(core) :] != core:
            raise ValueError(
                f"emission has {states} states, so {name} must end in {core}, but has shape {shapes[name]}"
            )
    try:
        return dtype, np.broadcast_shapes(*(shape[: -CORE_AXES[name]] for name, shape in shapes.items()))
    except ValueError:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"the batches do not broadcast: {found}") from None


@rule_of(chain_logsumexp)
class ChainRule(ProductRule):
    differentiable = tuple(CORE_AXES)

    def __init__(self, emission: Any, transition: Any, initial: Any = None, *, groups: Any = None) -> None:
        given = {"emission": emission, "transition": transition, "initial": initial}
        super().__init__(Arguments(given, ("emission", "transition")))
        self.dtype, self.value_shape = self.arguments.examine(_examine)
        self.groups = None if groups is None else as_groups(groups)
        steps = self.arguments.arrays["emission"].shape[-2]
        if self.groups is not None:
            run_starts("groups", self.groups, steps)
            self.value_shape = (*self.value_shape, self.groups.count)
        if steps >= 2**24:  # the kernels count steps in their own precision
            self.least_precision = FLOAT64

    def point(self, **arrays: Any) -> Point:
        (steps, states), common = arrays["emission"].shape[-2:], (self.device, arrays, self.value_shape)
        if 0 in (steps, states, *self.value_shape):
            return Stepless(*common, steps if self.groups is None else self.groups.lengths)
        return Whole(*common) if self.groups is None else Runs(*common, self.groups)

    def value_at(self, point: Any) -> Any:
        """Huge scores may overflow on the way to a finite total, so it is found again from smaller ones.

        Beside such scores only the best path counts, and its score scales exactly.
        """
        value, arrays = point.value(), point.arrays
        if self.device.download(np.isfinite(value).all()):
            return value
        scale = 2.0 ** (2 * arrays["emission"].shape[-2]).bit_length()  # more than the terms of a path
        sizes, safe = map(abs, arrays.values()), np.finfo(value.dtype).max / scale
        if not any(self.device.download(((size > safe) & (size < np.inf)).any()) for size in sizes):
            return value
        smaller = self.point(**{name: x / scale for name, x in arrays.items()}).value()
        return np.where(np.isfinite(value), value, smaller * scale)


def _transition(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return log_probabilities(rng, (shape[-1], shape[-1]))


def _transition_to_a_faint_state(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Only the sweeps in logs can tell how improbable that state is."""
    transition = _transition(rng, shape)
    transition[:, 0] -= 300
    return transition


def _initial(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return logits(rng, shape[-1:])


declare(
    chain_logsumexp,
    # A batch of short sequences, and one that is cut into pieces.
    Example(
        {"emission": logits, "transition": _transition, "initial": _initial},
        shapes=((20, 9, 5), (600, 3)),
        timed_core=(64, 8),
    ),
    Example(
        {"emission": logits, "transition": _transition_to_a_faint_state},
        label="large",
        shapes=((3, 60),),
        timed_core=(16, 64),
    ),
)
