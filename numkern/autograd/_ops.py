"""The array ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import autograd.numpy as anp

from .._hosts.functions import with_sign
from .._op_types.lazy.matrix import from_parts
from ._tracing import call, is_traced, traced_among, untraced

F = TypeVar("F", bound=Callable[..., Any])


def differentiable(op: F) -> F:
    signature = inspect.signature(op)

    @functools.wraps(op)
    def traceable(*args: Any, **options: Any) -> Any:
        if not is_traced([*args, *options.values()]):
            return op(*args, **options)
        return _call_with_sign(op, signature.bind(*args, **options).arguments)

    traceable.__module__ = "numkern.autograd"
    return cast(F, traceable)


def _call_with_sign(op: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if not arguments.get("return_sign"):
        return call(op, arguments)
    traced = traced_among(arguments)
    arguments = from_parts(arguments, traced)
    sign = op(**from_parts(arguments, untraced(traced)) | {"keepdims": True, "out": None})[1]
    if isinstance(b := arguments.get("b"), list | tuple):
        arguments["b"] = anp.array(b)
    return with_sign(arguments, functools.partial(call, op), sign, anp)
