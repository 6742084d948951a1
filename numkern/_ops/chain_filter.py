"""chain_filter."""

from __future__ import annotations

from typing import Any

from .._formulas.chains import whole
from .._ir.typing import Array
from .._op_types.batched.chains.op import ChainOp, examples
from .._op_types.batched.chains.points import Filtered


def chain_filter(
    emission: Any,
    transition: Any,
    initial: Any = None,
    *,
    lengths: Any = None,
    time_varying: bool = False,
    groups: Any = None,
    out: Any = None,
) -> Array:
    """The log-probability of each state of a chain, given the steps up to and including its own.

    The arguments are those of `chain_logsumexp`, whose gradient gives the probabilities given all the steps.

    Returns
    -------
    An array of shape ``(..., T, K)``, which is accurate however improbable a state is. It is ``-inf`` past
    `lengths`, and from the step at which no path remains.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> emission, transition = np.log([[0.9, 0.1], [0.5, 0.5]]), np.log([[0.8, 0.2], [0.2, 0.8]])
    >>> np.exp(nk.chain_filter(emission, transition))
    array([[0.9 , 0.1 ],
           [0.74, 0.26]])
    """
    return _CHAIN_FILTER.call(emission, transition, initial, lengths, time_varying, groups, out)


_CHAIN_FILTER = ChainOp(
    chain_filter,
    arrays=("emission", "transition", "initial", "lengths"),
    results="(steps,states)",
    kernels=(whole.filtered,),
    point=Filtered,
    examples=examples(),
)
