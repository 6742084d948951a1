"""The checks on a Gaussian's arguments while `@njit` code compiles, and the pieces that its methods share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload, overload_attribute, overload_method, register_jitable

from ..._cpu.engine.linked import on_items
from ..._dispatch import Layout
from ..._dispatch.arrays.dtypes import promote
from ..._ir.matrices import MatrixKernel
from ..._ir.typing import Array
from ..._runtime.numba_internals import as_dtype
from .value import GaussianType

Implementation = Callable[..., Any]

# A caller's `fastmath` would otherwise leak in, and delete the tests for infinity and NaN.
OPTIONS = {"fastmath": False, "error_model": "numpy"}
function = functools.partial(overload, target="cpu", jit_options=OPTIONS, strict=False)
method = functools.partial(overload_method, GaussianType, jit_options=OPTIONS, strict=False)
attribute = functools.partial(overload_attribute, GaussianType, jit_options=OPTIONS, strict=False)


def refusal(message: str) -> Exception:
    return TypingError(f"numkern's Gaussians in @njit code: {message}")


def array_of(name: str, kind: Any, ndim: int, or_fewer: bool = False, or_more: bool = False) -> Layout:
    """Check the type of an array, or of the lists or tuples that `numpy.asarray` would make one of.

    With `or_fewer` it may leave out leading axes of length 1, and with `or_more` it may be a batch.
    """
    found, entry = 0, types.unliteral(kind)
    while isinstance(entry, types.Array | types.List | types.UniTuple):
        found, entry = found + getattr(entry, "ndim", 1), types.unliteral(entry.dtype)
    if not (
        isinstance(entry, types.Boolean | types.Integer | types.Float)
        and (found == ndim or (or_fewer if found < ndim else or_more))
    ):
        reason = ", since there are no batches" if found > ndim else ""
        raise refusal(f"{name} must be a real {ndim}-D array{reason}, not {kind}")
    return Layout((), (), as_dtype(entry), weak=isinstance(kind, types.Number))


@register_jitable(**OPTIONS)
def as_vector(given: Any) -> Array:
    """An array of `array_of` with the axes that it left out."""
    return np.atleast_1d(np.asarray(given))


@register_jitable(**OPTIONS)
def as_matrix(given: Any) -> Array:
    return np.atleast_2d(np.asarray(given))


def gaussian_of(name: str, kind: Any) -> Layout:
    if not isinstance(kind, GaussianType):
        raise refusal(f"{name} must be a Gaussian, not {kind}")
    return Layout((), (), kind.precision)


class PromotedKernels:
    """Gives kernels in the precision that some arguments promote to."""

    def __init__(self, *arguments: Layout) -> None:
        self.dtype: np.dtype = promote(list(arguments))

    def __getitem__(self, kernel: MatrixKernel) -> Callable[[tuple[Any, ...]], Any]:
        return on_items(kernel, self.dtype)
