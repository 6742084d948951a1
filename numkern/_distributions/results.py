"""The Gaussian that a call of `marginal`, `condition`, `transform` or `observe` gives.

It is positive definite by construction unless a Gaussian that went in is singular, or the error is left out.
Then it comes from a root and its scales, which `semidefinite.py` explains.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._dispatch.dtypes import precision_for
from .._dispatch.task import Shape
from . import semidefinite
from .batches import Array, wide
from .dense import TRIL, Dense
from .factor import Factor, all_finite, refuse_first
from .parameters import Parameters
from .semidefinite import Directions
from .values import Call


class Batched(NamedTuple):
    """A Gaussian's parameters, and the batch shape that they are broadcast to."""

    parameters: Parameters
    batch: Shape


def from_parameters(
    call: Call, loc: Array, spread: dict[str, Array], factor: Factor | None = None
) -> Batched:
    return Batched(
        Parameters.of_result(call.arguments, {"loc": loc, **spread}, call.dtype, factor), call.shape
    )


def from_triangle(call: Call, loc: Array, tril: Array, half_logdet: Array) -> Batched:
    device = call.arguments.device
    if all_finite(device, half_logdet):
        return from_parameters(call, loc, {TRIL: tril}, Dense.of_triangle(device, tril, half_logdet))
    return from_root(call, loc, tril)  # unless something is not finite, a pivot has underflowed


def require_finite(call: Call, root: Array) -> None:
    device = call.arguments.device
    if not all_finite(device, root):
        if "matrix" in call.arguments.arrays:
            bad = ~np.isfinite(call.input("matrix")).all((-2, -1))
            refuse_first(device, "matrix", bad, lambda index: "is not finite")
        refuse_first(device, "the result", ~np.isfinite(root).all((-2, -1)), lambda index: "overflows")


def _own_scales(root: Array) -> Array:
    return abs(wide(root)).sum(-1)


def directions_of(call: Call, root: Array, scales: Array | None = None) -> Directions:
    """By default the root is taken to be as accurate as its rows are long."""
    require_finite(call, root)
    arrays = root, _own_scales(root) if scales is None else scales
    root, scales = (call.arguments.device.download(wide(each)) for each in arrays)
    return semidefinite.directions_of(root, scales, precision_for(call.dtype))


def from_directions(call: Call, loc: Array, found: Directions) -> Batched:
    spread = semidefinite.parameter_of(found)
    return from_parameters(call, loc, {name: call.arguments.device.upload(x) for name, x in spread.items()})


def from_root(call: Call, loc: Array, root: Array, scales: Array | None = None) -> Batched:
    return from_directions(call, loc, directions_of(call, root, scales))


def given_directions(call: Call, loc: Array, root: Array, seen: Directions, surprise: Array) -> Batched:
    """As `semidefinite.given`."""
    device = call.arguments.device
    shift, rest = semidefinite.given(seen, device.download(wide(root)), device.download(wide(surprise)))
    return from_root(call, wide(loc) + device.upload(shift), device.upload(rest), _own_scales(root))
