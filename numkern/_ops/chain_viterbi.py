"""chain_viterbi."""

from __future__ import annotations

from .._formulas.chains import whole
from .._ir.typing import ArrayLike, UserArray
from .._op_types.batched.chains.op import ChainOp, examples
from .._op_types.batched.chains.points import Decoded
from .._op_types.groups import Groups


def chain_viterbi(
    emission: ArrayLike,
    transition: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    final: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    time_varying: bool = False,
    groups: Groups | ArrayLike | None = None,
) -> tuple[UserArray, UserArray]:
    """The best path through a chain of states, and its score.

    The arguments and a path's score are those of `chain_logsumexp`. Unlike each step's most likely state, the
    path never takes a forbidden move. A tie goes to the lowest state, from the last step back.

    Returns
    -------
    path
        int64, of shape ``(..., T)``. It is -1 past `lengths`, and all along a sequence that has no possible
        path or whose score is NaN.
    score
        Shaped like the value of `chain_logsumexp`.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> nk.chain_viterbi([[0.0, 1.0], [3.0, 0.0], [0.0, 1.0]], [[0, 0], [-np.inf, 0]])
    (array([0, 0, 1]), np.float64(4.0))
    """
    path, score = _CHAIN_VITERBI.call(emission, transition, initial, final, lengths, time_varying, groups)
    return path, score


_CHAIN_VITERBI = ChainOp(
    chain_viterbi,
    arrays=("emission", "transition", "initial", "final", "lengths"),
    results="(steps)int,()",
    kernels=(whole.viterbi,),
    point=Decoded,
    examples=examples(),
)
