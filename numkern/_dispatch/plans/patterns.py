"""Lower a task on slices once for all arrays of one pattern. `shortcuts.py` says what that is."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._cpu.planning import SERIAL_BYTES, plan_any_size
from ..._ir.matrices import packed_strides
from ..._ir.placeholders import picker
from ..._ir.slices import Launcher, Work
from ..arrays.arguments import PLANS_KEPT
from ..devices import CPU
from .lowering import in_order, lower
from .shortcuts import arrangement, like
from .task import Layout, Layouts, Shape, Task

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


class PatternPlan:
    """The CPU's plan for small work, learnt from one `task` on `layouts`, whose pattern has `extents`."""

    def __init__(self, task: Task, layouts: Layouts, extents: Shape) -> None:
        work, self.inputs, results, order = lower(task, layouts)
        self._launcher_for = plan_any_size(work)
        if self._launcher_for is None:
            return
        self._given = (*self.inputs, "out") if "out" in layouts else self.inputs
        self._makers = [_makers(layout, extents) for layout in results["out" in layouts :]]
        self._lengths = _lengths(work, [task.shape[k] for k in order], extents)
        self._offsets = (0,) * len(work.operands)
        self._turned = [axis.reduced for axis in work.axes].index(True) if any(work.offsets) else None
        operands = [*(layouts[name] for name in self.inputs), *results]
        self._strides = picker(_stride_places(work, operands, self._turned))

    def _backward(self, strides: Shape, turned: int, length: int) -> Shape:
        """The strides and then the offsets of a scan that starts at the last entry."""
        start, stop = turned * len(self._offsets), (turned + 1) * len(self._offsets)
        along = strides[start:stop]
        return (*strides[:start], *[-s for s in along], *strides[stop:], *[(length - 1) * s for s in along])

    def at(
        self, arrays: dict[str, Any], extents: Shape, constants: Iterable[float]
    ) -> tuple[Launcher, list[Maker]] | None:
        """For other arrays or layouts: the launcher, and the makers of the results apart from `out`.

        None for work that deserves a plan of its own.
        """
        if self._launcher_for is None:
            return None
        lengths, makers, turned = self._lengths(extents), [], self._turned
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
        launch = self._launcher_for(lengths, steps, constants)
        return (launch, makers) if launch else None


@functools.lru_cache(PLANS_KEPT)
def _learnt(pattern: tuple[Any, ...]) -> list[PatternPlan]:
    """Empty until a task of this pattern has been lowered."""
    return []


def plan_by_pattern(task: Task, layouts: Layouts) -> tuple[Launcher, tuple[str, ...], list[Maker]] | None:
    """With the arrays to pass the launcher first. None unless the task is small, and covers whole axes."""
    if task.span is not None or math.prod(task.shape) * task.precision.itemsize >= SERIAL_BYTES:
        return None
    pattern: tuple[Any, ...] = task.kernel, len(task.shape), task.axes, task.precision, task.inputs
    extents: Shape = 0, 1, *task.shape
    for result in task.results:
        pattern += result.name, len(result.shape), result[2:]
        extents += result.shape
    for name, layout in layouts.items():
        shape, strides, dtype, _ = layout
        pattern += (
            name,
            len(shape),
            dtype,
            strides == packed_strides(shape, dtype.itemsize) or arrangement(layout),
        )
        extents += shape
    constants = dict(task.constants)
    if not (learnt := _learnt((pattern, *constants, *map(extents.index, extents)))):
        learnt.append(PatternPlan(task, layouts, extents))
    found = learnt[0].at(layouts, extents, constants.values())
    return found and (found[0], learnt[0].inputs, found[1])
