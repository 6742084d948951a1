"""Plan a task on slices for all plain calls of one pattern. `shortcuts.py` says what those are."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._cpu.planning import plan_any_size
from ..._ir.placeholders import picker
from ..._ir.slices import Launcher, Work
from ..arrays.arguments import layouts_from, layouts_key
from ..devices import CPU
from .launch import exact_plan
from .lowering import in_order, lower
from .shortcuts import Family, Shortcut, Values, like
from .task import Layout, Shape, Task

Maker = Callable[[], Any]


def _lengths(work: Work, closest_first: list[int], extents: Shape) -> Callable[[Shape], Shape]:
    """From the extents of another call to those of its work, which merges some of the task's axes."""
    left, merges = (extent for extent in closest_first if extent > 1), []
    for axis in work.axes:
        factors: list[int] = []
        while math.prod(factors) < axis.extent:
            factors.append(next(left))
        merges.append(factors)
    if all(len(factors) <= 1 for factors in merges):
        return like(map(math.prod, merges), extents)
    picks = [like(factors, extents) for factors in merges]
    return lambda extents: tuple([math.prod(pick(extents)) for pick in picks])


def _stride_places(work: Work, layouts: list[Layout], turned: int | None) -> Iterator[int]:
    """Where the work's strides are, among 0 and then the operands' own. Axis `turned` runs backwards."""
    own = [
        (operand, stride) if extent > 1 else None
        for operand, layout in enumerate(layouts)
        for extent, stride in zip(layout.shape, layout.strides, strict=True)
    ]
    for k, axis in enumerate(work.axes):
        for operand, stride in enumerate(axis.strides):
            yield 1 + own.index((operand, -stride if k == turned else stride)) if stride else 0


def _makers(layout: Layout, extents: Shape) -> Callable[[Shape], Maker]:
    """From the extents of another call to what allocates a result like this one there."""
    shape, dtype = like(layout.shape, extents), layout.dtype
    order = sorted(range(len(layout.shape)), key=lambda k: (layout.strides[k], layout.shape[k]))
    longer = [k for k in order if layout.shape[k] > 1]
    if longer == sorted(longer, reverse=True):
        return lambda extents: partial(np.empty, shape(extents), dtype)
    return lambda extents: CPU.allocator(in_order(shape(extents), dtype, order))


class Plans:
    """Plans of the task `describe(layouts, *options)`, learnt from one call's `arrays` and `extents`.

    Of its constants, only the `share` of a mean may depend on the extents.
    """

    def __init__(
        self,
        describe: Callable[..., Task],
        options: tuple[Hashable, ...],
        arrays: dict[str, Any],
        extents: Shape,
    ) -> None:
        self._exact = partial(exact_plan, describe, options)
        task = describe(layouts := layouts_from((), layouts_key(arrays)), *options)
        work, self.inputs, results, order = lower(task, layouts)
        self.in_place, self._launcher_for = task.in_place, plan_any_size(work)
        if self._launcher_for is None:
            return
        self._given = (*self.inputs, "out") if "out" in arrays else self.inputs
        self._makers = [_makers(layout, extents) for layout in results["out" in arrays :]]
        self._lengths = _lengths(work, [task.shape[k] for k in order], extents)
        self._offsets = (0,) * len(work.operands)
        self._turned = [axis.reduced for axis in work.axes].index(True) if any(work.offsets) else None
        operands = [*(layouts[name] for name in self.inputs), *results]
        self._strides = picker(_stride_places(work, operands, self._turned))
        self._constants = dict(task.constants)
        self._averaged = like((task.shape[k] for k in task.averaged), extents) if task.averaged else None

    def _backward(self, strides: Shape, turned: int, length: int) -> Shape:
        """The strides and then the offsets of a scan that starts at the last entry."""
        start, stop = turned * len(self._offsets), (turned + 1) * len(self._offsets)
        along = strides[start:stop]
        return (*strides[:start], *[-s for s in along], *strides[stop:], *[(length - 1) * s for s in along])

    def at(self, arrays: dict[str, Any], extents: Shape) -> tuple[Launcher, list[Maker]]:
        """For another call, the launcher and the makers of its results apart from `out`."""
        if self._launcher_for is None:
            return self._exact(arrays)
        lengths, makers, constants, turned = self._lengths(extents), [], self._constants, self._turned
        own: Shape = (0,)
        for name in self._given:
            own += arrays[name].strides
        for maker_at in self._makers:
            makers.append(make := maker_at(extents))
            own += make().strides
        strides = self._strides(own)
        steps = (
            strides + self._offsets if turned is None else self._backward(strides, turned, lengths[turned])
        )
        if self._averaged:
            constants = constants | {"share": 1 / math.prod(self._averaged(extents))}
        launch = self._launcher_for(lengths, steps, constants.values())
        return (launch, makers) if launch else self._exact(arrays)


def value_family(plans: Plans, places: dict[str, int], general: Shortcut) -> Family:
    """What `dispatch` does. The arrays have `places` among the values, and `general` takes any call."""
    pick, out_place = picker(places[name] for name in plans.inputs), places.get("out", -1)

    def family(values: Values, extents: Shape) -> Shortcut:
        launch, makers = plans.at({name: values[k] for name, k in places.items()}, extents)
        make: Maker = makers[0] if makers else tuple

        def to_one(values: Values) -> Any:
            launch((*pick(values), result := make()))
            return result if result.ndim else result[()]

        def to_several(values: Values) -> Any:
            launch((*pick(values), *(results := [make() for make in makers])))
            return tuple([result if result.ndim else result[()] for result in results])

        def to_out(values: Values) -> Any:
            inputs, out = pick(values), values[out_place]
            if not out.flags.writeable or makers:
                return general(values)
            for array in inputs:
                if not (plans.in_place and array is out) and np.may_share_memory(array, out):
                    return general(values)
            launch((*inputs, out))
            return out

        return to_out if "out" in places else to_one if len(makers) == 1 else to_several

    return family
