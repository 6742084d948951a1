"""Declare a kernel's stages, and plan its launches for one layout."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .._stages import Kind, Stage, resolve
from .._work import Launcher, Work
from . import geometry, skeleton, toolkit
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


def _flat(nested: Any) -> Iterator[Any]:
    """The scalars of nested tuples, in the order that a kernel's parameters have them."""
    for item in nested:
        yield from _flat(item) if isinstance(item, tuple) else (item,)


class Kernel:
    """Stages that run in order, fused into one `@cuda.jit` kernel for each set of operands."""

    def __init__(self, *stages: Stage) -> None:
        self._stages = stages
        self._loaded: dict[tuple[Any, ...], Any] = {}

    def _function(self, work: Work, stages: list[Stage], shape: Geometry, gpu: Any) -> Any:
        ranks = len(shape.grid.kept_extents), len(shape.grid.outer_extents)
        variant = work.kernel, work.precision, work.operands, shape.fragment, shape.pack, ranks
        if (gpu, variant) not in self._loaded:
            label = f"{work.kernel.replace('.', '_')}_{work.precision}"
            write = functools.partial(skeleton.write_kernel, work, stages, shape.fragment, shape.pack)
            arguments = shape.grid, shape.accesses
            binary = toolkit.build(label, variant, write, arguments, geometry.LARGEST_BLOCK, gpu.capability())
            self._loaded[gpu, variant] = gpu.load(binary)
        return self._loaded[gpu, variant]

    def plan(self, work: Work, gpu: Any) -> Launcher:
        stages = resolve(self._stages, work.operands)
        reductions = skeleton.reductions(stages)
        writes_entries = any(operand.written and not operand.per_slice for operand in work.operands)
        shape = geometry.choose(work, len(reductions) + writes_entries)
        function, grid, last_phase = self._function(work, stages, shape, gpu), shape.grid, len(reductions)

        # With parts, each reduction is a launch. The last launch needs them all only to store entries.
        grids = [grid._replace(phase=phase) for phase in range(last_phase if grid.parts > 1 else 0)]
        launches = [(each, shape.slice_blocks * grid.parts, grid.parts) for each in grids]
        final_parts = grid.parts if writes_entries else 1
        launches.append((grid._replace(phase=last_phase), shape.slice_blocks * final_parts, final_parts))
        fields = sum(len(stage.makes) for stage in reductions) if grid.parts > 1 else 0
        steps = [
            (
                min(blocks - first, geometry.LARGEST_GRID),
                tuple(_flat(each._replace(first_block=first, block_parts=parts)[1:])),
            )
            for each, blocks, parts in launches
            for first in range(0, blocks, geometry.LARGEST_GRID)
        ]
        strides = [tuple(_flat(access[1:])) for access in shape.accesses]

        def launch(arrays: tuple[Any, ...]) -> None:
            # The pool hands this memory out again only in stream order, so it need not outlive the call.
            partials = gpu.scratch(fields * work.slices * grid.parts, work.precision) if fields else None
            accesses: tuple[int, ...] = ()
            for array, fixed in zip(arrays, strides, strict=True):
                accesses += (gpu.address(array), *fixed)
            for blocks, fixed in steps:
                gpu.launch(
                    function,
                    blocks,
                    shape.threads,
                    (gpu.address(partials) if fields else 0, *fixed, *accesses),
                )

        return launch
