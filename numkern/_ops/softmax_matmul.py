"""softmax_matmul."""

from __future__ import annotations

import numpy as np

from .._dispatch.plans.task import Shape
from .._formulas.lazy.softmax_matmul import hvp, jvp, value, vjp
from .._ir.typing import ArrayLike, UserArray
from .._op_types.batched.point import Fault, Kernels
from .._op_types.examples import Example, logits, row_weights
from .._op_types.lazy.softmax_matmul import SoftmaxMatmulOp


def softmax_matmul(
    x: ArrayLike,
    values: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """``softmax(x, -1) @ values``: averages of the rows of `values`, without storing their weights.

    Parameters
    ----------
    x
        Logits of shape ``(..., n, m)``: an array, `DotProducts` or `SquaredDistances`.
    values
        Of shape ``(..., m, k)`` or ``(m,)``. The batches broadcast.
    bias, where
        As in `softmax`. A dropped entry's row of `values` is ignored, even if it is NaN.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Returns
    -------
    An array of shape ``(..., n, k)`` or ``(..., n)``. A row of `x` with nothing in it gives 0.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> nk.softmax_matmul(np.log([[1.0, 3.0]]), [4.0, 8.0])
    array([7.])
    """
    return _SOFTMAX_MATMUL.call(x, values, bias, where, out)


def _values(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal((shape[-1], 24))


_FAULTS = tuple(
    Fault(f"{name} does not broadcast to the shape of x", is_numerical=False) for name in ("bias", "where")
)

_SOFTMAX_MATMUL = SoftmaxMatmulOp(
    softmax_matmul,
    arrays=("x", "values", "bias", "where"),
    cores="(rows?,terms),(terms,columns?),(bias_rows?,bias_terms?),(where_rows?,where_terms?)bool"
    "->(rows?,columns?)",
    kernels=Kernels(value, vjp, jvp, hvp, _FAULTS),
    fills={"bias": 0, "where": 1},
    examples=[
        Example({"x": logits, "values": _values, "bias": row_weights}, shapes=((20, 12), (12, 300))),
        Example(
            {"x": logits, "values": _values}, label="plain", shapes=((20, 12), (12, 300)), warm_only=True
        ),
    ],
)
