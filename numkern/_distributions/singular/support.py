"""The subspace that a singular covariance spans, found on the host in float64.

It is measured in standard deviations, so the coordinates' units do not matter.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._dispatch.arrays.dtypes import epsilon, precision_for
from ..._dispatch.devices import CPU, transposed
from ..._ir.typing import Array
from ..factors import cholesky
from ..factors.batches import diagonal, qr_triangle
from .detection import MARGIN

_SOLVER_ERROR = 8 * np.finfo(float).eps  # of a computed eigenvalue, relative to the largest
# A point may lie this many deviations along a direction whose variance was lost in rounding.
_DEVIATIONS = 6


def lost_in_rounding(precision: np.dtype) -> float:
    """The share of its terms under which a sum has too few digits left to be believed."""
    return float(epsilon(precision) ** 0.75)


def row_lengths(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(np.hypot.reduce(matrix, -1))


class Support(NamedTuple):
    """The subspace that each covariance spans. The matrices are `d x d`, with zeros beyond the rank."""

    rank: Array
    half_logdet: Array  # of the product of the eigenvalues that are not 0
    root: Array  # `root @ root.T` is the covariance
    whitener: Array  # its inverse, on the support
    projector: Array  # onto the support
    normals: Array  # rows that measure how far off it a point is, in standard deviations
    slack: Array  # how much of each of those is rounding
    tilt: Array  # and how much more, for each unit of distance along the support
    leeway: Array  # how far rounding may have moved the mean of a coordinate that has no variance


def of_full_rank(tril: np.ndarray) -> Support:
    count, d = tril.shape[:2]
    deviations = np.sqrt((tril * tril).sum(-1))
    whitener = np.linalg.inv(tril / deviations[..., None]) / deviations[:, None, :]
    half_logdet, identity = np.log(diagonal(tril)).sum(-1), np.broadcast_to(np.eye(d), tril.shape)
    off_it = 0 * tril, 0 * deviations, np.zeros(count), 0 * deviations
    return Support(np.full(count, d), half_logdet, tril, whitener, identity, *off_it)


def _orthonormal(vectors: np.ndarray, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A basis for the columns of `deviations[:, None] * vectors`, and the log of the volume that they span.

    With the largest rows first, and the columns turned to leave zeros beside them, no small row is swamped.
    """
    order = np.argsort(-deviations, -1)[..., None]
    turned = transposed(qr_triangle(transposed(np.take_along_axis(vectors, order, 1))))
    basis, triangle = np.linalg.qr(np.take_along_axis(deviations[..., None], order, 1) * turned)
    return np.take_along_axis(basis, np.argsort(order, 1), 1), np.log(abs(diagonal(triangle))).sum(-1)


def _span(vectors: np.ndarray, deviations: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The projector onto the `kept` columns of `deviations[:, None] * vectors`, and their volume's log."""
    rank, projector, log_volume = kept.sum(-1), np.zeros(vectors.shape), np.zeros(len(kept))
    vectors = np.take_along_axis(vectors, np.argsort(~kept, -1, "stable")[:, None], -1)
    for count in np.unique(rank[rank > 0]):
        chosen = rank == count
        basis, log_volume[chosen] = _orthonormal(vectors[chosen, :, :count], deviations[chosen])
        projector[chosen] = basis @ transposed(basis)
    return projector, log_volume


def _in_deviations(basis: np.ndarray, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A reduced basis for the coordinates divided by their units, and those units."""
    units = np.where(deviations > 0, deviations, 1)
    return basis * units[..., None, :] / units[..., None], units


def _left_inverse(vectors: np.ndarray) -> np.ndarray:
    others = np.eye(vectors.shape[-1]) * (diagonal(vectors) == 0)[..., None]
    return np.linalg.solve(transposed(vectors) @ vectors + others, transposed(vectors))


def left_inverse(basis: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Of a reduced basis, by least squares in standard deviations."""
    vectors, units = _in_deviations(basis, deviations)
    return np.asarray(_left_inverse(vectors) * units[..., None] / units[..., None, :])


def of_reduced(root: np.ndarray, basis: np.ndarray, leeway: np.ndarray, stored: np.dtype) -> Support:
    """For the parts of a `roots.Reduced`."""
    batch, d = root.shape[:-2], root.shape[-1]
    root, basis = (each.reshape(math.prod(batch), d, d) for each in (root, basis))
    is_pivot, deviations, identity = diagonal(basis) != 0, row_lengths(root), np.eye(d)
    vectors, units = _in_deviations(basis, deviations)
    triangle = np.where(is_pivot[..., None], root / units[..., None], identity)
    projector, log_volume = _span(vectors, deviations, is_pivot)
    normals = (identity - vectors) * (deviations > 0)[..., None] / units[:, None, :]
    found = Support(
        rank=is_pivot.sum(-1),
        half_logdet=np.log(diagonal(triangle)).sum(-1) + log_volume,
        root=root,
        whitener=cholesky.inverse(CPU, triangle) @ _left_inverse(vectors) / units[:, None, :],
        projector=projector,
        normals=normals,
        slack=np.full(deviations.shape, _DEVIATIONS * math.sqrt(epsilon(stored))),
        tilt=2 * row_lengths(normals @ root).max(-1, initial=lost_in_rounding(precision_for(stored)) / 2),
        leeway=deviations,
    )
    return Support(*(each.reshape(batch + each.shape[1:]) for each in found))._replace(leeway=leeway)


class _Spectrum(NamedTuple):
    """The correlation matrices' eigenpairs, rising. A coordinate of no variance has a vector of zeros."""

    deviations: np.ndarray
    values: np.ndarray
    vectors: np.ndarray

    def lost(self, least: float) -> np.ndarray:
        """The size up to which an eigenvalue is only rounding. A negative one shows how large that is."""
        return np.asarray(
            np.maximum(np.maximum(least, _SOLVER_ERROR * self.values.max(-1)), -2 * self.values.min(-1))
        )

    def root(self, kept: np.ndarray) -> np.ndarray:
        return np.asarray(
            self.deviations[..., None] * self.vectors * np.sqrt(kept * abs(self.values))[:, None, :]
        )


def _spectrum(matrices: np.ndarray) -> _Spectrum:
    d, variances = matrices.shape[-1], diagonal(matrices)
    fixed = variances <= 0
    deviations = np.sqrt(np.where(fixed, 0, variances))
    scales = np.where(fixed, 0, 1 / deviations)
    correlations = np.clip(matrices * scales[:, :, None] * scales[:, None, :], -2, 2)
    # The lowest eigenvalue puts the coordinates of no variance first, and keeps them apart from the others.
    apart = np.maximum(abs(correlations).sum(-1).max(-1), 1)[:, None, None]
    values, vectors = np.linalg.eigh(correlations - apart * fixed[..., None] * np.eye(d))
    varying = np.arange(d) >= fixed.sum(-1, keepdims=True)
    return _Spectrum(
        deviations, np.where(varying, values, 0), vectors * varying[:, None, :] * ~fixed[..., None]
    )


def root_above_rounding(matrices: np.ndarray, least: float) -> np.ndarray:
    """Of semidefinite matrices, without the eigenvalues that are lost in their rounding."""
    spectrum = _spectrum(matrices)
    return spectrum.root(spectrum.values > spectrum.lost(least)[:, None])


def negative_tolerance(stored: np.dtype, least: float) -> float:
    """How far below 0 an eigenvalue may be, as a share of the largest. The first two are SciPy's."""
    return max(1e6 * epsilon(np.dtype(np.float64)), 1e3 * epsilon(precision_for(stored)), MARGIN * least)


def of_short_rank(matrices: np.ndarray, least: float, stored: np.dtype) -> tuple[Support, np.ndarray]:
    """For finite symmetric matrices that were refused. Also says which of them are not even semidefinite."""
    spectrum, tolerance = _spectrum(matrices), negative_tolerance(stored, least)
    indefinite = spectrum.values.min(-1) < -tolerance * spectrum.values.max(-1)
    indefinite |= ((spectrum.deviations == 0)[..., None] & (matrices != 0)).any((-2, -1))
    noise = np.zeros((len(matrices), 1))
    if (again := indefinite.copy()).any():
        # The rounding of a covariance made by subtraction can swamp its smallest variances, and so their
        # correlations. It shows only in the matrix's own eigenvalues.
        values, vectors = np.linalg.eigh(matrices[again])
        indefinite[again] = ~(values[:, 0] >= -tolerance * values[:, -1])
        noise[again] = _DEVIATIONS * np.sqrt(abs(values[:, :1]))
        root = vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
        for whole, part in zip(spectrum, _spectrum(root @ transposed(root)), strict=True):
            whole[again] = part

    (deviations, values, vectors), lost = spectrum, spectrum.lost(least)
    kept = (values > lost[:, None]) & (np.arange(matrices.shape[-1]) > 0)
    lengths, rows = (
        np.sqrt(np.where(kept, values, 1)),
        transposed(vectors) * np.where(deviations > 0, 1 / deviations, 0)[:, None, :],
    )
    projector, log_volume = _span(vectors, deviations, kept)
    normals = rows * ~kept[..., None]
    return Support(
        rank=kept.sum(-1),
        half_logdet=np.log(lengths).sum(-1) + log_volume,
        root=spectrum.root(kept),
        whitener=rows * (kept / lengths)[..., None],
        projector=projector,
        normals=normals,
        slack=_DEVIATIONS * np.sqrt(np.maximum(abs(values), epsilon(stored))) + noise * row_lengths(normals),
        tilt=lost / lengths.min(-1),
        leeway=noise + 0 * deviations,
    ), indefinite
