"""`transform` and `observe`: the vector `matrix @ x + e`, and `x` given that vector.

The covariances are updated at their own batch shape, and only then are the means.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._dispatch import Arguments, Layouts
from ..._dispatch.arrays.axes import common_shape
from ..._dispatch.cuda import converted
from ..._dispatch.devices import filled
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from ..factors.batches import apply, diagonal, wide
from ..factors.dense import Dense
from ..factors.factor import Factor, all_finite
from ..parameters import common_batch, common_dtype
from ..singular import algebra as semidefinite
from ..singular.algebra import Root, leeway_of
from ..singular.factor import Degenerate
from ..values import CheckedCall
from . import results, rotations
from .results import Batched


def examine_linear(layouts: Layouts, shape: Shape, error_shape: Shape | None) -> tuple[np.dtype, Shape]:
    """The Gaussians' shapes are their `batch_shape + event_shape`."""
    dtype, matrix = common_dtype(layouts), layouts["matrix"].shape
    if len(matrix) < 2 or matrix[-1] != shape[-1]:
        raise ValueError(f"matrix must have shape (..., m, {shape[-1]}), not {matrix}")
    batches = {"the distribution": shape[:-1], "matrix": matrix[:-2]}
    shapes = {"error": error_shape, "value": layouts["value"].shape if "value" in layouts else None}
    for name, found in shapes.items():
        if found is None:
            continue
        if found[-1:] != matrix[-2:-1]:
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


class _Linear:
    """The vector `matrix @ x + e`, on the device of a call and in its precision."""

    def __init__(self, call: CheckedCall, prior: Batched, error: Batched | None) -> None:
        self.call, self.device, self.matrix = call, call.arguments.device, call.input("matrix")
        self.loc, self.factor = prior.parameters.factored(self.device, call.dtype)
        self.error: Factor | None = None
        if error is None:
            offset = filled(self.device, 0, self.matrix.shape[-2:-1], self.matrix.dtype)
        else:
            offset, self.error = error.parameters.factored(self.device, call.dtype)
        self.mean = rotations.affine(self.device, self.matrix, self.loc, offset)
        # The error's Cholesky factor, if it has one. Then this vector is positive definite.
        self.noise = None if self.error is None or isinstance(self.error, Degenerate) else self.error.tril

    def scales(self) -> Array:
        if isinstance(self.factor, Degenerate):
            scales = self.device.upload(results.root_of(self.call, self.factor).scales)
        else:
            scales = wide(self.factor.stddev)
        scales = apply(abs(wide(self.matrix)), scales)
        return scales if self.error is None else scales + self.error.stddev

    def as_root(self, matrix: Array) -> Root:
        """For any root of this vector's covariance."""
        terms = abs(self.device.download(self.matrix)) * leeway_of(self.factor)[..., None, :]
        leeway = np.maximum(terms.max(-1, initial=0), 0 if self.error is None else leeway_of(self.error))
        return results.downloaded(self.call, matrix, self.scales(), leeway)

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
        linear = _Linear(call, prior, error)
        tril, half_logdet = linear.folded()
        if linear.noise is None:
            # A singular matrix's pivot can be far above its rounding, so the doubt has a wide margin.
            scales, doubt = linear.scales(), semidefinite.lost_in_rounding(tril.dtype) ** 0.5
            if not linear.device.download((diagonal(tril) > doubt * scales).all()):
                return results.from_root(call, linear.mean, linear.as_root(tril))
        return results.from_triangle(call, linear.mean, tril, half_logdet)


def _exact_evidence(linear: _Linear, predicted: Batched, value: Array) -> Array:
    """A measurement that was known already may differ from its mean by the rounding of that mean's terms."""
    factor, mean = predicted.parameters.own.factor, linear.mean
    rounding = semidefinite.lost_in_rounding(mean.dtype) * apply(abs(linear.matrix), abs(linear.loc))
    agrees = (factor.stddev == 0) & (abs(value - mean) < rounding)
    return factor.log_density(np.where(agrees, mean, value), mean)


def _observe_exactly(linear: _Linear, value: Array) -> tuple[Batched, Array]:
    """Where some combination of the measurements has no error."""
    call, factor, error, mean = linear.call, linear.factor, linear.error, linear.mean
    root, device = results.root_of(call, factor), linear.device
    seen = wide(linear.matrix) @ device.upload(root.matrix)
    if error is not None:
        batch = common_shape(seen.shape[:-2], error.batch)
        seen = np.concatenate([np.broadcast_to(x, batch + x.shape[-2:]) for x in (seen, error.root)], -1)
        no_effect = np.zeros((*root.matrix.shape[:-1], error.d))
        root = root._replace(matrix=np.concatenate([root.matrix, no_effect], -1))
    found = results.directions_of(call, linear.as_root(seen))
    posterior = results.given_directions(call, linear.loc, root, found, wide(value) - mean)
    return posterior, _exact_evidence(linear, results.from_directions(call, mean, found), value)


def _observe_on_support(linear: _Linear, value: Array) -> tuple[Batched, Array]:
    """For a singular prior. Updating its standard normal draws keeps it exactly on its support."""
    device, root = linear.device, linear.factor.root
    found = rotations.observe(device, linear.factor.identity(), wide(linear.matrix) @ root, linear.noise)
    results.require_finite(linear.call, found.seen)
    found = found._replace(gain=root @ found.gain, rest=root @ found.rest)
    loc, evidence = rotations.update(device, found, wide(value), linear.mean, linear.loc)
    rest = results.downloaded(linear.call, found.rest, leeway=leeway_of(linear.factor))
    return results.from_root(linear.call, loc, rest), evidence


def _observe(linear: _Linear, value: Array) -> tuple[Batched, Array]:
    if linear.noise is None:
        return _observe_exactly(linear, value)
    if isinstance(linear.factor, Degenerate):
        return _observe_on_support(linear, value)
    found = rotations.observe(linear.device, linear.factor.tril, linear.matrix, linear.noise)
    if not all_finite(linear.device, found.half_logdet):
        results.require_finite(linear.call, found.seen)
    loc, evidence = rotations.update(linear.device, found, value, linear.mean, linear.loc)
    return results.from_triangle(linear.call, loc, found.rest, found.half_logdet), evidence


def observe(prior: Batched, matrix: Any, error: Batched | None, value: Any) -> tuple[Batched, Any]:
    call = _checked_call(prior, error, {"matrix": matrix, "value": value})
    with call.arguments.device.computing():
        posterior, evidence = _observe(_Linear(call, prior, error), call.input("value"))
        return posterior, call.deliver(evidence)
