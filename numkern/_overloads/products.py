"""The products inside `@njit` code.

One small product or chain runs its formula where it stands. Any other call goes back to Python, which plans
its launches on all lanes and threads, and words the errors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload

from .._cpu.engine.linked import on_one_item
from .._dispatch import Layout
from .._dispatch.arrays.dtypes import promote
from .._formulas.chains import whole
from .._formulas.matmul import small as products
from .._ops.chain_logsumexp import chain_logsumexp
from .._ops.log_matmul import log_matmul
from .._runtime.numba_internals import as_dtype

# Multiply-adds that one lane does in about the time of a call through Python. An exp or a log counts as 20.
_MOST_FOR_PRODUCT, _MOST_FOR_CHAIN, _EXP = 60_000, 200_000, 20


CORE_AXES = {"emission": 2, "transition": 2, "initial": 1}
_inline = numba.njit(forceinline=True)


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


def _dtype_of(*inputs: Any) -> np.dtype:
    return promote([Layout((), (), as_dtype(kind.dtype)) for kind in inputs])


def _result_type(op: Callable[..., Any], ndim: int, inputs: list[Any], out: Any) -> Any:
    dtype = numba.from_dtype(_dtype_of(*inputs))
    if not _is_given(out):
        return types.Array(dtype, ndim, "A") if ndim else dtype
    if not (isinstance(out, types.Array) and out.mutable and (out.ndim, out.dtype) == (ndim, dtype)):
        wanted = f"a writable {ndim}-D array of {dtype}"
        raise TypingError(f"numkern.{op.__name__} in @njit code: out must be {wanted}, not {out}")
    return out


def _delivery(out: Any) -> tuple[Any, Any]:
    """Functions for `@njit` code: whether `out` suits a result of some shape, and what to return."""

    def store(result: Any, out: Any) -> Any:
        for index in np.ndindex(out.shape):  # assigning to a slice would take seconds to compile
            out[index] = result[index]
        return out

    def store_number(result: Any, out: Any) -> Any:
        out[()] = result
        return out

    if _is_given(out):
        return _inline(lambda shape, out: out.shape == shape), _inline(store if out.ndim else store_number)
    return _inline(lambda shape, out: True), _inline(lambda result, out: result)


def _log_matmul(a: Any, b: Any, out: Any = None) -> Any:
    _check_arrays(log_matmul, 1, a=a, b=b)
    ndim = max(a.ndim, b.ndim, 2) - (a.ndim == 1) - (b.ndim == 1)
    result_type = _result_type(log_matmul, ndim, [a, b], out)

    def in_python(a: Any, b: Any, out: Any = None) -> Any:
        with numba.objmode(result=result_type):
            result = log_matmul(a, b, out=out)
        return result

    if max(a.ndim, b.ndim) > 2:
        return in_python
    elsewhere, (suits, deliver) = numba.njit(in_python), _delivery(out)
    product = on_one_item(products.small_product, _dtype_of(a, b))
    # A vector gains an axis on the way in, and the result loses that axis again.
    rows, columns = (np.newaxis if x.ndim == 1 else slice(None) for x in (a, b))
    own_rows, own_columns = (0 if x.ndim == 1 else slice(None) for x in (a, b))

    def call(a: Any, b: Any, out: Any = None) -> Any:
        left, right = a[rows], b[:, columns]
        (n, k), m = left.shape, right.shape[1]
        small = n * k * m + _EXP * (n * k + k * m + n * m) <= _MOST_FOR_PRODUCT
        if small and 0 < k == len(right) and suits(a.shape[:-1] + b.shape[1:], out):
            return deliver(product((left, right))[own_rows, own_columns], out)
        return elsewhere(a, b, out)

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

    def in_python(
        emission: Any, transition: Any, initial: Any = None, groups: Any = None, out: Any = None
    ) -> Any:
        with numba.objmode(result=result_type):
            result = chain_logsumexp(emission, transition, initial, groups=groups, out=out)
        return result

    if ndim:
        return in_python
    elsewhere, (_, deliver), dtype = numba.njit(in_python), _delivery(out), _dtype_of(*arrays.values())
    summed = on_one_item(whole.value[False], dtype)
    completed = _inline(
        (lambda x, states: x) if "initial" in arrays else lambda x, states: np.zeros(states, dtype)
    )

    def call(emission: Any, transition: Any, initial: Any = None, groups: Any = None, out: Any = None) -> Any:
        steps, states = emission.shape
        start, work = completed(initial, states), steps * (states + _EXP) * (states + 1) + _EXP * states**2
        if (
            emission.size
            and work <= _MOST_FOR_CHAIN
            and transition.shape == (states, states)
            and len(start) == states
        ):
            return deliver(summed((emission, transition, start, np.zeros(states, dtype), steps))[0], out)
        return elsewhere(emission, transition, initial, groups, out)

    return call


def overload_products() -> None:
    overload(chain_logsumexp, target="cpu")(_chain_logsumexp)
    overload(log_matmul, target="cpu")(_log_matmul)
