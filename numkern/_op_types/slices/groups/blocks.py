"""An op on groups whose arguments broadcast: it runs on blocks of the other axes, one after another.

The other rules need each argument at the full shape, which a `bias` can make far larger than they are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from numkern._dispatch import Arguments, Slicing
from numkern._dispatch.arrays.axes import before_last
from numkern._dispatch.arrays.dtypes import floating
from numkern._dispatch.arrays.out import deliver
from numkern._dispatch.devices import CPU, empty
from numkern._dispatch.plans.task import Shape
from numkern._ir.typing import Array
from numkern._op_types.groups import Groups

from ...._dispatch.arrays.axes import AxisLike
from ...linearize import Rule
from ..rule import SliceRule, summed_to
from .grouped import GroupedRule, grouped_axis
from .in_runs import RunsRule, lie_in_runs
from .packed import PackedRule

# Entries that a block may always have: what fits the CPU's cache, or keeps a GPU busy.
_CPU_BLOCK, _GPU_BLOCK = 2**17, 2**23
_SHARE_OF_LARGEST = 8  # or the largest argument's size over this, if that is more

Arrays = dict[str, Array]


def _in_one_piece(
    arguments: Arguments,
    slicing: Slicing,
    differentiable: tuple[str, ...],
    dense: Callable[..., SliceRule],
    groups: Groups,
    axis: int,
) -> GroupedRule:
    rule = RunsRule if lie_in_runs(arguments, slicing, groups, axis) else PackedRule
    return rule(arguments, slicing, differentiable, dense, groups, axis)


def _block_entries(arguments: Arguments, groups: Groups) -> int:
    largest = max(math.prod(x.shape) for x in arguments.arrays.values())
    return max(
        _CPU_BLOCK if arguments.device is CPU else _GPU_BLOCK, largest // _SHARE_OF_LARGEST, groups.size
    )


def _is_broadcast(array: Array, axis: int) -> bool:
    """`axis` counts from the end."""
    return len(array.shape) < -axis or array.shape[axis] == 1


def _part(array: Array, axis: int, places: slice) -> Array:
    return array if _is_broadcast(array, axis) else before_last(array, -1 - axis, places)


class _BlockedRule(GroupedRule):
    def _fill(
        self,
        compute: Callable[[GroupedRule, Arguments, Sequence[Array]], None],
        arrays: Arrays,
        shape: Shape,
        targets: Sequence[Array],
    ) -> None:
        """Halve the slowest axis until a block is small. A gradient's sum over blocks is then pairwise."""
        if math.prod(shape) <= _block_entries(self.arguments, self._groups):
            own = self.arguments.replaced({name: arrays[name] for name in self.arguments.arrays})
            slicing = self._slicing._replace(shape=shape)
            rule = _in_one_piece(own, slicing, self.differentiable, self._dense, self._groups, self._axis)
            compute(rule, own.replaced(arrays), targets)
            return
        cut = next(k for k, extent in enumerate(shape) if extent > 1 and k != self._axis)
        axis, middle = cut - len(shape), shape[cut] // 2

        def fill_half(start: int, stop: int, targets: Sequence[Array]) -> None:
            part = functools.partial(_part, axis=axis, places=slice(start, stop))
            half = (*shape[:cut], stop - start, *shape[cut + 1 :])
            self._fill(compute, {name: part(x) for name, x in arrays.items()}, half, [*map(part, targets)])

        fill_half(0, middle, targets)
        if _is_broadcast(total := targets[0], axis):
            fill_half(middle, shape[cut], [later := empty(self._device, total.shape, total.dtype)])
            total[...] = total + later
        else:
            fill_half(middle, shape[cut], targets)

    def _by_blocks(
        self,
        compute: Callable[[GroupedRule, Arguments, Sequence[Array]], None],
        arguments: Arguments,
        targets: list[Array],
    ) -> list[Array]:
        """`compute(rule, arguments, targets)` stores a block's results."""
        with self._device.computing():
            arrays = {name: self._device.convert(x, x.dtype) for name, x in arguments.arrays.items()}
            self._fill(compute, arrays, self._slicing.shape, targets)
        return targets

    def _like_the_value(self) -> Array:
        return empty(self._device, self.value_shape, self._slicing.dtype)

    def _results(self, keep_state: bool) -> list[Array]:
        def compute(rule: GroupedRule, _: Arguments, targets: Sequence[Array]) -> None:
            for result, target in zip(rule._results(keep_state=False), targets, strict=True):
                self._device.copy(result, target)

        return self._by_blocks(
            compute, self.arguments, [self._like_the_value() for _ in self._slicing.results]
        )

    def _derive(self, derivative: str, arguments: Arguments, *name: str) -> Array:
        """A gradient is already summed to its argument's shape."""

        def compute(rule: GroupedRule, block: Arguments, targets: Sequence[Array]) -> None:
            derived, (target,) = rule._derive(derivative, block, *name), targets
            if derived.shape == target.shape:
                self._device.copy(derived, target)
            else:
                summed_to(block, derived, target, 0, target)

        shape = arguments.arrays[name[0]].shape if name else self.value_shape
        return self._by_blocks(compute, arguments, [empty(self._device, shape, self._derived_dtype(*name))])[
            0
        ]

    def _gradient(self, derivative: str, arguments: Arguments, name: str, out: Any) -> Any:
        gradient, dtype = self._derive(derivative, arguments, name), floating(arguments.arrays[name].dtype)
        with self._device.computing():
            return deliver(arguments, self._device.convert(gradient, dtype), out)

    def stacked(self, count: int) -> Rule:
        return Rule.stacked(self, count)


def grouped_rule(
    arguments: Arguments,
    slicing: Slicing,
    differentiable: tuple[str, ...],
    dense: Callable[..., SliceRule],
    groups: Groups,
    axis: AxisLike,
) -> GroupedRule:
    """The rule that suits this call. `dense` makes the op's rule for dense slices."""
    axis = grouped_axis(slicing, groups, axis)
    blocked = math.prod(slicing.shape) > _block_entries(arguments, groups) and any(
        x.shape != slicing.shape for x in arguments.arrays.values()
    )
    return (_BlockedRule if blocked else _in_one_piece)(
        arguments, slicing, differentiable, dense, groups, axis
    )
