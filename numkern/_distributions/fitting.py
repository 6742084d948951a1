"""The maximum-likelihood Gaussian of weighted points, from the moments of chunks of them."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._dispatch import Arguments, Layouts
from .._dispatch.axes import common_shape
from .._dispatch.devices import Device
from .._dispatch.dtypes import precision_for
from .._dispatch.matrices import run
from .._dispatch.task import Shape
from .._formulas.matrices import dense, diagonal
from . import crossovers, singular
from .batches import Array, mirrored, row_sums, transposed, wide
from .factor import all_finite, refuse_first
from .moments import in_chunks
from .parameters import common_batch, common_dtype
from .slabs import LEAST_NUMBERS


class Moments(NamedTuple):
    """Of some weighted points, in float64. All are 0 if the total weight is."""

    total: Array
    centre: Array
    offset: Array  # from there to the mean. Kept apart, it has the digits that the centre's size would cost.
    spread: Array  # the variances, or a covariance of which only the lower triangle counts

    @property
    def is_full(self) -> bool:
        return bool(self.spread.ndim > self.centre.ndim)


def examine_fit(layouts: Layouts) -> tuple[np.dtype, Shape]:
    """The result's dtype and batch shape."""
    dtype, shape = common_dtype(layouts), layouts["x"].shape
    if len(shape) < 2:
        raise ValueError(f"x must have shape (n, ..., d), not {shape}")
    weights = layouts["weights"].shape if "weights" in layouts else shape[:1]
    if weights[:1] != shape[:1]:
        raise ValueError(f"weights must have shape (n, ...) with n = {shape[0]} as in x, not {weights}")
    return dtype, common_batch({"x": shape[1:-1], "weights": weights[1:]})


def checked_ridge(ridge: Any) -> float:
    number = ridge[()] if isinstance(ridge, np.ndarray) else ridge
    if not isinstance(number, numbers.Real):
        raise TypeError(f"ridge must be a number, not {type(ridge).__name__}")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"ridge must be finite and not negative, not {ridge}")
    return float(number)


def _shares(weights: Array) -> tuple[Array, Array]:
    total = np.where(weights < 0, np.nan, weights).sum(-1)
    return np.where(weights == 0, 0, weights / total[..., None]), total


def _mean(shares: Array, rows: Array) -> Array:
    return (shares[..., None, :] @ rows)[..., 0, :]


def _of_rows(x: Array, weights: Array, full: bool, offsets: Array | None = None) -> Moments:
    """Of the points `x + offsets`, by the device's library."""
    (shares, total), x = _shares(wide(weights)), wide(x)
    centre = _mean(shares, x)
    centre = centre + _mean(shares, x - centre[..., None, :])  # now that of a constant coordinate is exact
    gaps = x - centre[..., None, :] if offsets is None else x - centre[..., None, :] + wide(offsets)
    offset, gaps = _mean(shares, gaps), np.sqrt(shares)[..., None] * gaps
    if full:
        spread = transposed(gaps) @ gaps - offset[..., None] * offset[..., None, :]
    else:
        spread = row_sums(transposed(gaps), transposed(gaps)) - offset * offset
    return Moments(np.broadcast_to(total, centre.shape[:-1]), centre, offset, spread)


def _pooled(parts: Moments) -> Moments:
    """Along the last axis of their batch. The spread is that within the parts plus that between them."""
    if parts.total.shape[-1] == 1:
        batch = parts.total.shape[:-1]
        return Moments(*(wide(each).reshape(batch + each.shape[len(batch) + 1 :]) for each in parts))
    between = _of_rows(parts.centre, parts.total, parts.is_full, parts.offset)
    subscripts = "...n,...nij->...ij" if parts.is_full else "...n,...nj->...j"
    within = np.einsum(subscripts, _shares(wide(parts.total))[0], wide(parts.spread))
    return between._replace(spread=between.spread + within)


def merged(first: Moments, second: Moments) -> Moments:
    return _pooled(Moments(*(np.stack(pair, first.total.ndim) for pair in zip(first, second, strict=True))))


def _parts(device: Device, x: Array, weights: Array, full: bool, careful: bool) -> Iterator[Moments]:
    """For points `(..., n, d)` and weights `(..., n)`. Only if `careful` can a weight of 0 drop NaN."""
    (count, d), gaussians = x.shape[-2:], math.prod(common_shape(x.shape[:-2], weights.shape[:-1]))
    if count * d and not careful and (not full or crossovers.kernel_fits(device, d)):
        chunk, kernel = (
            crossovers.points_per_chunk(device, d, count, full),
            dense.fit if full else diagonal.fit,
        )
        for rows, some in in_chunks(device, x, weights, chunk, d * (d if full else 3)):
            *sums, total = run(device, kernel, rows, some)
            yield _pooled(Moments(total, *sums))
        return
    step = max(4 * d, LEAST_NUMBERS // max(gaussians * d, 1), count // max(2 * gaussians, 4))
    for start in range(0, max(count, 1), step):
        rows, some = x[..., start : start + step, :], weights[..., start : start + step]
        yield _of_rows(np.where(wide(some)[..., None] == 0, 0, rows) if careful else rows, some, full)


def _check_weights(device: Device, weights: Array) -> None:
    for index in map(tuple, np.argwhere(device.download(~(wide(weights) >= 0)))[:1].tolist()):
        found = device.download(weights[index])
        raise ValueError(f"weights must not be negative or NaN, but has {found} at {index}")


def moments_of(arguments: Arguments, dtype: np.dtype, full: bool) -> Moments:
    """Of the checked `x` and `weights`, for a result of `dtype`."""
    device, precision = arguments.device, precision_for(dtype)
    x = device.convert(arguments.arrays["x"], precision)
    if "weights" in arguments.arrays:
        weights = device.convert(arguments.arrays["weights"], precision)
    else:
        weights = np.broadcast_to(np.ones_like(x, shape=()), x.shape[:1])
    parts = functools.partial(_parts, device, np.moveaxis(x, 0, -2), np.moveaxis(weights, 0, -1), full)
    quick = functools.reduce(merged, parts(careful=False))
    if all_finite(device, quick.total) and all_finite(device, quick.spread):  # a negative weight gives NaN
        return quick
    _check_weights(device, weights)
    return functools.reduce(merged, parts(careful=True))


def parameters_from(device: Device, moments: Moments, ridge: float, dtype: np.dtype) -> tuple[Array, Array]:
    """The mean, and the covariance's Cholesky factor or the variances."""
    total, precision = moments.total, precision_for(dtype)
    loc = (moments.centre + moments.offset).astype(dtype)
    if moments.is_full:
        spread = mirrored(moments.spread) + ridge * np.diag(np.ones_like(total, shape=loc.shape[-1:]))
    else:
        spread = moments.spread + ridge
    spread = spread.astype(precision if moments.is_full else dtype)
    if not all_finite(device, np.log(total)):
        bad = ~((total > 0) & (total < np.inf))
        refuse_first(
            device, "x", bad, lambda index: f"has weights whose total is {device.download(total[index])}"
        )
    if not all_finite(device, spread):
        bad = ~np.isfinite(spread).all((-2, -1) if moments.is_full else -1)
        refuse_first(device, "x", bad, lambda index: "has a point, or a variance, that is not finite")
    if moments.is_full:
        spread, bad = singular.judged_cholesky(
            device, spread, 0.0, singular.least_eigenvalue(precision, precision)
        )
    else:
        bad = ~(wide(spread) > 0).all(-1)
    fault = f"has a singular covariance, to within rounding; pass a ridge larger than {ridge}"
    refuse_first(device, "x", bad, lambda index: fault)
    return loc, spread.astype(dtype, copy=False)


def fit(x: Any, weights: Any, ridge: Any, full: bool) -> tuple[Any, Any]:
    """`parameters_from` the points, in the user's kind of array."""
    ridge, arguments = checked_ridge(ridge), Arguments({"x": x, "weights": weights}, ("x",))
    dtype, _ = arguments.examine(examine_fit)
    with arguments.device.computing():
        loc, spread = parameters_from(arguments.device, moments_of(arguments, dtype, full), ridge, dtype)
    return arguments.give(loc), arguments.give(spread)
