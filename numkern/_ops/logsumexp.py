"""logsumexp, logmeanexp, softmax and log_softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable

from .._cpu.kernels import complex_logsumexp as complex_kernels
from .._dispatch import Layouts, Slicing, slicing_of
from .._dispatch.arrays.axes import AxisLike
from .._formulas.slices.logsumexp import LOG_SOFTMAX, LOGMEANEXP, LOGSUMEXP, SOFTMAX
from .._formulas.slices.weighted_logsumexp import WEIGHTED_LOGSUMEXP
from .._ir.stages import Kernel
from .._ir.typing import ArrayLike, UserArray
from .._op_types.examples import Example, group_labels, in_runs, logits, row_weights
from .._op_types.groups import Groups
from .._op_types.options import as_axes, as_flag
from .._op_types.slices.op import SliceOp

_SUMMED = {"a": "x", "b": "b", "bias": "bias", "where": "where"}
_NORMALISED = {"x": "x", "bias": "bias", "where": "where"}


def _examine_sum(layouts: Layouts, axis: AxisLike, keepdims: bool, signed: bool) -> Slicing:
    slicing = slicing_of(
        WEIGHTED_LOGSUMEXP if "b" in layouts else LOGSUMEXP, _SUMMED, layouts, axis, real="bias" in layouts
    )
    kernel = complex_kernels.LOGSUMEXP if slicing.dtype.kind == "c" else slicing.kernel
    results = ("log_size", "sign") if signed else ("value",)
    return slicing._replace(kernel=kernel, reduces=True, keepdims=keepdims, results=results)


def logsumexp(
    a: ArrayLike,
    axis: AxisLike = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    *,
    bias: ArrayLike | None = None,
    groups: Groups | ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """``log(sum(b * exp(a)))``, without overflow and accurate near zero.

    Parameters
    ----------
    a
        The logarithms to sum.
    axis
        The axis or axes to sum over. The default is all of them.
    b
        Weights that broadcast with `a`. A zero drops its entry, even a NaN. A negative sum gives NaN,
        unless `return_sign` is set.
    keepdims
        Keep the summed axes, with length 1.
    return_sign
        Return the logarithm of the sum's magnitude and the sum's sign, as a pair.
    bias
        Added to the input inside the kernel, with no temporary. The two broadcast together, and ``-inf`` in
        either drops the entry.
    groups
        A `Groups`, or its labels, that splits the one `axis` into groups of any sizes. The result has an
        entry for each group.
    where
        Booleans that broadcast to the input. False drops an entry, even a NaN.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Returns
    -------
    An array of the same kind as `a`. A slice that is empty, or all dropped or ``-inf``, gives ``-inf``.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.logsumexp([[1000.0, 1000.0], [0.0, -40.0]], axis=1)
    array([1.00069315e+03, 4.24835426e-18])
    """
    return _LOGSUMEXP.call(a, axis, b, keepdims, return_sign, bias, groups, where, out)


_LOGSUMEXP = SliceOp(
    logsumexp,
    _examine_sum,
    _SUMMED,
    options={"axis": as_axes, "keepdims": as_flag, "return_sign": as_flag},
    lazy=("a",),
    examples=[
        Example({"a": logits}),
        Example({"a": logits, "b": row_weights}, label="b"),
        Example({"a": logits, "bias": row_weights}, label="bias"),
        Example({"a": logits}, label="groups", fixed={"groups": group_labels}),
        in_runs("a"),
    ],
)


_AVERAGED = {"a": "x", "bias": "bias", "where": "where"}


def _examine_mean(layouts: Layouts, axis: AxisLike, keepdims: bool) -> Slicing:
    return slicing_of(LOGMEANEXP, _AVERAGED, layouts, axis)._replace(reduces=True, keepdims=keepdims)


def logmeanexp(
    a: ArrayLike,
    axis: AxisLike = None,
    *,
    keepdims: bool = False,
    bias: ArrayLike | None = None,
    groups: Groups | ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """``log(mean(exp(a)))``, accurate also near zero.

    The parameters are those of `logsumexp`. The mean is over the entries that `where` keeps, those at
    ``-inf`` included, and is NaN if there are none.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> print(f"{nk.logmeanexp(np.float32([1e-8, 3e-8])):.4e}")
    2.0000e-08
    """
    return _LOGMEANEXP.call(a, axis, keepdims, bias, groups, where, out)


_LOGMEANEXP = SliceOp(
    logmeanexp,
    _examine_mean,
    _AVERAGED,
    options={"axis": as_axes, "keepdims": as_flag},
    lazy=("a",),
    examples=[Example({"a": logits})],
)


def _examine_shares(real: Kernel, if_complex: Kernel, layouts: Layouts, axis: AxisLike) -> Slicing:
    slicing = slicing_of(real, _NORMALISED, layouts, axis, real="bias" in layouts)
    return slicing._replace(kernel=if_complex) if slicing.dtype.kind == "c" else slicing


def _normalising(function: Callable[..., UserArray], real: Kernel, if_complex: Kernel) -> SliceOp:
    examine, examples = (
        functools.partial(_examine_shares, real, if_complex),
        [Example({"x": logits}), in_runs("x")],
    )
    return SliceOp(function, examine, _NORMALISED, {"axis": as_axes}, examples, lazy=("x",))


def softmax(
    x: ArrayLike,
    axis: AxisLike = None,
    *,
    bias: ArrayLike | None = None,
    groups: Groups | ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """``exp(x) / sum(exp(x))``, without overflow.

    Parameters
    ----------
    x
        The logits.
    axis
        The axis or axes to normalise over. The default is all of them.
    bias
        Added to the input inside the kernel, with no temporary. The two broadcast together, and ``-inf`` in
        either drops the entry.
    groups
        A `Groups`, or its labels, that splits the one `axis` into groups of any sizes.
    where
        Booleans that broadcast to `x`. False drops an entry, even a NaN.
    out
        An array of the result's shape and dtype to store it in. It may be `x` itself.

    Returns
    -------
    An array of the same kind and shape as `x`. Entries that are dropped or ``-inf`` give 0, also where
    the slice holds nothing else. Entries at ``+inf`` share all the weight.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.softmax([3.0, 3.0, 9.0], where=[True, True, False])
    array([0.5, 0.5, 0. ])
    """
    return _SOFTMAX.call(x, axis, bias, groups, where, out)


_SOFTMAX = _normalising(softmax, SOFTMAX, complex_kernels.SOFTMAX)


def log_softmax(
    x: ArrayLike,
    axis: AxisLike = None,
    *,
    bias: ArrayLike | None = None,
    groups: Groups | ArrayLike | None = None,
    where: ArrayLike | None = None,
    out: UserArray | None = None,
) -> UserArray:
    """``x - logsumexp(x)``, accurate also where it is nearly zero.

    The parameters are those of `softmax`. Entries that are dropped or ``-inf`` give ``-inf``.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.log_softmax([0.0, -40.0])
    array([-4.24835426e-18, -4.00000000e+01])
    """
    return _LOG_SOFTMAX.call(x, axis, bias, groups, where, out)


_LOG_SOFTMAX = _normalising(log_softmax, LOG_SOFTMAX, complex_kernels.LOG_SOFTMAX)
