"""`transform` and `observe`: the vector `matrix @ x + e`, and `x` given that vector.

The covariances are updated at their own batch shape, and only then are the means.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._dispatch import Arguments, Layouts
from ..._dispatch.cuda import converted
from ..._dispatch.devices import filled
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from ..factors import cholesky
from ..factors.batches import apply, wide
from ..factors.dense import Dense
from ..factors.factor import Factor, all_finite
from ..parameters import common_batch, common_dtype, with_core
from ..singular.factor import Degenerate
from ..singular.roots import Root
from ..singular.support import lost_in_rounding
from ..values import CheckedCall
from . import results, rotations
from .results import Batched


def examine_linear(layouts: Layouts, shape: Shape, error_shape: Shape | None) -> tuple[np.dtype, Shape]:
    """The Gaussians' shapes are their `batch_shape + event_shape`."""
    dtype, matrix = common_dtype(layouts), with_core("matrix", layouts["matrix"].shape)
    if matrix[-1] != shape[-1]:
        raise ValueError(f"matrix must have shape (..., m, {shape[-1]}), not {layouts['matrix'].shape}")
    batches = {"the distribution": shape[:-1], "matrix": matrix[:-2]}
    shapes = {"error": error_shape, "value": layouts["value"].shape if "value" in layouts else None}
    for name, found in shapes.items():
        if found is None:
            continue
        if with_core("value", found)[-1] != matrix[-2]:
            raise ValueError(f"{name} must have shape (..., {matrix[-2]}), as matrix has rows, not {found}")
        batches[name] = found[:-1]
    return dtype, common_batch(batches)


def _checked_call(prior: Batched, error: Batched | None, given: dict[str, Any]) -> CheckedCall:
    arguments, error_shape = prior.parameters.arguments.joined(Arguments(given, tuple(given))), None
    if error is not None:
        arguments = arguments.joined(error.parameters.arguments.prefixed("error."))
        error_shape = *error.batch, error.parameters.d
    return CheckedCall(
        arguments, *arguments.examine(examine_linear, (*prior.batch, prior.parameters.d), error_shape)
    )


class _LinearMap:
    """The vector `matrix @ x + e`, on the device of a call and in its precision."""

    def __init__(self, call: CheckedCall, prior: Batched, error: Batched | None) -> None:
        self.call, self.device, self.matrix = call, call.arguments.device, call.with_core("matrix")
        self.loc, self.factor = prior.parameters.factored(self.device, call.dtype)
        self.error: Factor | None = None
        if error is None:
            offset = filled(self.device, 0, self.matrix.shape[-2:-1], self.matrix.dtype)
        else:
            offset, self.error = error.parameters.factored(self.device, call.dtype)
        self.mean = rotations.affine(self.device, self.matrix, self.loc, offset)
        # The error's Cholesky factor, if it has one. Then this vector is positive definite.
        self.noise = None if self.error is None or isinstance(self.error, Degenerate) else self.error.tril

    def _root(self, prior: Root) -> Root:
        root = prior.mapped(wide(self.device.download(self.matrix)))
        return root if self.error is None else root.plus(results.root_of(self.call, self.error))

    def root(self) -> Root:
        return self._root(results.root_of(self.call, self.factor))

    def root_with_prior(self) -> Root:
        """Of this vector and then `x`."""
        prior = results.root_of(self.call, self.factor)
        return self._root(prior).above(prior)

    def is_far_from_singular(self, tril: Array) -> bool:
        """Whether no combination of its coordinates has a deviation far below the terms that make it up."""
        scales = apply(abs(wide(self.matrix)), wide(self.factor.stddev))
        scales = scales if self.error is None else scales + self.error.stddev
        inverse, most = cholesky.inverse(self.device, tril), lost_in_rounding(tril.dtype) ** -0.5
        return bool(self.device.download((abs(inverse) * scales[..., None, :] < most).all()))

    def folded(self) -> rotations.Folded:
        device, matrix, factor, tril = self.device, self.matrix, self.factor, self.noise
        if tril is None:
            tril = filled(device, 0, 2 * matrix.shape[-2:-1], matrix.dtype)
            if self.error is not None:
                tril = rotations.add_columns(device, tril, self.error.root).tril
        if isinstance(factor, Dense):
            return rotations.transform(device, factor.tril, matrix, tril)
        if factor.noise is not None:
            deviations = converted(np.sqrt(wide(factor.noise)), matrix.dtype)
            tril = rotations.add_columns(device, tril, matrix * deviations[..., None, :]).tril
        return rotations.add_columns(device, tril, matrix @ factor.root)


def transform(prior: Batched, matrix: Any, error: Batched | None) -> Batched:
    call = _checked_call(prior, error, {"matrix": matrix})
    with call.arguments.device.computing():
        linear = _LinearMap(call, prior, error)
        tril, half_logdet = linear.folded()
        if linear.noise is not None or linear.is_far_from_singular(tril):
            return results.from_triangle(call, linear.mean, tril, half_logdet)
        return results.from_root(call, linear.mean, linear.root())


def _exact_evidence(linear: _LinearMap, predicted: Batched, value: Array) -> Array:
    """A measurement that was known already may differ from its mean by the rounding of that mean's terms."""
    factor, mean = predicted.parameters.own.factor, linear.mean
    rounding = lost_in_rounding(mean.dtype) * apply(abs(linear.matrix), abs(linear.loc))
    agrees = (factor.stddev == 0) & (abs(value - mean) < rounding)
    return factor.log_density(np.where(agrees, mean, value), mean)


def _observe(linear: _LinearMap, value: Array) -> tuple[Batched, Array]:
    if linear.noise is None or isinstance(linear.factor, Degenerate):
        call, mean = linear.call, linear.mean
        posterior, seen = results.given(call, linear.loc, linear.root_with_prior(), wide(value) - mean)
        return posterior, _exact_evidence(linear, results.from_reduced(call, mean, seen), value)
    found = rotations.observe(linear.device, linear.factor.tril, linear.matrix, linear.noise)
    if not all_finite(linear.device, found.half_logdet):
        results.require_finite(linear.call, found.seen)
    loc, evidence = rotations.update(linear.device, found, value, linear.mean, linear.loc)
    return results.from_triangle(linear.call, loc, found.rest, found.half_logdet), evidence


def observe(prior: Batched, matrix: Any, error: Batched | None, value: Any) -> tuple[Batched, Array]:
    call = _checked_call(prior, error, {"matrix": matrix, "value": value})
    with call.arguments.device.computing():
        posterior, evidence = _observe(_LinearMap(call, prior, error), call.with_core("value"))
        return posterior, call.deliver(evidence)
