"""The array ops."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._hosts.functions import OpFunction, hosted_ops, with_sign, without_out
from .._op_types.op import Op
from ._primitive import as_arrays, call


def _traced(op: Op, arguments: dict[str, Any]) -> Any:
    if isinstance(arguments.get("groups"), jax.core.Tracer):
        raise TypeError("groups must be static: make a Groups outside the traced function")
    function, given = OpFunction.of(op, arguments)
    arrays = as_arrays(given, function.is_real)
    if not arguments.get("return_sign") or any(map(jnp.iscomplexobj, arrays.values())):
        return call(function, arrays)
    sign = call(
        function.with_settings(keepdims=True), {k: jax.lax.stop_gradient(x) for k, x in arrays.items()}
    )[1]
    return with_sign(arguments | {"b": arrays.get("b")}, functools.partial(_traced, op), sign, jnp)


FUNCTIONS = {op.name: without_out(op, "jax", functools.partial(_traced, op)) for op in hosted_ops()}
