"""An op on slices, run on groups. `packed.py` does that for any groups, and `in_runs.py` sooner for some."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numkern._dispatch import Arguments, Slicing
from numkern._dispatch.arrays.dtypes import FLOAT64, floating
from numkern._dispatch.arrays.out import deliver
from numkern._dispatch.plans.task import Shape
from numkern._ir.typing import Array
from numkern._op_types.groups import Groups

from ...._dispatch.arrays.axes import AxisLike
from ...linearize import Rule
from ...rule import SeparateGradients
from ..rule import SliceRule, summed_to


def grouped_axis(slicing: Slicing, groups: Groups, axis: AxisLike) -> int:
    if slicing.dtype.kind == "c":
        raise TypeError(f"groups is for real input, not {slicing.dtype}")
    if isinstance(axis, tuple):
        raise TypeError(f"axis must be one integer with groups, not {axis}")
    if len(slicing.axes) != 1:
        raise ValueError(
            f"groups splits one axis, which axis must name, but the input has shape {slicing.shape}"
        )
    if groups.size != slicing.length:
        raise ValueError(
            f"groups is for {groups.size} entries, but axis {slicing.axes[0]} has {slicing.length}"
        )
    return slicing.axes[0]


class GroupedRule(SeparateGradients):
    """The rule of an op on groups. `dense` makes the op's rule for dense slices."""

    def __init__(
        self,
        arguments: Arguments,
        slicing: Slicing,
        differentiable: tuple[str, ...],
        dense: Callable[..., SliceRule],
        groups: Groups,
        axis: int,
    ) -> None:
        self.arguments, self.differentiable, self._slicing = arguments, differentiable, slicing
        self._device, self._groups, self._dense = arguments.device, groups, dense
        self._axis = axis
        self._stack: Shape = ()
        before, after = slicing.shape[:axis], slicing.shape[axis + 1 :]
        self._sides = math.prod(before), math.prod(after)
        self.value_shape = (*before, groups.count, *after) if slicing.reduces else slicing.shape
        # An integer argument's gradient is float64, and as accurate.
        strong = [
            floating(x.dtype)
            for name, x in arguments.arrays.items()
            if name not in (*arguments.weak, "where")
        ]
        self._precision = FLOAT64 if FLOAT64 in strong else slicing.precision

    @abc.abstractmethod
    def _results(self, keep_state: bool) -> list[Array]:
        """As new arrays of the device's."""

    @abc.abstractmethod
    def _derive(self, derivative: str, arguments: Arguments, *name: str) -> Any:
        """Of the value's shape or, for a `name`, of the broadcast arguments'."""

    def _shape(self, per_group: bool) -> Shape:
        return self.value_shape if per_group else self._slicing.shape

    def _needs_a_mask(self) -> bool:
        """A mean must not count the padding, which only `where` can tell from an entry at -inf."""
        return self._slicing.counts_entries and "where" not in self.arguments.arrays

    def _derived_dtype(self, *name: str) -> np.dtype:
        """A gradient that is still to be summed keeps all its digits."""
        if not name:
            return self._slicing.dtype
        like = self.arguments.arrays[name[0]]
        return floating(like.dtype) if like.shape == self._slicing.shape else self._precision

    def results(self, out: Any = None, keep_state: bool = False) -> Any:
        """What the op itself returns."""
        first, *others = self._results(keep_state)
        answer = deliver(self.arguments, first, out)
        return (answer, *map(self.arguments.give, others)) if others else answer

    def value(self) -> Any:
        return self.results(keep_state=True)

    def stacked(self, count: int) -> Rule:
        twin = copy.copy(self)
        twin._stack = (count,)
        return twin

    def _gradient(self, derivative: str, arguments: Arguments, name: str, out: Any) -> Any:
        gradient, like = self._derive(derivative, arguments, name), arguments.arrays[name]
        if like.shape == self._slicing.shape:
            return deliver(arguments, gradient, out)
        return summed_to(arguments, gradient, like, len(self._stack), out)

    def vjp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._gradient("vjp", arguments, name, out)

    def hvp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._gradient("hvp", arguments, name, out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return deliver(arguments, self._derive("jvp", arguments), out)
