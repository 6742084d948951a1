"""What the three kinds of factored covariance share. Each stays at the batch shape that it was given."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.devices import CPU, Device, filled, sum_to
from ..._dispatch.plans.matrices import run
from ..._dispatch.plans.task import Shape
from ..._formulas.gaussians import diagonal as diagonal_kernels
from ..._ir.typing import Array, ArrayOrScalar
from ..caching import cached_property
from . import crossovers
from .batches import (
    columns,
    diagonal,
    from_columns,
    row_sums,
    split_sum_of_logs,
    symmetric,
    weighted_sum,
    wide,
)
from .slabs import LEAST_NUMBERS, Slabs

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
_MOST_RESCALINGS = 4  # each by the square root of the dtype's largest number, which covers any solve
_LEAST_EXACT_VARIANCE = 2.0**-960  # squares that underflow do not matter to a larger one


def all_finite(device: Device, numbers: Array) -> bool:
    """A quick test, which also fails if their sum overflows."""
    return math.isfinite(device.download(numbers.sum() if numbers.ndim else numbers))


def refuse_first(
    device: Device, name: str, bad: ArrayOrScalar, fault: Callable[[Shape], str], corner: Shape = ()
) -> None:
    """Raise for the first true entry of `bad`, if there is one. `fault(index)` says what is wrong.

    If `bad` is a block of a larger batch, `corner` is the index there of its first entry.
    """
    for index in np.argwhere(device.download(bad))[:1].tolist():
        where = f" at batch index {tuple(np.add(index, corner or 0).tolist())}" if index else ""
        raise ValueError(f"{name}{where} {fault(tuple(index))}")


def split_logdet(device: Device, entries: Array) -> tuple[Array, Array]:
    """Of diagonal matrices, in float64: a small number, and an exact multiple of `log(2)` to add to it."""
    if not crossovers.kernel_sums_logs(device, entries.shape[-1]):
        return split_sum_of_logs(wide(entries))
    logs, power = run(device, diagonal_kernels.split_logdet, entries)
    return logs, power


def difference_of_logs(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
    """Of two that are split as by `split_logdet`."""
    return (first[0] - second[0]) + (first[1] - second[1]) * math.log(2)


def square_root(device: Device, x: Array) -> Array:
    """CuPy's would take a float32 subnormal for 0."""
    return np.sqrt(x if device is CPU else wide(x)).astype(x.dtype, copy=False)


def half_gap(x: Array, loc: Array) -> Array:
    """`(x - loc) / 2`. Neither it nor its distance overflows unless the density does."""
    return 0.5 * x - 0.5 * loc


def density_at(distance: Array, gap: Array, offset: Array) -> Array:
    """From `half_gap` and its distance. If only the distance is NaN, it has overflowed."""
    overflowed = np.isnan(distance) & ~np.isnan(gap).any(-1)
    return -offset - 2 * np.where(overflowed, np.inf, distance)


class Points:
    """`x - loc` under a factor, and what its derivatives share.

    A `careful` solve is slower, but no entry that overflows spoils the others.
    """

    def __init__(self, factor: Factor, x: Array, loc: Array, careful: bool = False) -> None:
        self.factor, self.x, self.loc, self.careful = factor, x, loc, careful
        self.batch = common_shape(factor.batch, x.shape[:-1], loc.shape[:-1])

    @cached_property
    def slabs(self) -> Slabs:
        return Slabs(self.factor.batch, self.factor.root.size, self.x, self.loc)

    def part(self, x: Array, loc: Array) -> Points:
        """One of the `slabs`. If there are none it is these points, which keep their solution."""
        return Points(self.factor, x, loc, self.careful) if self.slabs else self

    def without(self, unused: Array) -> Points:
        """Careful ones, with those that are `unused` moved to the mean. NaN stays where it is."""
        moved = unused[..., None] & ~np.isnan(self.x - self.loc)
        return Points(self.factor, np.where(moved, 0, self.x), np.where(moved, 0, self.loc), careful=True)

    @cached_property
    def solution(self) -> tuple[Array, ...]:
        parts = self.factor.solve(self.x, self.loc)
        if not self.careful or self.factor.rescales_solves or all_finite(self.factor.device, parts[0]):
            return parts
        return self._rescaled(parts)

    @property
    def solved(self) -> Array:
        return self.solution[0]

    def _rescaled(self, parts: tuple[Array, ...]) -> tuple[Array, ...]:
        """Find the entries that are not finite again, from ever smaller multiples of the points."""
        x, loc, step = self.x, self.loc, 2.0 ** (np.finfo(self.x.dtype).maxexp // 2)
        hopeless = ~(np.isfinite(x) & np.isfinite(loc)).all(-1)
        found = [np.isfinite(part) for part in parts]
        for steps in range(1, _MOST_RESCALINGS + 1):
            if self.factor.device.download((found[0].all(-1) | hopeless).all()):
                break
            x, loc = x / step, loc / step
            smaller = restored = self.factor.solve(x, loc)
            for _ in range(steps):
                restored = tuple(part * step for part in restored)
            parts = tuple(map(np.where, found, parts, restored))
            found = [known | np.isfinite(part) for known, part in zip(found, smaller, strict=True)]
        return parts


class Pullback:
    """The gradients of `sum(g * half_distance)`, from a solved vector for each point.

    A `careful` one leaves out the points that have a weight of 0.
    """

    def __init__(self, points: Points, g: Array, careful: bool = False) -> None:
        self._points, self._g, self._careful = points, g, careful

    @cached_property
    def _whole(self) -> Points:
        return self._points.without(self._g == 0) if self._careful else self._points

    def _part(self, x: Array, loc: Array, g: Array) -> tuple[Points, Array]:
        """The points and weights of a slab, whose `g` has a last axis of 1."""
        if not self._points.slabs:
            return self._whole, self._g
        points, g = self._points.part(x, loc), g[..., 0]
        return points.without(g == 0) if self._careful else points, g

    def _sum_of_solved(self, like: Array) -> Array:
        def term(like: Array, *slab: Array) -> Array:
            points, g = self._part(*slab)
            return weighted_sum(g, points.solved, like.shape)

        return self._points.slabs.gradient(term, like, self._points.x, self._points.loc, self._g[..., None])

    def by_x(self) -> Array:
        return self._sum_of_solved(self._points.x)

    def by_loc(self) -> Array:
        return -self._sum_of_solved(self._points.loc)

    def by_parameter(self, name: str) -> Array:
        """Of the factor's batch shape, and then the parameter's core."""
        points, term = self._points, functools.partial(self._points.factor.distance_gradient, name)
        return points.slabs.summed(
            lambda *slab: term(*self._part(*slab)), points.x, points.loc, self._g[..., None]
        )

    def with_logdet(self, name: str) -> Array:
        """`by_parameter` for `half_distance + half_logdet`. It needs `g` to have the points' whole batch."""
        factor = self._points.factor
        return self.by_parameter(name) + factor.logdet_gradient(name, sum_to(self._g, factor.batch))


class Factor(abc.ABC):
    """The covariance `S = root @ root.T + diag(noise)`, whose inverse is `P`.

    A `*_gradient` is by the parameter `name`, of the sum of a term times the weights `g`. It has the shape
    `batch` and then the parameter's core.
    """

    device: Device
    batch: Shape
    root: Array
    noise: Array | None = None
    half_logdet: Array

    @property
    def d(self) -> int:
        return int(self.root.shape[-2])

    @property
    def rank(self) -> int | Array:
        return self.d

    @property
    def rescales_solves(self) -> bool:
        """Whether `solve` is already as careful as `Points` can be."""
        return False

    @cached_property
    def origin(self) -> Array:
        return filled(self.device, 0, (self.d,), self.root.dtype)

    def identity(self) -> Array:
        return np.diag(self.origin + 1)

    def columns_of(self, matrices: Array) -> Points:
        return Points(
            self, columns(matrices, max(len(self.batch), matrices.ndim - 2)), self.origin, careful=True
        )

    def has_zeros(self, g: Array) -> bool:
        return not self.device.download((g != 0).all())

    def weighted(self, g: Array, terms: Array) -> Array:
        """`g * terms`, where a weight of 0 cancels a term that has overflowed."""
        return np.where(g == 0, 0, g * terms) if self.has_zeros(g) else g * terms

    def summed_over_pairs(self, g: Array, vectors: Array) -> Array:
        """The `weighted` sum of the other side's vectors, over all that are paired with each of ours."""
        if all_finite(self.device, vectors):
            return weighted_sum(g, wide(vectors), (*self.batch, self.d))
        return sum_to(self.weighted(g[..., None], vectors), (*self.batch, self.d))

    @cached_property
    def is_moderate(self) -> bool:
        """Whether products of a few covariances and precisions of this size stay within the dtype's range."""
        most = 2.0 ** (np.finfo(self.root.dtype).maxexp // 5)
        pivots = diagonal(self.root) if self.noise is None else np.sqrt(self.noise)
        return bool(
            self.device.download(
                (abs(self.root) < most).all() & ((pivots > 1 / most) & (pivots < most)).all()
            )
        )

    def log_density(self, x: Array, loc: Array) -> Array:
        return self.density(x, loc, self.half_logdet, self.d * HALF_LOG_TAU)

    def half_distance(self, x: Array, loc: Array) -> Array:
        """`(x - loc) @ P @ (x - loc) / 2`."""
        return -self.density(x, loc, filled(self.device, 0, (), self.half_logdet.dtype), 0.0)

    def _half_distances(self, matrices: Array) -> Array:
        """Of their columns from the origin, added up in float64."""
        points = self.columns_of(matrices)
        step = max(1, max(LEAST_NUMBERS, matrices.size) // max(math.prod(points.batch[1:]), 1))
        sums = (
            self.half_distance(points.x[start : start + step], self.origin).sum(0, dtype=np.float64)
            for start in range(0, max(points.batch[0], 1), step)
        )
        return reduce(add, sums)

    def half_trace(self, other: Factor) -> Array:
        """`trace(P @ other.S) / 2`."""
        total = self._half_distances(other.root)
        return total if other.noise is None else total + 0.5 * self.noise_trace(other.noise)

    def noise_trace(self, noise: Array) -> Array:
        """`trace(P @ diag(noise))`."""
        return row_sums(noise, self.precision_diagonal)

    @cached_property
    def precision(self) -> Array:
        return symmetric(from_columns(self.columns_of(self.identity()).solved))

    @cached_property
    def variance(self) -> Array:
        root = wide(self.root)
        return row_sums(root, root)

    @property
    def stddev(self) -> Array:
        variance = self.variance
        if self.root.dtype.itemsize < variance.dtype.itemsize:  # which has the range for the squares
            return np.sqrt(variance)
        exact = (variance > _LEAST_EXACT_VARIANCE) & (variance < np.inf)
        if self.device.download(exact.all()):
            return np.sqrt(variance)
        scale = np.where(exact, 1.0, np.where(variance > 1, 2.0**-600, 2.0**600))
        root = wide(self.root) * scale[..., None]
        return (
            np.sqrt(row_sums(root, root) + (0 if self.noise is None else self.noise * scale * scale)) / scale
        )

    def half_log_ratio(self, other: Factor) -> Array:
        """`half_logdet - other.half_logdet`. A scale that the two share cancels before any rounding."""
        return difference_of_logs(self.split_half_logdet, other.split_half_logdet)

    def pullback(self, points: Points, g: Array, careful: bool = False) -> Pullback:
        """For points under this factor. `g` broadcasts to their batch."""
        return Pullback(points, g, careful)

    def column_gradient(self, matrices: Array, g: Array, careful: bool) -> Array:
        """Of the `half_distance` of the matrices' columns from the origin, by those matrices."""
        points = Points(self, self.columns_of(matrices).x, self.origin, careful)
        return from_columns(self.pullback(points, g, careful).by_x()).reshape(matrices.shape)

    # Each kind has these too, as attributes or as properties, which no one annotation allows.
    covariance: Any
    tril: Any
    precision_diagonal: Any
    split_half_logdet: Any  # a small number, and an exact multiple of `log(2)` to add to it

    @abc.abstractmethod
    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        """`-half_distance - half_logdet - shift`."""

    @abc.abstractmethod
    def solve(self, x: Array, loc: Array) -> tuple[Array, ...]:
        """`P @ (x - loc)`, and then whatever else of the solve this kind's gradients use."""

    @abc.abstractmethod
    def unwhiten(self, draws: Array, loc: Array) -> Array:
        """A sample, from standard normal draws."""

    @abc.abstractmethod
    def logdet_gradient(self, name: str, g: Array) -> Array:
        """Of `half_logdet`. `g` has the shape `batch`."""

    @abc.abstractmethod
    def distance_gradient(self, name: str, points: Points, g: Array) -> Array:
        """Of the points' `half_distance`."""

    @abc.abstractmethod
    def trace_gradients(self, g: Array, other: Factor, careful: bool) -> Callable[[str], Array]:
        """Of `half_trace(other)`, by each name. `g` has the shape of the two batches together."""

    @abc.abstractmethod
    def traced_gradient(self, name: str, g: Array, other: Factor, careful: bool) -> Array:
        """Of `other.half_trace(self)`, with `g` as in `trace_gradients`."""

    @abc.abstractmethod
    def unwhiten_gradient(self, name: str, g: Array, draws: Array) -> Array:
        """Of `unwhiten`."""
