"""chain_sample."""

from __future__ import annotations

from .._formulas.chains import whole
from .._ir.typing import ArrayLike, RngLike, ShapeLike, UserArray
from .._op_types.batched.chains.op import ChainOp, examples
from .._op_types.batched.chains.points import Drawn
from .._op_types.batched.sampling import SamplingOp
from .._op_types.groups import Groups


def chain_sample(
    emission: ArrayLike,
    transition: ArrayLike,
    initial: ArrayLike | None = None,
    sample_shape: ShapeLike = (),
    *,
    final: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    time_varying: bool = False,
    groups: Groups | ArrayLike | None = None,
    rng: RngLike = None,
) -> UserArray:
    """Paths through a chain of states, drawn in proportion to the exps of their scores.

    For a hidden Markov model, these are draws of the hidden states given all the observations. The other
    arguments and a path's score are those of `chain_logsumexp`.

    Parameters
    ----------
    sample_shape
        How many paths to draw for each sequence.
    rng
        What `numpy.random.default_rng` takes. A seed's draws may differ between releases and devices.

    Returns
    -------
    int64, of shape ``sample_shape + (..., T)``. It is -1 past `lengths`, and all along a sequence that has no
    possible path or whose score is NaN.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> alternating = [[-np.inf, 0], [0, -np.inf]]
    >>> nk.chain_sample(np.zeros((4, 2)), alternating, [0, -np.inf], 2, rng=0)
    array([[0, 1, 0, 1],
           [0, 1, 0, 1]])
    """
    return _CHAIN_SAMPLE.call(
        emission, transition, initial, sample_shape, final, lengths, time_varying, groups, rng
    )


def _chain_draw(
    emission: ArrayLike,
    transition: ArrayLike,
    initial: ArrayLike | None = None,
    final: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    time_varying: bool = False,
    groups: Groups | ArrayLike | None = None,
    uniform: ArrayLike | None = None,
) -> UserArray:
    """`chain_sample`, given a number from [0, 1) for each step of each path."""
    return _CHAIN_DRAW.call(emission, transition, initial, final, lengths, time_varying, groups, uniform)


_CHAIN_DRAW = ChainOp(
    _chain_draw,
    arrays=("emission", "transition", "initial", "final", "lengths", "uniform"),
    results="(steps)int",
    kernels=(whole.sample,),
    point=Drawn,
    examples=(),
)
_CHAIN_SAMPLE = SamplingOp(chain_sample, _CHAIN_DRAW, examples(sample_shape=(), rng=0))
