"""One call of an op on slices: its shapes and dtypes, and the tasks that it needs."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from ..._ir.stages import Kernel, Kind
from ..arrays.axes import AxisLike, broadcast_shape, broadcasts_to, padded, reduced_axes
from ..arrays.dtypes import check_numeric, check_real, floating, precision_for, promote
from .task import Input, Layout, Layouts, Result, Shape, Span, Task

_LIKE_THE_VALUE = "value", "jvp", "g"


def tangent(name: str) -> str:
    """What the tangent of the argument `name` is called among a call's arrays, and in messages."""
    return f"v for {name}"


@functools.lru_cache
def _reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if k in axes else extent for k, extent in enumerate(shape) if keepdims or k not in axes)


@functools.cache
def _reduces_mask(
    kernel: Kernel,
    operands: tuple[tuple[str, str], ...],
    constants: tuple[str, ...],
    results: tuple[str, ...],
) -> bool:
    if "where" not in kernel.names:
        return False
    stages = kernel.resolve([*(name for _, name in operands), *constants, "where"], results)
    return any(stage.kind is Kind.REDUCTION and "where" in stage.takes for stage in stages)


class Scan(NamedTuple):
    """Kernels know only the inclusive scan, front to back.

    `reverse` turns the arrays round. `exclusive` leaves out the last input and the first output, so that the
    rest line up; that one entry is then filled in.
    """

    reverse: bool
    exclusive: bool

    def start(self, name: str) -> int:
        """Where the entries that take part begin, in the operand of this name."""
        return int(self.exclusive and (name in _LIKE_THE_VALUE) != self.reverse)


class Slicing(NamedTuple):
    kernel: Kernel
    operands: tuple[tuple[str, str], ...]  # the kernel's name for each argument
    shape: Shape
    axes: Shape
    dtype: np.dtype
    precision: np.dtype
    reduces: bool = False  # whether the value has one entry for each slice
    keepdims: bool = False
    results: tuple[str, ...] = ("value",)  # what the user gets
    constants: tuple[tuple[str, float], ...] = ()
    averaged: Shape | None = None  # the axes of a mean. Their length gives the constant `share`.
    scan: Scan | None = None
    stacked: tuple[str, ...] = ()  # the directions that have the first axis, which then is the stack's
    total: np.dtype | None = None  # if the user gets the sum of the slices' values, that sum's dtype

    def __hash__(self) -> int:
        """Of the fields that differ most, because every launch looks its plan up by this."""
        return hash((self.kernel, self.shape))

    @property
    def reduced_shape(self) -> Shape:
        return _reduced_shape(self.shape, self.axes, self.keepdims)

    @property
    def value_shape(self) -> Shape:
        return () if self.total is not None else self.reduced_shape if self.reduces else self.shape

    @property
    def value_dtype(self) -> np.dtype:
        return self.dtype if self.total is None else self.total

    @property
    def length(self) -> int:
        return math.prod(self.shape[k] for k in self.axes)

    @property
    def counts_entries(self) -> bool:
        """Whether the op tells an entry that `where` leaves out from one at -inf, as a mean does."""
        return _reduces_mask(self.kernel, self.operands, (*dict(self.constants),), self.results)

    def averaging(self, axes: Shape) -> Slicing:
        count = math.prod(self.shape[k] for k in axes)
        constants = (("share", 1 / count),) if count else (("share", 1), ("mean_of_nothing", math.nan))
        return self._replace(averaged=axes, constants=self.constants + constants)

    def with_stack(self, count: int, directions: tuple[str, ...]) -> Slicing:
        """For `count` of each of the arrays `directions` at once. All else is broadcast along them."""
        return self._replace(
            shape=(count, *self.shape), axes=tuple(k + 1 for k in self.axes), stacked=directions
        )

    def _after_stack(self, ndim: int, lacks: Shape = ()) -> Shape:
        """The axes that a stacked array of `ndim` dimensions lacks: it broadcasts behind its first."""
        present = [k for k in range(1, len(self.shape)) if k not in lacks]
        return (*lacks, *present[: len(present) + 1 - ndim])

    def _is_per_slice(self, name: str) -> bool:
        return self.reduces if name in (*_LIKE_THE_VALUE, *self.results) else name in self.kernel.per_slice

    def _lacks(self, name: str) -> Shape:
        return self.axes if self._is_per_slice(name) and not self.keepdims else ()

    def _start(self, name: str) -> int:
        return self.scan.start(name) if self.scan else 0

    def _sources(self, layouts: Layouts) -> dict[str, str]:
        """The array that each of the kernel's names stands for, of those that there are."""
        sources = {name: name for name in layouts if name in self.kernel.names}
        for argument, name in self.operands:
            sources.pop(argument, None)
            sources |= {
                own: array
                for own, array in ((name, argument), (f"v_{name}", tangent(argument)))
                if array in layouts
            }
        return sources

    def _inputs(self, layouts: Layouts, wanted: tuple[str, ...], sliced: bool) -> tuple[Input, ...]:
        """The arguments, which settle the results' order in memory, and whatever else the stages read."""
        sources, arguments = self._sources(layouts), [name for _, name in self.operands]
        stages = self.kernel.resolve([*sources, *dict(self.constants)], wanted)
        names = dict.fromkeys([*arguments, *(name for stage in stages for name in stage.takes if name)])
        inputs = []
        for name in filter(sources.__contains__, names):
            array, lacks = sources[name], self._lacks(name)
            if array in self.stacked:
                lacks = self._after_stack(len(layouts[array].shape), lacks)
            inputs.append(Input(name, array, lacks, sliced and self._is_per_slice(name), self._start(name)))
        return tuple(inputs)

    def result(self, name: str) -> Result:
        """What later kernels read back is in full precision."""
        dtype = self.dtype if name in ("value", "jvp", *self.results) else self.precision
        if name == "log_size" and dtype.kind == "c":  # the sign takes the phase
            dtype = np.finfo(dtype).dtype
        per_slice = self._is_per_slice(name)
        shape = self.reduced_shape if per_slice else self.shape
        return Result(name, shape, dtype, self._lacks(name), per_slice, self._start(name))

    def _task(self, layouts: Layouts, results: tuple[Result, ...], axes: Shape | None, sliced: bool) -> Task:
        inputs, span = self._inputs(layouts, tuple(each.name for each in results), sliced), None
        if self.scan:
            backward = results[0].name in self.kernel.gradients
            span = Span(max(self.length - self.scan.exclusive, 0), backward != self.scan.reverse)
        averaged = self.averaged or ()
        return Task(
            self.kernel, self.shape, axes, self.precision, inputs, results, self.constants, span, averaged
        )

    def task(self, layouts: Layouts, wanted: tuple[str, ...]) -> Task:
        """For results that are like the value, or are state."""
        if not (self.kernel.has_slices or self.axes):
            return self.elementwise_task(layouts, wanted)
        return self._task(layouts, tuple(map(self.result, wanted)), self.axes, self.kernel.has_slices)

    def elementwise_task(self, layouts: Layouts, wanted: tuple[str, ...]) -> Task:
        """The same where every slice is one entry, and no stage needs to know that."""
        return self._task(
            layouts, tuple(self.result(name)._replace(per_slice=False) for name in wanted), None, False
        )

    def gradient_task(self, layouts: Layouts, wanted: str, like: Layout, state: tuple[str, ...] = ()) -> Task:
        """For a result like an argument, summed over the axes that the argument was broadcast on.

        If there are none, the same launch can make `state`.
        """
        stack = self.shape[: bool(self.stacked)]
        own = stack + padded(like.shape, len(self.shape) - len(stack))
        summed = tuple(k for k, extent in enumerate(self.shape) if own[k] != extent)
        lacks = self._after_stack(1 + len(like.shape)) if stack else ()
        result = Result(
            wanted, stack + like.shape, floating(like.dtype), lacks, bool(summed), self._start(wanted)
        )
        sliced = self.kernel.has_slices and not summed
        return self._task(
            layouts, (result, *map(self.result, state)), self.axes if sliced else summed or None, sliced
        )

    def reductions_for(self, layouts: Layouts, wanted: str) -> tuple[str, ...]:
        """What must be known of each slice before a gradient is summed over other axes than the slices'."""
        stages = self.kernel.resolve([*self._sources(layouts), *dict(self.constants)], [wanted], [wanted])
        return tuple(name for stage in stages if stage.kind is Kind.REDUCTION for name in stage.makes)


def slicing_of(
    kernel: Kernel, operands: dict[str, str], layouts: Layouts, axis: AxisLike, real: bool = True
) -> Slicing:
    """Check and broadcast the arguments. `operands` has the kernel's name for each, given or not."""
    given = [name for name in operands if name in layouts and name != "where"]
    for name in given:
        (check_real if real else check_numeric)(name, layouts[name].dtype)
    shape = broadcast_shape(layouts, given)
    if (where := layouts.get("where")) is not None:
        if where.dtype.kind != "b" and 0 not in where.shape:
            raise TypeError(f"where must be boolean, not {where.dtype}")
        if not broadcasts_to(where.shape, shape):
            raise ValueError(f"where of shape {where.shape} does not broadcast to the input's shape {shape}")
    dtype, axes = promote([layouts[name] for name in given]), reduced_axes(axis, len(shape))
    names = tuple(pair for pair in operands.items() if pair[0] in layouts)
    return Slicing(kernel, names, shape, axes, dtype, precision_for(dtype))
