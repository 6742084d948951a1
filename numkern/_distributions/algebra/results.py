"""The Gaussian that a call of `marginal`, `condition`, `transform` or `observe` gives.

It is positive definite by construction unless a Gaussian that went in is singular, or the error is left out.
Then it comes from a root and its scales, which `semidefinite.py` explains.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._dispatch.arrays.dtypes import precision_for
from ..._dispatch.cuda import converted
from ..._dispatch.devices import Device
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from ..factors import cholesky
from ..factors.batches import wide
from ..factors.dense import COVARIANCE, TRIL, Dense
from ..factors.factor import Factor, all_finite, refuse_first
from ..parameters import Parameters
from ..singular import algebra as semidefinite
from ..singular.algebra import Directions, Root, Rooted
from ..values import CheckedCall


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
    # Unless something is not finite, a pivot has underflowed.
    return from_root(call, loc, downloaded(call, tril))


def _refuse_overflow(device: Device, matrices: Array) -> None:
    refuse_first(device, "the result", ~np.isfinite(matrices).all((-2, -1)), lambda index: "overflows")


def require_finite(call: CheckedCall, root: Array) -> None:
    device = call.arguments.device
    if not all_finite(device, root):
        if "matrix" in call.arguments.arrays:
            bad = ~np.isfinite(call.input("matrix")).all((-2, -1))
            refuse_first(device, "matrix", bad, lambda index: "is not finite")
        _refuse_overflow(device, root)


def downloaded(call: CheckedCall, matrix: Array, scales: Array | None = None, leeway: Array = 0.0) -> Root:
    """By default a root is taken to be as accurate as its rows are long. `leeway` is on the host already."""
    require_finite(call, matrix)
    download = call.arguments.device.download
    matrix = download(wide(matrix))
    return Root(matrix, semidefinite.row_lengths(matrix) if scales is None else download(scales), leeway)


def root_of(call: CheckedCall, factor: Factor) -> Root:
    return semidefinite.root_of(factor, precision_for(call.dtype))


def directions_of(call: CheckedCall, root: Root) -> Directions:
    return semidefinite.directions_of(root, precision_for(call.dtype))


def from_directions(call: CheckedCall, loc: Array, found: Directions) -> Batched:
    device, precision, root = call.arguments.device, precision_for(call.dtype), found.root()
    if found.have_full_rank():
        return from_parameters(call, loc, {TRIL: device.upload(semidefinite.triangle_of(root))})
    covariance = converted(device.upload(semidefinite.covariance_of(root, precision)), call.dtype)
    _refuse_overflow(device, covariance)
    # Half precision rounds away more than the root would tell.
    factor = Rooted(device, covariance, root, found.leeway) if call.dtype == precision else None
    return from_parameters(call, loc, {COVARIANCE: covariance}, factor)


def from_root(call: CheckedCall, loc: Array, root: Root) -> Batched:
    return from_directions(call, loc, directions_of(call, root))


def given_directions(call: CheckedCall, loc: Array, root: Root, seen: Directions, surprise: Array) -> Batched:
    """As `semidefinite.given`."""
    device = call.arguments.device
    shift, rest = semidefinite.given(seen, root.matrix, device.download(wide(surprise)))
    return from_root(call, wide(loc) + device.upload(shift), root._replace(matrix=rest))


def with_root(parameters: Parameters, origins: dict[str, np.ndarray]) -> Parameters:
    """A singular result as it was, from what its pickle stores: its covariance, and `Rooted.origins`."""
    arguments = parameters.arguments
    with arguments.device.computing():
        factor = Rooted(arguments.device, arguments.arrays[COVARIANCE], **origins)
    return Parameters.of_result(arguments, arguments.arrays, parameters.dtype, factor)
