"""One overload for each op. Every Numba process that has numkern imports this, so the rest waits for a use.

An option arrives as its Numba type, or as its default. An overload cannot have keyword-only options.
"""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

from numba.extending import overload

from .._ops.kl_div import kl_div
from .._ops.logcumsumexp import logcumsumexp
from .._ops.logsumexp import log_softmax, logsumexp, softmax

# Inlined, because one name covers many variants, whose symbols could clash between cached functions.
_OPTIONS = {"fastmath": False, "error_model": "numpy", "forceinline": True}
_overload = functools.partial(overload, target="cpu", strict=False, prefer_literal=True, jit_options=_OPTIONS)


def _call(op: str, inputs: dict[str, Any], axis: Any, out: Any) -> Any:
    return importlib.import_module(".call", __package__).Call(op, inputs, axis, out)


@_overload(logsumexp)
def _logsumexp(
    a: Any,
    axis: Any = None,
    b: Any = None,
    keepdims: Any = False,
    return_sign: Any = False,
    where: Any = None,
    out: Any = None,
) -> Any:
    call = _call("logsumexp", {"a": a, "b": b}, axis, out)
    call.refuse("where", where, None)
    call.refuse("return_sign", return_sign, False)
    body = "weighted_logsumexp" if "b" in call.inputs else "logsumexp"
    plan, launch = call.reduction(body, call.choice("keepdims", keepdims))

    def reduced(
        a: Any,
        axis: Any = None,
        b: Any = None,
        keepdims: Any = False,
        return_sign: Any = False,
        where: Any = None,
        out: Any = None,
    ) -> Any:
        return launch((a, b), plan((a, b), axis, out), False, False)

    return reduced


def _normalised(op: str) -> Any:
    def typed(x: Any, axis: Any = None, where: Any = None, out: Any = None) -> Any:
        call = _call(op, {"x": x}, axis, out)
        call.refuse("where", where, None)
        plan, launch = call.entrywise(op)

        def normalised(x: Any, axis: Any = None, where: Any = None, out: Any = None) -> Any:
            return launch((x,), plan((x,), axis, out), False, False)

        return normalised

    return typed


_overload(softmax)(_normalised("softmax"))
_overload(log_softmax)(_normalised("log_softmax"))


@_overload(logcumsumexp)
def _logcumsumexp(
    x: Any, axis: Any = None, reverse: Any = False, exclusive: Any = False, out: Any = None
) -> Any:
    call = _call("logcumsumexp", {"x": x}, axis, out)
    if call.ndim > 1 and not call.has_axis:
        raise call.error(f"axis must be given, because x has {call.ndim} dimensions")
    call.check_flags(reverse=reverse, exclusive=exclusive)
    plan, launch = call.entrywise("logcumsumexp", scanning=True)

    def scanned(
        x: Any, axis: Any = None, reverse: Any = False, exclusive: Any = False, out: Any = None
    ) -> Any:
        return launch((x,), plan((x,), axis, out), bool(reverse), bool(exclusive))

    return scanned


@_overload(kl_div)
def _kl_div(
    input: Any,
    target: Any,
    reduction: Any = "mean",
    log_target: Any = False,
    axis: Any = None,
    out: Any = None,
) -> Any:
    call = _call("kl_div", {"input": input, "target": target}, axis, out)
    how = call.choice("reduction", reduction, ("none", "sum", "mean", "batchmean"))
    if call.has_axis and how not in ("sum", "mean"):
        raise call.error(f"axis is for the reductions 'sum' and 'mean', not for {how!r}")
    prefix = "log_" if call.choice("log_target", log_target) else ""
    if how == "none":
        plan, launch = call.entrywise(f"{prefix}kl_terms", sliced=False)
    else:
        plan, launch = call.reduction(f"{prefix}kl_sum", keepdims=False)
    mean, batchmean, ndim = how == "mean", how == "batchmean", call.ndim

    def divergence(
        input: Any,
        target: Any,
        reduction: Any = "mean",
        log_target: Any = False,
        axis: Any = None,
        out: Any = None,
    ) -> Any:
        checked, count = plan((input, target), axis, out), 1
        if mean:
            count = (1 if checked.axis == 1 else checked.rows) * (1 if checked.axis == 0 else checked.columns)
        elif batchmean:
            count = checked.rows if ndim == 2 else checked.columns
        return launch((input, target, 1 / count if count else math.nan), checked, False, False)

    return divergence
