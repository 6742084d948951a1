"""One launch of a chain's kernel on a batch: which kernel, and in which form.

With many sequences, each has a lane of the CPU or a thread of a GPU. With few, the kernel's wide form shares
out one sequence's states. The CPU then needs whole vectors of states, so impossible ones are added.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numkern._dispatch.arrays.axes import before_last, common_shape
from numkern._dispatch.arrays.dtypes import FLOAT64
from numkern._dispatch.devices import CPU, Device, filled, transposed
from numkern._dispatch.plans.matrices import run
from numkern._dispatch.plans.task import Shape
from numkern._formulas.chains import sweeps as kernels
from numkern._formulas.chains.chain import BANDLESS_STATES, ByTimeVarying
from numkern._ir.typing import Array

from ..matmul.multiplying import matmul
from ..point import Arrays
from .padding import padded_matrices, padded_rows

FEW_STATES = 8  # that gain nothing from the wide form
MANY_STATES = 56  # whose counts are quicker as one product of matrices, for the whole batch
_BLOCK = 64  # rows of a band that one product takes


def with_axis(x: Array, core_ndim: int) -> Array:
    """With a new last axis in its batch."""
    return before_last(x, core_ndim, None)


def spread(device: Device, x: Array, shape: Shape) -> Array:
    """A small operand for each item, since the CPU compiles anew for each choice of shared operands."""
    if device is not CPU:
        return x
    copy = np.empty(shape, x.dtype)
    copy[...] = x
    return copy


def is_wide(device: Device, sequences: int, states: int, width: int) -> bool:
    most = min(max(width // 5, 1), 8) if device is CPU else min(64 * states, 2**13)
    return states > FEW_STATES and sequences <= most


def is_wide_for_maxima(device: Device, sequences: int, states: int) -> bool:
    """Viterbi's sweep has no sums across the lanes, so its wide form pays sooner."""
    if device is not CPU:
        return is_wide(device, sequences, states, states)
    return states >= 3 * FEW_STATES or states > max(sequences, FEW_STATES // 2)


def _by_rows(device: Device, matrices: Array) -> Array:
    """For the wide forms."""
    return padded_matrices(matrices) if device is CPU else matrices.copy()


def band_of(device: Device, transition: Array) -> tuple[int, int]:
    states = transition.shape[-1]
    if states <= BANDLESS_STATES or not transition.size:
        return states, states
    back, ahead = run(
        device, kernels.row_reach, transition, device.upload(np.arange(states, dtype=transition.dtype))
    )
    return int(device.download(ahead.max())), int(device.download(back.max()))


class Moves(NamedTuple):
    """A transition as the kernels take it. On the CPU it may be padded for their wide forms."""

    varying: bool
    band: tuple[int, int]  # how many diagonals of `arriving` have allowed moves, below and above the main one
    arriving: Array
    exps: tuple[Array, ...] = ()  # the fields of `Exps`, which Viterbi's sweep does without

    @classmethod
    def plain(cls, device: Device, transition: Array, varying: bool) -> Moves:
        return cls(varying, band_of(device, transition), transposed(transition))

    @classmethod
    def with_exps(cls, device: Device, transition: Array, varying: bool) -> Moves:
        moves, kernel = cls.plain(device, transition, varying), kernels.exps
        if transition.shape[-1] > FEW_STATES:
            moves, kernel = moves._replace(arriving=_by_rows(device, moves.arriving)), kernel.wide
        if device is CPU:
            return moves._replace(exps=run(device, kernel, moves.arriving))
        leaving, bounds = run(device, kernel, transition)  # a GPU's threads read down the columns
        return moves._replace(exps=(transposed(leaving), bounds))

    @property
    def width(self) -> int:
        return sum(self.band) + 1

    @property
    def batch(self) -> Shape:
        return self.arriving.shape[: -2 - self.varying]

    def changed(self, change: Callable[[Array, int], Array]) -> Moves:
        """`change` gets each array, and how many axes it has for one step."""
        exps = tuple(change(x, ndim) for x, ndim in zip(self.exps, (2, 1), strict=False))
        return self._replace(arriving=change(self.arriving, 2), exps=exps)


class Chains(NamedTuple):
    """A batch of sequences, or of their pieces. Any other operand broadcasts to this batch."""

    device: Device
    emission: Array
    initial: Array
    final: Array
    length: Array
    moves: Moves

    def with_axis(self) -> Chains:
        arrays = map(with_axis, (self.emission, self.initial, self.final, self.length), (2, 1, 1, 0))
        moves = self.moves.changed(lambda x, ndim: with_axis(x, ndim + self.moves.varying))
        emission, initial, final, length = arrays
        return Chains(self.device, emission, initial, final, length, moves)

    def along_time(self, change: Callable[[Array, int], Array]) -> Chains:
        """`change` gets each array that has an axis of time, and how many axes follow that."""
        moves = self.moves.changed(change) if self.moves.varying else self.moves
        return self._replace(emission=change(self.emission, 1), moves=moves)

    @property
    def batch(self) -> Shape:
        ends = self.initial.shape[:-1], self.final.shape[:-1], self.length.shape
        return common_shape(self.emission.shape[:-2], self.moves.batch, *ends)

    def _launch(self) -> _Launch:
        batch, states = self.batch, self.emission.shape[-1]
        return _Launch(
            self, batch, is_wide(self.device, math.prod(batch), states, min(self.moves.width, states))
        )

    def forward(self) -> tuple[Array, Array, Array]:
        launch = self._launch()
        onward, high, low = launch.run(kernels.forward, *launch.exps)
        return launch.trimmed(onward), high, low

    def forward_backward(self, following: Array, g: Array, summed: bool) -> tuple[Array, Array]:
        """`g` times the posteriors and counts. If `summed`, sequences that share moves may share counts."""
        launch = self._launch()
        ends = launch.vector(following, 0), launch.number(g)
        has_many_counts = min(self.moves.width, launch.states) >= MANY_STATES and not self.moves.varying
        if launch.wide or has_many_counts:
            posterior, counts = launch.with_counts_by_product(*ends, summed)
        else:
            posterior, counts = launch.run(kernels.forward_backward, *launch.exps, *ends)
        return launch.trimmed(posterior), launch.trimmed_counts(counts)

    def curvature(
        self, following: Array, g: Array, v: Arrays, v_following: Array
    ) -> tuple[Array, Array, Array]:
        """The tangents of those two, and of the next piece's prior."""
        launch, v_arriving = self._launch(), transposed(v["transition"])
        posterior, counts, onward = launch.run(
            kernels.curvature,
            launch.vector(following, 0),
            launch.number(g),
            launch.rows(v["emission"], 0),
            _by_rows(self.device, v_arriving) if launch.wide else v_arriving,
            *(launch.vector(x, 0) for x in (v["initial"], v["final"], v_following)),
        )
        return launch.trimmed(posterior), launch.trimmed_counts(counts), launch.trimmed(onward)

    def scores(self) -> Array:
        """The log-weight of each state given the steps so far, up to a constant for each step."""
        launch = self._launch()
        return launch.trimmed(launch.run(kernels.scores, *launch.exps))

    def best_paths(self) -> tuple[Array, Array]:
        chains, wide = self, is_wide_for_maxima(self.device, math.prod(self.batch), self.emission.shape[-1])
        if wide:  # this sweep goes along the rows of the transition itself
            arriving = transposed(_by_rows(self.device, transposed(self.moves.arriving)))
            chains = self._replace(moves=self.moves._replace(arriving=arriving))
        path, score = _Launch(chains, self.batch, wide).run(kernels.best_path)
        return path, score

    def drawn_paths(self, scores: Array, uniform: Array) -> Array:
        return _Launch(self._replace(emission=scores), self.batch, wide=False).run(kernels.draw_path, uniform)


def _banded_product(device: Device, ratios: Array, filtered: Array, band: tuple[int, int]) -> Array:
    """`ratios.T @ filtered`, at least in the band. Elsewhere it may be 0."""
    # A library adds in order, which over many steps would lose the last digits of float32.
    left, right = transposed(device.convert(ratios, FLOAT64)), device.convert(filtered, FLOAT64)
    (below, above), states = band, right.shape[-1]
    if 2 * (below + above + _BLOCK) > states:
        return matmul(device, left, right)
    product = filled(device, 0, (*left.shape[:-1], states), FLOAT64).copy()
    for first in range(0, states, _BLOCK):
        rows, columns = slice(first, first + _BLOCK), slice(max(first - below, 0), first + _BLOCK + above)
        product[..., rows, columns] = matmul(device, left[..., rows, :], right[..., columns])
    return product


class _Launch:
    """Operands with as many states as the chosen form of the kernels takes."""

    def __init__(self, chains: Chains, batch: Shape, wide: bool) -> None:
        self._device, self._batch, self._moves = chains.device, batch, chains.moves
        self.states, self.wide, self._padded = chains.emission.shape[-1], wide, wide and chains.device is CPU
        moves, own = chains.moves, slice(self.states)
        if not wide and moves.arriving.shape[-1] > self.states:
            moves = moves.changed(lambda x, ndim: x[..., own, own] if ndim == 2 else x)
        ends = (self.vector(x, -np.inf) for x in (chains.initial, chains.final))
        self._sequences = (
            self.rows(chains.emission, -np.inf),
            moves.arriving,
            *ends,
            self.number(chains.length),
        )
        self.exps = moves.exps

    def rows(self, x: Array, fill: float) -> Array:
        return padded_rows(x, fill) if self._padded else x

    def vector(self, x: Array, fill: float) -> Array:
        return self.rows(spread(self._device, x, (*self._batch, self.states)), fill)

    def number(self, x: Array) -> Array:
        return spread(self._device, x, self._batch)

    def trimmed(self, x: Array) -> Array:
        return np.ascontiguousarray(x[..., : self.states]) if self._padded else x

    def trimmed_counts(self, counts: Array) -> Array:
        return transposed(counts[..., : self.states, : self.states])

    def _run(self, forms: ByTimeVarying, *operands: Array) -> Array:
        kernel = forms[self._moves.varying]
        return run(self._device, kernel.wide if self.wide else kernel, *operands, constants=self._moves.band)

    def run(self, forms: ByTimeVarying, *operands: Array) -> Array:
        return self._run(forms, *self._sequences, *operands)

    def with_counts_by_product(self, following: Array, g: Array, summed: bool) -> tuple[Array, Array]:
        device, moves, entering = self._device, self._moves, self.exps[0]
        leaving = transposed(entering).copy() if device is CPU else transposed(entering.copy())
        posterior, *factors, doubtful = self.run(kernels.scaled_sweeps, *self.exps, leaving, following, g)
        if summed := summed and math.prod(moves.batch) == 1 and not moves.varying:
            factors = [x.reshape(-1, x.shape[-1]) for x in factors]
        if moves.varying:
            ratios, filtered = (x[..., : entering.shape[-3], :] for x in factors)
            counts = ratios[..., None] * filtered[..., None, :] * entering
        else:
            counts = _banded_product(device, factors[0], factors[1], moves.band) * entering
        if (doubtful := device.download(doubtful) > 0).any():
            own_posterior, own_counts = self._in_logs(doubtful, following, g)
            posterior = self._replaced(posterior, doubtful, own_posterior)
            if summed:
                counts = counts + own_counts.sum(0, dtype=FLOAT64)
            else:
                counts = self._replaced(counts, doubtful, own_counts)
        return posterior, counts

    def _in_logs(self, chosen: np.ndarray, following: Array, g: Array) -> Array:
        """The results of some sequences, along one axis."""
        picks, (emission, arriving, *ends) = self._device.upload(np.flatnonzero(chosen)), self._sequences

        def picked(x: Array, core_ndim: int) -> Array:
            core = x.shape[x.ndim - core_ndim :]
            return np.broadcast_to(x, (*self._batch, *core)).reshape((chosen.size, *core))[picks]

        ndim, is_shared = 2 + self._moves.varying, math.prod(self._moves.batch) == 1
        arriving = arriving.reshape(arriving.shape[-ndim:]) if is_shared else picked(arriving, ndim)
        others = map(picked, (*ends, following, g), (1, 1, 0, 1, 0))
        return self._run(kernels.sweeps_in_logs, picked(emission, 2), arriving, *others)

    def _replaced(self, results: Array, chosen: np.ndarray, others: Array) -> Array:
        places = np.arange(chosen.size)
        places[chosen.ravel()] = chosen.size + np.arange(others.shape[0])
        both = np.concatenate([results.reshape((chosen.size, *others.shape[1:])), others])
        return both[self._device.upload(places)].reshape(results.shape)
