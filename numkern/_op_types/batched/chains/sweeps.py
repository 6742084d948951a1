"""One launch of a chain's kernel on a batch: which kernel, and in which form.

With many sequences, each has a lane of the CPU or a thread of a GPU. With few, the kernel's wide form shares
out one sequence's states. The CPU then needs whole vectors of states, so impossible ones are added.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from numkern._dispatch.arrays.axes import common_shape
from numkern._dispatch.arrays.dtypes import FLOAT64
from numkern._dispatch.devices import CPU, Device
from numkern._dispatch.plans.matrices import run
from numkern._dispatch.plans.task import Shape
from numkern._formulas.chains import sweeps as kernels
from numkern._formulas.chains.tangents import curvature
from numkern._ir.matrices import MatrixKernel

from ..matmul.multiplying import matmul, transposed
from .padding import padded_matrices, padded_rows

FEW_STATES = 8  # that gain nothing from the wide form
MANY_STATES = 56  # whose counts are quicker as one product of matrices, for the whole batch


def with_axis(x: Any, core_ndim: int) -> Any:
    """With a new last axis in its batch."""
    return x[(..., None, *(slice(None),) * core_ndim)]


def is_wide(device: Device, sequences: int, states: int) -> bool:
    most = min(states // 5, 8) if device is CPU else min(64 * states, 2**13)
    return states > FEW_STATES and sequences <= most


def _by_rows(device: Device, matrices: Any) -> Any:
    """A copy for the wide forms."""
    return padded_matrices(matrices) if device is CPU else matrices.copy()


class Moves(NamedTuple):
    """A transition matrix as the kernels take it. On the CPU it may be padded for their wide forms."""

    arriving: Any
    entering: Any
    shift: Any
    least: Any

    @classmethod
    def of(cls, device: Device, transition: Any) -> Moves:
        arriving, kernel = transposed(transition), kernels.moves
        if transition.shape[-1] > FEW_STATES:
            arriving, kernel = _by_rows(device, arriving), kernel.wide
        if device is CPU:
            return cls(arriving, *run(device, kernel, arriving))
        leaving, shift, least = run(device, kernel, transition)  # a GPU's threads read down the columns
        return cls(arriving, transposed(leaving), shift, least)

    def with_axis(self) -> Moves:
        return Moves(*map(with_axis, self, (2, 2, 0, 0)))


class Chains(NamedTuple):
    """A batch of sequences, or of their pieces. Any other operand broadcasts to this batch."""

    device: Device
    emission: Any
    initial: Any
    length: Any
    moves: Moves

    def with_axis(self) -> Chains:
        emission, initial, length = map(with_axis, (self.emission, self.initial, self.length), (2, 1, 0))
        return Chains(self.device, emission, initial, length, self.moves.with_axis())

    @property
    def batch(self) -> Shape:
        return common_shape(self.emission.shape[:-2], self.moves.shift.shape, self.initial.shape[:-1])

    def spread(self, x: Any, *core: int) -> Any:
        """A small operand for each item, since the CPU compiles anew for each choice of shared operands."""
        return np.full((*self.batch, *core), x) if self.device is CPU else x

    def forward(self) -> Any:
        launch = _Launch(self)
        onward, high, low = launch.run(kernels.forward, *launch.moves)
        return launch.trimmed(onward), high, low

    def forward_backward(self, following: Any, g: Any, summed: bool) -> tuple[Any, Any]:
        """`g` times the posteriors and counts. If `summed`, sequences that share moves may share counts."""
        launch = _Launch(self)
        ends = launch.vector(following, 0), self.spread(g)
        if launch.wide or launch.states >= MANY_STATES:
            posterior, counts = launch.with_counts_by_product(*ends, summed)
        else:
            posterior, counts = launch.run(kernels.forward_backward, *launch.moves, *ends)
        return launch.trimmed(posterior), launch.trimmed_counts(counts)

    def curvature(self, following: Any, g: Any, v: Tangents) -> tuple[Any, Any, Any]:
        """The tangents of those two, and of the next piece's prior."""
        launch, v_arriving = _Launch(self), transposed(v.transition)
        ends = launch.vector(following, 0), self.spread(g)
        tangents = (
            launch.rows(v.emission, 0),
            launch.vector(v.initial, 0),
            _by_rows(self.device, v_arriving) if launch.wide else v_arriving,
            launch.vector(v.following, 0),
        )
        posterior, counts, onward, _ = launch.run(curvature, launch.moves.arriving, *ends, *tangents)
        return launch.trimmed(posterior), launch.trimmed_counts(counts), launch.trimmed(onward)


class Tangents(NamedTuple):
    emission: Any
    transition: Any
    initial: Any
    following: Any


class _Launch:
    """Operands with as many states as the chosen form of the kernels takes."""

    def __init__(self, chains: Chains) -> None:
        self._chains, self._device, self._batch = chains, chains.device, chains.batch
        self.states = states = chains.emission.shape[-1]
        moves = chains.moves
        self.wide = is_wide(self._device, math.prod(self._batch), states)
        self._padded = self.wide and self._device is CPU
        if not self.wide:
            moves = Moves(
                moves.arriving[..., :states, :states], moves.entering[..., :states, :states], *moves[2:]
            )
        self.moves = moves
        emission, initial = self.rows(chains.emission, -np.inf), self.vector(chains.initial, -np.inf)
        self._sequences = emission, initial, chains.spread(chains.length)

    def rows(self, x: Any, fill: float) -> Any:
        return padded_rows(x, fill) if self._padded else x

    def vector(self, x: Any, fill: float) -> Any:
        return self.rows(self._chains.spread(x, self.states), fill)

    def trimmed(self, x: Any) -> Any:
        return np.ascontiguousarray(x[..., : self.states]) if self._padded else x

    def trimmed_counts(self, counts: Any) -> Any:
        return transposed(counts[..., : self.states, : self.states])

    def _form(self, kernel: MatrixKernel) -> MatrixKernel:
        return kernel.wide if self.wide else kernel

    def run(self, kernel: MatrixKernel, *operands: Any) -> Any:
        return run(self._device, self._form(kernel), *self._sequences, *operands)

    def with_counts_by_product(self, following: Any, g: Any, summed: bool) -> tuple[Any, Any]:
        device, (_, entering, shift, least) = self._device, self.moves
        leaving = transposed(entering).copy() if device is CPU else transposed(entering.copy())
        moves = entering, shift, least, leaving
        posterior, *factors, doubtful = self.run(kernels.scaled_sweeps, *moves, following, g)
        if summed := summed and shift.size == 1:
            factors = [x.reshape(-1, x.shape[-1]) for x in factors]
        # A library adds in order, which over many steps would lose the last digits of float32.
        ratios, filtered = (device.convert(x, FLOAT64) for x in factors)
        counts = matmul(device, transposed(ratios), filtered) * entering
        if (doubtful := device.download(doubtful) > 0).any():
            own_posterior, own_counts = self._in_logs(doubtful, following, g)
            posterior = self._replaced(posterior, doubtful, own_posterior)
            if summed:  # moves that hold NaN send every sequence here
                counts = np.where(counts == counts, counts, 0) + own_counts.sum(0, dtype=FLOAT64)
            else:
                counts = self._replaced(counts, doubtful, own_counts)
        return posterior, counts

    def _in_logs(self, chosen: np.ndarray, following: Any, g: Any) -> Any:
        """The results of some sequences, along one axis."""
        picks, arriving = self._device.upload(np.flatnonzero(chosen)), self.moves.arriving

        def picked(x: Any, core_ndim: int) -> Any:
            core = x.shape[x.ndim - core_ndim :]
            return np.broadcast_to(x, (*self._batch, *core)).reshape((-1, *core))[picks]

        arriving = (
            arriving.reshape(arriving.shape[-2:]) if self.moves.shift.size == 1 else picked(arriving, 2)
        )
        operands = *map(picked, self._sequences, (2, 1, 0)), arriving, picked(following, 1), picked(g, 0)
        return run(self._device, self._form(kernels.sweeps_in_logs), *operands)

    def _replaced(self, matrices: Any, chosen: np.ndarray, others: Any) -> Any:
        places = np.arange(chosen.size)
        places[chosen.ravel()] = chosen.size + np.arange(others.shape[0])
        both = np.concatenate([matrices.reshape((-1, *others.shape[1:])), others])
        return both[self._device.upload(places)].reshape(matrices.shape)
