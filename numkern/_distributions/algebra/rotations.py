"""Orthogonal updates of Cholesky factors, by our kernels or, for large matrices, by the device's library.

`_formulas/gaussians/rotations.py` has the method, and the names of the four blocks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._dispatch import lapack
from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.arrays.dtypes import FLOAT64
from ..._dispatch.cuda import converted
from ..._dispatch.devices import CPU, Device, filled, transposed
from ..._dispatch.plans.matrices import run
from ..._formulas.gaussians import rotations as kernels
from ..._ir.typing import Array
from ..factors import cholesky, crossovers
from ..factors.batches import apply, diagonal, qr_triangle, row_sums, sum_of_logs, wide
from ..factors.factor import HALF_LOG_TAU, density_at

# Reflections find an entry only to within float64's rounding of the row that it was in. These are the least
# shares of that row's length which they are trusted to leave in a pivot, and in a float64 row.
_LEAST_PIVOT, _LEAST_LENGTH = 2.0**-26, 2.0**-10


class Folded(NamedTuple):
    tril: Array
    half_logdet: Array  # NaN where `tril` is not finite, or has a pivot of 0


class Conditional(NamedTuple):
    """One vector given another. Its mean moves by `gain @ inv(seen) @ (value - mean)`."""

    seen: Array  # the factor of the vector that is given
    gain: Array
    rest: Array  # the factor of the other, given that one
    half_logdet: Array  # of `rest`, as in `Folded`


def _is_small(device: Device, rows: int, columns: int, *matrices: Array) -> bool:
    count = math.prod(common_shape(*(each.shape[:-2] for each in matrices)))
    return 0 in (rows, columns, count) or crossovers.kernel_rotates(device, rows, columns, count)


def _reflected(device: Device, *blocks: Array) -> tuple[Array, Array, Array]:
    """The three blocks that are left, by Householder reflections in float64."""
    batch = common_shape(*(each.shape[:-2] for each in blocks))
    tril, columns, gain, rest = (np.broadcast_to(wide(each), batch + each.shape[-2:]) for each in blocks)
    if device is CPU:
        return lapack.fold_columns(tril, columns, gain, rest)
    whole = np.concatenate([np.concatenate(pair, -1) for pair in ((tril, columns), (gain, rest))], -2)
    whole, m = transposed(qr_triangle(transposed(whole))), tril.shape[-1]
    whole = whole * np.where(diagonal(whole) < 0, -1.0, 1.0)[..., None, :]
    return whole[..., :m, :m], whole[..., m:, :m], whole[..., m:, m:]


def _conditional_by_library(device: Device, *blocks: Array) -> Conditional | None:
    """None if a variance shrinks so far that only the kernels' rotations keep its digits."""
    found, dtype = _reflected(device, *blocks), blocks[-1].dtype
    before, after = (np.sqrt(row_sums(each, each)) for each in (wide(blocks[-1]), found[-1]))
    trusted = diagonal(found[-1]) > _LEAST_PIVOT * before
    if dtype == FLOAT64:
        trusted = trusted & (after > _LEAST_LENGTH * before)
    seen, gain, rest = (converted(each, dtype) for each in found)
    if not device.download(trusted.all() & np.isfinite(diagonal(seen)).all()):
        return None
    return Conditional(seen, gain, rest, cholesky.half_logdet_of(device, rest))


def add_columns(device: Device, tril: Array, columns: Array) -> Folded:
    """The factor of `tril @ tril.T + columns @ columns.T`. A pivot of `tril` may be 0."""
    if _is_small(device, *columns.shape[-2:], tril, columns):
        return Folded(*run(device, kernels.add_columns, tril, columns))
    tril = converted(_reflected(device, tril, columns, tril[..., :0, :], columns[..., :0, :])[0], tril.dtype)
    return Folded(tril, cholesky.half_logdet_of(device, tril))


def transform(device: Device, tril: Array, matrix: Array, error: Array) -> Folded:
    """The factor of `matrix @ x + e`, from those of `x` and `e`."""
    if _is_small(device, *matrix.shape[-2:], tril, matrix, error):
        return Folded(*run(device, kernels.transform, tril, matrix, error))
    return add_columns(device, error, matrix @ tril)


def observe(device: Device, tril: Array, matrix: Array, error: Array) -> Conditional:
    """Of `x` given `matrix @ x + e`."""
    if not _is_small(device, *matrix.shape[-2:], tril, matrix, error):
        no_gain = filled(device, 0, matrix.shape[:-3:-1], tril.dtype)
        if found := _conditional_by_library(device, error, matrix @ tril, no_gain, tril):
            return found
    return Conditional(*run(device, kernels.observe, tril, matrix, error))


def condition(device: Device, *blocks: Array) -> Conditional:
    """Of some coordinates given the others, from the four blocks of their factor."""
    is_small = _is_small(device, *blocks[1].shape[-2:], *blocks)
    found = None if is_small else _conditional_by_library(device, *blocks)
    return found or Conditional(*run(device, kernels.condition, *blocks))


def update(device: Device, found: Conditional, value: Array, mean: Array, loc: Array) -> tuple[Array, Array]:
    """The mean that `loc` moves to once the vector of this `mean` is `value`, and the log evidence."""
    seen, gain = found.seen, found.gain
    if crossovers.kernel_solves(device, seen.shape[-1]):
        moved, evidence = run(device, kernels.update, seen, gain, value, mean, loc)
        return moved, evidence
    z = 0.5 * cholesky.whiten(device, seen, value, mean)
    offset = sum_of_logs(diagonal(seen)) + seen.shape[-1] * HALF_LOG_TAU
    return loc + 2 * apply(gain, z), density_at(row_sums(z, z), value - mean, offset)


def affine(device: Device, matrix: Array, x: Array, offset: Array) -> Array:
    """`matrix @ x + offset`."""
    if crossovers.kernel_solves(device, max(matrix.shape[-2:])):
        return run(device, kernels.affine, matrix, x, offset)
    return apply(matrix, x) + offset
