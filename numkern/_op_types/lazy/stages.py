"""An op's own stages, on the tiles of one block."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ..._dispatch import Layouts, Out, Slicing, Task
from ..._dispatch.plans.task import Shape
from ..._ir.stages import Kernel
from ..._ir.typing import Array
from .blocks import Block
from .contracting import Arrays, on_device
from .tiles import LazyTiles, Tiles


def _describe(
    layouts: Layouts,
    whole: Slicing,
    kernel: Kernel | None,
    tiles: tuple[str, ...],
    shape: Shape,
    axis: int,
    precision: np.dtype,
    wanted: tuple[str, ...],
) -> Task:
    """The task on one block, whose arrays have the kernel's own names and keep all their axes."""
    slicing = whole._replace(
        kernel=kernel or whole.kernel,
        operands=tuple((name, name) for name in tiles),
        shape=shape,
        axes=(len(shape) + axis,),
        dtype=precision,
        precision=precision,
        keepdims=True,
        total=None,
    )
    return slicing.task(layouts, wanted)


class BlockStages:
    """Runs an op's stages on one block.

    `slicing` is that of the whole op, and `operands` go by the kernel's names.

    The op keeps `state` for this block from one pass to the next. It starts empty.
    """

    def __init__(self, block: Block, slicing: Slicing, operands: dict[str, Tiles], state: Arrays) -> None:
        self.block, self._operands, self._state, self._whole = block, operands, state, slicing
        self.shape = (1, *block.shape[1:])  # without the stack

    @cached_property
    def _tiles(self) -> Arrays:
        tiles = {name: each.tile(self.block) for name, each in self._operands.items()}
        for each in self._operands.values():
            if isinstance(each, LazyTiles) and each.diagonal is not None and self._whole.counts_entries:
                kept = each.kept(self.block)
                tiles["where"] = (
                    kept & self.block.device.convert(tiles["where"], kept.dtype) if "where" in tiles else kept
                )
        return tiles

    @cached_property
    def tangents(self) -> Arrays:
        changes = ((name, each.tangent(self.block)) for name, each in self._operands.items())
        return {f"v_{name}": change for name, change in changes if change is not None}

    def _options(
        self, shape: Shape, wanted: tuple[str, ...], kernel: Kernel | None = None
    ) -> tuple[Any, ...]:
        whole = self.block.whole
        return self._whole, kernel, tuple(self._tiles), shape, whole.axis, whole.precision, wanted

    def run(self, wanted: tuple[str, ...], **others: Array) -> Arrays:
        """These results, as new arrays. `others` are directions, or what is known of the slices."""
        options = self._options(self.block.shape if others else self.shape, wanted)
        made = on_device(self.block.device, self._tiles | others).run(_describe, options)
        return dict(zip(wanted, made, strict=True))

    def fill(self, wanted: str, target: Array, kernel: Kernel | None = None, /, **others: Array) -> Array:
        """The same, for one result. Its `target` may be an operand.

        Another `kernel` may stand in for the op's.
        """
        shape = (target.shape[0], *self.shape[1:])
        operands = on_device(self.block.device, self._tiles | others)
        operands.fill(_describe, self._options(shape, (wanted,), kernel), target)
        return target

    def _spare(self, shape: Shape) -> Array | None:
        made = (self._tiles[name] for name, each in self._operands.items() if isinstance(each, LazyTiles))
        return next((tile for tile in made if tile.shape == shape), None)

    def spare_tile(self, shape: Shape) -> Array:
        """For the last result that needs the tiles. It takes the place of one, which is in the cache."""
        spare = self._spare(shape)
        return self.block.new_tile(shape) if spare is None else spare

    @property
    def _summary_names(self) -> tuple[str, ...]:
        return self._whole.results * self._whole.reduces + self._whole.kernel.state

    def summary(self) -> Arrays:
        """What the derivatives need to know of each slice, with a reduction's results."""
        if not self._state:
            self._state |= self.run(self._summary_names)
        return self._state

    def summarise_into(self, wanted: str, target: Array, **others: Array) -> Array:
        """`fill`. The same launch makes the summary, unless that is known, while each slice is cached."""
        if self._state:
            return self.fill(wanted, target, **others, **self.state)
        operands, names = on_device(self.block.device, self._tiles | others), self._summary_names
        options = self._options(self.shape, (wanted, *names))
        _, *made = operands.run_into(_describe, options, Out(operands.arguments, target))
        self._state |= zip(names, made, strict=True)
        return target

    @property
    def state(self) -> Arrays:
        summary = self.summary()
        return {name: summary[name] for name in self._whole.kernel.state}

    def wanted(self) -> dict[str, Tiles]:
        """The operands that the pass makes a gradient for."""
        return {name: each for name, each in self._operands.items() if each.is_wanted(self.block)}

    def backward(self, g: Array) -> None:
        """Add the gradients for this cotangent of the op's value. This uses up the tiles."""
        wanted, block = self.wanted(), self.block
        for number, (name, operand) in enumerate(wanted.items(), 1):
            spare = self._spare(block.shape) if number == len(wanted) else None
            if spare is not None and self._whole.reduces:
                operand.take(block, self.summarise_into(f"vjp_{name}", spare, g=g))
            else:
                state, target = self.state, block.new_tile(block.shape) if spare is None else spare
                operand.take(block, self.fill(f"vjp_{name}", target, g=g, **state))

    def second(self, g: Array) -> None:
        """Add the change in those gradients along the tangents."""
        block = self.block
        for name, operand in self.wanted().items():
            change = self.fill(f"hvp_{name}", block.new_tile(block.shape), g=g, **self.state, **self.tangents)
            operand.take(block, change)
            if operand.curves(block):
                cotangent = self.fill(f"vjp_{name}", block.new_tile(self.shape), g=g, **self.state)
                operand.take_curvature(block, cotangent)
