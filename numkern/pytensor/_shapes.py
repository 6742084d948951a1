"""Which axes of a call's arrays and results go together. That holds whatever their lengths turn out to be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._dispatch import Layout
from .._dispatch.arrays.kinds import stand_in
from .._hosts.functions import Arrays, OpFunction
from .._op_types.batched.op import BatchedOp
from .._op_types.batched.signature import CoreAxis
from .._op_types.slices.loss import LossOp, reads
from .._op_types.slices.op import SliceOp
from .._op_types.tables.lookups import SAMPLE, TableOptions

Axes = tuple[CoreAxis, ...]
Shapes = dict[str, Any]  # each is a sequence of lengths, which may be None or symbolic


def _named(*names: str) -> Axes:
    return tuple(map(CoreAxis, names))


def _last(count: int) -> Axes:
    """Axes that broadcast are named by their place from the end."""
    return tuple(CoreAxis(str(k), broadcasts=True) for k in range(-count, 0))


class Outline(NamedTuple):
    inputs: dict[str, Axes]
    results: list[Axes]
    fixed: dict[str, int]  # the lengths that the options settle
    least: dict[str, int]  # the least lengths that the options allow

    def lengths(self, shapes: Shapes, broadcast: Callable[[Any, Any], Any]) -> dict[str, Any]:
        """Of each axis. The first array to have one knows best, since `steps - 1` is 0 for no steps too."""
        found: dict[str, Any] = {}
        for name, axes in self.inputs.items():
            for axis, length in zip(axes, shapes[name], strict=True):
                if axis.name not in found or (found[axis.name] is None and not axis.broadcasts):
                    found[axis.name] = length if length is None else length + axis.fewer
                elif axis.broadcasts:
                    found[axis.name] = broadcast(found[axis.name], length)
        return found | self.fixed

    def static_shapes(self, shapes: Shapes) -> list[tuple[int | None, ...]]:
        lengths = self.lengths(shapes, lambda a, b: b if a == 1 or (a is None and b != 1) else a)
        return [tuple(lengths[axis.name] for axis in axes) for axes in self.results]

    def stand_ins(self, shapes: Shapes, dtypes: dict[str, Any]) -> Arrays:
        """With lengths that fit in place of the unknown ones, so that the op can check the others."""
        known = self.lengths(shapes, lambda a, b: b if a in (1, None) and b is not None else a)
        sizes = {name: self.least.get(name, 1) if n is None else n for name, n in known.items()}
        return {
            name: stand_in(
                tuple(
                    axis.extent(sizes) if n is None else n for axis, n in zip(axes, shapes[name], strict=True)
                ),
                dtypes[name],
            )
            for name, axes in self.inputs.items()
        }


def _of_slices(op: SliceOp, function: OpFunction, layouts: dict[str, Layout]) -> Outline:
    slicing, groups = op.examine(layouts, *dict(function.settings).values()), function.groups
    whole, inputs = _last(len(slicing.shape)), {name: _last(len(x.shape)) for name, x in layouts.items()}
    along = tuple(whole[k] for k in slicing.axes)
    others = tuple(axis for axis in whole if axis not in along)
    if isinstance(op, LossOp):
        inputs |= {"target": others} if reads(slicing, "label") else {}
        inputs |= {"weight": along} if "weight" in inputs else {}
    if not slicing.reduces:
        result = whole
    elif groups is not None or slicing.keepdims:
        result = tuple(_named("count")[0] if axis in along else axis for axis in whole)
    else:
        result = others if slicing.total is None else ()
    least = {} if groups is None else dict.fromkeys((axis.name for axis in along), groups.size)
    return Outline(
        inputs, [result] * len(slicing.results), {"count": 1 if groups is None else groups.count}, least
    )


def _of_batches(op: BatchedOp, function: OpFunction, shapes: Shapes) -> Outline:
    signature, groups = op.cores(*dict(function.settings).values()), function.groups
    kept, sizes, fixed = {}, dict[str, int](), dict[str, int]()
    for name, shape in shapes.items():
        # Which axes an array has left out depends on the lengths that are known by then.
        kept[name] = axes = signature.inputs[name].kept(len(shape), sizes)
        if len(axes) > len(shape):
            raise ValueError(f"{name} must have at least {len(axes)} axes, but has {len(shape)}")
        fixed |= {axis.name: 1 for axis in signature.inputs[name].axes if axis not in axes}
        sizes |= fixed | {
            axis.name: n for axis, n in zip(axes[::-1], shape[::-1], strict=False) if n is not None
        }
    batches = {name: _last(len(shape) - len(kept[name])) for name, shape in shapes.items()}
    present, results = {axis.name for axes in kept.values() for axis in axes}, []
    for core in signature.results:
        by_run = groups is not None and all(axis.name != op.runs for axis in core.axes)
        own = (axis for axis in core.axes if axis.name in present or not axis.optional)
        results.append((*max(batches.values(), key=len), *_named("count") * by_run, *own))
    inputs = {name: batches[name] + kept[name] for name in shapes}
    if groups is None:
        return Outline(inputs, results, fixed, {})
    return Outline(inputs, results, fixed | {"count": groups.count}, {str(op.runs): groups.size})


def _of_table(options: TableOptions, layouts: dict[str, Layout]) -> Outline:
    if len(layouts["weight"].shape) != 2:
        raise ValueError(f"weight must be 2-D, but it has {len(layouts['weight'].shape)} axes")
    inputs = {name: _last(len(x.shape)) for name, x in layouts.items() if name in ("indices", SAMPLE)}
    inputs["weight"], entries = _named("rows", "columns"), inputs["indices"]
    if "offsets" in layouts:
        inputs["offsets"] = entries = _named(*["bags"] * len(layouts["offsets"].shape))
    elif options.mode is not None:
        entries = entries[:1]
    return Outline(inputs, [entries + _named("columns")], {}, {"rows": abs(options.padding_idx or 0) + 1})


def outline_of(function: OpFunction, tensors: dict[str, Any]) -> Outline:
    """From what PyTensor always knows: each tensor's number of axes and its dtype."""
    op, ones = function.op, {name: stand_in((1,) * x.ndim, x.dtype) for name, x in tensors.items()}
    layouts = {name: Layout(x.shape, x.strides, x.dtype) for name, x in ones.items()}
    if isinstance(op, SliceOp):
        return _of_slices(op, function, layouts)
    if isinstance(op, BatchedOp):
        return _of_batches(op, function, {name: x.type.shape for name, x in tensors.items()})
    return _of_table(TableOptions(**dict(function.settings)), layouts)
