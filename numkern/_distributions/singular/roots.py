"""The algebra where a result may be singular, on the host in float64.

`_cpu/kernels/singular.py` explains a root, a basis and its errors. A singular result keeps its root, because
its covariance has only half the digits for a narrow direction, and its basis, which settles later ranks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._cpu.kernels import singular as kernels
from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.arrays.dtypes import FLOAT64, precision_for
from ..._dispatch.devices import CPU, transposed
from ..._dispatch.plans.matrices import run
from ..factors.batches import apply, diagonal, mirrored, wide
from ..factors.factor import Factor
from .factor import Degenerate
from .support import left_inverse, lost_in_rounding, row_lengths

# The tolerance covers the rounding of this many steps of an elimination, and grows in proportion to more.
_STEPS_WITHIN_TOLERANCE = 16
# A support is blurred if it may tilt by more than this share of its narrowest direction.
_SHARP_TILT = 0.01
# The error in an entry of a root that was found in float64, as a share of its row.
_SOLVER_ERROR = 2.0**-44


def tolerance_for(lost: float, d: int) -> float:
    """The relative error of an entry of a basis of `d` rows, given what is `lost_in_rounding` in one sum."""
    return lost * max(1, d / _STEPS_WITHIN_TOLERANCE)


def _joined(parts: list[np.ndarray], axis: int) -> np.ndarray:
    """Along the last axis or the one before it, with their batches broadcast."""
    batch = common_shape(*(each.shape[:-2] for each in parts))
    return np.concatenate([np.broadcast_to(each, batch + each.shape[-2:]) for each in parts], axis)


class Root(NamedTuple):
    """Some coordinates, as combinations of the same standard normal draws."""

    matrix: np.ndarray
    basis: np.ndarray
    errors: np.ndarray
    leeway: np.ndarray  # a column: how far rounding may have moved each coordinate's mean
    # Whether the support has no clear edge, as where a kernel matrix's eigenvalues fade into its rounding.
    is_blurred: np.ndarray = np.zeros((1, 1), bool)

    def rows(self, chosen: np.ndarray | slice) -> Root:
        return Root._make((*(each[..., chosen, :] for each in self[:4]), self.is_blurred))

    def mapped(self, matrix: np.ndarray) -> Root:
        leeway = (abs(matrix) * transposed(self.leeway)).max(-1, keepdims=True, initial=0)
        return Root(
            matrix @ self.matrix, matrix @ self.basis, abs(matrix) @ self.errors, leeway, self.is_blurred
        )

    def plus(self, other: Root) -> Root:
        """The sum with an independent vector, whose draws come after ours."""
        # A support that is the whole space stays so, and no rounding in ours should cast doubt on that.
        is_short = ~other.basis.any(-2, keepdims=True).all(-1, keepdims=True)
        ours = self.matrix, self.basis * is_short, self.errors * is_short
        parts = (_joined([own, others], -1) for own, others in zip(ours, other[:3], strict=True))
        is_blurred = (self.is_blurred | other.is_blurred) & is_short
        return Root._make((*parts, np.maximum(self.leeway, other.leeway), is_blurred))

    def above(self, other: Root) -> Root:
        """Both sets of coordinates. The other's are made of our first draws."""
        missing = self.matrix.shape[-1] - other.matrix.shape[-1]
        below = [_joined([each, np.zeros((each.shape[-2], missing))], -1) for each in other[:3]]
        parts = (_joined(list(pair), -2) for pair in zip(self[:4], (*below, other.leeway), strict=True))
        return Root._make((*parts, self.is_blurred))

    def sharpened(self, count: int) -> Root:
        """A blurred support gets an edge: its first rows lose the directions that are within their leeway."""
        if not self.is_blurred.any():
            return self
        first, others = self.rows(slice(count)), self.rows(slice(count, None))
        units = np.where(first.leeway > 0, first.leeway, 1)
        left, lengths, right = np.linalg.svd(first.matrix / units, full_matrices=False)
        kept = units * (left * (lengths * (lengths > 1))[..., None, :]) @ right
        root = _joined([kept * (row_lengths(kept)[..., None] > first.leeway / 2), others.matrix], -2)
        parts = zip((root, root, _rounding_in(root)), self, strict=False)
        return Root._make((*(np.where(self.is_blurred, *pair) for pair in parts), *self[3:]))


def _rounding_in(root: np.ndarray) -> np.ndarray:
    """The errors of a root that is its own basis."""
    return np.asarray(_SOLVER_ERROR * row_lengths(root)[..., None] * (root != 0))


def root_of(factor: Factor, precision: np.dtype) -> Root:
    identity, lost = np.eye(factor.d), lost_in_rounding(precision)
    if not isinstance(factor, Degenerate):
        tril, tolerance = wide(factor.device.download(factor.tril)), tolerance_for(lost, factor.d)
        return Root(tril, identity, tolerance * identity, lost * row_lengths(tril)[..., None])
    support, lost = factor.on_host, max(lost, lost_in_rounding(precision_for(factor.stored)))
    root, tolerance = support.root, tolerance_for(lost, factor.d)
    deviations, tilt = row_lengths(root)[..., None], support.tilt[..., None, None]
    leeway = np.maximum(support.leeway[..., None], np.maximum(tilt, lost) * deviations)
    if "basis" in factor.origins:
        return Root(root, factor.origins["basis"], tolerance * abs(factor.origins["basis"]), leeway)
    # A covariance says less exactly which directions are missing, the more so if it is ill-conditioned.
    least_length = 1 / row_lengths(support.whitener * transposed(deviations)).max(-1)[..., None, None]
    is_blurred, is_full = tilt > _SHARP_TILT * least_length, (support.rank == factor.d)[..., None, None]
    basis, errors = root, _rounding_in(root)
    if not is_blurred.all():
        sharp = run(CPU, kernels.triangular_basis, root, np.maximum(tilt, lost) * deviations * (root != 0))
        basis, errors = np.where(is_blurred, basis, sharp[0]), np.where(is_blurred, errors, sharp[1])
    basis, errors = np.where(is_full, identity, basis), np.where(is_full, tolerance * identity, errors)
    return Root(root, basis, errors, leeway, is_blurred)


class Reduced(NamedTuple):
    """A root and a basis that have a column for each pivot, as `kernels.split` leaves them."""

    root: np.ndarray
    basis: np.ndarray
    leeway: np.ndarray  # as in `Support`

    def has_full_rank(self) -> bool:
        """If so, `root` is the Cholesky factor."""
        return bool(diagonal(self.basis).all())

    def covariance(self, precision: np.dtype) -> np.ndarray:
        """A subnormal variance becomes 0, since its few digits could leave the matrix indefinite."""
        root = self.root * (row_lengths(self.root) >= math.sqrt(np.finfo(precision).tiny))[..., None]
        return np.asarray(mirrored(root @ transposed(root)))

    def triangle(self) -> np.ndarray:
        """The pivots' Cholesky factor, with the identity's rows for the other coordinates."""
        return np.where(diagonal(self.basis)[..., None] == 0, np.eye(self.root.shape[-1]), self.root)

    def at_pivots(self, surprise: np.ndarray) -> np.ndarray:
        """The pivots' entries of the nearest vector on the support, and zeros."""
        if self.has_full_rank():
            return surprise
        return np.asarray(apply(left_inverse(self.basis, row_lengths(self.root)), surprise))


def split(whole: Root, count: int, precision: np.dtype) -> tuple[Reduced, np.ndarray, Root]:
    """The first `count` coordinates, the gain for the others, and the others given the first."""
    seen, tolerance = (
        np.arange(whole.matrix.shape[-2]) < count,
        tolerance_for(lost_in_rounding(precision), count),
    )
    parts = whole.sharpened(count)[:3]
    # A singular root has columns of zeros, which would take as long as any other.
    used = ((parts[0] != 0) | (parts[1] != 0)).any(tuple(range(max(parts[0].ndim, parts[1].ndim) - 1)))
    factor, basis, *rest = run(
        CPU, kernels.split, *(each[..., used] for each in parts), wide(seen), constants=(tolerance,)
    )
    root, basis = (each[..., :count, :count] for each in (factor, basis))
    first = Reduced(root, basis, whole.leeway[..., :count, 0] * ~basis.any(-1))
    return (
        first,
        factor[..., count:, :count],
        Root(rest[0], rest[1], rest[2], whole.leeway).rows(slice(count, None)),
    )


def reduced(whole: Root, precision: np.dtype) -> Reduced:
    return split(whole, whole.matrix.shape[-2], precision)[0]


def reduced_without_basis(root: np.ndarray, leeway: np.ndarray) -> Reduced:
    """For an earlier release's pickle, which has only a root. Its columns that are not 0 are independent."""
    return reduced(Root(root, root, _rounding_in(root), leeway[..., None]), FLOAT64)
