"""logdiffexp and log1mexp."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from .._dispatch import slicing_of
from .._dispatch.plans.task import Shape
from .._formulas.slices.logdiffexp import LOGDIFFEXP
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Example
from .._op_types.slices.op import SliceOp


def _positive(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 0.1 + rng.exponential(1, shape)


def _negative(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return -_positive(rng, shape)


def _elementwise(function: Callable[..., UserArray], operands: dict[str, str], example: Example) -> SliceOp:
    return SliceOp(function, partial(slicing_of, LOGDIFFEXP, operands, axis=()), operands, {}, [example])


def logdiffexp(a: ArrayLike, b: ArrayLike, *, out: UserArray | None = None) -> UserArray:
    """``log(exp(a) - exp(b))``, entry by entry.

    It is ``-inf`` at a finite ``a == b``, `a` where `b` is ``-inf``, and NaN where ``a < b`` or both
    are ``+inf``.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.logdiffexp([1000.0, 0.0], [999.0, -1e-20]).round(4)
    array([999.5413, -46.0517])
    """
    return _LOGDIFFEXP.call(a, b, out)


_LOGDIFFEXP = _elementwise(logdiffexp, {"a": "a", "b": "b"}, Example({"a": _positive, "b": _negative}))


def log1mexp(x: ArrayLike, *, out: UserArray | None = None) -> UserArray:
    """``log(1 - exp(x))`` for ``x <= 0``, and NaN above: the logarithm of a probability's complement.

    .. warning::
        ``jax.nn.log1mexp`` takes the opposite sign.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.log1mexp([-1e-20, -50.0])
    array([-4.60517019e+01, -1.92874985e-22])
    """
    return _LOG1MEXP.call(x, out)


_LOG1MEXP = _elementwise(log1mexp, {"x": "b"}, Example({"x": _negative}))
