"""The ops on chains for large calls, and for calls with groups."""

from __future__ import annotations

import functools

import numpy as np

from numkern._dispatch.devices import CPU, sum_to
from numkern._dispatch.plans.matrices import run
from numkern._formulas.chains import few, whole
from numkern._formulas.chains.sweeps import normalised
from numkern._ir.typing import Array

from ..point import Arrays, Point, Site
from .runs import launches_of
from .sequences import piece_steps
from .sweeps import MANY_STATES, Moves, band_of, is_wide

_UNROLLED_STEPS = 2**15  # beyond these, pieces side by side are as quick
_MIXING_SPREAD = 25  # of the moves' scores, within which no state becomes too faint for the unrolled sweeps


class SummedAlone(Point):
    """chain_logsumexp for one sequence, whose vjp goes on from the value's forward sweep."""

    _swept: tuple[Array, ...] = ()

    def results(self) -> tuple[Array, ...]:
        found = self.launch(whole.value_for_vjp[self.site.options[0]])
        self._swept = found[1:-1]
        return found[:1]

    def vjp(self, g: Array, names: tuple[str, ...]) -> Arrays:
        if not self._swept:
            self.results()
        return self._by_name(self.launch(whole.vjp_after_value[self.site.options[0]], g, *self._swept))


class SummedUnrolled(SummedAlone):
    """The same for a long one with few states. Only its second derivative has no unrolled code."""

    @functools.cached_property
    def _in_pieces(self) -> Summed:
        return Summed(self.site)

    def hvp(self, g: Array, v: Arrays, names: tuple[str, ...]) -> Arrays:
        return self._in_pieces.hvp(g, v, names)


class Summed(Point):
    """chain_logsumexp."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._launches = launches_of(site, Moves.with_exps)

    def results(self) -> tuple[Array, ...]:
        """Huge scores may overflow on the way to a finite total. Beside them only the best path counts."""
        site, value = self.site, self._launches.by_sequence([each.value() for each in self._launches])
        if site.device.download(np.isfinite(value).all()):
            return (value,)
        safe = np.finfo(site.precision).max / (
            2 * site.batching.sizes["steps"] + 2
        )  # for each term of a path
        sizes = map(abs, site.arrays.values())
        if not any(site.device.download(((size > safe) & (size < np.inf)).any()) for size in sizes):
            return (value,)
        return (np.where(np.isfinite(value), value, Decoded(site).results()[1]),)

    def jvp(self, v: Arrays) -> Array:
        pairs = zip(self._launches, self._launches.split(v), strict=True)
        return self._launches.by_sequence([each.jvp(own) for each, own in pairs])

    def vjp(self, g: Array, names: tuple[str, ...]) -> Arrays:
        return self.hvp(g, {}, names)

    def hvp(self, g: Array, v: Arrays, names: tuple[str, ...]) -> Arrays:
        """Without tangents, this is the vjp."""
        launches, arrays = self._launches, self.site.arrays
        parts = (
            each.gradients(own.pop("g"), own, names)
            for each, own in zip(launches, launches.split(v | {"g": g}), strict=True)
        )
        gradients = launches.joined(parts, names)
        if "transition" in names:  # the counts lie transposed
            gradients["transition"] = sum_to(gradients["transition"], arrays["transition"].shape).copy()
        return gradients


def summed(site: Site) -> Point:
    """If each of the CPU's lanes has moves of its own, preparing them beforehand only costs memory."""
    device, batching, transition = site.device, site.batching, site.arrays["transition"]
    items, steps, states = batching.items, batching.sizes["steps"], batching.sizes["states"]
    is_alone = device is CPU and site.groups is None and items == 1
    if is_alone and states in few.STATES and steps <= _UNROLLED_STEPS and np.ptp(transition) < _MIXING_SPREAD:
        return SummedUnrolled(site)
    core = batching.signature.inputs["transition"].shape(batching.sizes)
    is_plain = (
        device is CPU
        and site.groups is None
        and transition.shape == batching.batch + core
        and not is_wide(device, items, states, states)
        and items > 1
        and piece_steps(device, items, steps, states) == steps
        and (states < MANY_STATES or sum(band_of(device, transition)) < MANY_STATES)
    )
    return Point(site) if is_plain else Summed(site)


class Decoded(Point):
    """chain_viterbi."""

    def results(self) -> tuple[Array, ...]:
        launches = launches_of(self.site, Moves.plain)
        found = [each.whole.best_paths() for each in launches]
        paths, scores = ([pair[k] for pair in found] for k in range(2))
        return launches.by_step(paths, ()), launches.by_sequence(scores)


class Filtered(Point):
    """chain_filter."""

    def results(self) -> tuple[Array, ...]:
        launches, states = launches_of(self.site, Moves.with_exps), self.site.batching.sizes["states"]
        scores = launches.by_step((each.scores() for each in launches), (states,))
        return (run(self.site.device, normalised, scores),)


class Drawn(Point):
    """chain_sample. The draws from one sequence share its forward sweep."""

    def results(self) -> tuple[Array, ...]:
        launches = launches_of(self.site, Moves.with_exps)
        pairs = zip(launches, launches.split({"uniform": self.site.arrays["uniform"]}), strict=True)
        return (launches.by_step([each.whole.drawn_paths(each.scores(), **own) for each, own in pairs], ()),)
