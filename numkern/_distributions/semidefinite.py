"""The algebra where a result may be singular, on the host in float64.

A *root* is any matrix for which `root @ root.T` is the covariance. Its *scales* are the sizes of the numbers
that were summed to make each row, so they tell a small standard deviation from a rounding error.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._dispatch.dtypes import epsilon
from .batches import apply, diagonal, mirrored, transposed
from .dense import COVARIANCE, TRIL


def lost_in_rounding(precision: np.dtype) -> float:
    """The standard deviation, as a share of its scale, that has too few digits left to be believed."""
    return float(epsilon(precision) ** 0.75)


class Directions(NamedTuple):
    """A root as `scales * left @ diag(lengths) @ right`. A length that is only rounding is 0."""

    scales: np.ndarray
    left: np.ndarray
    lengths: np.ndarray
    right: np.ndarray


def directions_of(root: np.ndarray, scales: np.ndarray, precision: np.dtype) -> Directions:
    scales, lost = np.where(scales > 0, scales, 1)[..., None], lost_in_rounding(precision)
    unit = root / scales
    varies = np.linalg.norm(unit, axis=-1, keepdims=True) > lost
    left, lengths, right = np.linalg.svd(unit * varies, full_matrices=False)
    return Directions(scales, left * varies, lengths * (lengths > lost), right)


def parameter_of(found: Directions) -> dict[str, np.ndarray]:
    """The Cholesky factors if all the matrices have full rank, and otherwise the covariances."""
    root = found.scales * found.left * found.lengths[..., None, :]
    if root.shape[-2] > root.shape[-1] or not found.lengths.all():
        return {COVARIANCE: mirrored(root @ transposed(root))}
    tril = transposed(np.linalg.qr(transposed(root), "r"))
    return {TRIL: tril * np.sign(diagonal(tril))[..., None, :]}


def given(seen: Directions, root: np.ndarray, surprise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far the mean moves, and the new root, once a vector made from the same draws is seen.

    `surprise` is that vector less its mean. The part of it that lies off its support is ignored.
    """
    kept = seen.lengths > 0
    gain = (root @ transposed(seen.right)) * kept[..., None, :]
    draws = apply(transposed(seen.left / seen.scales), surprise) / np.where(kept, seen.lengths, 1)
    return apply(gain, draws), root - gain @ seen.right
