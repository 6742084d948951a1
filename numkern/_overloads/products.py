"""The products inside `@njit` code. They plan their launches in Python, so a call goes back to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload

from .._dispatch import Layout
from .._dispatch.dtypes import promote
from .._ops.chain_logsumexp import CORE_AXES, chain_logsumexp
from .._ops.log_matmul import log_matmul
from .._runtime.numba_internals import as_dtype


def _is_given(kind: Any) -> bool:
    return not (kind is None or isinstance(kind, types.NoneType | types.Omitted))


def _check_arrays(op: Callable[..., Any], least_ndim: int, **arrays: Any) -> None:
    for name, kind in arrays.items():
        is_real = isinstance(kind, types.Array) and isinstance(
            kind.dtype, types.Boolean | types.Integer | types.Float
        )
        if not (is_real and kind.ndim >= least_ndim):
            wanted = f"a real array of {least_ndim} or more dimensions"
            raise TypingError(f"numkern.{op.__name__} in @njit code: {name} must be {wanted}, not {kind}")


def _result_type(op: Callable[..., Any], ndim: int, inputs: list[Any], out: Any) -> Any:
    dtype = numba.from_dtype(promote([Layout((), (), as_dtype(kind.dtype)) for kind in inputs]))
    if not _is_given(out):
        return types.Array(dtype, ndim, "A") if ndim else dtype
    if not (isinstance(out, types.Array) and out.mutable and (out.ndim, out.dtype) == (ndim, dtype)):
        wanted = f"a writable {ndim}-D array of {dtype}"
        raise TypingError(f"numkern.{op.__name__} in @njit code: out must be {wanted}, not {out}")
    return out


def _log_matmul(a: Any, b: Any, out: Any = None) -> Any:
    _check_arrays(log_matmul, 1, a=a, b=b)
    ndim = max(a.ndim, b.ndim, 2) - (a.ndim == 1) - (b.ndim == 1)
    result_type = _result_type(log_matmul, ndim, [a, b], out)

    def call(a: Any, b: Any, out: Any = None) -> Any:
        with numba.objmode(result=result_type):
            result = log_matmul(a, b, out=out)
        return result

    return call


def _chain_logsumexp(
    emission: Any, transition: Any, initial: Any = None, groups: Any = None, out: Any = None
) -> Any:
    arrays = {"emission": emission, "transition": transition} | (
        {"initial": initial} if _is_given(initial) else {}
    )
    for name, kind in arrays.items():
        _check_arrays(chain_logsumexp, CORE_AXES[name], **{name: kind})
    ndim = max(kind.ndim - CORE_AXES[name] for name, kind in arrays.items()) + _is_given(groups)
    result_type = _result_type(chain_logsumexp, ndim, list(arrays.values()), out)

    def call(emission: Any, transition: Any, initial: Any = None, groups: Any = None, out: Any = None) -> Any:
        with numba.objmode(result=result_type):
            result = chain_logsumexp(emission, transition, initial, groups=groups, out=out)
        return result

    return call


def overload_products() -> None:
    overload(chain_logsumexp, target="cpu")(_chain_logsumexp)
    overload(log_matmul, target="cpu")(_log_matmul)
