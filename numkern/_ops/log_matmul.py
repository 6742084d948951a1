"""log_matmul."""

from __future__ import annotations

import numpy as np

from .._dispatch.plans.task import Shape
from .._ir.typing import ArrayLike, UserArray
from .._op_types.batched.matmul.product import KERNELS, MatmulPoint, is_small
from .._op_types.batched.op import BatchedOp
from .._op_types.examples import Example


def log_matmul(a: ArrayLike, b: ArrayLike, *, out: UserArray | None = None) -> UserArray:
    """``log(exp(a) @ exp(b))``, right however far an entry lies below its row's and column's maxima.

    Parameters
    ----------
    a, b
        Logarithms, with the shapes of `numpy.matmul`: matrices, stacks of them that broadcast, or vectors.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Returns
    -------
    An array of the same kind as `a`. A term with a factor at ``-inf`` is dropped, whatever its other factor
    is, and an entry with no term left is ``-inf``.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.log_matmul([[0.0, -1000.0]], [[-1000.0, 0.0], [0.0, -1000.0]]).round(2)
    array([[-999.31,    0.  ]])
    """
    return _LOG_MATMUL.call(a, b, out)


def _left(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape)


def _right(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal((shape[-1], 24))


def _left_with_a_high_column(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    a = _left(rng, shape)
    a[..., 0] += 1000
    return a


def _right_with_a_low_row(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """It meets the high column, so that every term lies far below the maxima and is summed exactly."""
    b = _right(rng, shape)
    b[0] -= 1000
    return b


_LOG_MATMUL = BatchedOp(
    log_matmul,
    arrays=("a", "b"),
    cores="(rows?,terms),(terms,columns?)->(rows?,columns?)",
    kernels=KERNELS,
    point=MatmulPoint,
    is_small=is_small,
    separable=("rows", "columns"),
    examples=[
        Example({"a": _left, "b": _right}, shapes=((4, 12), (40, 70)), timed_core=(256,)),
        Example(
            {"a": _left_with_a_high_column, "b": _right_with_a_low_row},
            label="wide",
            shapes=((40, 70),),
            timed_core=(256,),
        ),
    ],
)
