"""chain_logsumexp."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._dispatch.plans.task import Shape
from .._formulas.chains.sweeps import forward
from .._ir.typing import Array
from .._op_types.batched.chains.chain import ChainPoint
from .._op_types.batched.op import BatchedOp
from .._op_types.batched.point import Kernels
from .._op_types.examples import Example, log_probabilities, logits


def chain_logsumexp(
    emission: Any, transition: Any, initial: Any = None, *, groups: Any = None, out: Any = None
) -> Array:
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
    return _CHAIN_LOGSUMEXP.call(emission, transition, initial, groups, out)


def _transition(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return log_probabilities(rng, (shape[-1], shape[-1]))


def _transition_to_a_faint_state(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Only the sweeps in logs can tell how improbable that state is."""
    transition = _transition(rng, shape)
    transition[:, 0] -= 300
    return transition


def _initial(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return logits(rng, shape[-1:])


_CHAIN_LOGSUMEXP = BatchedOp(
    chain_logsumexp,
    arrays=("emission", "transition", "initial"),
    cores="(steps,states),(states,states),(states)->()",
    kernels=Kernels(forward),
    fills={"initial": 0},
    point=ChainPoint,
    is_small=lambda batching: False,
    runs="steps",
    examples=[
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
    ],
)
