"""Any op on batches of matrices. A task has whole cores, so no partial results need merging."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from .._op_types.batched.op import BatchedOp
from .._op_types.batched.sampling import SamplingOp
from .._op_types.op import DECLARED, Call
from .arguments import (
    chunked_as,
    chunks_of,
    common_chunks,
    random_array,
    read,
    require_sizes,
    shape_of,
    stand_ins,
)
from .graphs import Placed, corners, per_block


def _on_blocks(op: str, call: Call, starts: tuple[str, ...], **blocks: Any) -> Any:
    corner = tuple(int(blocks.pop(name)[0]) for name in starts)
    return DECLARED[op].evaluate(call._replace(arrays=call.arrays | blocks, corner=corner))


def _picked(results: tuple[Any, ...], number: int) -> Any:
    return results[number]


def batched_results(op: BatchedOp, call: Call) -> Any:
    """They keep the chunks of the batch, and of the op's separable axes."""
    arrays = read(call.arrays, op.required)
    for name, array in arrays.items():
        require_sizes(name, shape_of(array))
    rule = op.rule(call._replace(arrays=stand_ins(arrays)))
    batching = rule.batching
    # A Python number stays one, since as an array it would take part in promotion.
    numbers = {name: arrays.pop(name) for name in rule.arguments.weak}
    batch = common_chunks(arrays, {name: len(batching.kept[name]) for name in arrays})
    separable = {
        axis.name: sizes
        for name, array in arrays.items()
        for axis, sizes in zip(batching.kept[name][::-1], chunks_of(array)[::-1], strict=False)
        if axis.name in op.separable
    }

    def chunks_for(number: int) -> tuple[Any, ...]:
        axes, shape = batching.result_axes(batching.signature.results[number]), rule.layouts[number].shape
        names = [*[""] * (len(shape) - len(batch) - len(axes)), *(axis.name for axis in axes)]
        return *batch, *(
            separable.get(name, (n,)) for name, n in zip(names, shape[len(batch) :], strict=True)
        )

    several = len(rule.layouts) > 1
    chunks = batch if several else chunks_for(0)
    first = batching.result_axes(batching.signature.results[0])
    places = {
        axis.name: k for k, axis in enumerate(first, len(chunks) - len(first)) if axis.name in separable
    }
    elsewhere = itertools.count(len(chunks))  # the other axes get places of their own, which the result lacks
    placed: Placed = {}
    for name, array in arrays.items():
        axes, shape = batching.kept[name], shape_of(array)
        own = len(shape) - len(axes)
        core = [separable.get(axis.name, (n,)) for axis, n in zip(axes, shape[own:], strict=True)]
        inner = [places[axis.name] if axis.name in places else next(elsewhere) for axis in axes]
        placed[name] = chunked_as(array, (*batch, *core)), (*range(len(batch) - own, len(batch)), *inner)
    starts = corners(batch) if op.kernels(*call.options).faults else {}
    task, placed = partial(_on_blocks, op.name, call._replace(arrays=numbers), tuple(starts)), placed | starts
    if not several:
        return per_block(task, placed, chunks, rule.layouts[0].dtype)
    together: Placed = {"results": (per_block(task, placed, chunks), range(len(batch)))}
    return tuple(
        per_block(partial(_picked, number=k), together, chunks_for(k), layout.dtype)
        for k, layout in enumerate(rule.layouts)
    )


def sampled_results(op: SamplingOp, call: Call) -> Any:
    arrays, (_, sample_shape, rng) = read(call.arrays, op.required), call.options
    for name, array in arrays.items():
        require_sizes(name, shape_of(array))
    batching = op.rule(call._replace(arrays=stand_ins(arrays))).batching
    uniform = random_array("random", rng, op.uniform_shape(batching, sample_shape), batching.precision)
    return batched_results(op.drawn, op.given(call, uniform))
