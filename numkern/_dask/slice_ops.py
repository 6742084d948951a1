"""Any op on slices, from its declaration: a tree over the chunks for each reduction, then the result."""

from __future__ import annotations

from functools import partial
from typing import Any

from .._op_types.op import Call
from .._op_types.slices.op import SliceOp
from .complex import complex_results
from .graphs import merge_blocks, per_block, trailing
from .grouped import grouped
from .scans import scanned
from .slices import Slices


def _results(slices: Slices) -> Any:
    worker, slicing = slices.worker, slices.slicing
    if slicing.scan:
        return scanned(slices)
    if not slices.cross_chunks:
        return (slices.per_part if slicing.reduces else slices.per_entry)(worker.finish)
    if slicing.dtype.kind == "c":
        return complex_results(slices)
    states: dict[str, Any] = {}
    for number in range(len(worker.summaries())):
        parts = slices.per_part(partial(worker.summarise, number), **states)
        states[f"state {number}"] = whole = merge_blocks(parts, partial(worker.combine, number), slicing.axes)
    if slicing.reduces:
        per_slice = {name: x for name, x in slices.arrays.items() if name not in worker.entries}
        return per_block(worker.finish, trailing(per_slice | states, whole.ndim), whole.chunks)
    return slices.per_entry(worker.finish, **states)


def slice_results(op: SliceOp, call: Call) -> Any:
    slices = Slices(op, call.arrays, call.options, op.lazy if call.groups is None else ())
    if call.groups is not None:
        return grouped(slices, call.groups, call.options[0])
    return slices.answer(_results(slices))
