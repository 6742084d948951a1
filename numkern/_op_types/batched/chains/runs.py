"""A call's sequences as the batches of one or more launches, and the way back for their results."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from numkern._dispatch.arrays.dtypes import FLOAT64
from numkern._dispatch.devices import CPU, Device, empty, filled, sum_to
from numkern._dispatch.plans.task import Shape
from numkern._ir.typing import Array
from numkern._op_types.groups import Groups

from ...slices.groups.buckets import Bucket, Buckets
from ..point import Arrays, Site, raise_first_fault
from .sequences import Sequences, sequences_of
from .sweeps import Chains, Moves, with_axis

Prepare = Callable[[Device, Array, bool], Moves]

_MOST_COUNTS = 2**22  # numbers in the matrices of counts that one launch gives, unless its emissions are more
_LEAST_RUNS = 16  # of a launch, which fill the CPU's lanes
_SPARE_WORK = 2**20  # multiply-adds on padding, which take about as long as two more launches would

# How many axes each array has besides those of the batch and of time.
_STEP_NDIM = {"emission": 1, "transition": 2, "initial": 1, "final": 1, "uniform": 0}

_known_buckets: weakref.WeakKeyDictionary[Groups, dict[int, Buckets]] = weakref.WeakKeyDictionary()


def _scores(site: Site) -> Arrays:
    """With a `final` for the op that takes none."""
    arrays = {
        name: x for name, x in site.arrays.items() if name in ("emission", "transition", "initial", "final")
    }
    if "final" not in arrays:
        arrays["final"] = filled(site.device, 0, arrays["emission"].shape[-1:], site.precision)
    return arrays


def _checked_lengths(site: Site) -> Array:
    steps, lengths = site.batching.sizes["steps"], site.arrays["lengths"]
    if "lengths" not in site.batching.kept:
        return filled(site.device, steps, (), site.precision)
    faults = np.where((lengths < 0) | (lengths > steps), 1 + steps, 0)
    raise_first_fault(site, np.broadcast_to(faults, site.batching.batch))
    return lengths


class Whole:
    """One launch takes the batch as it is. It is kept, so that the derivatives reuse the value's work."""

    def __init__(self, site: Site, prepare: Prepare) -> None:
        own, lengths, (varying,) = _scores(site), _checked_lengths(site), site.options
        moves = prepare(site.device, own["transition"], varying)
        self._sequences = sequences_of(
            Chains(site.device, own["emission"], own["initial"], own["final"], lengths, moves)
        )

    def __iter__(self) -> Iterator[Sequences]:
        yield self._sequences

    def split(self, arrays: Arrays) -> Iterator[Arrays]:
        yield arrays

    def by_sequence(self, parts: list[Array]) -> Array:
        return parts[0]

    def by_step(self, parts: Iterable[Array], core: Shape) -> Array:
        return next(iter(parts))

    def joined(self, parts: Iterable[Arrays], names: tuple[str, ...]) -> Arrays:
        return next(iter(parts))


def _buckets_for(groups: Groups, items: int, states: int) -> Buckets:
    """A launch costs more than a little padding does, so short runs share one."""
    spare_steps = 2 ** (_SPARE_WORK // (2 * max(items, 1) * (states + 4) ** 2)).bit_length()
    known = _known_buckets.setdefault(groups, {})
    if spare_steps not in known:
        lengths, short = groups.lengths[groups.lengths > 0], 1
        while short < lengths.max(initial=0) and np.maximum(2 * short - lengths, 0).sum() <= spare_steps:
            short *= 2
        known[spare_steps] = Buckets(groups.lengths, None, short)
    return known[spare_steps]


def _slabs(bucket: Bucket, states: int) -> Iterator[Bucket]:
    """Each run has a matrix of counts, so short runs of many states go a few at a time."""
    most = bucket.slices if bucket.length >= states else max(_MOST_COUNTS // states**2, _LEAST_RUNS)
    for done in range(0, bucket.slices, most):
        count = min(most, bucket.slices - done)
        group, entry = bucket.groups.start + done, bucket.entries.start + done * bucket.length
        entries = slice(entry, entry + count * bucket.length)
        yield Bucket(count, bucket.length, slice(group, group + count), entries)


class Runs:
    """Runs of about one length are padded alike, and form one more axis of a launch's batch."""

    def __init__(self, site: Site, prepare: Prepare, groups: Groups) -> None:
        self._site, self._prepare, (self._varying,) = site, prepare, site.options
        device, states, self._batch = site.device, site.batching.sizes["states"], site.batching.batch
        buckets = _buckets_for(groups, site.batching.items, states)
        self._picks, self._empty = buckets.picks_on(device), int((groups.lengths == 0).sum())
        self._slabs = [slab for bucket in buckets.each if bucket.length for slab in _slabs(bucket, states)]
        self._lengths = device.upload(groups.lengths[buckets.picks.packed_groups].astype(site.precision))
        self._in_time = {"emission", "uniform"} | ({"transition"} if self._varying else set())
        self._moves = (
            None if self._varying else prepare(device, with_axis(site.arrays["transition"], 2), False)
        )

    def __iter__(self) -> Iterator[Sequences]:
        device = self._site.device
        for slab, own in zip(self._slabs, self.split(_scores(self._site)), strict=True):
            moves, lengths = (
                self._moves or self._prepare(device, own["transition"], True),
                self._lengths[slab.groups],
            )
            yield sequences_of(Chains(device, own["emission"], own["initial"], own["final"], lengths, moves))

    def _places(self, slab: Bucket) -> Array:
        return self._picks.packed_entries[slab.entries].reshape((slab.slices, slab.length))

    def _part(self, name: str, x: Array, slab: Bucket) -> Array:
        if name == "g":
            return np.take(x, self._picks.packed_groups[slab.groups], -1)
        if name not in self._in_time:
            return with_axis(x, _STEP_NDIM[name])
        places = self._places(slab)
        if name == "transition":  # the last step has no matrix, and needs none
            places = np.minimum(places[:, :-1], x.shape[-3] - 1)
        return np.take(x, places, -1 - _STEP_NDIM[name])

    def split(self, arrays: Arrays) -> Iterator[Arrays]:
        """Arguments, tangents or `g`, for each launch. They are gathered in turn, and so share memory."""
        if self._site.device is CPU:  # or `take` would copy them for each launch
            arrays = {name: np.require(x, requirements=["C", "A"]) for name, x in arrays.items()}
        for slab in self._slabs:
            yield {name: self._part(name, x, slab) for name, x in arrays.items()}

    def by_sequence(self, parts: list[Array]) -> Array:
        """In the runs' order. Empty runs are packed first, and give 0."""
        zeros = filled(self._site.device, 0, (*self._batch, self._empty), self._site.precision)
        return np.take(np.concatenate([zeros, *parts], -1), self._picks.groups, -1)

    def by_step(self, parts: Iterable[Array], core: Shape) -> Array:
        """In the steps' order, without the padding. `core` is the shape of one step's result."""
        found = self._for_steps(core)
        for slab, part in zip(self._slabs, parts, strict=True):
            self._put(found, slab, part)
        return self._unpadded(found)

    def _for_steps(self, core: Shape) -> Array:
        """Time comes first, so that a step is one index. Padding lands in the last."""
        site = self._site
        return empty(site.device, (site.batching.sizes["steps"] + 1, *self._batch, *core), site.precision)

    def _put(self, found: Array, slab: Bucket, part: Array) -> None:
        axis = len(self._batch)
        found[self._places(slab)[:, : part.shape[axis + 1]]] = np.moveaxis(part, (axis, axis + 1), (0, 1))

    def _unpadded(self, found: Array) -> Array:
        return np.moveaxis(found[:-1], 0, len(self._batch)).copy() if self._batch else found[:-1]

    def joined(self, parts: Iterable[Arrays], names: tuple[str, ...]) -> Arrays:
        """Each launch's gradients, taken in as they come. Those for what the runs share are added."""
        site, shapes = self._site, self._site.batching.shapes
        by_step = {
            name: self._for_steps(shapes[name][-_STEP_NDIM[name] :])
            for name in names
            if name in self._in_time
        }
        sums = {
            name: filled(site.device, 0, shapes[name], FLOAT64).copy()
            for name in names
            if name not in by_step
        }
        if "transition" in by_step:  # no launch has the move out of its last step
            by_step["transition"][...] = 0
        for slab, part in zip(self._slabs, parts, strict=True):
            for name, found in by_step.items():
                self._put(found, slab, part[name])
            for name, total in sums.items():
                sums[name] = total + sum_to(part[name].sum(-1 - _STEP_NDIM[name], dtype=FLOAT64), total.shape)
        if "transition" in by_step:
            by_step["transition"] = by_step["transition"][: max(site.batching.sizes["steps"], 1)]
        return sums | {name: self._unpadded(found) for name, found in by_step.items()}


def launches_of(site: Site, prepare: Prepare) -> Whole | Runs:
    return Whole(site, prepare) if site.groups is None else Runs(site, prepare, site.groups)
