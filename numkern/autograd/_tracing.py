"""A `Linearization` as one autograd primitive, whose derivatives are that primitive again.

It evaluates the forms of `_hosts/forms.py`. Unlike the other hosts, autograd lets it keep the linearization.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import autograd.builtins
import autograd.numpy as anp
from autograd.extend import Box, defjvp_argnums, defvjp_argnums, primitive, vspace
from autograd.tracer import getval

from .. import Linearization, linearize
from .._hosts.forms import derivative
from .._hosts.functions import has_symmetric_hvp, missing_derivative
from .._op_types.lazy.matrix import LazyMatrix, from_parts, parts_of

Slots = tuple[Any, ...]  # None is the open one; a tangent is a tuple with an array for each traced argument


def is_traced(value: Any) -> bool:
    if isinstance(value, LazyMatrix):
        value = list(value._parts().values())
    return isinstance(value, Box) or (isinstance(value, list | tuple) and any(map(is_traced, value)))


def traced_among(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that autograd is following, with sequences made arrays and lazy matrices as parts."""
    return {
        name: anp.array(value) if isinstance(getval(value), list | tuple) else value
        for name, value in parts_of(arguments, tuple(arguments)).items()
        if is_traced(value)
    }


def untraced(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: getval(value) for name, value in arguments.items()}


def call(f: Callable[..., Any], arguments: dict[str, Any], parameters: dict[str, Any] | None = None) -> Any:
    """`f(**arguments)`, differentiable by its arguments and by the traced `parameters` that it holds."""
    traced = traced_among(arguments)
    arguments = from_parts(arguments, untraced(traced))
    traced |= parameters or {}
    if not traced:
        return f(**arguments)
    if arguments.get("out") is not None:
        raise ValueError(f"out cannot be used while autograd traces {', '.join(traced)}")
    linear = linearize(f, wrt=tuple(traced), **arguments)
    symmetric = has_symmetric_hvp(arguments, tuple(traced))
    return _derivative(_Linearized(f.__name__, linear, len(traced), symmetric), *traced.values(), None)


class _Linearized(NamedTuple):
    op: str
    linear: Linearization
    size: int  # how many arguments are traced
    symmetric: bool

    def split(self, operands: tuple[Any, ...]) -> tuple[tuple[Any, ...], Slots]:
        """The traced arguments, and the slots."""
        return operands[: self.size], operands[self.size :]


@primitive
def _derivative(point: _Linearized, *operands: Any) -> Any:
    """The traced arguments are here only for autograd to see: `point` already holds their values."""
    linear, (g, *tangents) = point.linear, point.split(operands)[1]
    if missing := missing_derivative(len(tangents), point.symmetric):
        raise NotImplementedError(f"{point.op} has no {missing}")
    return derivative(linear, g, [v for v in tangents if v is not None])


def _replaced(slots: Slots, position: int, value: Any) -> Slots:
    return *slots[:position], value, *slots[position + 1 :]


def _backward(numbers: tuple[int, ...], result: Any, given: tuple[Any, ...], options: Any) -> Any:
    point, positions = given[0], [number - 1 for number in numbers]
    arguments, slots = point.split(given[1:])

    def gradients(cotangent: Any) -> list[Any]:
        filled = tuple(cotangent if slot is None else slot for slot in slots)
        by_point = _derivative(point, *arguments, *filled, None) if positions[0] < point.size else ()
        return [
            by_point[k]
            if k < point.size
            else _derivative(point, *arguments, *_replaced(filled, k - point.size, None))
            for k in positions
        ]

    return gradients


def _forward(
    numbers: tuple[int, ...], tangents: Any, result: Any, given: tuple[Any, ...], options: Any
) -> Any:
    point, moved = given[0], {number - 1: v for number, v in zip(numbers, tangents, strict=True)}
    arguments, slots = point.split(given[1:])
    variants = [_replaced(slots, k - point.size, v) for k, v in moved.items() if k >= point.size]
    if min(moved) < point.size:
        direction = [moved[k] if k in moved else vspace(x).zeros() for k, x in enumerate(arguments)]
        variants.append((*slots, autograd.builtins.tuple(direction)))
    return functools.reduce(vspace(result).add, [_derivative(point, *arguments, *each) for each in variants])


defvjp_argnums(_derivative, _backward)
defjvp_argnums(_derivative, _forward)
