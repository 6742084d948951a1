"""The subspace that a singular covariance spans, found on the host in float64.

It comes from the eigenvectors of the correlation matrix, so the coordinates' units do not matter.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._ir.typing import Array
from ..factors.batches import diagonal, transposed
from .detection import MARGIN

_SOLVER_ERROR = 8 * np.finfo(float).eps  # of a computed eigenvalue, relative to the largest
_DEVIATIONS = 6  # that a point may lie along a direction whose variance was lost in rounding


class Support(NamedTuple):
    """For each matrix. The matrices here are `d x d`, with zeros where the rank leaves them short."""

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
    turned = transposed(np.linalg.qr(transposed(np.take_along_axis(vectors, order, 1)), "r"))
    basis, triangle = np.linalg.qr(np.take_along_axis(deviations[..., None], order, 1) * turned)
    return np.take_along_axis(basis, np.argsort(order, 1), 1), np.log(abs(diagonal(triangle))).sum(-1)


def of_eigenvectors(
    deviations: np.ndarray, values: np.ndarray, vectors: np.ndarray, kept: np.ndarray, eps: float
) -> Support:
    """From those of the correlation matrices, in rising order. They are taken to have no tilt or leeway."""
    d, scales = deviations.shape[-1], np.where(deviations > 0, 1 / deviations, 0)
    rank, roots = kept.sum(-1), np.sqrt(np.where(kept, values, 1))
    half_logdet, projector = np.log(roots).sum(-1), np.zeros(vectors.shape)
    for count in np.unique(rank[rank > 0]):
        chosen = rank == count
        basis, log_volume = _orthonormal(vectors[chosen, :, d - count :], deviations[chosen])
        projector[chosen] = basis @ transposed(basis)
        half_logdet[chosen] += log_volume
    rows = transposed(vectors) * scales[:, None, :]
    return Support(
        rank,
        half_logdet,
        root=deviations[..., None] * vectors * (kept * roots)[:, None, :],
        whitener=rows * (kept / roots)[..., None],
        projector=projector,
        normals=rows * ~kept[..., None],
        slack=_DEVIATIONS * np.sqrt(np.maximum(abs(values), eps)),
        tilt=np.zeros(len(rank)),
        leeway=0 * deviations,
    )


def of_short_rank(matrices: np.ndarray, least: float, eps: float) -> tuple[Support, np.ndarray]:
    """For finite symmetric matrices that were refused. Also says which of them are not even semidefinite."""
    d, variances = matrices.shape[-1], diagonal(matrices)
    fixed = variances <= 0
    deviations = np.sqrt(np.where(fixed, 0, variances))
    scales = np.where(fixed, 0, 1 / deviations)
    correlations = np.clip(matrices * scales[:, :, None] * scales[:, None, :], -2, 2)
    # An eigenvalue of -1 puts the coordinates of no variance first, and keeps them apart from the others.
    values, vectors = np.linalg.eigh(correlations - fixed[..., None] * np.eye(d))
    varying = np.arange(d) >= fixed.sum(-1, keepdims=True)
    values, vectors = np.where(varying, values, 0), vectors * varying[:, None, :] * ~fixed[..., None]
    lowest, largest = values.min(-1), values.max(-1)
    indefinite = (lowest < -MARGIN * least * largest) | (fixed[..., None] & (matrices != 0)).any((-2, -1))

    # A negative eigenvalue shows how large the rounding is.
    lost = np.maximum(np.maximum(least, _SOLVER_ERROR * largest), -2 * lowest)
    kept = (values > lost[:, None]) & (np.arange(d) > 0)
    tilt = lost / np.sqrt(np.where(kept, values, 1)).min(-1)
    return of_eigenvectors(deviations, values, vectors, kept, eps)._replace(tilt=tilt), indefinite
