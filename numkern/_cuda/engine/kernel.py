"""Declare a kernel's stages, and plan its launches for one layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from numkern._ir.slices import Launcher, Work
from numkern._ir.stages import Kind, Stage, resolve

from ..runtime import toolkit
from . import geometry, skeleton
from .geometry import Geometry

Decorator = Callable[[Callable[..., Any]], Stage]


def _stage(kind: Kind, makes: tuple[str, ...], **details: Any) -> Decorator:
    return lambda function: replace(
        Stage.of(kind, function, makes), function=toolkit.device(function), **details
    )


def entrywise(*makes: str) -> Decorator:
    """A formula for each entry."""
    return _stage(Kind.ENTRYWISE, makes)


def summed(*makes: str) -> Decorator:
    """A formula for each entry, added up over the slice."""
    return _stage(Kind.SUMMED, makes)


def slicewise(*makes: str) -> Decorator:
    """A formula for each slice."""
    return _stage(Kind.SLICEWISE, makes)


def fold(*makes: str, merge: Callable[..., Any], empty: tuple[float, ...]) -> Decorator:
    """Reduces one thread's fragments. `merge` takes an earlier state's fields, then a later one's."""
    return _stage(Kind.FOLD, makes, merge=merge, empty=empty)


def scan(carry: dict[str, float], writes: tuple[str, ...], merge: Callable[..., Any]) -> Decorator:
    """One step of a scan: from the `carry` and an entry, to the next carry and then what it `writes`."""
    return _stage(Kind.SCAN, tuple(carry), merge=merge, empty=tuple(carry.values()), writes=writes)


def _flat(nested: Any) -> Iterator[Any]:
    """The scalars of nested tuples, in the order that a kernel's parameters have them."""
    for item in nested:
        yield from _flat(item) if isinstance(item, tuple) else (item,)


def _constants(work: Work) -> tuple[float, ...]:
    return tuple(float(number) for _, number in work.constants)


def _launches(shape: Geometry, reductions: int, writes_entries: bool) -> list[tuple[int, tuple[int, ...]]]:
    """The blocks of each launch, and its `Grid` after the address of the partial results."""
    parts = shape.grid.parts
    # With parts, each reduction is a launch. The last launch needs a block for each only to store entries.
    phases = [(phase, parts) for phase in range(reductions if parts > 1 else 0)]
    launches = []
    for phase, block_parts in (*phases, (reductions, parts if writes_entries else 1)):
        blocks = shape.slice_blocks * block_parts
        for first in range(0, blocks, geometry.LARGEST_GRID):
            grid = shape.grid._replace(first_block=first, phase=phase, block_parts=block_parts)
            launches.append((min(blocks - first, geometry.LARGEST_GRID), tuple(_flat(grid[1:]))))
    return launches


class Kernel:
    """Stages that run in order, fused into one `@cuda.jit` kernel for each set of operands."""

    def __init__(self, *stages: Stage) -> None:
        self._stages = stages
        self._loaded: dict[tuple[Any, ...], Any] = {}

    def _function(self, work: Work, stages: list[Stage], shape: Geometry, gpu: Any) -> Any:
        ranks = len(shape.grid.kept_extents), len(shape.grid.outer_extents)
        variant = (
            work.kernel,
            work.precision,
            work.operands,
            shape.fragment,
            shape.pack,
            shape.mirrored,
            ranks,
        )
        if (gpu, variant) not in self._loaded:
            label = f"{work.kernel.replace('.', '_')}_{work.precision}"
            write = functools.partial(skeleton.write_kernel, work, stages, shape)
            arguments = shape.grid, shape.accesses, _constants(work)
            binary = toolkit.build(label, variant, write, arguments, geometry.LARGEST_BLOCK, gpu.capability())
            self._loaded[gpu, variant] = gpu.load(binary)
        return self._loaded[gpu, variant]

    def plan(self, work: Work, gpu: Any) -> Launcher:
        stages = resolve(self._stages, work)
        reductions, scanning = skeleton.reductions(stages), stages[-1].kind is Kind.SCAN
        writes_entries = any(operand.written and not operand.per_slice for operand in work.operands)
        shape = geometry.choose(work, 1 if scanning else len(reductions) + writes_entries, scanning)
        function, launches = (
            self._function(work, stages, shape, gpu),
            _launches(shape, len(reductions), writes_entries),
        )
        fields = sum(len(stage.makes) for stage in reductions) if shape.grid.parts > 1 else 0
        strides, constants = [tuple(_flat(access[1:])) for access in shape.accesses], _constants(work)

        def launch(arrays: tuple[Any, ...]) -> None:
            # The pool hands this memory out again only in stream order, so it need not outlive the call.
            scratch = gpu.scratch(fields * work.slices * shape.grid.parts, work.precision) if fields else None
            partials = gpu.address(scratch) if fields else 0
            accesses: list[int] = []
            for array, offset, fixed in zip(arrays, work.offsets, strides, strict=True):
                accesses += gpu.address(array) + offset, *fixed
            for blocks, grid in launches:
                gpu.launch(function, blocks, shape.threads, (partials, *grid, *accesses, *constants))

        return launch
