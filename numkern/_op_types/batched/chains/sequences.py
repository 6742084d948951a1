"""A batch of sequences that are padded to one length, and long ones cut into pieces."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from numkern._dispatch.arrays.dtypes import FLOAT64
from numkern._dispatch.devices import CPU, Device, filled
from numkern._dispatch.plans.matrices import run
from numkern._formulas.chains import pieces as kernels
from numkern._ir.slices import ceil_div

from ..point import Arrays
from .sweeps import Chains, Tangents, with_axis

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
    if not pays or steps < _STEPS:
        return steps
    # Pieces that fill the sequence exactly need no padded copy of it.
    length = next((each for each in range(length, length // 2, -1) if steps % each == 0), length)
    # No fewer steps than states, so that the pieces' matrices take no more memory than the emissions.
    return min(max(length, states), steps)


def _from_each_state(pieces: Chains) -> Any:
    starts = np.where(np.eye(pieces.emission.shape[-1], dtype=bool), 0, -np.inf).astype(pieces.emission.dtype)
    return pieces.with_axis()._replace(initial=pieces.device.upload(starts)).forward()


def _transfers(pieces: Chains) -> tuple[Any, Any, Any, Any]:
    """`forward` from each state of each piece, and more evidence that does not depend on those states.

    A chain that mixes soon forgets where it started, to within rounding. The rest of a piece then runs once.
    """
    if pieces.device is CPU and pieces.emission.shape[-2] >= 3 * _MEMORY:  # a GPU would wait for the answer
        head, tail = pieces.emission[..., :_MEMORY, :], pieces.emission[..., _MEMORY:, :]
        onward, high, low = _from_each_state(pieces._replace(emission=head))
        prior, tolerance = onward[..., :1, :], 4 * np.finfo(onward.dtype).eps
        if np.isclose(onward, prior, tolerance, tolerance).all():
            rest = pieces._replace(emission=tail, initial=prior[..., 0, :], length=pieces.length - _MEMORY)
            last, evidence, _ = rest.forward()
            if np.isfinite(evidence).all():
                return np.broadcast_to(last[..., None, :], onward.shape), high, low, evidence.sum(-1, FLOAT64)
    onward, high, low = _from_each_state(pieces)
    return onward, high, low, 0


class Sequences:
    """`chains.length` broadcasts to the batch, and is at least 1. Counts may have axes left to sum over."""

    def __init__(self, chains: Chains) -> None:
        self._whole, self._device, self._dtype = chains, chains.device, chains.emission.dtype
        self._nothing = filled(self._device, 0, chains.emission.shape[-1:], self._dtype)

    def value(self) -> Any:
        return self._whole.forward()[1]

    def vjp(self, g: Any, summed: bool = True) -> tuple[Any, Any]:
        """The posteriors and the expected counts, times `g`."""
        return self._whole.forward_backward(self._nothing, g, summed)

    def jvp(self, v: Arrays) -> Any:
        def paired(gradient: Any, tangent: Any) -> Any:
            return np.where(gradient == 0, 0, gradient * tangent).sum((-2, -1), dtype=FLOAT64)

        posterior, counts = self.vjp(filled(self._device, 1, (), self._dtype), summed=False)
        first = paired(posterior[..., :1, :], v["initial"][..., None, :])
        return first + paired(posterior, v["emission"]) + paired(counts, v["transition"])

    def hvp(self, g: Any, v: Arrays) -> tuple[Any, Any]:
        return self._whole.curvature(self._nothing, g, Tangents(**v, following=self._nothing))[:2]


class InPieces(Sequences):
    def __init__(self, chains: Chains, piece: int) -> None:
        super().__init__(chains)
        self._steps, self._states = chains.emission.shape[-2:]
        self._piece, self._count = piece, ceil_div(self._steps, piece)

    def _cut(self, x: Any) -> Any:
        if padding := self._count * self._piece - self._steps:
            x = np.concatenate([x, x[..., :padding, :]], -2)
        return x.reshape((*x.shape[:-2], self._count, self._piece, self._states))

    def _uncut(self, posterior: Any, counts: Any) -> tuple[Any, Any]:
        posterior = posterior.reshape((*posterior.shape[:-3], -1, self._states))[..., : self._steps, :]
        return posterior, counts.sum(-3, dtype=FLOAT64)

    @functools.cached_property
    def _joined(self) -> tuple[Chains, Any, Any, tuple[Any, ...]]:
        """The pieces with their priors, the posterior that follows each, the value, and the pieces' chain."""
        whole, pieces = self._whole, self._whole.with_axis()
        starts = self._device.upload(self._piece * np.arange(self._count, dtype=self._dtype))
        pieces = pieces._replace(emission=self._cut(whole.emission), length=pieces.length - starts)
        onward, high, low, evidence = _transfers(pieces)
        short = high, low, onward.reshape((*onward.shape[:-3], -1, self._states))
        initial = whole.spread(whole.initial, self._states)
        priors, following, value = run(self._device, kernels.join, *short, initial)
        return pieces._replace(initial=priors), following, value + evidence, (*short, priors)

    def value(self) -> Any:
        return self._joined[2].copy()

    def vjp(self, g: Any, summed: bool = True) -> tuple[Any, Any]:
        pieces, following, _, _ = self._joined
        return self._uncut(*pieces.forward_backward(following, g[..., None], summed))

    def hvp(self, g: Any, v: Arrays) -> tuple[Any, Any]:
        """Tangents cross a piece linearly, so each first finds its own share with its ends held still."""
        device, (pieces, following, _, short) = self._device, self._joined
        one, v_initial = filled(device, 1, (), self._dtype), self._whole.spread(v["initial"], self._states)
        own = Tangents(self._cut(v["emission"]), with_axis(v["transition"], 2), self._nothing, self._nothing)
        handed_on = pieces.curvature(following, one, own)[2]
        own = own._replace(initial=run(device, kernels.prior_tangents, *short, handed_on, v_initial))
        handed_back = pieces.curvature(following, one, own)[0][..., 0, :]
        own = own._replace(following=run(device, kernels.following_tangents, *short, handed_back))
        return self._uncut(*pieces.curvature(following, g[..., None], own)[:2])


def sequences_of(chains: Chains) -> Sequences:
    steps, states = chains.emission.shape[-2:]
    piece = piece_steps(chains.device, math.prod(chains.batch), steps, states)
    return Sequences(chains) if piece == steps else InPieces(chains, piece)
