"""The signature of an op on batches of matrices, and the checks of a call's shapes against it.

A *core* is the matrix, vector or number that an array holds for one *item* of the batch. A signature lists
the cores of the arguments and of the results, as in "(steps,states),(steps-1,states,states)->(steps)int,()".
`int` marks integers, and `bool` booleans, which count as integers. An axis written `rows?` may be left out by
an array that has no batch, and then has length 1. A result that marks the same axis leaves it out too.
"""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple

import numpy as np

from ..._dispatch import Layout, Layouts
from ..._dispatch.arrays.axes import broadcasts_to, common_shape
from ..._dispatch.arrays.dtypes import (
    FLOAT32_INTEGERS,
    FLOAT64,
    INT64,
    check_integers,
    check_real,
    precision_for,
    promote,
)
from ..._dispatch.plans.task import Shape


class CoreAxis(NamedTuple):
    name: str
    fewer: int = 0  # taken off the size of that name, as a sequence has one move fewer than it has steps
    optional: bool = False
    broadcasts: bool = False  # only an axis of the batch does

    def __str__(self) -> str:
        return f"{self.name} - {self.fewer}" if self.fewer else self.name

    def extent(self, sizes: dict[str, int]) -> int:
        return max(sizes[self.name] - self.fewer, 0)


class Core(NamedTuple):
    axes: tuple[CoreAxis, ...]
    integers: bool
    booleans: bool = False

    def shape(self, sizes: dict[str, int]) -> Shape:
        return tuple([axis.extent(sizes) for axis in self.axes])

    def kept(self, ndim: int, sizes: dict[str, int]) -> tuple[CoreAxis, ...]:
        """The axes that an array of `ndim` dimensions has. It leaves out the first that can have length 1."""
        if ndim >= len(self.axes):
            return self.axes
        optional = [k for k, axis in enumerate(self.axes) if axis.optional]
        optional.sort(key=lambda k: (sizes.get(self.axes[k].name, 1) != 1, self.axes[k].name not in sizes))
        omitted = optional[: len(self.axes) - ndim]
        return tuple(axis for k, axis in enumerate(self.axes) if k not in omitted)


class Signature(NamedTuple):
    inputs: dict[str, Core]
    results: tuple[Core, ...]


def _cores(text: str) -> list[Core]:
    def axes(core: str) -> tuple[CoreAxis, ...]:
        found = re.findall(r"(\w+)(?:-(\d+))?(\??)", core)
        return tuple(CoreAxis(name, int(fewer or 0), bool(mark)) for name, fewer, mark in found)

    found = re.findall(r"\((.*?)\)(int|bool)?", text)
    return [Core(axes(core), bool(mark), mark == "bool") for core, mark in found]


@functools.cache
def parse(names: tuple[str, ...], text: str) -> Signature:
    inputs, results = map(_cores, text.split("->"))
    return Signature(dict(zip(names, inputs, strict=True)), tuple(results))


class Batching(NamedTuple):
    """One call of an op on batches of matrices: its shapes and dtypes."""

    signature: Signature
    dtype: np.dtype  # of the floating results
    precision: np.dtype
    batch: Shape
    sizes: dict[str, int]  # of the cores' axes, by name
    kept: dict[str, tuple[CoreAxis, ...]]  # the axes of its core that each given array has
    shapes: dict[str, Shape]  # of every array with its whole core; one that was not given has no batch

    @property
    def items(self) -> int:
        return math.prod(self.batch)

    @property
    def numbers(self) -> int:
        """In all the arguments, once they are broadcast."""
        return self.items * sum(math.prod(core.shape(self.sizes)) for core in self.signature.inputs.values())

    def result_axes(self, core: Core) -> tuple[CoreAxis, ...]:
        present = {axis.name for axes in self.kept.values() for axis in axes}
        return tuple(axis for axis in core.axes if axis.name in present or not axis.optional)

    def results(self, runs: tuple[str, int] | None = None) -> list[Layout]:
        """As the user gets them. A result that lacks the axis cut into `runs` has an entry for each run."""
        layouts = []
        for core in self.signature.results:
            axes = self.result_axes(core)
            by_run = runs[1:] if runs and all(axis.name != runs[0] for axis in axes) else ()
            shape = (*self.batch, *by_run, *(axis.extent(self.sizes) for axis in axes))
            layouts.append(Layout(shape, (), INT64 if core.integers else self.dtype))
        return layouts


BATCHES = "batches"  # among an op's hints, the key of that for batches that do not broadcast


def _spelt(extents: list[object]) -> str:
    return f"({', '.join(map(str, extents))}{',' * (len(extents) == 1)})"


def _mismatch(name: str, shape: Shape, core: Core, axis: CoreAxis, sizes: dict[str, int], source: str) -> str:
    wanted = _spelt([each.extent(sizes) if each.name in sizes else each for each in core.axes])
    return (
        f"{source} has {sizes[axis.name]} {axis.name}, so {name} must end in {wanted}, but has shape {shape}"
    )


def batching_of(signature: Signature, layouts: Layouts, hints: dict[str, str]) -> Batching:
    """Check a call's arrays. `hints` has advice for some of them, should their shapes not fit."""
    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}  # the first array to have each axis
    kept, batches = {}, {}
    for name, core in signature.inputs.items():
        if name not in layouts:
            continue
        shape = layouts[name].shape
        if core.booleans:
            if layouts[name].dtype.kind != "b":
                raise TypeError(f"{name} must be boolean, not {layouts[name].dtype}")
        elif core.integers:
            check_integers(name, layouts[name])
        else:
            check_real(name, layouts[name].dtype)
        kept[name] = axes = core.kept(len(shape), sizes)
        if len(axes) > len(shape):
            known = [axis for axis in core.axes if axis.name in sizes]
            if known:
                raise ValueError(_mismatch(name, shape, core, known[-1], sizes, sources[known[-1].name]))
            raise ValueError(f"{name} must have shape {_spelt(['...', *core.axes])}, not {shape}")
        batches[name], own = shape[: len(shape) - len(axes)], list(shape[len(shape) - len(axes) :])
        remaining = list(axes)
        for axis in core.axes:
            is_kept = axis in remaining[:1]
            extent = own[-len(remaining)] if is_kept else 1
            del remaining[: int(is_kept)]
            sizes.setdefault(axis.name, extent + axis.fewer)
            if axis.extent(sizes) != extent:
                message = _mismatch(name, shape, core, axis, sizes, sources.get(axis.name, name))
                raise ValueError(f"{message}; {hints[name]}" if name in hints else message)
            sources.setdefault(axis.name, name)
    # An axis that only a missing array has is 1 long.
    sizes = {axis.name: 1 for core in signature.inputs.values() for axis in core.axes} | sizes
    batch = common_shape(*batches.values())
    if not all(broadcasts_to(each, batch) for each in batches.values()):
        found = ", ".join(f"{name} has shape {layouts[name].shape}" for name in batches)
        hint = f"; {hints[BATCHES]}" if BATCHES in hints else ""
        raise ValueError(f"the batches do not broadcast: {found}{hint}")
    dtype = promote([layouts[name] for name in batches if not signature.inputs[name].integers])
    counts = any(core.integers for core in (*signature.inputs.values(), *signature.results))
    precision = FLOAT64 if counts and max(sizes.values()) >= FLOAT32_INTEGERS else precision_for(dtype)
    shapes = {name: batches.get(name, ()) + core.shape(sizes) for name, core in signature.inputs.items()}
    return Batching(signature, dtype, precision, batch, sizes, kept, shapes)
