"""entropy_logits."""

from __future__ import annotations

from .._dispatch import Layouts, Slicing, slicing_of
from .._dispatch.arrays.axes import AxisLike
from .._formulas.slices.entropy_logits import ENTROPY_LOGITS
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Example, logits
from .._op_types.options import as_axes, as_flag
from .._op_types.slices.op import SliceOp

_OPERANDS = {"x": "x", "where": "where"}


def _examine(layouts: Layouts, axis: AxisLike, keepdims: bool) -> Slicing:
    return slicing_of(ENTROPY_LOGITS, _OPERANDS, layouts, axis)._replace(reduces=True, keepdims=keepdims)


def entropy_logits(
    x: ArrayLike,
    axis: AxisLike = -1,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """The entropy of ``softmax(x)`` in nats, accurate also when one class has nearly all the mass.

    Parameters
    ----------
    x
        The logits. An entry at ``-inf`` has no mass.
    axis
        The axis or axes that each distribution lies along.
    keepdims, where, out
        As in `logsumexp`.

    Returns
    -------
    One value for each distribution. It is never negative, and is 0 where there is no entry.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> print(f"{nk.entropy_logits(np.float32([0, -20, -20])):.4e}")
    8.6568e-08
    """
    return _ENTROPY_LOGITS.call(x, axis, keepdims, where, out)


_ENTROPY_LOGITS = SliceOp(
    entropy_logits,
    _examine,
    _OPERANDS,
    options={"axis": as_axes, "keepdims": as_flag},
    lazy=("x",),
    examples=[Example({"x": logits})],
)
