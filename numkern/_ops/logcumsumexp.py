"""logcumsumexp."""

from __future__ import annotations

from .._dispatch import Layouts, Slicing, slicing_of
from .._dispatch.arrays.axes import AxisLike
from .._dispatch.plans.slicing import Scan
from .._formulas.slices.logcumsumexp import LOGCUMSUMEXP
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Example, in_runs, logits
from .._op_types.groups import Groups
from .._op_types.options import as_axes, as_flag
from .._op_types.slices.scan import ScanOp

_OPERANDS = {"x": "x", "bias": "bias", "where": "where"}


def _examine(layouts: Layouts, axis: AxisLike, reverse: bool, exclusive: bool) -> Slicing:
    if isinstance(axis, tuple):
        raise TypeError(f"axis must be one integer, not {axis}")
    slicing = slicing_of(LOGCUMSUMEXP, _OPERANDS, layouts, axis)
    if len(slicing.axes) > 1:
        raise ValueError(f"axis must be given, because x has {len(slicing.shape)} dimensions")
    return slicing._replace(scan=Scan(reverse, exclusive))


def logcumsumexp(
    x: ArrayLike,
    axis: int | None = None,
    *,
    reverse: bool = False,
    exclusive: bool = False,
    bias: ArrayLike | None = None,
    groups: Groups | ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """The running logsumexp: ``log(cumsum(exp(x)))``, with every prefix accurate.

    Parameters
    ----------
    x
        The logarithms to sum.
    axis
        The axis to scan along. It may be left out only if `x` has one dimension.
    reverse
        Scan from the end.
    exclusive
        Leave each entry out of its own sum, so that the scan starts at ``-inf``.
    bias, where
        As in `logsumexp`. A dropped entry adds nothing, and its result is the running value there.
    groups
        A `Groups`, or its labels. Each group is scanned on its own, in order of position.
    out
        An array of the result's shape and dtype to store it in. It may be `x` itself.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.logcumsumexp([-2000.0, 0.0, -40.0, 1000.0])
    array([-2.00000000e+03,  0.00000000e+00,  4.24835426e-18,  1.00000000e+03])
    """
    return _LOGCUMSUMEXP.call(x, axis, reverse, exclusive, bias, groups, where, out)


_LOGCUMSUMEXP = ScanOp(
    logcumsumexp,
    _examine,
    _OPERANDS,
    options={"axis": as_axes, "reverse": as_flag, "exclusive": as_flag},
    examples=[
        Example({"x": logits}),
        Example({"x": logits}, {"reverse": True}, "reverse", warm_only=True),
        in_runs("x", reverse=True),
    ],
)
