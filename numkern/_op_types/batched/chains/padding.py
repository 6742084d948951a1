"""Copies whose rows fill whole vectors, as the wide form of a kernel needs on the CPU."""

from __future__ import annotations

import numpy as np

from numkern._ir.matrices import WIDE_BYTES


def lanes_for(dtype: np.dtype) -> int:
    return WIDE_BYTES // dtype.itemsize


def padded_rows(x: np.ndarray, fill: float) -> np.ndarray:
    length = x.shape[-1]
    if not (missing := -length % lanes_for(x.dtype)) and x.strides[-1] == x.itemsize:
        return x
    padded = np.empty((*x.shape[:-1], length + missing), x.dtype)
    padded[..., :length], padded[..., length:] = x, fill
    return padded


def padded_matrices(x: np.ndarray) -> np.ndarray:
    """The last row and column are repeated, so that the largest and least entries stay what they are."""
    length = x.shape[-1]
    side = length + -length % lanes_for(x.dtype)
    if side == length and x.flags.c_contiguous:
        return x
    padded = np.empty((*x.shape[:-2], side, side), x.dtype)
    padded[..., :length, :length] = x
    if side > length:
        padded[..., :length, length:] = x[..., -1:]
        padded[..., length:, :] = padded[..., length - 1 : length, :]
    return padded
