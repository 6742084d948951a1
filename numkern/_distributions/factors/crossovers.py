"""Where our kernels give way to LAPACK and BLAS, or to CuPy's linear algebra.

The CPU's sizes are measured. A GPU has a thread for each item, and its sizes are estimates.
"""

from __future__ import annotations

from ..._dispatch.devices import CPU, Device
from ..._ir.slices import ceil_div
from ..._ir.typing import Array

_FULL_LANES = 8  # matrices that are enough to fill a vector
_MOST_LANES = 16  # in any vector
_ENOUGH_ITEMS = 64  # to give each of a few threads a whole vector
_GPU_SIDE, _GPU_FACTOR_ENTRIES = 32, 512

# Points under each Gaussian. A gradient's kernel takes a few one by one, and sums the moments of more.
FEW_POINTS = 16
SAMPLED_POINTS = 2048  # from this many on, a fit takes its centre from a sample


def kernel_copies(device: Device, array: Array) -> bool:
    """A large parameter is copied by our threads, unless LAPACK runs next and would compete with them."""
    return device is CPU and array.nbytes >= 2**20 and array.shape[-1] <= 256


def kernel_factorises(device: Device, d: int, matrices: int) -> bool:
    if device is not CPU:
        return d <= _GPU_SIDE
    return d <= (160 if 2 * matrices >= _FULL_LANES else 64)


def few_points(device: Device, d: int) -> int:
    """Up to this many under each matrix, its gradient is put together in one piece.

    Where LAPACK has factored the matrix, that keeps all the work on the threads of one BLAS.
    """
    return FEW_POINTS if device is not CPU or kernel_factorises(device, d, _MOST_LANES) else 2 * d


def kernel_solves(device: Device, d: int) -> bool:
    """Each vector of points reads the whole triangle, which must stay in a cache."""
    return d <= (1024 if device is CPU else _GPU_SIDE)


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


def tries_float32(device: Device, d: int, rank: int, matrices: int) -> bool:
    """For a low-rank factor's capacitance. That halves a large one's time, and seldom fails its test."""
    return device is CPU and d >= 2 * rank and matrices * d * rank**2 >= 2**22


def float32_may_square(d: int, rank: int) -> bool:
    """The derivatives' test is stricter. With few coordinates to a column, some matrix fails it."""
    return d >= 6 * rank


def kernel_applies_factor(device: Device, d: int, rank: int) -> bool:
    """For the work of `d * rank` on each point."""
    if device is not CPU:
        return d * rank <= _GPU_FACTOR_ENTRIES
    return rank <= 128 or d * rank <= 2**20


def leaves_lanes_idle(device: Device, d: int, rank: int, points_per_matrix: int) -> bool:
    """Low-rank factors this large cannot lie side by side in the lanes, so only their points can."""
    return device is CPU and d * rank > 2**15 and points_per_matrix <= 2


def kernel_sums_logs(device: Device, d: int) -> bool:
    return device is CPU or d <= _GPU_FACTOR_ENTRIES


def kernel_multiplies(device: Device, rows: int, inner: int, columns: int, matrices: int) -> bool:
    """A library pays for each matrix of a batch, and is quicker once it has begun."""
    if device is not CPU:
        return matrices >= _FULL_LANES and rows * inner * columns <= _GPU_SIDE**3
    return matrices >= _FULL_LANES and inner * columns <= 16**2 and rows * (inner + columns) <= 2**14


def tiles_multiply(device: Device, rows: int, inner: int, columns: int) -> bool:
    """For matrices that our kernels factor. BLAS would leave threads spinning on the cores that ours need."""
    is_threaded = rows * inner * columns >= 64**3
    return device is CPU and is_threaded and kernel_factorises(device, min(inner, columns), _MOST_LANES)


def kernel_sums_moments(device: Device, d: int, points: int, gaussians: int) -> bool:
    """For the gradient of full Gaussians, at this many points each. Each lane holds a matrix of sums."""
    return d <= (128 if device is CPU else 8) and points >= d * (2 if gaussians >= _FULL_LANES else 16)


def kernel_fits(device: Device, d: int, gaussians: int) -> bool:
    if device is not CPU:
        return d <= 8
    return d <= (192 if gaussians >= _FULL_LANES else 128)


def kernel_fits_in_one_pass(device: Device, d: int, points: int, gaussians: int, full: bool) -> bool:
    """It first finds the mean of the points or of a sample, which only a large job pays for."""
    is_dear_to_pool = full and gaussians * d * d >= 2**16  # the other way merges each chunk's matrices
    is_large = points * gaussians * d * (d if full else 1) >= 2**22
    pays = is_large and (points >= SAMPLED_POINTS or is_dear_to_pool)
    return device is CPU and pays and (not full or kernel_fits(device, d, gaussians))


def points_per_pass(d: int, points: int, gaussians: int, full: bool) -> int:
    """As `points_per_chunk`, for that kernel. Its chunks are longer, since it reads each point only once."""
    return points_per_chunk(CPU, d, points, gaussians, full, 4 if gaussians >= _FULL_LANES else 1)


def points_per_coordinate(device: Device, points: int) -> int:
    """How many points a kernel sums at a time for a coordinate of a low-rank Gaussian, in equal chunks."""
    return ceil_div(points, ceil_div(points, 256 if device is CPU else 64))


def points_per_chunk(device: Device, d: int, points: int, gaussians: int, full: bool, times: int = 1) -> int:
    """How many of one Gaussian's points a kernel sums at a time: few enough to stay in the cache."""
    most = times * min(max(8192 // d, 256 if full else 16), 1024) if device is CPU else 32
    chunks = ceil_div(points, most)
    if gaussians < _FULL_LANES:  # so the chunks must fill whole vectors
        chunks += -chunks % _MOST_LANES
    elif device is CPU:
        least = max(chunks, _ENOUGH_ITEMS // gaussians)
        # Points that are left over take another launch, which a few more chunks can often spare.
        chunks = next((count for count in range(least, least + _FULL_LANES) if points % count == 0), least)
    return points if points <= min(most, 64) else max(points // chunks, 16)
