"""The forms as one JAX primitive, whose derivatives, transposes and batches are that primitive again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._hosts.forms import Form, Slots
from .._hosts.functions import Arrays, Function, numbers_in
from ._callback import Binding, callback_for, items_of

_FORM = Primitive("numkern")
_FORM.multiple_results = True


def _as_array(name: str, given: Any) -> Any:
    if type(given) in (float, int, bool) or isinstance(given, jax.Array):
        return jnp.asarray(given)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given)):
        return jnp.stack([_as_array(name, item) for item in given])
    return jnp.asarray(numbers_in(name, given))


def as_arrays(given: Arrays, is_real: Callable[[str], bool] = lambda name: True) -> Arrays:
    """JAX's arrays. As in numkern itself, a Python number leaves the precision to the others."""
    arrays = {name: _as_array(name, x) for name, x in given.items()}
    strong = [x for x in arrays.values() if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type]
    dtype = jnp.result_type(*strong or [float])
    weak = {name for name, x in arrays.items() if x.weak_type and is_real(name) and not jnp.iscomplexobj(x)}
    return {name: x.astype(dtype) if name in weak else x for name, x in arrays.items()}


def call(function: Function, arrays: Arrays) -> Any:
    results = _FORM.bind(*arrays.values(), binding=Binding(Form(function)))
    return tuple(results) if len(results) > 1 else results[0]


@_FORM.def_abstract_eval
def _shapes(*operands: Any, binding: Binding) -> list[Any]:
    lead = np.broadcast_shapes(*(x.shape[: binding.depth] for x in operands))
    layouts = binding.form.layouts(items_of(binding, operands))
    return [jax.core.ShapedArray(lead + x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in layouts]


@functools.lru_cache(1024)
def _compiled(binding: Binding) -> Any:
    return jax.jit(functools.partial(_FORM.bind, binding=binding))


@_FORM.def_impl
def _eager(*operands: Any, binding: Binding) -> Any:
    with jax.disable_jit(False):
        return _compiled(binding)(*operands)


def _on_cpu(*operands: Any, binding: Binding) -> Any:
    """`pure_callback` would copy every array, and can hang on one core."""
    binding.form.require()
    return buffer_callback(callback_for(binding, operands), _shapes(*operands, binding=binding))(*operands)


def _elsewhere(context: Any, *operands: Any, binding: Binding) -> NoReturn:
    platforms = " and ".join(context.module_context.platforms)
    raise NotImplementedError(
        f"numkern.jax.{binding.form.function.name} is for JAX's CPU back end, not {platforms}; "
        "run it under jax.default_device(jax.devices('cpu')[0])"
    )


def _bind(binding: Binding, arrays: Arrays, slots: Slots, open_names: Any = None) -> list[Any]:
    form, operands = binding.form.filled(arrays, slots, open_names)
    return list(_FORM.bind(*operands, binding=Binding(form, binding.depth)))


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, binding: Binding) -> tuple[Any, Any]:
    def moving(each: Arrays) -> Arrays:
        return {name: v for name, v in each.items() if type(v) is not ad.Zero}

    form, items, terms = binding.form, items_of(binding, operands), []
    (arrays, slots), (of_arrays, of_slots) = form.split(operands), form.split(tangents)
    if point := moving(of_arrays):
        form.require_another_order()
        allowed = form.function.differentiable(items)
        if any(jnp.iscomplexobj(x) for x in arrays.values()):
            raise NotImplementedError("derivatives are not implemented for complex input")
        if fixed := [name for name in point if name not in allowed]:
            raise NotImplementedError(
                f"{form.function.name} has no derivative for {', '.join(fixed)}; "
                "pass it through jax.lax.stop_gradient"
            )
        terms.append(_bind(binding, arrays, slots | {len(form.slots): point}))
        if not form.order and form.function.shares_work(items):
            binding = binding._replace(awaited=tuple(point))
    terms += [_bind(binding, arrays, slots | {k: v}) for k, slot in of_slots.items() if (v := moving(slot))]
    results = _FORM.bind(*operands, binding=binding)
    changes = [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]
    return results, [jnp.broadcast_to(v, x.shape) for v, x in zip(changes, results, strict=True)]


def _transpose(cotangents: Sequence[Any], *operands: Any, binding: Binding) -> list[Any]:
    """The slot that the operands are linear in and the open one change places."""
    form, depth, _ = binding
    (arrays, slots), places = form.split(operands), form.split(range(len(operands)))[1]
    linear = next(k for k, slot in slots.items() if any(map(ad.is_undefined_primal, slot.values())))
    wanted = {name: x for name, x in slots.pop(linear).items() if ad.is_undefined_primal(x)}
    given = {
        name: g for name, g in zip(form.slots[form.open], cotangents, strict=True) if type(g) is not ad.Zero
    }
    found = {}
    if given:
        gradients = _bind(binding, arrays, slots | {form.open: given}, tuple(wanted))
        for (name, x), gradient in zip(wanted.items(), gradients, strict=True):
            shared = tuple(k for k in range(depth) if x.aval.shape[k] != gradient.shape[k])
            found[places[linear][name]] = gradient.sum(shared, keepdims=True).astype(x.aval.dtype)
    return [found.get(k) for k in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, binding: Binding) -> tuple[Any, Any]:
    leading = [x[None] if k is None else jnp.moveaxis(x, k, 0) for x, k in zip(operands, axes, strict=True)]
    results = _FORM.bind(*leading, binding=binding._replace(depth=binding.depth + 1))
    return results, [0] * len(results)


mlir.register_lowering(_FORM, mlir.lower_fun(_on_cpu, multiple_results=True), platform="cpu")
mlir.register_lowering(_FORM, _elsewhere)
ad.primitive_jvps[_FORM] = _jvp
ad.primitive_transposes[_FORM] = _transpose
batching.primitive_batchers[_FORM] = _batch
