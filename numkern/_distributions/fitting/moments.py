"""Weighted sums over many points, for a gradient or a fit. A kernel sums a chunk of them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.devices import CPU, Device
from ..._dispatch.plans.matrices import run
from ..._ir.matrices import MatrixKernel
from ..._ir.slices import ceil_div
from ..._ir.typing import Array
from ..caching import cached_property
from ..factors import crossovers
from ..factors.batches import by_matrix
from ..factors.factor import Points, Pullback

_LANES = 16  # a launch has a chunk of one Gaussian's points for each lane, if their sums fit
_LEAST_ITEMS = 32  # or else at least this many chunks over all the Gaussians
_PARTIAL_NUMBERS = 2**19, 2**23  # that a launch's sums may take, on the CPU and on a GPU
_NUMBERS_FOR_LANES = 2**21  # that they may take if the chunks then fill the lanes, which share one factor


def in_chunks(
    device: Device, x: Array, g: Array, chunk: int, core: int, fills_lanes: bool = True
) -> Iterator[tuple[Array, Array]]:
    """Views of points `(..., n, d)` and weights `(..., n)` with `n` split in two, a pair for each launch.

    The sums of one Gaussian's chunk take `core` numbers. `fills_lanes` is false if the coordinates do.
    """
    (count, d), gaussians = x.shape[-2:], math.prod(common_shape(x.shape[:-2], g.shape[:-1]))
    fitting = _PARTIAL_NUMBERS[device is not CPU] // max(gaussians * core, 1)
    chunks_in_lanes = 2 * gaussians < _LANES or _LANES * gaussians * core <= _NUMBERS_FOR_LANES
    least = _LANES if chunks_in_lanes else ceil_div(_LEAST_ITEMS, gaussians)
    chunks = fitting - fitting % _LANES if fitting >= _LANES else max(fitting, least if fills_lanes else 1)
    whole, step = count - count % chunk, chunk * chunks
    for start in range(0, whole, step):
        stop = min(start + step, whole)
        split = (stop - start) // chunk, chunk
        yield (
            x[..., start:stop, :].reshape(*x.shape[:-2], *split, d),
            g[..., start:stop].reshape(*g.shape[:-1], *split),
        )
    if whole < count:
        yield x[..., None, whole:, :], g[..., None, whole:]


class ByMoments(Pullback):
    """For many points under each Gaussian, in one pass over them."""

    def __init__(self, points: Points, g: Array, kernel: MatrixKernel, whitener: Array) -> None:
        """`kernel(whitener, x, loc, g)` sums the whitened points, and their squares or outer products."""
        super().__init__(points, g)
        self._kernel, self._whitener = kernel, whitener

    @staticmethod
    def suits(points: Points) -> bool:
        gaussians = math.prod(common_shape(points.factor.batch, points.loc.shape[:-1]))
        return points.factor.d > 0 and math.prod(points.batch) > max(gaussians, 1) * crossovers.FEW_POINTS

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """The chunks are added up in float64."""
        points, factor = self._points, self._points.factor
        gaussians, core = (
            common_shape(factor.batch, points.loc.shape[:-1]),
            self._whitener.shape[len(factor.batch) :],
        )
        x, g = (by_matrix(each, gaussians, points.batch) for each in (points.x, self._g[..., None]))
        chunk = crossovers.points_per_chunk(
            factor.device, factor.d, x.shape[-2], math.prod(gaussians), len(core) == 2
        )
        whitener, loc = self._whitener.reshape(*factor.batch, 1, *core), points.loc[..., None, :]
        first: Any = 0
        second: Any = 0
        for rows, weights in in_chunks(factor.device, x, g[..., 0], chunk, math.prod(core)):
            sums = run(factor.device, self._kernel, whitener, rows, loc, weights)
            first = first + sums[0].sum(len(gaussians), dtype=np.float64)
            second = second + sums[1].sum(len(gaussians), dtype=np.float64)
        return first, second
