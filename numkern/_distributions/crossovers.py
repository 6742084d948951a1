"""Where our kernels give way to LAPACK and BLAS, or to CuPy's linear algebra.

The CPU's sizes are measured. A GPU has a thread for each item, and its sizes are estimates.
"""

from __future__ import annotations

from typing import Any

from .._dispatch.devices import CPU, Device

_FULL_LANES = 8  # matrices
_MOST_LANES = 16
_GPU_SIDE, _GPU_FACTOR_ENTRIES = 32, 512

# Points under each Gaussian. A gradient's kernel takes a few one by one, and sums the moments of many.
FEW_POINTS, MANY_POINTS = 16, 256


def kernel_copies(device: Device, array: Any) -> bool:
    """A large parameter is copied by our threads, unless LAPACK's are next and would find them in the way."""
    return device is CPU and array.nbytes >= 2**20 and kernel_solves(device, array.shape[-1])


def kernel_factorises(device: Device, d: int, matrices: int) -> bool:
    if device is not CPU:
        return d <= _GPU_SIDE
    return d <= (160 if matrices >= _FULL_LANES else 64)


def kernel_solves(device: Device, d: int) -> bool:
    """A larger matrix wakes LAPACK's threads to factor it, and they then spin on the kernel's cores."""
    return d <= (256 if device is CPU else _GPU_SIDE)


def kernel_rotates(device: Device, rows: int, columns: int, matrices: int) -> bool:
    """For folding columns into a triangle. A library takes `columns**3` however few the rows."""
    if device is not CPU:
        return max(rows, columns) <= _GPU_SIDE
    return rows <= (96 if matrices >= _FULL_LANES else 24)


def kernel_squares_factor(device: Device, d: int, rank: int, matrices: int) -> bool:
    """For the work of `d * rank**2` on each low-rank factor."""
    if device is not CPU:
        return d * rank <= _GPU_FACTOR_ENTRIES
    in_lanes = matrices >= _FULL_LANES and d * rank <= 60_000 and rank <= 64
    return in_lanes or rank <= 16 or d * rank**2 <= 500_000


def kernel_applies_factor(device: Device, d: int, rank: int) -> bool:
    """For the work of `d * rank` on each point."""
    return rank <= 128 if device is CPU else d * rank <= _GPU_FACTOR_ENTRIES


def kernel_sums_moments(device: Device, d: int, points: int) -> bool:
    """For the gradient of a full Gaussian at this many points."""
    return d <= (64 if device is CPU else 8) and points >= _MOST_LANES * d


def kernel_fits(device: Device, d: int, gaussians: int) -> bool:
    if device is not CPU:
        return d <= 8
    return d <= (224 if gaussians >= _FULL_LANES else 160)


def points_per_chunk(device: Device, d: int, points: int, full: bool) -> int:
    """How many of one Gaussian's points a kernel sums at a time: few enough to stay in the cache."""
    most = min(max(8192 // d, 256 if full else 16), 1024) if device is CPU else 32
    chunks = _MOST_LANES * -(-points // (_MOST_LANES * most))  # which fill whole vectors
    return points if points <= min(most, 64) else max(points // chunks, 16)
