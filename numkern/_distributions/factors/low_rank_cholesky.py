"""The safe way to invert `W @ W.T + diag(D)`: through its Cholesky factor, kept in `d * rank` numbers.

Reflections take in one row of `W` after another, and perturb each by a few eps of its own standard deviation.
So however small an entry of `D` is, it costs no accuracy. This takes several times the capacitance's work.
"""

from __future__ import annotations

import numpy as np

from ..._dispatch.devices import Device, transposed
from ..._dispatch.plans.matrices import run
from ..._formulas.gaussians import low_rank as kernels
from ..._ir.typing import Array
from ..caching import cached_property
from .batches import (
    apply,
    columns,
    from_columns,
    row_sums,
    sum_of_logs,
    wide,
)
from .factor import density_at, half_gap, split_logdet
from .slabs import Slabs


def _sandwich_diagonal(weights: Array, inverse_noise: Array, loadings: Array) -> Array:
    """`diag(P @ diag(weights) @ P)` for `P = diag(inverse_noise) - loadings @ loadings.T`."""
    inner = transposed(loadings) @ (weights[..., None] * loadings)
    own = weights * inverse_noise * (inverse_noise - 2 * row_sums(loadings, loadings))
    return own + row_sums(loadings @ inner, loadings)


class Triangle:
    """`L = tril(W @ gains.T, -1) + diag(pivots)`."""

    def __init__(self, device: Device, factor: Array, noise: Array) -> None:
        self._device, self._factor, self._noise = device, wide(factor), wide(noise)
        self._gains, self._pivots, self._root = run(device, kernels.triangularise, self._factor, self._noise)
        self.half_logdet = sum_of_logs(self._pivots)

    @property
    def latent_root(self) -> Array:
        return self._root

    def split_half_logdet(self) -> tuple[Array, Array]:
        return split_logdet(self._device, self._pivots)

    def tril(self, identity: Array) -> Array:
        return np.tril(self._factor @ transposed(self._gains), -1) + identity * self._pivots[..., None]

    def _whiten(self, gap: Array) -> Array:
        return run(self._device, kernels.sweep, self._factor, self._gains, self._pivots, gap)

    def _solve(self, gap: Array) -> Array:
        """Read backwards, `L.T` is a triangle of the same form."""
        gains, factor = self._gains[..., ::-1, :], self._factor[..., ::-1, :]
        backward = self._pivots[..., ::-1], self._whiten(gap)[..., ::-1]
        return run(self._device, kernels.sweep, gains, factor, *backward)[..., ::-1]

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        def of_slab(x: Array, loc: Array) -> Array:
            gap = half_gap(wide(x), loc)
            z = self._whiten(gap)
            return density_at(row_sums(z, z), gap, half_logdet + shift)

        return Slabs(self._pivots.shape[:-1], self._gains.size, x, loc).numbers(of_slab, x, loc)

    def solve(self, x: Array, loc: Array) -> tuple[Array, Array]:
        solved = self._solve(wide(x) - loc).copy(order="C")
        return solved, apply(transposed(self._factor), solved)

    def solved_factor(self) -> Array:
        return from_columns(self._solve(columns(self._factor, self._pivots.ndim - 1)))

    @cached_property
    def _parts(self) -> tuple[Array, Array, Array, Array]:
        """`P` as `diag(inverse_noise) - loadings @ loadings.T` in most rows, and as columns for the rest.

        That difference cancels in a row whose leverage is near 1. Leverages add up to less than the rank, so
        at most twice as many rows are over a half. Each of those is picked by one of `units`.
        """
        factor, noise, (d, rank) = self._factor, self._noise, self._factor.shape[-2:]
        explained = factor @ transposed(self._root)
        # The second term catches rows so precise that the first is all rounding error.
        leverage = (row_sums(explained, explained) + np.finfo(float).eps * row_sums(factor, factor)) / noise
        heaviest = np.moveaxis(np.argsort(-leverage, -1)[..., : 2 * rank], -1, 0)
        units = heaviest[..., None] == self._device.upload(np.arange(d))
        light = ~units.any(0)
        loadings = np.where(light[..., None], explained / noise[..., None], 0)
        return np.where(light, 1 / noise, 0), loadings, units, self._solve(wide(units))

    @cached_property
    def precision_diagonal(self) -> Array:
        inverse_noise, loadings, units, whole = self._parts
        return inverse_noise - row_sums(loadings, loadings) + np.where(units, whole, 0).sum(0)

    def sandwich(self, weights: Array) -> Array:
        inverse_noise, loadings, units, whole = self._parts
        # Weights go in first, because a square alone may overflow.
        from_heavy = (whole * np.where(units, weights, 0).sum(-1, keepdims=True) * whole).sum(0)
        of_heavy = np.where(units, row_sums(whole * weights, whole)[..., None], 0).sum(0)
        return np.where(
            units.any(0), of_heavy, from_heavy + _sandwich_diagonal(weights, inverse_noise, loadings)
        )
