"""log_matmul."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._dispatch import Arguments, Layouts
from .._dispatch.plans.task import Shape
from .._op_types.batched.matmul.product import MatmulPoint
from .._op_types.batched.rule import Point, ProductRule, real_dtype
from .._op_types.linearize import rule_of
from .._op_types.registry import Example, declare


def log_matmul(a: Any, b: Any, *, out: Any = None) -> Any:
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
    return MatmulRule(a, b).evaluate(out)


def _examine(layouts: Layouts) -> tuple[np.dtype, Shape]:
    dtype, a, b = real_dtype(layouts), layouts["a"].shape, layouts["b"].shape
    for name, layout in layouts.items():
        if not layout.shape:
            raise ValueError(f"{name} must be a vector or a matrix, but it has no axes")
    if a[-1] != (inner := b[-min(len(b), 2)]):
        raise ValueError(f"a of shape {a} has rows of {a[-1]}, but b of shape {b} has columns of {inner}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batches of a, of shape {a}, and b, of shape {b}, do not broadcast") from None
    return dtype, (*batch, *a[-2:-1], *b[1:][-1:])


@rule_of(log_matmul)
class MatmulRule(ProductRule):
    differentiable = "a", "b"

    def __init__(self, a: Any, b: Any) -> None:
        super().__init__(Arguments({"a": a, "b": b}, self.differentiable))
        self.dtype, self.value_shape = self.arguments.examine(_examine)

    def point(self, **arrays: Any) -> Point:
        return MatmulPoint(self.device, **arrays)


def _left(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal(shape)


def _right(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.standard_normal((shape[-1], 24))


def _right_with_a_low_row(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Only the exact derivatives can tell how little that row weighs."""
    b = _right(rng, shape)
    b[0] -= 100
    b[1] -= 500
    return b


declare(
    log_matmul,
    Example({"a": _left, "b": _right}, shapes=((20, 12), (40, 70)), timed_core=(256,)),
    Example({"a": _left, "b": _right_with_a_low_row}, label="wide", shapes=((40, 70),), timed_core=(256,)),
)
