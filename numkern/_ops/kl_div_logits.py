"""kl_div_logits."""

from __future__ import annotations

from math import nan

from .._dispatch import Layouts, Slicing, slicing_of
from .._dispatch.arrays.axes import AxisLike
from .._formulas.slices.kl_div_logits import KL_DIV_LOGITS
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Example, logits
from .._op_types.options import NumberOption, as_axes, as_flag
from .._op_types.slices.op import SliceOp

_OPERANDS = {"input": "x", "target": "t"}
_TEMPERATURE = NumberOption(
    "temperature",
    "beta",
    lambda temperature, tiny: 1 / temperature if tiny <= temperature <= 1 / tiny else nan,
    "a positive number within the range of the input's precision",
)


def _examine(layouts: Layouts, axis: AxisLike, temperature: float, keepdims: bool) -> Slicing:
    slicing = slicing_of(KL_DIV_LOGITS, _OPERANDS, layouts, axis)
    beta = _TEMPERATURE.constant_for(temperature, slicing.precision)
    return slicing._replace(reduces=True, keepdims=keepdims, constants=(beta,))


def kl_div_logits(
    input: ArrayLike,
    target: ArrayLike,
    axis: AxisLike = -1,
    *,
    temperature: float = 1.0,
    keepdims: bool = False,
    out: UserArray | None = None,
) -> UserArray:
    """``KL(softmax(target / T) || softmax(input / T))``, accurate also when the two nearly agree.

    Parameters
    ----------
    input, target
        Logits, which broadcast together. ``-inf`` in `target` drops the entry's term. In `input` alone it
        gives ``+inf``.
    axis
        The axis or axes that each distribution lies along.
    temperature
        `T`, a positive number. The result has no factor ``T**2``.
    keepdims
        Keep those axes, with length 1.
    out
        An array of the result's shape and dtype to store it in.

    Returns
    -------
    One value for each pair of distributions. It is never negative.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> print(f"{nk.kl_div_logits(np.float32([0, 1, 2]), np.float32([0, 1 + 2**-13, 2])):.4e}")
    1.3772e-09
    """
    return _KL_DIV_LOGITS.call(input, target, axis, temperature, keepdims, out)


_KL_DIV_LOGITS = SliceOp(
    kl_div_logits,
    _examine,
    _OPERANDS,
    options={"axis": as_axes, "temperature": _TEMPERATURE, "keepdims": as_flag},
    lazy=("input", "target"),
    examples=[Example({"input": logits, "target": logits})],
)
