"""A `FormOp` in PyTensor's Numba back end: a few generated lines that call the op as `@njit` code does."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    generate_fallback_impl,
    numba_njit,
    register_funcify_and_cache_key,
)

import numkern as nk

from .._hosts.forms import Form
from .._hosts.functions import OpFunction
from .._overloads.ops import lenient
from .._runtime.keys import digest
from ._op import FormOp


@functools.cache
def _numkerns_digest() -> str:
    """PyTensor keeps compiled graphs on disk, and must not run them with another numkern."""
    return digest(*(path.read_bytes() for path in sorted(Path(nk.__file__).parent.rglob("*.py"))))


def _as_tuple(items: Any) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _body(form: Form, function: OpFunction, operands: list[str]) -> list[str]:
    (arrays, slots), defaults = form.split(operands), function.op.signature.parameters
    settings = {name: repr(value) for name, value in function.settings if value != defaults[name].default}
    keywords = arrays | settings | ({} if function.groups is None else {"groups": "groups"})
    arguments = ", ".join(f"{name}={value}" for name, value in keywords.items())
    if not form.order:
        return [f"found = op({arguments})"]
    tangents = [
        _as_tuple(slot.get(name, f"np.zeros_like({arrays[name]})") for name in form.wrt)
        for k, slot in slots.items()
        if k
    ]
    lines = [f"linear = linearize(op, {arguments}, wrt={form.wrt!r})"]
    if not form.open:
        return [*lines, f"found = linear.jvp({tangents[0]})"]
    gradients = f"linear.{'hvp' if tangents else 'vjp'}({', '.join([slots[0]['g'], *tangents])})"
    wanted = ", ".join(f"gradients[{form.wrt.index(name)}]" for name in form.slots[form.open])
    return [*lines, f"gradients = {gradients}", f"found = {wanted}"]


@register_funcify_and_cache_key(FormOp)
def _compile(op: FormOp, node: Any, **options: Any) -> tuple[Any, str | None]:
    form, function, count = op.form, op.function, len(node.outputs)
    is_complex = any("complex" in x.dtype for x in node.inputs)
    if is_complex or (form.order, form.open) == (2, 0):  # `@njit` code can do neither
        return generate_fallback_impl(op, node, **options), None
    operands = [f"x{k}" for k in range(len(node.inputs))]
    results = ", ".join(f"np.asarray(found{f'[{k}]' * (count > 1)})" for k in range(count))
    lines = [f"def numkern({', '.join(operands)}):", *_body(form, function, operands), f"return {results}"]
    source = "\n    ".join(lines)
    scope = {
        "__name__": __name__,  # without this, a function that Numba loads from disk cannot raise our errors
        "np": np,
        "op": lenient(function.op.function),
        "linearize": nk.linearize,
        "groups": function.groups,
    }
    groups = None if function.groups is None else (function.groups._labels().tobytes(), function.groups.count)
    compiled = numba_njit(compile_numba_function_src(source, "numkern", scope), fastmath=False)
    return compiled, digest(source, function.name, groups, _numkerns_digest())
