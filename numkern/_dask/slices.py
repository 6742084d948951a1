"""A call of an op on slices, as blocks that line up."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._dispatch import Arguments
from .._dispatch.arrays.arguments import layouts_key
from .._op_types.lazy.rule import slice_axis
from .._op_types.slices.loss import LossOp
from .._op_types.slices.op import SliceOp
from .arguments import chunked_as, common_chunks, read, require_sizes, stand_ins
from .graphs import collapsed, per_block, trailing, without
from .lazy_matrices import lazy_among, outline, pieces
from .losses import loss_operands, total
from .worker import Blocks, Worker


def _picked(results: Blocks, name: str) -> Any:
    return results[name]


class Slices:
    """The arguments broadcast together and cut into slices, as the plain op checks them."""

    def __init__(
        self, op: SliceOp, given: dict[str, Any], options: tuple[Any, ...], lazy: tuple[str, ...] = ()
    ) -> None:
        """Those named in `lazy` may be lazy matrices."""
        required, matrices = op.required, lazy_among(given, lazy)
        arrays = read(
            given | {name: outline(x) for name, x in matrices.items()}, required, on_any_device=True
        )
        gathered = Arguments(stand_ins(arrays), required)
        self.worker = Worker(op.name, options, gathered.weak, layouts_key(gathered.arrays))
        self.slicing = self.worker.slicing
        if matrices:
            slice_axis(self.slicing)
            skips = any(each.skip_diagonal for each in matrices.values())
            self.worker = self.worker._replace(masked=skips and self.slicing.counts_entries)
        if isinstance(op, LossOp):
            arrays = loss_operands(arrays, self.slicing, options)
        self.chunks = common_chunks(arrays)
        require_sizes(" and ".join(required), (sum(self.chunks[k]) for k in self.slicing.averaged or ()))
        self.arrays = {
            name: pieces(matrices[name], self.chunks) if name in matrices else chunked_as(array, self.chunks)
            for name, array in arrays.items()
        }

    @property
    def cross_chunks(self) -> bool:
        return any(len(self.chunks[axis]) > 1 for axis in self.slicing.axes)

    def per_entry(self, f: Callable[..., Any], **states: Any) -> Any:
        """`f(**blocks, **states)`, for each block of the arguments."""
        return per_block(f, trailing(self.arrays | states, len(self.chunks)), self.chunks)

    def per_part(self, f: Callable[..., Any], **states: Any) -> Any:
        """The same, for results that have one entry for each block's part of a slice."""
        placed = trailing(self.arrays | states, len(self.chunks))
        return per_block(f, placed, collapsed(self.chunks, self.slicing.axes))

    def answer(self, results: Any, keepdims: bool = False) -> Any:
        """From blocks that hold a dict of the op's results, to the arrays that the user gets."""
        slicing, arrays = self.slicing, []
        for name in slicing.results:
            placed = trailing({"results": results}, results.ndim)
            array = per_block(
                partial(_picked, name=name),
                placed,
                results.chunks,
                slicing.result(name).dtype,
                self.arrays.values(),
            )
            if slicing.total is not None:
                return without(total(array, slicing.total), tuple(range(array.ndim)))
            keeps = keepdims or slicing.keepdims or not slicing.reduces
            arrays.append(array if keeps else without(array, slicing.axes))
        return tuple(arrays) if len(arrays) > 1 else arrays[0]
