"""chain_logsumexp."""

from __future__ import annotations

from .._formulas.chains import whole
from .._ir.typing import ArrayLike, UserArray
from .._op_types.batched.chains.op import ChainOp, examples
from .._op_types.batched.chains.points import summed
from .._op_types.groups import Groups


def chain_logsumexp(
    emission: ArrayLike,
    transition: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    final: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    time_varying: bool = False,
    groups: Groups | ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """The logsumexp over all paths through a chain of states.

    That is a hidden Markov model's log-likelihood, or a linear CRF's log-partition function. A path scores
    ``initial[s[0]] + sum(emission[t, s[t]]) + sum(transition[s[t], s[t + 1]]) + final[s[-1]]``. The gradients
    are the forward-backward algorithm: each step's posterior, and the expected count of each transition.

    Parameters
    ----------
    emission
        Of shape ``(..., T, K)``: the score of each of `K` states at each of `T` steps.
    transition
        Of shape ``(..., K, K)``: the score of a move from the row's state to the column's, or ``-inf`` to
        forbid it. If the allowed moves lie in a band around the diagonal, a step costs only as much as the
        band. The leading axes of all the arrays are a batch, and broadcast together.
    initial, final
        Of shape ``(..., K)``: the score of starting and of ending in each state. The default is zeros.
    lengths
        Integers from 0 to `T`, of the batch's shape. Later steps are ignored, even if they hold NaN.
    time_varying
        If true, `transition` is ``(..., T - 1, K, K)``, and its entry `t` leads from step `t` to the next.
    groups
        A `Groups` of consecutive runs along `T`, or their labels. Each run is a sequence of its own, and the
        result gains a last axis with an entry for each. It cannot be used with `lengths`.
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
    return _CHAIN_LOGSUMEXP.call(emission, transition, initial, final, lengths, time_varying, groups, out)


_CHAIN_LOGSUMEXP = ChainOp(
    chain_logsumexp,
    arrays=("emission", "transition", "initial", "final", "lengths"),
    results="()",
    kernels=(whole.value, whole.vjp, whole.jvp, whole.hvp),
    point=summed,
    examples=examples(),
)
