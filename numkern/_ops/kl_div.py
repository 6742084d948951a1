"""kl_div, from log-probabilities."""

from __future__ import annotations

from .._dispatch import Layouts, Slicing, slicing_of
from .._dispatch.arrays.axes import AxisLike
from .._formulas.slices.kl_div import KL_DIV, LOG_KL_DIV
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Example, log_probabilities, probabilities
from .._op_types.options import Choice, as_axes, as_flag
from .._op_types.slices.op import SliceOp

_OPERANDS = {"input": "input", "target": "target"}
_REDUCTIONS = "none", "sum", "mean", "batchmean"


def _examine(layouts: Layouts, reduction: str, log_target: bool, axis: AxisLike) -> Slicing:
    if axis is not None and reduction not in ("sum", "mean"):
        raise ValueError(f"axis is for the reductions 'sum' and 'mean', not for {reduction!r}")
    reduces = reduction != "none"
    slicing = slicing_of(LOG_KL_DIV if log_target else KL_DIV, _OPERANDS, layouts, axis if reduces else ())
    averaged = {"mean": slicing.axes, "batchmean": slicing.axes[:1]}.get(reduction, ())
    return slicing._replace(reduces=reduces).averaging(averaged)


def kl_div(
    input: ArrayLike,
    target: ArrayLike,
    *,
    reduction: str = "mean",
    log_target: bool = False,
    axis: AxisLike = None,
    out: UserArray | None = None,
) -> UserArray:
    """The terms ``p * (log(p) - input)`` of KL(target || input), as in ``torch.nn.functional.kl_div``.

    .. warning::
        This is not ``scipy.special.kl_div``, and its order is the reverse of ``kl_divergence(p, q)``: the
        approximation comes first. The default "mean" is over all entries; "batchmean" gives the mean KL.

    Parameters
    ----------
    input
        Log-probabilities.
    target
        Probabilities `p`, which broadcast with `input`. A zero drops its term whatever `input` is, and a
        negative one gives NaN.
    reduction
        "none", "sum", "mean", or "batchmean" for the sum divided by the length of the first axis.
    log_target
        `target` holds ``log(p)``.
    axis
        The axis or axes that "sum" and "mean" go over. The default is all of them.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> nk.kl_div([np.log(0.25), np.log(0.75), -np.inf], [0.5, 0.5, 0], reduction="sum").round(4)
    np.float64(0.1438)
    """
    return _KL_DIV.call(input, target, reduction, log_target, axis, out)


_KL_DIV = SliceOp(
    kl_div,
    _examine,
    _OPERANDS,
    options={"reduction": Choice(_REDUCTIONS), "log_target": as_flag, "axis": as_axes},
    examples=[
        Example({"input": log_probabilities, "target": probabilities}, {"reduction": "sum"}),
        Example(
            dict.fromkeys(_OPERANDS, log_probabilities),
            {"reduction": "sum", "log_target": True},
            "log_target",
        ),
        Example(
            {"input": log_probabilities, "target": probabilities},
            {"reduction": "none", "axis": None},
            "none",
            warm_only=True,
        ),
    ],
)
