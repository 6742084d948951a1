"""What a task does for an op on slices: it runs stages of the op's own kernel on its blocks."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, cast

import numpy as np

from .._dispatch import Arguments, Layouts, Operands, Slicing, Task
from .._dispatch.arrays.arguments import examined
from .._dispatch.arrays.axes import common_shape
from .._dispatch.arrays.dtypes import FLOAT64
from .._ir.stages import Kernel, Kind, Summary, combining
from .._op_types.lazy.matrix import LazyMatrix
from .._op_types.op import OPS
from .._op_types.slices.op import SliceOp
from .._op_types.slices.rule import describe_results
from .graphs import device_of
from .lazy_matrices import run_on_pieces

Blocks = dict[str, Any]


def _together(blocks: Blocks) -> Operands:
    """Arrays from memory join the chunks on their device."""
    device = device_of(blocks)
    moved = {name: device.upload(x) for name, x in blocks.items() if isinstance(x, np.ndarray)}
    return Operands(Arguments(blocks | moved, tuple(blocks)))


def _describe_elementwise(layouts: Layouts, slicing: Slicing, wanted: tuple[str, ...]) -> Task:
    return slicing.elementwise_task(layouts, wanted)


@functools.cache
def _combiner(name: str, summary: Summary) -> Kernel:
    stage = combining(summary)
    return Kernel(f"{name}_combined", stage, inputs=tuple(filter(None, stage.takes)))


class Worker(NamedTuple):
    """What tasks do. It holds the call as plain values, so that it can be sent to another process.

    States are combined in float64, so that a deep tree adds no error.
    """

    op: str
    options: tuple[Any, ...]
    weak: tuple[str, ...]
    layouts: tuple[Any, ...]
    masked: bool = False  # whether a lazy matrix supplies a `where`

    @property
    def slicing(self) -> Slicing:
        """Of the whole arrays."""
        return examined(cast(SliceOp, OPS[self.op]).examine, self.options, self.weak, self.layouts)

    @property
    def entries(self) -> dict[str, str]:
        """The kernel's name for each array, but for those that a slice has one of."""
        slicing = self.slicing
        return {array: name for array, name in slicing.operands if name not in slicing.kernel.per_slice}

    def summaries(self) -> list[Summary]:
        """What each pass over the chunks finds."""
        slicing = self.slicing
        given = [name for _, name in slicing.operands] + ["where"] * self.masked
        entries = [*self.entries.values()] + ["value"] * (not slicing.reduces)
        stages = slicing.kernel.resolve(given + list(dict(slicing.constants)), slicing.results, entries)
        each = [Summary(stage.makes, stage.combine) for stage in stages if stage.kind is Kind.REDUCTION]
        return [slicing.kernel.summary] if slicing.kernel.summary else each

    def run(
        self, wanted: tuple[str, ...], blocks: Blocks, describe: Any = describe_results, **changes: Any
    ) -> Blocks:
        shape = common_shape(*(block.shape for block in blocks.values()))
        slicing = self.slicing._replace(shape=shape, keepdims=True, **changes)
        if any(isinstance(block, LazyMatrix) for block in blocks.values()):
            return run_on_pieces(slicing, blocks, wanted)
        return dict(zip(wanted, _together(blocks).run(describe, (slicing, wanted)), strict=True))

    def _on_states(self, kernel: Kernel, wanted: tuple[str, ...], states: Blocks, dtype: np.dtype) -> Blocks:
        rounded = self.slicing.precision.type  # as the chunks saw them
        constants = tuple(
            (name, float(rounded(x))) for name, x in self.slicing.constants if name in kernel.names
        )
        changes = {"kernel": kernel, "axes": (), "dtype": dtype, "precision": FLOAT64, "constants": constants}
        return self.run(wanted, states, _describe_elementwise, **changes)

    def summarise(self, number: int, **blocks: Any) -> Blocks:
        return self.run(self.summaries()[number].names, with_states(blocks), dtype=self.slicing.precision)

    def combine(self, number: int, earlier: Blocks, later: Blocks) -> Blocks:
        summary = self.summaries()[number]
        both = {
            f"{side}_{name}": x
            for side, own in (("earlier", earlier), ("later", later))
            for name, x in own.items()
        }
        return self._on_states(_combiner(self.slicing.kernel.name, summary), summary.names, both, FLOAT64)

    def finish(self, **blocks: Any) -> Blocks:
        """The op's results, from the arguments' blocks or the whole slices' states or both."""
        slicing, known = self.slicing, with_states(blocks)
        if not slicing.reduces or not blocks.keys().isdisjoint(self.entries):
            return self.run(slicing.results, known)
        return (
            known
            if "value" in known
            else self._on_states(slicing.kernel, slicing.results, known, slicing.dtype)
        )

    def finish_entries(self, **blocks: Any) -> Blocks:
        """The results of an op that does not reduce, where each entry comes with its slice's states."""
        return self.run(self.slicing.results, with_states(blocks), _describe_elementwise, axes=())


def with_states(blocks: Blocks) -> Blocks:
    return {
        name: x
        for key, block in blocks.items()
        for name, x in (block if isinstance(block, dict) else {key: block}).items()
    }
