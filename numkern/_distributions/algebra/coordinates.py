"""`marginal` and `condition`: some of a Gaussian's coordinates, alone or given the others."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._dispatch import Arguments, Layouts
from ..._dispatch.devices import Device, filled, transposed
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from ..factors import cholesky
from ..factors.batches import apply, wide
from ..factors.diagonal import Diagonal
from ..factors.factor import Factor
from ..factors.low_rank import DIAGONAL, FACTOR, LowRank
from ..parameters import common_batch, common_dtype, with_core
from ..singular.factor import Degenerate
from ..values import CheckedCall
from . import results, rotations
from .results import Batched


def checked_indices(indices: Any, d: int) -> np.ndarray:
    """On the host, and counted from the start."""
    arguments = Arguments({"indices": indices}, ("indices",))
    given = arguments.device.download(arguments.arrays["indices"])
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {given.dtype}")
    if given.ndim != 1:
        raise ValueError(f"indices must have one dimension, not the shape {given.shape}")
    for index in given[(given < -d) | (given >= d)][:1]:
        raise IndexError(f"indices holds {index}, which is out of range for {d} coordinates")
    chosen = given.astype(np.int64) % max(d, 1)
    for index in np.flatnonzero(np.bincount(chosen) > 1)[:1]:
        raise ValueError(f"indices must be distinct, but coordinate {index} is repeated")
    return chosen


def examine_value(layouts: Layouts, count: int, batch: Shape) -> tuple[np.dtype, Shape]:
    dtype, shape = common_dtype(layouts), layouts["value"].shape
    if with_core("value", shape)[-1] != count:
        raise ValueError(f"value must have shape (..., {count}), an entry for each of indices, not {shape}")
    return dtype, common_batch({"value": shape[:-1], "the distribution": batch})


def _others(chosen: np.ndarray, d: int) -> np.ndarray:
    return np.delete(np.arange(d), chosen)


def _take(device: Device, array: Array, chosen: np.ndarray, axis: int) -> Array:
    """Along the last axis or the one before it. Consecutive ones are a view."""
    if (np.diff(chosen) != 1).any():
        return np.take(array, device.upload(chosen), axis)
    run = slice(int(chosen[0]), int(chosen[-1]) + 1) if chosen.size else slice(0)
    return array[..., run] if axis == -1 else array[..., run, :]


def _blocks(factor: Factor, rows: np.ndarray, *columns: np.ndarray) -> list[Array]:
    """Those rows of the Cholesky factor, in each set of columns."""
    strip = _take(factor.device, factor.tril, rows, -2)
    return [_take(factor.device, strip, each, -1) for each in columns]


def _restricted(factor: Diagonal | LowRank, chosen: np.ndarray) -> dict[str, Array]:
    """The parameters of the covariance of some coordinates."""
    spread = {FACTOR: _take(factor.device, factor.root, chosen, -2)} if isinstance(factor, LowRank) else {}
    return spread | {DIAGONAL: _take(factor.device, factor.noise, chosen, -1)}


def _full_marginal(factor: Factor, chosen: np.ndarray) -> rotations.Folded:
    in_use = int(chosen.max(initial=-1)) + 1  # the later columns are zero in these rows
    if (np.diff(chosen) > 0).all():  # their own columns are a triangle already
        return rotations.add_columns(factor.device, *_blocks(factor, chosen, chosen, _others(chosen, in_use)))
    (columns,) = _blocks(factor, chosen, np.arange(in_use))
    return rotations.add_columns(
        factor.device, filled(factor.device, 0, 2 * chosen.shape, columns.dtype), columns
    )


def marginal(prior: Batched, indices: Any) -> Batched:
    parameters = prior.parameters
    call, (loc, factor) = CheckedCall(parameters.arguments, parameters.dtype, prior.batch), parameters.own
    device, chosen = factor.device, checked_indices(indices, factor.d)
    with device.computing():
        loc = _take(device, loc, chosen, -1)
        if isinstance(factor, Diagonal | LowRank):
            return results.from_parameters(call, loc, _restricted(factor, chosen))
        if isinstance(factor, Degenerate):
            return results.from_root(call, loc, results.root_of(call, factor).rows(chosen))
        return results.from_triangle(call, loc, *_full_marginal(factor, chosen))


def _full_conditional(factor: Factor, chosen: np.ndarray, free: np.ndarray) -> rotations.Conditional:
    (tril, columns), (gain, rest) = (_blocks(factor, rows, chosen, free) for rows in (chosen, free))
    if chosen.max(initial=-1) < free.min(initial=factor.d):  # `columns` is zero already
        return rotations.Conditional(tril, gain, rest, cholesky.half_logdet_of(factor.device, rest))
    return rotations.condition(factor.device, tril, columns, gain, rest)


def condition(prior: Batched, indices: Any, value: Any) -> Batched:
    parameters, chosen = prior.parameters, checked_indices(indices, prior.parameters.d)
    arguments = parameters.arguments.joined(Arguments({"value": value}, ("value",)))
    call = CheckedCall(arguments, *arguments.examine(examine_value, len(chosen), prior.batch))
    device, (whole_loc, factor) = arguments.device, parameters.factored(arguments.device, call.dtype)
    order, free = np.argsort(chosen), _others(chosen, factor.d)
    with device.computing():
        chosen, value = chosen[order], _take(device, call.with_core("value"), order, -1)
        mean, loc = (_take(device, whole_loc, each, -1) for each in (chosen, free))
        if isinstance(factor, Diagonal):
            return results.from_parameters(call, loc, _restricted(factor, free))
        if isinstance(factor, LowRank):  # the coordinates that are given tell only of the latent factors
            solver = LowRank(device, *_restricted(factor, chosen).values()).solver
            spread, latent = _restricted(factor, free), solver.solve(value, mean)[1]
            loadings = wide(spread[FACTOR])
            spread[FACTOR] = loadings @ transposed(solver.latent_root)
            return results.from_parameters(call, loc + apply(loadings, latent), spread)
        if isinstance(factor, Degenerate):
            whole = results.root_of(call, factor).rows(np.concatenate([chosen, free]))
            return results.given(call, loc, whole, wide(value) - mean)[0]
        found = _full_conditional(factor, chosen, free)
        moved, _ = rotations.update(device, found, value, mean, loc)
        return results.from_triangle(call, moved, found.rest, found.half_logdet)
