"""Choosing some of a Gaussian's coordinates."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._dispatch import Arguments
from .._dispatch.devices import Device
from .batches import Array


def checked_indices(indices: Any, d: int) -> np.ndarray:
    """On the host, and counted from the start."""
    arguments = Arguments({"indices": indices}, ("indices",))
    given = arguments.device.download(arguments.arrays["indices"])
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {given.dtype}")
    if given.ndim != 1:
        raise ValueError(f"indices must have one dimension, not the shape {given.shape}")
    for index in given[(given < -d) | (given >= d)][:1]:
        raise IndexError(f"indices holds {index}, which is out of range for {d} coordinates")
    chosen = given.astype(np.int64) % max(d, 1)
    for index in np.flatnonzero(np.bincount(chosen) > 1)[:1]:
        raise ValueError(f"indices must be distinct, but coordinate {index} is repeated")
    return chosen


def others(chosen: np.ndarray, d: int) -> np.ndarray:
    return np.delete(np.arange(d), chosen)


def take(device: Device, array: Array, chosen: np.ndarray, axis: int) -> Array:
    """Along the last axis or the one before it. Consecutive ones are a view."""
    if (np.diff(chosen) != 1).any():
        return np.take(array, device.upload(chosen), axis)
    run = slice(int(chosen[0]), int(chosen[-1]) + 1) if chosen.size else slice(0)
    return array[..., run] if axis == -1 else array[..., run, :]


def blocks(device: Device, matrices: Array, rows: np.ndarray, *columns: np.ndarray) -> list[Array]:
    """Those rows, in each set of columns."""
    strip = take(device, matrices, rows, -2)
    return [take(device, strip, each, -1) for each in columns]
