"""What the Gaussians need from a covariance. It stays at the batch shape it was given."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._dispatch.axes import common_shape
from .._dispatch.devices import Device
from .._dispatch.task import Shape
from .batches import Array, columns, from_columns, row_sums, symmetric, weighted_sum, wide
from .caching import cached_property

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


def all_finite(device: Device, numbers: Array) -> bool:
    """For numbers too small for their sum to overflow."""
    return math.isfinite(device.download(numbers.sum()))


def refuse_first(device: Device, name: str, bad: Array, fault: Callable[[Shape], str]) -> None:
    """Raise for the first true entry of `bad`, if there is one. `fault(index)` says what is wrong."""
    for index in np.argwhere(device.download(bad))[:1].tolist():
        where = f" at batch index {tuple(index)}" if index else ""
        raise ValueError(f"{name}{where} {fault(tuple(index))}")


def density_at(distance: Array, gap: Array, offset: Array) -> Array:
    """`-offset - distance / 2`. A distance that is NaN though no coordinate is, is one that overflowed."""
    overflowed = np.isnan(distance) & ~np.isnan(gap).any(-1)
    return -offset - 0.5 * np.where(overflowed, np.inf, distance)


class Points:
    """`x - loc` under a factor, and what its derivatives share."""

    def __init__(self, factor: Factor, x: Array, loc: Array) -> None:
        self.factor, self.x, self.loc = factor, x, loc
        self.batch = common_shape(factor.batch, x.shape[:-1], loc.shape[:-1])

    @cached_property
    def solved(self) -> Array:
        return self.factor.solve(self.x, self.loc)


class Pullback(abc.ABC):
    """The gradients of `sum(g * half_distance)`, and what they share."""

    def __init__(self, points: Points, g: Array) -> None:
        self._points, self._g = points, g

    def by_x(self) -> Array:
        return weighted_sum(self._g, self._points.solved, self._points.x.shape)

    def by_loc(self) -> Array:
        return -weighted_sum(self._g, self._points.solved, self._points.loc.shape)

    @abc.abstractmethod
    def by_parameter(self, name: str) -> Array:
        """Of the factor's batch shape, and then the parameter's core."""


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

    @cached_property
    def origin(self) -> Array:
        return np.zeros_like(self.root, shape=(self.d,))

    def identity(self) -> Array:
        return np.diag(self.origin + 1)

    def points(self, x: Array, loc: Array) -> Points:
        return Points(self, x, loc)

    def columns_of(self, matrices: Array) -> Points:
        return self.points(columns(matrices, max(len(self.batch), matrices.ndim - 2)), self.origin)

    def log_density(self, x: Array, loc: Array) -> Array:
        return self.density(x, loc, self.half_logdet, self.d * HALF_LOG_TAU)

    def half_distance(self, x: Array, loc: Array) -> Array:
        """`(x - loc) @ P @ (x - loc) / 2`."""
        return -self.density(x, loc, np.zeros_like(self.half_logdet, shape=()), 0.0)

    def half_trace(self, other: Factor) -> Array:
        """`trace(P @ other.S) / 2`, in float64."""
        points = self.columns_of(other.root)
        total = self.half_distance(points.x, points.loc).sum(0, dtype=np.float64)
        return total if other.noise is None else total + 0.5 * row_sums(other.noise, self.precision_diagonal)

    @cached_property
    def precision(self) -> Array:
        return symmetric(from_columns(self.columns_of(self.identity()).solved))

    @cached_property
    def variance(self) -> Array:
        root = wide(self.root)
        squares = row_sums(root, root)
        return squares if self.noise is None else squares + self.noise

    @property
    def stddev(self) -> Array:
        return np.sqrt(self.variance)

    def half_log_ratio(self, other: Factor) -> Array:
        return self.half_logdet - other.half_logdet

    # Each kind has these too, as cached properties.
    covariance: Any
    tril: Any
    precision_diagonal: Any

    @abc.abstractmethod
    def density(self, x: Array, loc: Array, half_logdet: Array, shift: float) -> Array:
        """`-half_distance - half_logdet - shift`."""

    @abc.abstractmethod
    def solve(self, x: Array, loc: Array) -> Array:
        """`P @ (x - loc)`."""

    @abc.abstractmethod
    def colour(self, draws: Array, loc: Array) -> Array:
        """A sample, from standard normal draws."""

    @abc.abstractmethod
    def logdet_gradient(self, name: str, g: Array) -> Array:
        """Of `half_logdet`. `g` has the shape `batch`."""

    @abc.abstractmethod
    def pullback(self, points: Any, g: Array) -> Pullback:
        """For what this factor's `points` gave."""

    @abc.abstractmethod
    def trace_gradient(self, name: str, g: Array, other: Factor) -> Array:
        """Of `half_trace(other)`. `g` has the shape of the two batches together."""

    @abc.abstractmethod
    def traced_gradient(self, name: str, g: Array, other: Factor) -> Array:
        """Of `other.half_trace(self)`, with `g` as in `trace_gradient`."""

    @abc.abstractmethod
    def colour_gradient(self, name: str, g: Array, draws: Array) -> Array:
        """Of `colour`."""
