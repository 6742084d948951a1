"""Where our kernels give way to LAPACK and BLAS, or to CuPy's linear algebra.

The CPU's sizes are measured. A GPU has a thread for each item, and its sizes are estimates.
"""

from __future__ import annotations

from .._dispatch.devices import CPU, Device

_FULL_LANES = 4  # items from which most of the lanes are busy
_GPU_SIDE, _GPU_FACTOR_ENTRIES = 32, 512


def kernel_factorises(device: Device, d: int, matrices: int) -> bool:
    if device is not CPU:
        return d <= _GPU_SIDE
    return d <= (128 if matrices >= _FULL_LANES else 48)


def kernel_solves(device: Device, d: int) -> bool:
    return d <= (256 if device is CPU else _GPU_SIDE)


def kernel_takes_factor(device: Device, d: int, rank: int, items: int) -> bool:
    """For a low-rank factor, and `items` matrices or points."""
    if device is not CPU:
        return d * rank <= _GPU_FACTOR_ENTRIES
    return d * rank <= (50_000 if items >= _FULL_LANES else 10_000) and rank <= 64


def points_per_chunk(device: Device, d: int, points: int) -> int:
    """How many of the points under one Gaussian the kernel for moments sums at a time, or 0 for BLAS."""
    most_side, most = (64, 256) if device is CPU else (8, 32)
    if not 0 < d <= most_side or points < 16 * max(d, 16):
        return 0
    return min(points // 16, most)
