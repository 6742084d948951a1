"""chain_logsumexp and its derivatives: for whole chains, for runs of one, and where no path has a step."""

from __future__ import annotations

import abc
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from numkern._dispatch.devices import CPU, Device, empty, filled, sum_to
from numkern._dispatch.plans.task import Shape
from numkern._op_types.groups import Groups

from ...slices.groups.buckets import Bucket, Buckets
from ..point import Arrays, Point, Site
from .sequences import Sequences, sequences_of
from .sweeps import Chains, Moves, with_axis

_MOST_COUNTS = 2**22  # numbers in the matrices of counts that one launch gives, unless its emissions are more
_LEAST_RUNS = 16  # of a launch, which fill the CPU's lanes
_SPARE_WORK = 2**20  # multiply-adds on padding, which take about as long as two more launches would

_known_buckets: weakref.WeakKeyDictionary[Groups, dict[int, Buckets]] = weakref.WeakKeyDictionary()


class Chain(abc.ABC):
    """One sweep gives the gradients for all arguments."""

    def __init__(self, device: Device, arrays: Arrays, shape: Shape) -> None:
        self.device, self.arrays, self.shape, self.dtype = device, arrays, shape, arrays["emission"].dtype

    @abc.abstractmethod
    def value(self) -> Any: ...

    @abc.abstractmethod
    def jvp(self, v: Arrays) -> Any: ...

    @abc.abstractmethod
    def gradients(self, g: Any, v: Arrays | None) -> Arrays:
        """Each may still have axes to be summed over."""


class Stepless(Chain):
    """No steps, no states or no sequences: the value is a constant."""

    def __init__(self, device: Device, arrays: Arrays, shape: Shape, lengths: Any) -> None:
        super().__init__(device, arrays, shape)
        self._value = np.where(lengths, -np.inf, 0).astype(self.dtype)

    def value(self) -> Any:
        return self.device.upload(np.broadcast_to(self._value, self.shape).copy())

    def jvp(self, v: Arrays) -> Any:
        return filled(self.device, 0, self.shape, self.dtype).copy()

    def gradients(self, g: Any, v: Arrays | None) -> Arrays:
        return {name: filled(self.device, 0, x.shape, self.dtype).copy() for name, x in self.arrays.items()}


class Whole(Chain):
    def __init__(self, device: Device, arrays: Arrays, shape: Shape) -> None:
        super().__init__(device, arrays, shape)
        lengths = filled(device, arrays["emission"].shape[-2], (), self.dtype)
        moves = Moves.of(device, arrays["transition"])
        self._sequences = sequences_of(
            Chains(device, arrays["emission"], self.arrays["initial"], lengths, moves)
        )

    def value(self) -> Any:
        return self._sequences.value()

    def jvp(self, v: Arrays) -> Any:
        return self._sequences.jvp(v)

    def gradients(self, g: Any, v: Arrays | None) -> Arrays:
        posterior, counts = self._sequences.hvp(g, v) if v else self._sequences.vjp(g)
        return {"emission": posterior, "transition": counts, "initial": posterior[..., 0, :].copy()}


def _buckets_for(groups: Groups, sequences: int, states: int) -> Buckets:
    """A launch costs more than a little padding does, so short runs share one."""
    short = 2 ** (_SPARE_WORK // (2 * sequences * (states + 4) ** 2)).bit_length()
    known = _known_buckets.setdefault(groups, {})
    if short not in known:
        known[short] = Buckets(groups.lengths, None, short)
    return known[short]


def _slabs(bucket: Bucket, states: int) -> Iterator[Bucket]:
    """Each run has a matrix of counts, so short runs of many states go a few at a time."""
    most = bucket.slices if bucket.length >= states else max(_MOST_COUNTS // states**2, _LEAST_RUNS)
    for done in range(0, bucket.slices, most):
        count = min(most, bucket.slices - done)
        group, entry = bucket.groups.start + done, bucket.entries.start + done * bucket.length
        entries = slice(entry, entry + count * bucket.length)
        yield Bucket(count, bucket.length, slice(group, group + count), entries)


class Runs(Chain):
    """Runs of about one length are padded alike, and form one more axis of the batch."""

    def __init__(self, device: Device, arrays: Arrays, shape: Shape, groups: Groups) -> None:
        super().__init__(device, arrays, shape)
        states = arrays["emission"].shape[-1]
        buckets = _buckets_for(groups, math.prod(shape), states)
        self._picks, self._empty = buckets.picks_on(device), int((groups.lengths == 0).sum())
        self._slabs = [slab for bucket in buckets.each if bucket.length for slab in _slabs(bucket, states)]
        self._lengths = device.upload(groups.lengths[buckets.picks.packed_groups].astype(self.dtype))
        self._moves = Moves.of(device, with_axis(arrays["transition"], 2))

    def _split(self, arrays: Arrays) -> Iterator[Arrays]:
        """The arguments or their tangents, for each slab. They are gathered in turn, and so share memory."""
        emission = arrays["emission"]
        if self.device is CPU:  # or `take` would copy it for each slab
            emission = np.require(emission, requirements=["C", "A"])
        shared = {
            "transition": with_axis(arrays["transition"], 2),
            "initial": with_axis(arrays["initial"], 1),
        }
        for slab in self._slabs:
            places = self._picks.packed_entries[slab.entries].reshape((slab.slices, slab.length))
            yield shared | {"emission": np.take(emission, places, -2)}

    @property
    def _sequences(self) -> Iterator[Sequences]:
        for slab, own in zip(self._slabs, self._split(self.arrays), strict=True):
            lengths = self._lengths[slab.groups]
            yield sequences_of(Chains(self.device, own["emission"], own["initial"], lengths, self._moves))

    def _by_run(self, parts: list[Any]) -> Any:
        """The slabs' results in the runs' order. Empty runs are packed first, and give 0."""
        zeros = filled(self.device, 0, (*self.shape[:-1], self._empty), self.dtype)
        return np.take(np.concatenate([zeros, *parts], -1), self._picks.groups, -1)

    def value(self) -> Any:
        return self._by_run([each.value() for each in self._sequences])

    def jvp(self, v: Arrays) -> Any:
        tangents = self._split(v)
        return self._by_run([each.jvp(own) for each, own in zip(self._sequences, tangents, strict=True)])

    def gradients(self, g: Any, v: Arrays | None) -> Arrays:
        g, tangents = np.take(g, self._picks.packed_groups, -1), self._split(v) if v else None
        (steps, states), batch = self.arrays["emission"].shape[-2:], self.shape[:-1]
        by_step = empty(self.device, (steps + 1, *batch, states), self.dtype)  # padding lands in the last
        transition = initial = 0
        for slab, sequences in zip(self._slabs, self._sequences, strict=True):
            own = g[..., slab.groups]
            posterior, counts = sequences.hvp(own, next(tangents)) if tangents else sequences.vjp(own)
            places = self._picks.packed_entries[slab.entries]
            by_step[places] = np.moveaxis(posterior.reshape((*batch, -1, states)), -2, 0)
            transition = transition + counts.sum(-3, dtype=np.float64)
            initial = initial + posterior[..., 0, :].sum(-2, dtype=np.float64)
        emission = np.moveaxis(by_step[:-1], 0, -2).copy() if batch else by_step[:-1]
        return {"emission": emission, "transition": transition, "initial": initial}


class ChainPoint(Point):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._chain = self._chain_of(site.arrays)

    def _chain_of(self, arrays: Arrays) -> Chain:
        groups, batch, (steps, states) = (
            self.site.groups,
            self.site.batching.batch,
            arrays["emission"].shape[-2:],
        )
        common = self.site.device, arrays, batch if groups is None else (*batch, groups.count)
        if 0 in (steps, states, *common[-1]):
            return Stepless(*common, steps if groups is None else groups.lengths)
        return Whole(*common) if groups is None else Runs(*common, groups)

    def results(self) -> tuple[Any, ...]:
        """Huge scores may overflow on the way to a finite total, so it is found again from smaller ones.

        Beside such scores only the best path counts, and its score scales exactly.
        """
        value, arrays, device = self._chain.value(), self.site.arrays, self.site.device
        if device.download(np.isfinite(value).all()):
            return (value,)
        scale = 2.0 ** (2 * arrays["emission"].shape[-2]).bit_length()  # more than the terms of a path
        sizes, safe = map(abs, arrays.values()), np.finfo(value.dtype).max / scale
        if not any(device.download(((size > safe) & (size < np.inf)).any()) for size in sizes):
            return (value,)
        smaller = self._chain_of({name: x / scale for name, x in arrays.items()}).value()
        return (np.where(np.isfinite(value), value, smaller * scale),)

    def jvp(self, v: Arrays) -> Any:
        return self._chain.jvp(v)

    def _gradients(self, g: Any, v: Arrays | None) -> Arrays:
        gradients = self._chain.gradients(g, v)
        counts = sum_to(gradients["transition"], self.site.arrays["transition"].shape)
        return gradients | {"transition": counts.copy()}  # they lie transposed

    def vjp(self, g: Any, names: tuple[str, ...]) -> Arrays:
        return self._gradients(g, None)

    def hvp(self, g: Any, v: Arrays, names: tuple[str, ...]) -> Arrays:
        return self._gradients(g, v)
