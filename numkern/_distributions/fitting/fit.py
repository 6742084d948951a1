"""The maximum-likelihood Gaussian of weighted points, from the moments of chunks of them."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch import Arguments, Layouts
from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.arrays.dtypes import FLOAT32, FLOAT64, precision_for
from ..._dispatch.cuda import converted
from ..._dispatch.devices import CPU, Device, filled
from ..._dispatch.plans.matrices import run
from ..._dispatch.plans.task import Shape
from ..._formulas.gaussians import dense, diagonal, rotations
from ..._ir.typing import Array
from ..factors import crossovers
from ..factors.batches import mirrored, wide
from ..factors.factor import all_finite, refuse_first
from ..factors.slabs import LEAST_NUMBERS
from ..parameters import common_batch, common_dtype
from ..singular import detection, support
from . import pooling
from .moments import in_chunks
from .pooling import Moments

# The error that a fit may have grows with `d`. From this `d` on, it has room for BLAS to sum in float32.
_LEAST_SINGLE_SIDE = 64
_MOST_SLAB_POINTS = 8192  # in one such sum

_SAMPLE_STEP = 31  # between the points of a sample. A prime seldom matches a period of the data.
_MOST_OFFSET = 1.5  # of a centre from the mean, in standard deviations. Its square is lost in a difference.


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


def _parts(device: Device, x: Array, weights: Array, full: bool, careful: bool) -> Iterator[Moments]:
    """For points `(..., n, d)` and weights `(..., n)`. Only if `careful` can a weight of 0 drop NaN."""
    (count, d), gaussians = x.shape[-2:], math.prod(common_shape(x.shape[:-2], weights.shape[:-1]))
    if count * d and not careful and (not full or crossovers.kernel_fits(device, d, gaussians)):
        chunk, kernel = (
            crossovers.points_per_chunk(device, d, count, gaussians, full),
            dense.fit if full else diagonal.fit,
        )
        for rows, some in in_chunks(device, x, weights, chunk, d * (d if full else 3)):
            *sums, total = run(device, kernel, rows, some)
            yield pooling.pooled(Moments(total, *sums))
        return
    step = max(4 * d, LEAST_NUMBERS // max(gaussians * d, 1), count // max(2 * gaussians, 4))
    step = min(step, max(4 * d, _MOST_SLAB_POINTS)) if d >= _LEAST_SINGLE_SIDE else step
    for start in range(0, max(count, 1), step):
        rows, some = x[..., start : start + step, :], weights[..., start : start + step]
        if careful:
            yield pooling.of_any_rows(rows, some, full)
        else:
            yield pooling.of_rows(rows if d >= _LEAST_SINGLE_SIDE else wide(rows), some, full)


def _in_one_pass(device: Device, x: Array, weights: Array, ridge: float, full: bool) -> Moments | None:
    """By sums about the mean of a sample of the points. None if that is too far from the mean of them all."""
    (count, d), gaussians = x.shape[-2:], math.prod(common_shape(x.shape[:-2], weights.shape[:-1]))
    if not crossovers.kernel_fits_in_one_pass(device, d, count, gaussians, full):
        return None
    step = _SAMPLE_STEP if count >= crossovers.SAMPLED_POINTS else 1
    some = x[..., ::step, :], weights[..., ::step]
    sample = functools.reduce(pooling.merged, _parts(device, *some, full=False, careful=False))
    centre = converted(sample.centre + sample.offset, x.dtype)
    scale = converted(1 / np.where(sample.total == 0, 1, sample.total), x.dtype)
    chunk = crossovers.points_per_pass(d, count, gaussians, full)
    sums: list[Any] = [0.0] * 3
    for rows, part in in_chunks(device, x, weights, chunk, d * (d if full else 2)):
        kernel = dense.sums_about if full else diagonal.sums_about
        found = run(device, kernel, rows, part, centre[..., None, :], scale[..., None])
        sums = [total + each.sum(scale.ndim, FLOAT64) for total, each in zip(sums, found, strict=True)]
    moments = pooling.of_sums(wide(centre), *sums)
    is_near = moments.offset**2 <= _MOST_OFFSET**2 * (moments.variances + ridge)
    # With a smaller total, as where the sample had no weight, the terms may have underflowed.
    is_scaled = (moments.total >= 0.5) | (weights == 0).all(-1) if (sample.total == 0).any() else True
    return moments._replace(total=moments.total / scale) if is_near.all() and np.all(is_scaled) else None


class BadWeight(ValueError):
    """A negative or NaN weight. It keeps its index apart, so that Dask can correct it for the chunk."""

    def __init__(self, found: Any, index: Shape) -> None:
        super().__init__(found, index)

    def __str__(self) -> str:
        return "weights must not be negative or NaN, but has {} at {}".format(*self.args)


def _check_weights(device: Device, weights: Array) -> None:
    for index in map(tuple, np.argwhere(device.download(~(wide(weights) >= 0)))[:1].tolist()):
        raise BadWeight(device.download(weights[index]), index)


def _is_in_range(device: Device, moments: Moments, ridge: float, precision: np.dtype) -> bool:
    """Whether no square that matters can have overflowed or underflowed. A negative weight gives NaN."""
    limits, variances = np.finfo(precision), moments.variances + ridge
    large_enough = variances >= float(limits.tiny / limits.eps)
    if not ridge:  # which is refused later
        large_enough = large_enough | (moments.total == 0)[..., None]
    in_range = (large_enough & (variances < float(limits.max) / 4)).all()
    return bool(device.download(in_range & np.isfinite(moments.total).all()))


def moments_of(arguments: Arguments, ridge: float, dtype: np.dtype, full: bool) -> Moments:
    """Of the checked `x` and `weights`, for a result of `dtype`."""
    device, precision = arguments.device, precision_for(dtype)
    x = device.convert(arguments.arrays["x"], precision)
    if "weights" in arguments.arrays:
        weights = device.convert(arguments.arrays["weights"], precision)
    else:
        weights = filled(device, 1, x.shape[:1], precision)
    points = np.moveaxis(x, 0, -2), np.moveaxis(weights, 0, -1)
    parts = functools.partial(_parts, device, *points, full)
    quick = _in_one_pass(device, *points, ridge, full) or functools.reduce(
        pooling.merged, parts(careful=False)
    )
    if _is_in_range(device, quick, ridge, precision):
        return quick
    _check_weights(device, weights)
    return functools.reduce(pooling.merged_in_range, parts(careful=True))


class _Spread(NamedTuple):
    """A covariance or its variances, and the ridge for each coordinate, in units of 2 to the `powers`."""

    of_points: Array
    ridges: Array
    powers: Array | None  # if there are any, the variances with their ridges are about 1

    def variances(self) -> Array:
        return np.maximum(self.of_points, 0) + self.ridges

    def factorised(self, device: Device, precision: np.dtype) -> tuple[Array, Array]:
        """The Cholesky factors, and which of them are singular to within the rounding of `precision`."""
        identity = np.diag(filled(device, 1, self.ridges.shape[-1:], FLOAT64))
        matrices = converted(mirrored(self.of_points) + self.ridges[..., None] * identity, precision)
        return detection.judged_cholesky(
            device, matrices, 0.0, detection.least_eigenvalue(precision, precision)
        )


def _spread_of(moments: Moments, ridge: float) -> _Spread:
    ridges = np.full_like(moments.centre, ridge)
    if moments.powers is None:
        return _Spread(moments.spread, ridges, None)
    deviations = moments.exponents(np.sqrt(abs(moments.variances)))
    powers = np.maximum(deviations, pooling.exponents(np.sqrt(ridges)))
    return _Spread(moments.in_units(powers).spread, np.ldexp(ridges, -2 * powers), powers)


def rounding_hides_ridge(device: Device, moments: Moments, ridge: float, dtype: np.dtype) -> bool:
    """Whether these moments were summed in float32, and are singular to within its rounding."""
    if not (ridge and moments.is_full and precision_for(dtype) == FLOAT32):
        return False
    return bool(device.download(_spread_of(moments, ridge).factorised(device, FLOAT32)[1].any()))


def _with_small_ridge(device: Device, spread: _Spread, ridge: float, tril: Array, chosen: Array) -> Array:
    """The `chosen` factors again, with the ridge rotated into a root so that no sum rounds it away."""
    chosen, tril = np.asarray(device.download(chosen)), np.array(device.download(wide(tril)))
    matrices, d = mirrored(device.download(spread.of_points)[chosen]), tril.shape[-1]
    powers = 0 if spread.powers is None else device.download(spread.powers)[chosen][..., None]
    deviations = np.maximum(np.ldexp(math.sqrt(ridge), -powers), np.finfo(float).tiny)
    root = support.root_above_rounding(matrices, detection.least_eigenvalue(FLOAT64, FLOAT64))
    tril[chosen] = run(CPU, rotations.add_columns, deviations * np.eye(d), root)[0]
    return device.upload(tril)


def parameters_from(
    device: Device,
    moments: Moments,
    ridge: float,
    dtype: np.dtype,
    weighted: bool,
    corner: Shape = (),
    in_float64: Callable[[], Moments] | None = None,
) -> tuple[Array, Array]:
    """The mean, and the covariance's Cholesky factor or the variances.

    If these Gaussians are a block of a larger batch, `corner` is the index there of their first.
    `in_float64` sums float32 points again, should their rounding hide the ridge.
    """
    total, full, precision = moments.total, moments.is_full, precision_for(dtype)
    refuse = functools.partial(refuse_first, device, "x", corner=corner)

    def require_finite(spread: Array, fault: str) -> None:
        if not all_finite(device, spread):
            refuse(~np.isfinite(spread).all((-2, -1) if full else -1), lambda index: fault)

    if not all_finite(device, total if ridge else np.log(total)):
        if not weighted:
            raise ValueError("x has no points: its first axis is empty")
        bad = ~(((total > 0) | (ridge > 0)) & (total < np.inf))
        refuse(bad, lambda index: f"has weights whose total is {device.download(total[index])}")
    loc = moments.centre + moments.offset
    loc = loc if moments.powers is None else np.ldexp(loc, moments.powers)
    spread = _spread_of(moments, ridge)
    require_finite(spread.of_points, "has a point that is not finite")
    if full:
        result, bad = spread.factorised(device, precision)
    else:
        bad = ((result := spread.variances()) == 0).any(-1)
    if is_singular := device.download(bad.any()):
        if not ridge:
            refuse(bad, lambda index: "has a singular covariance, to within rounding; pass a ridge")
        if in_float64 and precision == FLOAT32:
            return parameters_from(device, in_float64(), ridge, dtype, weighted, corner)
        result = _with_small_ridge(device, spread, ridge, result, bad)
    if spread.powers is not None:
        result = np.ldexp(wide(result), spread.powers[..., None] if full else 2 * spread.powers)
    result = converted(result, dtype)
    if is_singular or spread.powers is not None or dtype != precision:
        fault = f"has a {'standard deviation' if full else 'variance'} that is too {{}} for {dtype}"
        require_finite(result, fault.format("large"))
        pivots = wide(np.diagonal(result, 0, -2, -1) if full else result)
        refuse(
            (pivots == 0).any(-1), lambda index: fault.format("small") + "; rescale it, or raise the ridge"
        )
    return converted(loc, dtype), result


def fitted_parameters(x: Any, weights: Any, ridge: Any, full: bool) -> tuple[Array, Array]:
    """`parameters_from` the points, in the user's kind of array."""
    ridge, arguments = checked_ridge(ridge), Arguments({"x": x, "weights": weights}, ("x",))
    (dtype, _), device = arguments.examine(examine_fit), arguments.device
    with device.computing():
        moments, in_float64 = (
            moments_of(arguments, ridge, dtype, full),
            lambda: moments_of(arguments, ridge, FLOAT64, full),
        )
        loc, spread = parameters_from(
            device, moments, ridge, dtype, weights is not None, in_float64=in_float64
        )
    return arguments.give(loc), arguments.give(spread)
