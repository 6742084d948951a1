"""A function and all its derivatives as one family of *forms*, which is closed under differentiation.

The derivative of order `k` is a form with `k + 1` *slots*, and is linear in each: first a cotangent, then `k`
tangents. Filling all but one gives an array for the open one. With the cotangent open that is the value or a
`jvp`, and with a tangent open a `vjp` or an `hvp`. Differentiating by a slot keeps the order, and
differentiating by the point adds a slot.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._dispatch import Layout
from .._dispatch.arrays.dtypes import floating
from .._ops.sparse_rows import SparseRows
from .._runtime.numpy_warnings import NoWarnings
from .functions import Arrays, Function, Linear, Names

COTANGENT = ("g",)  # the names in the first slot
Slots = dict[int, Arrays]  # the filled ones, by their number


def _dense(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.toarray() if isinstance(each, SparseRows) else each for each in gradients)


def _second_tangent(linear: Linear, v: tuple[Any, ...], w: tuple[Any, ...]) -> Any:
    """The derivative of `jvp(v)` along `w`. It is the transpose of `hvp`, so it takes one for each entry."""
    with NoWarnings():
        # NaN from the other entries' inputs must be left out of the sums, so these say where it belongs.
        undefined = np.isnan(linear.jvp(v)) | np.isnan(linear.jvp(w))
        result, unit = np.full_like(linear.value, np.nan), np.zeros_like(linear.value)
        for index in map(tuple, np.argwhere(~undefined)):
            unit[index] = 1
            result[index] = sum(map(np.nansum, map(np.multiply, _dense(linear.hvp(unit, v)), w)))
            unit[index] = 0
    return result[()]


def derivative(linear: Linear, g: Any, tangents: Sequence[tuple[Any, ...]], out: Any = None) -> Any:
    """The form with these slots filled. A `g` of None is open, and otherwise one more tangent is."""
    match g, tangents:
        case None, []:
            return linear.value
        case None, [v]:
            return linear.jvp(v, out=out)
        case None, [v, w]:
            return _second_tangent(linear, v, w)
        case _, []:
            return _dense(linear.vjp(g, out=out))
        case _:
            return _dense(linear.hvp(g, tangents[0], out=out))


@dataclass(frozen=True)
class Form:
    """A function, or one of its derivatives.

    Its operands are the function's arrays, and then those of each filled slot.
    """

    function: Function
    slots: tuple[Names, ...] = (COTANGENT,)  # a tangent's slot names the arrays that it moves
    open: int = 0

    def __str__(self) -> str:
        kinds = ("vjp", "hvp") if self.open else ("jvp", "jvp of jvp")
        return f"{kinds[self.order - 1]} of {self.function.name}" if self.order else self.function.name

    @property
    def order(self) -> int:
        return len(self.slots) - 1

    @property
    def wrt(self) -> Names:
        moved = set(itertools.chain(*self.slots[1:]))
        return tuple(name for name in self.function.names if name in moved)

    def require(self, is_evaluated: bool = True) -> None:
        """A host may pass through a `jvp` that it never evaluates, on its way to the transpose."""
        is_forward = is_evaluated and self.order > 0 and self.open == 0
        if missing := self.function.lacks(self.order, is_forward, self.wrt):
            raise NotImplementedError(f"{self.function.name} has no {missing}")

    def require_another_order(self) -> None:
        replace(self, slots=(*self.slots, ())).require(is_evaluated=False)

    def split(self, operands: Sequence[Any]) -> tuple[Arrays, Slots]:
        rest = iter(operands)
        arrays = {name: next(rest) for name in self.function.names}
        filled = (k for k in range(len(self.slots)) if k != self.open)
        return arrays, {k: {name: next(rest) for name in self.slots[k]} for k in filled}

    def filled(self, arrays: Arrays, slots: Slots, open_names: Names | None = None) -> tuple[Form, list[Any]]:
        """The form of this function that has these slots filled, with its operands.

        The open one is the first that is missing. It keeps its names unless it is new.
        """
        opened = next(k for k in itertools.count() if k not in slots)
        names = {k: tuple(each) for k, each in slots.items()} | {opened: open_names or self.slots[opened]}
        form = replace(self, slots=tuple(names[k] for k in sorted(names)), open=opened)
        form.require(is_evaluated=False)
        return form, [*arrays.values(), *(x for k in sorted(slots) for x in slots[k].values())]

    def layouts(self, arrays: Arrays) -> list[Layout]:
        """Of the results, from stand-ins for the function's arrays."""
        if self.open == 0:
            return self.function.layouts(arrays)
        return [
            Layout(arrays[name].shape, (), floating(arrays[name].dtype)) for name in self.slots[self.open]
        ]

    def derive(self, linear: Linear, arrays: Arrays, slots: Slots, outs: Sequence[Any] | None) -> list[Any]:
        """The results of a form of order 1 or 2. They may have been stored in `outs`."""
        wrt, wanted = self.wrt, self.slots[self.open]
        tangents = [
            tuple(slot[name] if name in slot else np.zeros_like(arrays[name]) for name in wrt)
            for k, slot in slots.items()
            if k
        ]
        if self.open == 0:
            return [derivative(linear, None, tangents, outs and outs[0])]
        found = derivative(linear, slots[0]["g"], tangents, tuple(outs) if outs and wanted == wrt else None)
        return [found[wrt.index(name)] for name in wanted]
