"""A batch of sequences that are padded to one length, and long ones cut into pieces."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from numkern._dispatch.arrays.axes import before_last
from numkern._dispatch.arrays.dtypes import FLOAT64
from numkern._dispatch.devices import CPU, Device, filled
from numkern._dispatch.plans.matrices import run
from numkern._formulas.chains import pieces as kernels
from numkern._ir.slices import ceil_div
from numkern._ir.typing import Array

from ..point import Arrays
from .sweeps import Chains, spread, with_axis

_STEPS = 256  # a shorter sequence is not worth cutting
_CACHED_STEPS = 320  # a piece of these stays in the CPU's cache
_MEMORY = 48  # steps after which most chains have forgotten their start
_GPU_THREADS = 2**15  # that keep a GPU busy


def piece_steps(device: Device, sequences: int, steps: int, states: int) -> int:
    """Pieces run side by side, but each runs once for every state that it may start in."""
    if device is CPU:
        # Whole sequences leave lanes idle if they are few, and fill huge buffers if they are very long.
        wasteful = sequences * (states + 3) <= 36 or steps * states > 2**18
        pays = wasteful and states <= 16 and steps >= 16 * max(states, 6) ** 2
        length = min(2 * math.isqrt(steps), _CACHED_STEPS)
    else:
        # Many states keep a block of threads busy, and the pieces' work grows with their cube.
        pays = sequences * states <= _GPU_THREADS and states <= 256 and steps >= 8 * states**2
        length = math.isqrt(steps)
    if not pays or steps < _STEPS or not sequences * states:
        return steps
    # Pieces that fill the sequence exactly need no padded copy of it.
    length = next((each for each in range(length, length // 2, -1) if steps % each == 0), length)
    # No fewer steps than states, so that the pieces' matrices take no more memory than the emissions.
    return min(max(length, states), steps)


def _from_each_state(pieces: Chains) -> tuple[Array, Array, Array]:
    starts = np.where(np.eye(pieces.emission.shape[-1], dtype=bool), 0, -np.inf).astype(pieces.emission.dtype)
    return pieces.with_axis()._replace(initial=pieces.device.upload(starts)).forward()


def _transfers(pieces: Chains) -> tuple[Array, Array, Array, Array | float]:
    """`forward` from each state of each piece, and more evidence that does not depend on those states.

    A chain that mixes soon forgets where it started, to within rounding. The rest of a piece then runs once.
    """
    if pieces.device is CPU and pieces.emission.shape[-2] >= 3 * _MEMORY:  # a GPU would wait for the answer
        head, tail = (
            pieces.along_time(functools.partial(before_last, index=part))
            for part in (slice(_MEMORY), slice(_MEMORY, None))
        )
        onward, high, low = _from_each_state(head)
        prior, tolerance = onward[..., :1, :], 4 * np.finfo(onward.dtype).eps
        if np.isclose(onward, prior, tolerance, tolerance).all():
            last, evidence, _ = tail._replace(
                initial=prior[..., 0, :], length=pieces.length - _MEMORY
            ).forward()
            if np.isfinite(evidence).all():
                return np.broadcast_to(last[..., None, :], onward.shape), high, low, evidence.sum(-1, FLOAT64)
    onward, high, low = _from_each_state(pieces)
    return onward, high, low, 0


class Sequences:
    """A batch whose sequences each run from end to end. Counts may have axes left to sum over."""

    def __init__(self, whole: Chains) -> None:
        self.whole, self._device, self._dtype = whole, whole.device, whole.emission.dtype
        self._steps, self._states = whole.emission.shape[-2:]
        self._nothing = filled(self._device, 0, (self._states,), self._dtype)

    def value(self) -> Array:
        return self.whole.forward()[1]

    def scores(self) -> Array:
        return self.whole.scores()

    def _posteriors(self, g: Array, summed: bool) -> tuple[Array, Array]:
        """The posteriors and the expected counts, times `g`."""
        return self.whole.forward_backward(self._nothing, g, summed)

    def _curvature(self, g: Array, v: Arrays) -> tuple[Array, Array]:
        return self.whole.curvature(self._nothing, g, v, self._nothing)[:2]

    def _at_last_step(self, by_step: Array) -> Array:
        """An empty sequence gets its first step's, which is 0."""
        batch = by_step.shape[:-2]
        firsts = self._device.upload(self._steps * np.arange(math.prod(batch)).reshape(batch))
        places = firsts + np.maximum(self.whole.length - 1, 0).astype(np.int64)
        return np.take(by_step.reshape((math.prod(batch) * self._steps, self._states)), places, 0)

    def gradients(self, g: Array, v: Arrays, names: tuple[str, ...], summed: bool = True) -> Arrays:
        """For `names` at least: the hvp, or the vjp if `v` is empty."""
        posterior, counts = self._curvature(g, v) if v else self._posteriors(g, summed)
        gradients = {"emission": posterior, "transition": counts, "initial": posterior[..., 0, :].copy()}
        return gradients | {"final": self._at_last_step(posterior)} if "final" in names else gradients

    def jvp(self, v: Arrays) -> Array:
        one, kept = filled(self._device, 1, (), self._dtype), len(self.whole.batch)
        terms = (
            np.where(x == 0, 0, x * v[name]).sum(tuple(range(kept, x.ndim)), dtype=FLOAT64)
            for name, x in self.gradients(one, {}, tuple(v), summed=False).items()
        )
        return functools.reduce(operator.add, terms)


class InPieces(Sequences):
    def __init__(self, whole: Chains, piece: int) -> None:
        super().__init__(whole)
        self._piece, self._count = piece, ceil_div(self._steps, piece)

    def _cut(self, x: Array, ndim: int) -> Array:
        """Along the axis of time, which `ndim` axes follow."""
        axis = x.ndim - 1 - ndim
        if padding := self._count * self._piece - x.shape[axis]:
            x = np.concatenate([x, before_last(x, ndim, slice(padding))], axis)
        return x.reshape((*x.shape[:axis], self._count, self._piece, *x.shape[axis + 1 :]))

    def _uncut(self, x: Array, ndim: int, steps: int) -> Array:
        axis = x.ndim - 2 - ndim
        return before_last(x.reshape((*x.shape[:axis], -1, *x.shape[axis + 2 :])), ndim, slice(steps))

    def _together(self, posterior: Array, counts: Array) -> tuple[Array, Array]:
        posterior = self._uncut(posterior, 1, self._steps)
        if self.whole.moves.varying:
            return posterior, self._uncut(counts, 2, self._steps - 1)
        return posterior, counts.sum(-3, dtype=FLOAT64)

    @functools.cached_property
    def _joined(self) -> tuple[Chains, Array, Array, tuple[Array, ...]]:
        """The pieces with their priors, the posterior that follows each, the value, and the pieces' chain."""
        whole, starts = (
            self.whole,
            self._device.upload(self._piece * np.arange(self._count, dtype=self._dtype)),
        )
        cut, pieces = whole.along_time(self._cut), whole.with_axis()
        moves = cut.moves if whole.moves.varying else pieces.moves
        pieces = pieces._replace(emission=cut.emission, moves=moves, length=pieces.length - starts)
        onward, high, low, evidence = _transfers(pieces)
        initial = spread(self._device, whole.initial, (*whole.batch, self._states))
        priors, following, value = run(self._device, kernels.join, high, low, onward, initial)
        return pieces._replace(initial=priors), following, value + evidence, (high, low, onward, priors)

    def value(self) -> Array:
        return np.where(self.whole.length > 0, self._joined[2], 0)

    def scores(self) -> Array:
        return self._uncut(self._joined[0].scores(), 1, self._steps)

    def _posteriors(self, g: Array, summed: bool) -> tuple[Array, Array]:
        pieces, following, _, _ = self._joined
        return self._together(*pieces.forward_backward(following, g[..., None], summed))

    def _curvature(self, g: Array, v: Arrays) -> tuple[Array, Array]:
        """Tangents cross a piece linearly, so each first finds its own share with its ends held still."""
        device, still, (pieces, following, _, short) = self._device, self._nothing, self._joined
        one, v_initial = (
            filled(device, 1, (), self._dtype),
            spread(device, v["initial"], (*self.whole.batch, self._states)),
        )
        own = {
            "emission": self._cut(v["emission"], 1),
            "transition": (self._cut if self.whole.moves.varying else with_axis)(v["transition"], 2),
            "initial": still,
            "final": with_axis(v["final"], 1),
        }
        handed_on = pieces.curvature(following, one, own, still)[2]
        own["initial"] = run(device, kernels.prior_tangents, *short, handed_on, v_initial)
        handed_back = pieces.curvature(following, one, own, still)[0][..., 0, :]
        v_following = run(device, kernels.following_tangents, *short, handed_back)
        return self._together(*pieces.curvature(following, g[..., None], own, v_following)[:2])


def sequences_of(chains: Chains) -> Sequences:
    steps, states = chains.emission.shape[-2:]
    piece = piece_steps(chains.device, math.prod(chains.batch), steps, states)
    return Sequences(chains) if piece == steps else InPieces(chains, piece)
