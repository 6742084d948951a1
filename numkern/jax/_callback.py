"""What runs when XLA calls back: a form on NumPy's views of XLA's buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._dispatch import Layout
from .._dispatch.arrays.arguments import PLANS_KEPT
from .._dispatch.arrays.kinds import stand_in
from .._dispatch.plans.task import Shape
from .._hosts.forms import Form, Slots
from .._hosts.functions import Arrays, Folding, Function, Linear, Names
from .._runtime.float_mode import default_mode

_DIRECT_BYTES = 2**17  # a smaller result is sooner copied than stored through `out=`
_MOST_KEPT = 4


class Binding(NamedTuple):
    """A form, and how it is called."""

    form: Form
    depth: int = 0  # every operand starts with this many axes from `vmap`, of length 1 where it is not mapped
    awaited: Names = ()  # for a value, the arrays by which a derivative will soon be asked for


# A value's linearization waits here for its derivative. XLA may reuse a buffer meanwhile, so it has copies.
_kept: dict[tuple[Function, Names], tuple[Arrays, Linear]] = {}


def _have_same_bits(x: np.ndarray, y: np.ndarray) -> bool:
    return (x.shape, x.dtype) == (y.shape, y.dtype) and bool(
        (x.view(f"u{x.itemsize}") == y.view(f"u{x.itemsize}")).all()
    )


def _value_for_later(function: Function, arrays: Arrays, wrt: Names) -> Any:
    copies = {name: np.array(x) for name, x in arrays.items()}
    value = (linear := function.linearize(copies, wrt)).value
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    _kept[function, wrt] = copies, linear
    return value


def _linearization(function: Function, arrays: Arrays, wrt: Names) -> Linear:
    if (kept := _kept.pop((function, wrt), None)) and all(
        map(_have_same_bits, kept[0].values(), arrays.values())
    ):
        return kept[1]
    return function.linearize(arrays, wrt)


@lru_cache(PLANS_KEPT)
def _layouts(form: Form, arrays: tuple[tuple[Shape, np.dtype], ...]) -> list[Layout]:
    """From the shape and dtype of each of the function's arrays."""
    return form.layouts({name: stand_in(*x) for name, x in zip(form.function.names, arrays, strict=True)})


def _fill(binding: Binding, arrays: Arrays, slots: Slots, targets: Sequence[np.ndarray]) -> None:
    form, function, outs = binding.form, binding.form.function, None
    if targets[0].nbytes >= _DIRECT_BYTES and all(x.dtype.kind == "f" for x in targets):
        layouts = _layouts(form, tuple([(x.shape, x.dtype) for x in arrays.values()]))
        if [(x.size, x.dtype) for x in targets] == [(math.prod(x.shape), x.dtype) for x in layouts]:
            outs = [x.reshape(like.shape) for x, like in zip(targets, layouts, strict=True)]
    if form.order:
        results = form.derive(_linearization(function, arrays, form.wrt), arrays, slots, outs)
    elif binding.awaited:
        results = [_value_for_later(function, arrays, binding.awaited)]
    elif len(targets) > 1:
        results = function.results(arrays, None)
    else:
        results = [function.results(arrays, outs[0] if outs else None)]
    for k, (target, result) in enumerate(zip(targets, results, strict=True)):
        if not (outs and result is outs[k]):
            target[...] = result if result.shape == target.shape else result.reshape(target.shape)


def _in_one_call(
    binding: Binding, folding: Folding, operands: Sequence[np.ndarray], targets: Sequence[np.ndarray]
) -> bool:
    """Hand the axes from `vmap` to the op as its batch. False if it does not take that batch."""
    (function, shapes, is_whole), (form, depth, _) = folding, binding
    (arrays, slots), lead = form.split(operands), targets[0].shape[:depth]
    if any(
        name in form.wrt or x.shape[:depth] != (1,) * depth
        for name, x in arrays.items()
        if name not in shapes
    ):
        return False

    def placed(name: str, x: np.ndarray, is_spread: bool) -> np.ndarray:
        if name not in shapes:
            return x.reshape(x.shape[depth:])
        x = x.reshape(x.shape[:depth] + shapes[name])
        return np.broadcast_to(x, lead + shapes[name]) if is_spread and x.shape[:depth] != lead else x

    # Each item has a gradient of its own. The other arrays may stay shared.
    spread = {*form.wrt, *binding.awaited, *(arrays if is_whole else ())}
    arrays = {name: placed(name, x, name in spread) for name, x in arrays.items()}
    slots = {
        k: {name: placed(name, x, True) for name, x in slot.items()} if k else slot
        for k, slot in slots.items()
    }
    if 0 in slots:
        g = slots[0]["g"]
        slots[0] = {
            "g": np.broadcast_to(g, lead + g.shape[depth:]).reshape(function.layouts(arrays)[0].shape)
        }
    awaited = binding.awaited if set(binding.awaited) <= shapes.keys() else ()
    _fill(Binding(Form(function, form.slots, form.open), 0, awaited), arrays, slots, targets)
    return True


def _run(
    binding: Binding, folding: Folding | None, context: Any, outputs: Sequence[Any], *buffers: Any
) -> None:
    targets, operands = list(map(np.asarray, outputs)), list(map(np.asarray, buffers))
    form, depth, _ = binding
    with default_mode():  # XLA's threads flush subnormal numbers
        if not depth:
            _fill(binding, *form.split(operands), targets)
        elif not (folding and _in_one_call(binding, folding, operands, targets)):
            lead = targets[0].shape[:depth]
            operands = [np.broadcast_to(x, lead + x.shape[depth:]) for x in operands]
            for item in np.ndindex(lead):
                own, places = ([x[(*item, ...)] for x in each] for each in (operands, targets))
                _fill(Binding(form), *form.split(own), places)


def items_of(binding: Binding, operands: Sequence[Any]) -> Arrays:
    """Stand-ins for the function's arrays, without the axes from `vmap`."""
    return {
        name: stand_in(x.shape[binding.depth :], x.dtype)
        for name, x in binding.form.split(operands)[0].items()
    }


def callback_for(binding: Binding, operands: Sequence[Any]) -> Any:
    """For operands of these shapes and dtypes."""
    folding = binding.form.function.over_batch(items_of(binding, operands)) if binding.depth else None
    return partial(_run, binding, folding)
