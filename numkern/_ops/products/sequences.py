"""A batch of sequences that are padded to one length, and long ones cut into pieces."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch.axes import common_shape
from ..._dispatch.devices import CPU, Device
from ..._dispatch.dtypes import FLOAT64
from ..._dispatch.matrices import run
from ..._dispatch.task import Shape
from ..._formulas.matrices import chains as kernels
from ..._ir.slices import ceil_div
from .rule import Arrays, filled

_STEPS = 256  # a shorter sequence is not worth cutting
_CACHED_STEPS = 320  # a piece of these stays in the CPU's cache
_MEMORY = 48  # steps after which most chains have forgotten their start
_GPU_THREADS = 2**15  # that keep a GPU busy


def piece_steps(device: Device, sequences: int, steps: int, states: int) -> int:
    """Pieces run side by side, but each runs once for every state that it may start in."""
    if device is CPU:
        # Whole sequences leave lanes idle if they are few, or too long for the lanes' buffers.
        pays = states <= 24 and (sequences * (states + 3) <= 40 or steps * states > 2**15)
        length = min(2 * math.isqrt(steps), _CACHED_STEPS)
    else:
        pays, length = sequences * states <= _GPU_THREADS, math.isqrt(steps)
    if not pays or steps < _STEPS:
        return steps
    # Pieces that fill the sequence exactly need no padded copy of it.
    length = next((each for each in range(length, length // 2, -1) if steps % each == 0), length)
    # No fewer steps than states, so that the pieces' matrices take no more memory than the emissions.
    return min(max(length, states), steps)


def summed_to(x: Any, shape: Shape) -> Any:
    """Over the axes that `shape` broadcasts along. NumPy adds those up one by one, hence float64."""
    own = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(own) if extent != x.shape[axis])
    return (x.sum(axes, dtype=FLOAT64, keepdims=True) if axes else x).reshape(shape)


def with_axis(x: Any, core_ndim: int) -> Any:
    """With a new last axis in its batch."""
    return x[(..., None, *(slice(None),) * core_ndim)]


def moves_of(device: Device, transition: Any) -> Arrays:
    return dict(
        zip(("leaving", "entering", "shift", "least"), run(device, kernels.moves, transition), strict=True)
    )


class Chains(NamedTuple):
    """What the kernels take first. The last four are from `moves_of`."""

    emission: Any
    transition: Any
    initial: Any
    length: Any
    entering: Any
    shift: Any
    least: Any
    leaving: Any

    def with_axis(self) -> Chains:
        return Chains(*map(with_axis, self, (2, 2, 1, 0, 2, 0, 0, 2)))

    @property
    def batch(self) -> Shape:
        shapes = self.emission.shape[:-2], self.transition.shape[:-2], self.initial.shape[:-1]
        return common_shape(*shapes)

    def spread(self, x: Any, *core: int) -> Any:
        """A small operand for each item, since the CPU compiles anew for each choice of shared operands."""
        return np.full((*self.batch, *core), x) if isinstance(x, np.ndarray) else x

    def for_kernel(self) -> Chains:
        initial = self.spread(self.initial, self.initial.shape[-1])
        return self._replace(initial=initial, length=self.spread(self.length))

    def forward(self, device: Device) -> Any:
        return run(device, kernels.forward, *self.for_kernel()[:-1])

    def forward_backward(self, device: Device, following: Any, g: Any) -> Any:
        ends = self.spread(following, following.shape[-1]), self.spread(g)
        return run(device, kernels.forward_backward, *self.for_kernel(), *ends)


def _from_each_state(device: Device, pieces: Chains) -> Any:
    starts = np.where(np.eye(pieces.emission.shape[-1], dtype=bool), 0, -np.inf)
    return (
        pieces.with_axis()
        ._replace(initial=device.upload(starts.astype(pieces.emission.dtype)))
        .forward(device)
    )


def _transfers(device: Device, pieces: Chains) -> tuple[Any, Any, Any, Any]:
    """`forward` from each state of each piece, and more evidence that does not depend on those states.

    A chain that mixes soon forgets where it started, to within rounding. The rest of a piece then runs once.
    """
    if device is CPU and pieces.emission.shape[-2] >= 3 * _MEMORY:  # a GPU would wait for the answer
        head, tail = pieces.emission[..., :_MEMORY, :], pieces.emission[..., _MEMORY:, :]
        onward, high, low = _from_each_state(device, pieces._replace(emission=head))
        prior, tolerance = onward[..., :1, :], 4 * np.finfo(onward.dtype).eps
        if np.isclose(onward, prior, tolerance, tolerance).all():
            rest = pieces._replace(emission=tail, initial=prior[..., 0, :], length=pieces.length - _MEMORY)
            last, evidence, _ = rest.forward(device)
            if np.isfinite(evidence).all():
                return np.broadcast_to(last[..., None, :], onward.shape), high, low, evidence.sum(-1, FLOAT64)
    onward, high, low = _from_each_state(device, pieces)
    return onward, high, low, 0


class Sequences:
    """`operands.length` broadcasts to the batch, and is at least 1."""

    def __init__(self, device: Device, operands: Chains) -> None:
        self._device, self._whole, self._dtype = device, operands, operands.emission.dtype
        self._batch, (self._steps, self._states) = operands.batch, operands.emission.shape[-2:]
        self._piece = piece_steps(device, math.prod(self._batch), self._steps, self._states)

    def _pieces(self) -> Chains:
        emission, pieces, count = (
            self._whole.emission,
            self._whole.with_axis(),
            ceil_div(self._steps, self._piece),
        )
        if padding := count * self._piece - self._steps:
            emission = np.concatenate([emission, emission[..., :padding, :]], -2)
        return pieces._replace(
            emission=emission.reshape((*emission.shape[:-2], count, self._piece, self._states)),
            length=pieces.length - self._device.upload(self._piece * np.arange(count, dtype=self._dtype)),
        )

    @functools.cached_property
    def _joined(self) -> tuple[Chains, Any, Any]:
        """The pieces with their priors, the posterior that follows each, and the value."""
        pieces = self._pieces()
        onward, high, low, evidence = _transfers(self._device, pieces)
        onward = onward.reshape((*onward.shape[:-3], -1, self._states))
        initial = self._whole.for_kernel().initial
        priors, following, value = run(self._device, kernels.join, high, low, onward, initial)
        return pieces._replace(initial=priors), following, value + evidence

    def value(self) -> Any:
        return self._whole.forward(self._device)[1] if self._piece == self._steps else self._joined[2].copy()

    def vjp(self, g: Any) -> Any:
        """Each sequence's posteriors and expected counts, times `g`."""
        if self._piece == self._steps:
            return self._whole.forward_backward(
                self._device, filled(self._device, 0, (self._states,), self._dtype), g
            )
        pieces, following, _ = self._joined
        posterior, counts = pieces.forward_backward(self._device, following, g[..., None])
        posterior = posterior.reshape((*self._batch, -1, self._states))[..., : self._steps, :]
        return posterior, counts.sum(-3, dtype=FLOAT64)

    def jvp(self, v: Arrays) -> Any:
        def paired(gradient: Any, tangent: Any) -> Any:
            return np.where(gradient == 0, 0, gradient * tangent).sum((-2, -1), dtype=FLOAT64)

        posterior, counts = self.vjp(filled(self._device, 1, self._batch, self._dtype))
        first = paired(posterior[..., :1, :], v["initial"][..., None, :])
        return first + paired(posterior, v["emission"]) + paired(counts, v["transition"])

    def hvp(self, g: Any, v: Arrays) -> tuple[Any, Any]:
        tangents = v["emission"], v["transition"], v["initial"]
        posterior, counts, _ = run(
            self._device, kernels.curvature, *self._whole.for_kernel()[:4], *tangents, self._whole.spread(g)
        )
        return posterior, counts
