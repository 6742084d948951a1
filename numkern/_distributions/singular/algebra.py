"""The algebra where a result may be singular, on the host in float64.

A *root* is any matrix for which `root @ root.T` is the covariance. Its *scales* are the sizes of the numbers
that were summed to make each row, so they tell a small standard deviation from a rounding error.
A singular result keeps its root, because its covariance has only half the digits for a narrow direction.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._dispatch.arrays.dtypes import epsilon
from ..._dispatch.devices import Device
from ..._ir.typing import Array
from ..factors.batches import apply, diagonal, mirrored, transposed, wide
from ..factors.factor import Factor
from .factor import Degenerate
from .support import Support, of_eigenvectors

_LEAST_DEVIATION = np.finfo(float).tiny  # a smaller one has no reciprocal


def lost_in_rounding(precision: np.dtype) -> float:
    """The standard deviation, as a share of its scale, that has too few digits left to be believed."""
    return float(epsilon(precision) ** 0.75)


class Root(NamedTuple):
    matrix: np.ndarray
    scales: np.ndarray
    leeway: np.ndarray  # as in `Support`, and taken over from the Gaussians that the rows were made of

    def rows(self, chosen: np.ndarray) -> Root:
        return Root(self.matrix[..., chosen, :], self.scales[..., chosen], self.leeway[..., chosen])


def leeway_of(factor: Factor) -> np.ndarray:
    return factor.on_host.leeway if isinstance(factor, Degenerate) else np.zeros(factor.d)


def row_lengths(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(np.hypot.reduce(matrix, -1))


def root_of(factor: Factor, precision: np.dtype) -> Root:
    """A root that was found from a singular covariance has more than its own rounding."""
    if isinstance(factor, Degenerate):
        matrix, excess = factor.on_host.root, np.maximum(factor.on_host.tilt / lost_in_rounding(precision), 1)
    else:
        matrix, excess = wide(factor.device.download(factor.tril)), np.ones(())
    return Root(matrix, row_lengths(matrix) * excess[..., None], leeway_of(factor))


class Directions(NamedTuple):
    """A root as `scales * left @ diag(lengths) @ right`. A length that is only rounding is 0."""

    scales: np.ndarray
    left: np.ndarray
    lengths: np.ndarray
    right: np.ndarray
    leeway: np.ndarray  # as in `Support`

    def root(self) -> np.ndarray:
        return np.asarray(self.scales * self.left * self.lengths[..., None, :])

    def have_full_rank(self) -> bool:
        return self.left.shape[-2] == self.left.shape[-1] and bool(self.lengths.all())


def directions_of(root: Root, precision: np.dtype) -> Directions:
    scales, lost = np.where(root.scales > 0, root.scales, 1)[..., None], lost_in_rounding(precision)
    unit, leeway = root.matrix / scales, np.maximum(root.leeway, lost * root.scales)
    varies = np.linalg.norm(unit, axis=-1, keepdims=True) > np.maximum(lost, _LEAST_DEVIATION / scales)
    left, lengths, right = np.linalg.svd(unit * varies, full_matrices=False)
    return Directions(scales, left * varies, lengths * (lengths > lost), right, leeway * ~varies[..., 0])


def triangle_of(root: np.ndarray) -> np.ndarray:
    """The Cholesky factor, for a root of full rank."""
    tril = transposed(np.linalg.qr(transposed(root), "r"))
    return np.asarray(tril * np.sign(diagonal(tril))[..., None, :])


def covariance_of(root: np.ndarray, precision: np.dtype) -> np.ndarray:
    """A subnormal variance becomes 0, since its few digits could leave the matrix indefinite."""
    root = root * (row_lengths(root) >= math.sqrt(np.finfo(precision).tiny))[..., None]
    return np.asarray(mirrored(root @ transposed(root)))


def _support_of(root: np.ndarray, leeway: np.ndarray, precision: np.dtype) -> Support:
    batch, (d, columns) = root.shape[:-2], root.shape[-2:]
    root = root.reshape(math.prod(batch), d, columns)
    rank, deviations = root.any(-2).sum(-1), row_lengths(root)
    vectors, lengths, _ = np.linalg.svd(root / np.where(deviations > 0, deviations, 1)[..., None])
    values, kept = np.pad(lengths**2, [(0, 0), (0, d - columns)]), np.arange(d) < rank[:, None]
    found = of_eigenvectors(
        deviations, values[:, ::-1], vectors[..., ::-1], kept[:, ::-1], epsilon(precision)
    )
    found = found._replace(tilt=np.full(len(rank), lost_in_rounding(precision)))
    return Support(*(each.reshape(batch + each.shape[1:]) for each in found))._replace(leeway=leeway)


class Rooted(Degenerate):
    """Singular covariances whose `Directions.root` is known. Its columns that are not 0 are independent."""

    def __init__(self, device: Device, matrices: Array, root: np.ndarray, leeway: np.ndarray) -> None:
        super().__init__(device, matrices, _support_of(root, leeway, matrices.dtype), matrices.dtype)
        self.origins = {"root": root, "leeway": leeway}  # for a pickle
        self._stddev = device.upload(row_lengths(root))

    @property
    def stddev(self) -> Array:
        """It is in range even where the variance is not."""
        return self._stddev


def given(seen: Directions, root: np.ndarray, surprise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far the mean moves, and the new root, once a vector made from the same draws is seen.

    `surprise` is that vector less its mean. The part of it that lies off its support is ignored.
    """
    kept = seen.lengths > 0
    gain = (root @ transposed(seen.right)) * kept[..., None, :]
    draws = apply(transposed(seen.left / seen.scales), surprise) / np.where(kept, seen.lengths, 1)
    return apply(gain, draws), root - gain @ seen.right
