"""Groups that may span chunks. No entry leaves its chunk: only a summary for each chunk and group does.

Summaries are merged in a binary tree over the chunks. A task reads the few nodes that cover the chunks in
which its groups lie. So there are a few tasks for each chunk whatever the labels' order, and consecutive
runs stream through.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.core import flatten

import numkern as nk

from .._ir.typing import Array
from .._op_types.groups import Groups
from .._op_types.slices.groups.grouped import grouped_axis
from .arguments import require_sizes
from .graphs import device_of, from_tasks, per_block, trailing
from .scans import added, summed_entries
from .slices import Slices
from .worker import Blocks, Worker, with_states

_NO_GROUP = np.iinfo(np.int64).max  # the label of a group that is always empty

Combine = Callable[[Blocks, Blocks], Blocks]


class _Summaries(NamedTuple):
    """The states of some groups. The last is `_NO_GROUP`, whose state serves for any that is not listed."""

    groups: np.ndarray  # sorted
    states: Blocks  # with an entry for each of them along the grouped axis


class _Reading(NamedTuple):
    """What the task for one block along the grouped axis needs."""

    labels: np.ndarray
    chunks: range  # whose summaries are merged


def _taken(array: Array, places: np.ndarray, axis: int) -> Array:
    """`axis` counts from the end, and gives way to the axes of `places`."""
    return np.take(array, device_of(array).upload(places), axis)


def _states_of(labels: np.ndarray, summaries: _Summaries, axis: int) -> Blocks:
    places = np.searchsorted(summaries.groups, labels)
    places[summaries.groups[places] != labels] = len(summaries.groups) - 1
    return {name: _taken(x, places, axis) for name, x in summaries.states.items()}


def _combined(groups: np.ndarray, combine: Combine, axis: int, *nodes: _Summaries) -> Blocks:
    with device_of(*(node.states for node in nodes)).computing():
        return functools.reduce(combine, [_states_of(groups, node, axis) for node in nodes])


def _merged(combine: Combine, axis: int, earlier: _Summaries, later: _Summaries) -> _Summaries:
    groups = np.union1d(earlier.groups, later.groups)
    return _Summaries(groups, _combined(groups, combine, axis, earlier, later))


def _merged_for(labels: np.ndarray, combine: Combine, axis: int, *nodes: _Summaries) -> Blocks:
    """The state of each label, or nothing if there are no nodes."""
    groups, numbers = np.unique(labels, return_inverse=True)
    states = _combined(groups, combine, axis, *nodes) if nodes else {}
    with device_of(states).computing():
        return {name: _taken(x, numbers, axis) for name, x in states.items()}


def _covering(wanted: range, node: range) -> Iterator[range]:
    """The highest nodes, at or under `node`, that lie within `wanted`."""
    if wanted.start <= node.start and node.stop <= wanted.stop:
        yield node
    elif wanted.start < node.stop and node.start < wanted.stop:
        for half in _halves(node):
            yield from _covering(wanted, half)


def _halves(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]


def _gathered(summaries: Any, combine: Combine, axis: int, readings: list[_Reading], token: str) -> Any:
    """For each reading, the states of its labels, from an array whose blocks are `_Summaries`."""
    tree, name = f"merged-{tokenize(summaries)}", f"states-{tokenize(summaries, token)}"
    place, graph = summaries.ndim + axis, dict[Any, Any]()
    leaves = {key[1:]: key for key in flatten(summaries.__dask_keys__())}

    def key_of(node: range, before: tuple[int, ...], after: tuple[int, ...]) -> tuple[Any, ...]:
        if len(node) == 1:
            return tuple(leaves[(*before, node.start, *after)])
        if (key := (tree, *before, *after, node.start, node.stop)) not in graph:
            graph[key] = (
                partial(_merged, combine, axis),
                *(key_of(half, before, after) for half in _halves(node)),
            )
        return key

    sides = np.ndindex(summaries.numblocks[:place]), np.ndindex(summaries.numblocks[place + 1 :])
    for before, after in itertools.product(*sides):
        for k, (labels, chunks) in enumerate(readings):
            nodes = _covering(chunks, range(summaries.numblocks[axis]))
            keys = (key_of(node, before, after) for node in nodes)
            graph[(name, *before, k, *after)] = partial(_merged_for, labels, combine, axis), *keys
    sizes = tuple(len(reading.labels) for reading in readings)
    return from_tasks(
        graph, name, summaries, (*summaries.chunks[:place], sizes, *summaries.chunks[place + 1 :])
    )


def _numbered(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A chunk's groups with `_NO_GROUP`, where each first appears, and each entry's number among them."""
    groups, firsts, numbers = np.unique(labels.ravel(), return_index=True, return_inverse=True)
    return np.append(groups, _NO_GROUP), firsts, numbers


def _summarise(worker: Worker, number: int, axis: int, labels: np.ndarray, **blocks: Any) -> _Summaries:
    """As in memory, each bucket of groups is taken out as dense slices, and `where` hides its padding."""
    (groups, _, numbers), device, slicing = _numbered(labels), device_of(blocks), worker.slicing
    buckets, names = Groups(numbers, len(groups))._buckets, worker.summaries()[number].names
    states = with_states({name: x for name, x in blocks.items() if isinstance(x, dict)})
    arrays = {name: x for name, x in blocks.items() if not isinstance(x, dict)}
    operands = tuple((dict(slicing.operands) | {"where": "where"}).items())

    def dense(x: Array, places: np.ndarray) -> Array:
        x = device.upload(x) if isinstance(x, np.ndarray) else x
        x = x[(None,) * (len(slicing.shape) - x.ndim)]
        return _taken(x, np.maximum(places, 0) if x.shape[axis] != 1 else 0 * places[:1, :1], axis)

    found = []
    for bucket in buckets.each:
        places = buckets.picks.packed_entries[bucket.entries].reshape(bucket.slices, bucket.length)
        given = {name: dense(x, places) for name, x in arrays.items()}
        if bucket.length:  # the states are given for each entry, and a group's first has the group's
            given |= {name: dense(x, places[:, :1]) for name, x in states.items()}
        present = device.upload((places >= 0).reshape(places.shape + (1,) * (-1 - axis)))
        given["where"] = given["where"] & present if "where" in given else present
        axes = (len(slicing.shape) + axis + 1,)
        found.append(worker.run(names, given, axes=axes, operands=operands, dtype=slicing.precision))
    joined = {name: np.concatenate([each[name] for each in found], axis - 1) for name in names}
    last: tuple[Any, ...] = (..., 0, *[slice(None)] * (-1 - axis))
    return _Summaries(
        groups, {name: _taken(x[last], buckets.picks.groups, axis) for name, x in joined.items()}
    )


def _totals(worker: Worker, axis: int, labels: np.ndarray, **blocks: Any) -> _Summaries:
    groups, _, numbers = _numbered(labels)
    totals = nk.logsumexp(summed_entries(worker, blocks), axis, groups=Groups(numbers, len(groups)))
    return _Summaries(groups, {"total": totals.astype(np.float64)})


def _add_totals(earlier: Blocks, later: Blocks) -> Blocks:
    return {"total": added(earlier["total"], later["total"])}


def _scan_from(worker: Worker, axis: int, labels: np.ndarray, carries: Blocks, **blocks: Any) -> Blocks:
    """Each group goes on from its carry, which is put in as one more entry."""
    scan, x, (_, firsts, numbers) = worker.slicing.scan, summed_entries(worker, blocks), _numbered(labels)
    assert scan
    own = np.arange(len(numbers))
    if carries:
        order = -1 if scan.reverse else 1
        x = np.concatenate([_taken(carries["total"], firsts, axis), x][::order], axis, dtype=x.dtype)
        numbers = np.concatenate([np.arange(len(firsts)), numbers][::order])
        own += 0 if scan.reverse else len(firsts)
    x = nk.logcumsumexp(x, axis, reverse=scan.reverse, exclusive=scan.exclusive, groups=numbers)
    return {"value": _taken(x, own, axis)}


def _readings(groups: Groups, sizes: Sequence[int], parts: list[np.ndarray]) -> list[_Reading]:
    """Each of the `parts` is labels, and needs the chunks from the first to the last that hold one."""
    labels, chunks = groups._labels(), np.repeat(np.arange(len(sizes)), sizes)
    first, last = np.full(groups.count, len(sizes)), np.full(groups.count, -1)
    np.minimum.at(first, labels, chunks)
    np.maximum.at(last, labels, chunks)
    spans = (range(first[part].min(initial=len(sizes)), last[part].max(initial=-1) + 1) for part in parts)
    # Any chunk can say what the state of an empty group is.
    return [_Reading(part, span or range(1)) for part, span in zip(parts, spans, strict=True)]


def grouped(slices: Slices, groups: Groups, given_axis: Any) -> Any:
    """The op of `slices`, on each group."""
    worker, slicing = slices.worker, slices.slicing
    require_sizes("the input", map(sum, slices.chunks))
    axis = grouped_axis(slicing, groups, given_axis) - len(slicing.shape)
    sizes, flat = slices.chunks[axis], groups._labels()
    labels = da.from_array(flat.reshape(flat.shape + (1,) * (-1 - axis)), (sizes, *[(1,)] * (-1 - axis)))
    by_chunk = _readings(groups, sizes, np.split(flat, np.cumsum(sizes)[:-1]))
    if scan := slicing.scan:
        before = [
            _Reading(own, range(k + 1, span.stop) if scan.reverse else range(span.start, k))
            for k, (own, span) in enumerate(by_chunk)
        ]
        totals = slices.per_part(partial(_totals, worker, axis), labels=labels)
        carries = _gathered(totals, _add_totals, axis, before, "carries")
        return slices.answer(
            slices.per_entry(partial(_scan_from, worker, axis), labels=labels, carries=carries)
        )
    parts = np.array_split(np.arange(groups.count), max(min(len(sizes), groups.count), 1))
    by_group = _readings(groups, sizes, parts) if slicing.reduces else []
    of_entries, of_groups = dict[str, Any](), dict[str, Any]()
    for number in range(len(worker.summaries())):
        summaries = slices.per_part(partial(_summarise, worker, number, axis), labels=labels, **of_entries)
        gather = partial(_gathered, summaries, partial(worker.combine, number), axis)
        of_entries[f"state {number}"] = gather(by_chunk, "entries")
        if slicing.reduces:
            of_groups[f"state {number}"] = states = gather(by_group, f"{groups.count} groups")
    if slicing.reduces:
        return slices.answer(
            per_block(worker.finish, trailing(of_groups, states.ndim), states.chunks), keepdims=True
        )
    return slices.answer(slices.per_entry(worker.finish_entries, **of_entries))
