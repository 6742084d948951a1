"""The factor of a batch of covariances of which some are singular. Each Gaussian lives on its `Support`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..._dispatch.arrays.dtypes import epsilon
from ..._dispatch.devices import CPU, Device, transposed
from ..._ir.typing import Array
from ..caching import cached_property
from ..factors import cholesky
from ..factors.batches import apply, averaged, diagonal, row_sums, wide
from ..factors.dense import COVARIANCE
from ..factors.factor import HALF_LOG_TAU, Factor, density_at, half_gap, refuse_first
from ..factors.slabs import Slabs
from . import detection, support
from .support import Support

Origins = dict[str, np.ndarray]
_ULPS = 4  # how far rounding may have moved a coordinate of a point on the support


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} is not implemented where the rank of {COVARIANCE} is short")


def find_support(device: Device, matrices: Array, tolerance: float, stored: np.dtype) -> Support:
    """On the host. A matrix that would be accepted alone has full rank here too."""
    least = detection.least_eigenvalue(stored, matrices.dtype)
    given = wide(device.download(matrices))
    finite, gaps = np.isfinite(given).all((-2, -1)), abs(given - transposed(given)).max((-2, -1))
    # A covariance made by subtraction is symmetric only to within the rounding of its largest terms.
    allowed = support.negative_tolerance(stored, least) * diagonal(given).max(-1)
    symmetric = cholesky.is_symmetric(given, tolerance) | (gaps <= allowed)
    tril, short = (
        np.asarray(device.download(each))
        for each in detection.judged_cholesky(device, matrices, np.inf, least)
    )
    usable = np.where((finite & symmetric)[..., None, None], averaged(given), 0)
    found, indefinite = support.of_short_rank(usable[short], least, stored)
    bad = np.array(~(finite & symmetric))
    bad[short] |= indefinite

    def fault(index: tuple[int, ...]) -> str:
        if not np.asarray(finite)[index]:
            return "is not finite"
        return "is not positive semidefinite" if symmetric[index] else "is not symmetric"

    refuse_first(CPU, COVARIANCE, bad, fault)
    fields = []
    for some, others in zip(found, support.of_full_rank(wide(tril[~short])), strict=True):
        fields.append(field := np.empty(short.shape + some.shape[1:], some.dtype))
        field[short], field[~short] = some, others
    return Support(*fields)


class Degenerate(Factor):
    """The factor of covariances of which some are singular.

    Its algebra is in float64. It has no derivative for the matrix, and no KL.

    The `origins` of a result are the parts of its `roots.Reduced`, which its pickle stores.
    """

    def __init__(
        self,
        device: Device,
        matrices: Array,
        found: Support,
        stored: np.dtype,
        origins: Origins | None = None,
    ) -> None:
        self.device, self.batch, self._matrices = device, matrices.shape[:-2], matrices
        self.on_host, self._support, self.origins = found, Support(*map(device.upload, found)), origins or {}
        self.root, self.half_logdet = self._support.root, self._support.half_logdet
        self.stored, self._eps = stored, max(epsilon(stored), epsilon(matrices.dtype))

    @property
    def rank(self) -> Array:
        return self._support.rank

    @cached_property
    def covariance(self) -> Array:
        return averaged(self._matrices)

    @cached_property
    def variance(self) -> Array:
        variances = diagonal(self._matrices)
        return np.where(wide(variances) < 0, 0, variances)

    @property
    def stddev(self) -> Array:
        """A result's is in range even where its variance is not."""
        if self.origins:
            return self.device.upload(support.row_lengths(self.on_host.root))
        return np.sqrt(wide(self.variance))

    @cached_property
    def precision(self) -> Array:
        _refuse("precision_matrix")

    @cached_property
    def tril(self) -> Array:
        _refuse("scale_tril")

    @cached_property
    def _is_fixed(self) -> Array:
        return ~(self.root != 0).any(-1)

    def _density(self, x: Array, loc: Array, offset: Array) -> Array:
        x, loc, found = wide(x), wide(loc), self._support
        gap, rounding = half_gap(x, loc), _ULPS * self._eps * np.maximum(abs(x), abs(loc)) / 2
        z = apply(found.whitener, gap)
        distance = row_sums(z, z)
        allowed = found.slack / 2 + (found.tilt * np.sqrt(distance))[..., None]
        off = abs(apply(found.normals, gap)) > allowed + apply(abs(found.normals), rounding)
        off = off | (self._is_fixed & (abs(gap) > rounding + found.leeway / 2))
        return density_at(np.where(off.any(-1) & ~np.isnan(distance), np.inf, distance), gap, offset)

    def density(self, x: Array, loc: Array, half_logdet: Array, shift: Any) -> Array:
        function = functools.partial(self._density, offset=half_logdet + shift)
        return Slabs(self.batch, self.root.size, x, loc).numbers(function, x, loc)

    def log_density(self, x: Array, loc: Array) -> Array:
        return self.density(x, loc, self.half_logdet, self.rank * HALF_LOG_TAU)

    @cached_property
    def _pseudo_inverse_root(self) -> Array:
        return self._support.whitener @ self._support.projector

    def solve(self, x: Array, loc: Array) -> tuple[Array, ...]:
        """By the pseudo-inverse, so that a gradient lies along the support."""
        root = self._pseudo_inverse_root
        return (apply(transposed(root), apply(root, wide(x) - wide(loc))),)

    def unwhiten(self, draws: Array, loc: Array) -> Array:
        return wide(loc) + apply(self.root, wide(draws))

    def _no_gradient(self, name: str, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"the gradient for {name}")

    logdet_gradient = distance_gradient = traced_gradient = unwhiten_gradient = _no_gradient

    def trace_gradients(self, g: Array, other: Factor, careful: bool) -> Callable[[str], Array]:
        return self._no_gradient


def require_full_rank(**factors: Factor) -> None:
    for side, factor in factors.items():
        if isinstance(factor, Degenerate):
            _refuse(f"kl_divergence with this {side}")
