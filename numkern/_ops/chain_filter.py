"""chain_filter."""

from __future__ import annotations

from .._formulas.chains import whole
from .._ir.typing import ArrayLike, UserArray
from .._op_types.batched.chains.op import ChainOp, examples
from .._op_types.batched.chains.points import Filtered
from .._op_types.groups import Groups


def chain_filter(
    emission: ArrayLike,
    transition: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    time_varying: bool = False,
    groups: Groups | ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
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
