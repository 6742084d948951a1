"""The Gaussian that a call of `marginal`, `condition`, `transform` or `observe` gives.

It is positive definite by construction unless a Gaussian that went in is singular, or the error is left out.
Then it comes from `singular/roots.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._dispatch.arrays.dtypes import precision_for
from ..._dispatch.cuda import converted
from ..._dispatch.devices import CPU, Device, filled
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from ..factors import cholesky
from ..factors.batches import wide
from ..factors.dense import COVARIANCE, TRIL, Dense
from ..factors.factor import Factor, all_finite, refuse_first
from ..parameters import Parameters
from ..singular import roots, support
from ..singular.factor import Degenerate, Origins
from ..singular.roots import Reduced, Root
from ..values import CheckedCall
from . import rotations


class Batched(NamedTuple):
    """A Gaussian's parameters, and the batch shape that they are broadcast to."""

    parameters: Parameters
    batch: Shape


def from_parameters(
    call: CheckedCall, loc: Array, spread: dict[str, Array], factor: Factor | None = None
) -> Batched:
    return Batched(
        Parameters.of_result(call.arguments, {"loc": loc, **spread}, call.dtype, factor), call.shape
    )


def from_triangle(call: CheckedCall, loc: Array, tril: Array, half_logdet: Array) -> Batched:
    device = call.arguments.device
    if tril.dtype != call.dtype:  # rounding may take an entry out of range
        tril = converted(converted(tril, call.dtype), precision_for(call.dtype))
        half_logdet = cholesky.half_logdet_of(device, tril)
    if all_finite(device, half_logdet):
        return from_parameters(call, loc, {TRIL: tril}, Dense.of_triangle(device, tril, half_logdet))
    # Either something is not finite, or a pivot has underflowed. Its direction is real all the same.
    require_finite(call, tril)
    least = np.finfo(call.dtype).smallest_subnormal if call.dtype == np.float16 else np.finfo(tril.dtype).tiny
    is_pivot = np.diag(filled(device, 1, tril.shape[-1:], tril.dtype)) == 1
    return from_parameters(call, loc, {TRIL: np.where(is_pivot & (tril < least), float(least), tril)})


def _refuse_overflow(device: Device, matrices: Array) -> None:
    refuse_first(device, "the result", ~np.isfinite(matrices).all((-2, -1)), lambda index: "overflows")


def require_finite(call: CheckedCall, root: Array) -> None:
    device = call.arguments.device
    if not all_finite(device, root):
        if "matrix" in call.arguments.arrays:
            bad = ~np.isfinite(call.with_core("matrix")).all((-2, -1))
            refuse_first(device, "matrix", bad, lambda index: "is not finite")
        _refuse_overflow(device, root)


def root_of(call: CheckedCall, factor: Factor) -> Root:
    return roots.root_of(factor, precision_for(call.dtype))


def from_reduced(call: CheckedCall, loc: Array, found: Reduced, origins: Origins | None = None) -> Batched:
    device, precision = call.arguments.device, precision_for(call.dtype)
    if found.has_full_rank():
        tril = device.upload(np.ascontiguousarray(found.root))
        return from_triangle(call, loc, tril, cholesky.half_logdet_of(device, tril))
    covariance = converted(device.upload(found.covariance(precision)), call.dtype)
    _refuse_overflow(device, covariance)
    span = support.of_reduced(*found, call.dtype)
    factor = Degenerate(
        device, converted(covariance, precision), span, call.dtype, origins or found._asdict()
    )
    return from_parameters(call, loc, {COVARIANCE: covariance}, factor)


def _split(call: CheckedCall, whole: Root, count: int) -> tuple[Reduced, np.ndarray, Root]:
    if not np.isfinite(deviations := support.row_lengths(whole.matrix)).all():
        require_finite(call, call.arguments.device.upload(deviations[..., None]))
    return roots.split(whole, count, precision_for(call.dtype))


def from_root(call: CheckedCall, loc: Array, root: Root) -> Batched:
    return from_reduced(call, loc, _split(call, root, root.matrix.shape[-2])[0])


def given(call: CheckedCall, loc: Array, whole: Root, surprise: Array) -> tuple[Batched, Reduced]:
    """The last coordinates, whose mean is `loc`, once the first are `surprise` from theirs. And the first.

    The part of `surprise` that lies off its support is ignored.
    """
    device, surprise = call.arguments.device, call.arguments.device.download(surprise)
    seen, gain, rest = _split(call, whole, surprise.shape[-1])
    unused, origin = np.empty(0), np.zeros(surprise.shape[-1])
    found = rotations.Conditional(seen.triangle(), gain, rest=unused, half_logdet=unused)
    shift, _ = rotations.update(CPU, found, seen.at_pivots(surprise), origin, np.zeros(gain.shape[-2]))
    return from_root(call, wide(loc) + device.upload(shift), rest), seen


def from_origins(call: CheckedCall, origins: Origins) -> Batched:
    """A result as it was, from `Degenerate.origins` and the `loc` among the call's arguments."""
    with call.arguments.device.computing():
        found = Reduced(**origins) if "basis" in origins else roots.reduced_without_basis(**origins)
        return from_reduced(call, call.arguments.arrays["loc"], found, origins)
