"""A checked call on Gaussians, and the values of `log_prob`, `entropy` and `rsample`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy import ndarray

from .._dispatch import Arguments, Layouts
from .._dispatch.arrays.axes import broadcasts_to, common_shape
from .._dispatch.arrays.dtypes import precision_for
from .._dispatch.arrays.out import deliver
from .._dispatch.plans.task import Shape
from .._ir.typing import Array
from .._op_types.options import as_generator, as_shape
from .._runtime.numpy_warnings import without_warnings
from .factors.factor import HALF_LOG_TAU
from .factors.low_rank import FACTOR
from .parameters import CORES, Parameters, common_batch, common_dtype, with_core


def expanded_shape(batch: Shape, batch_shape: Any) -> Shape:
    shape = as_shape("batch_shape", batch_shape)
    if not broadcasts_to(batch, shape):
        raise ValueError(f"batch_shape {shape} is not one that the batch shape {batch} broadcasts to")
    return shape


class CheckedCall:
    """One checked call: its arrays, and its result's dtype and shape.

    The work is done at the shapes that the arrays have, and broadcast to an expanded batch only at the end.
    """

    __slots__ = "arguments", "dtype", "shape"

    def __init__(self, arguments: Arguments, dtype: np.dtype, shape: Shape) -> None:
        self.arguments, self.dtype, self.shape = arguments, dtype, shape

    def input(self, name: str) -> Array:
        return self.arguments.device.convert(self.arguments.arrays[name], precision_for(self.dtype))

    def with_core(self, name: str) -> Array:
        """An `input` that may have left out axes of length 1."""
        array = self.input(name)
        return array if array.ndim >= len(CORES[name]) else array.reshape(with_core(name, array.shape))

    def deliver(self, result: Array, out: Array | None = None) -> Array:
        if result.shape != self.shape:
            result = np.broadcast_to(result, self.shape).copy()
        return deliver(self.arguments, result[...].astype(self.dtype, order="C", copy=False), out)


def examine_points(layouts: Layouts, batch: Shape) -> tuple[np.dtype, Shape]:
    dtype, shape, d = (
        common_dtype(layouts),
        layouts["value"].shape,
        with_core("loc", layouts["loc"].shape)[-1],
    )
    if shape[-1:] != (d,):
        raise ValueError(f"value must have shape (..., {d}), not {shape}")
    return dtype, common_batch({"value": shape[:-1], "the distribution": batch})


def log_prob_call(parameters: Parameters, batch: Shape, value: Any) -> CheckedCall:
    arguments = parameters.arguments.joined(Arguments({"value": value}, ("value",)))
    return CheckedCall(arguments, *arguments.examine(examine_points, batch))


def log_prob(parameters: Parameters, call: CheckedCall) -> Array:
    loc, factor = parameters.factored(call.arguments.device, call.dtype)
    with factor.device.computing():
        return call.deliver(factor.log_density(call.input("value"), loc))


@functools.lru_cache
def _broadcast(points: Shape, batch: Shape) -> Shape | None:
    common = common_shape(points, batch)
    return common if broadcasts_to(points, common) and broadcasts_to(batch, common) else None


@without_warnings
def evaluated_log_prob(parameters: Parameters, batch: Shape, value: Any) -> Array:
    """`log_prob`, with a shortcut for NumPy points in the precision of a Gaussian on NumPy's arrays."""
    dtype, arguments = parameters.dtype, parameters.arguments
    if type(value) is ndarray and value.dtype == dtype and dtype.char in "fd" and arguments.are_numpy:
        shape, cut = value.shape, -1 - len(batch)
        last = _broadcast(shape[cut:-1], batch) if batch else ()
        if shape and shape[-1] == parameters.d and last is not None:
            loc, factor = parameters.own
            result, shape = factor.log_density(value, loc), shape[:cut] + last
            if result.shape == shape and result.dtype == dtype and result.flags.c_contiguous:
                return result if shape else result[()]
            return CheckedCall(arguments, dtype, shape).deliver(result)
    return log_prob(parameters, log_prob_call(parameters, batch, value))


def own_call(parameters: Parameters, batch: Shape) -> CheckedCall:
    """One that has no arrays but the parameters."""
    return CheckedCall(parameters.arguments, parameters.dtype, batch)


def entropy(parameters: Parameters, call: CheckedCall) -> Array:
    factor = parameters.own.factor
    with factor.device.computing():
        return call.deliver(factor.half_logdet + factor.rank * (0.5 + HALF_LOG_TAU))


def check_noise(rng: Any, found: Shape, wanted: Shape) -> None:
    if rng is not None:
        raise ValueError("pass rng or noise, not both")
    if found != wanted:
        rule = "sample_shape + batch_shape + (d,), or (rank + d,) for low rank"
        raise ValueError(f"noise must have the shape {wanted}, not {found}: {rule}")


def sample_call(parameters: Parameters, batch: Shape, sample_shape: Any, rng: Any, noise: Any) -> CheckedCall:
    """Its arguments hold the `noise`, drawn here if it was not given."""
    arguments, dtype = parameters.arguments, parameters.dtype
    batch = as_shape("sample_shape", sample_shape) + batch
    factor = parameters.own.factor
    shape = (*batch, factor.d + (factor.root.shape[-1] if FACTOR in arguments.arrays else 0))
    if noise is None:
        draws = arguments.device.standard_normal(as_generator(rng), shape, precision_for(dtype))
        arguments = arguments.replaced({"noise": draws})
    else:
        arguments = arguments.joined(Arguments({"noise": noise}, ("noise",)))
        dtype = arguments.examine(common_dtype)
        check_noise(rng, arguments.arrays["noise"].shape, shape)
    return CheckedCall(arguments, dtype, (*batch, factor.d))


def sample(parameters: Parameters, call: CheckedCall) -> Array:
    loc, factor = parameters.factored(call.arguments.device, call.dtype)
    with factor.device.computing():
        return call.deliver(factor.unwhiten(call.input("noise"), loc))
