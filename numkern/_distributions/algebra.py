"""Gaussians from Gaussians: `marginal`, `condition`, `transform` and `observe`.

The covariances are updated at their own batch shape, and only then are the means. A result is positive
definite by construction unless a Gaussian that goes in is singular, or the error is left out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._dispatch import Arguments, Layouts
from .._dispatch.axes import common_shape
from .._dispatch.cuda import converted
from .._dispatch.dtypes import precision_for
from .._dispatch.task import Shape
from . import rotations, semidefinite, triangular
from .batches import Array, apply, diagonal, transposed, wide
from .coordinates import blocks, checked_indices, others, take
from .degenerate import Degenerate
from .dense import COVARIANCE, TRIL, Dense
from .diagonal import Diagonal
from .factor import Factor, all_finite, refuse_first
from .low_rank import DIAGONAL, FACTOR, LowRank
from .parameters import Factored, Parameters, common_batch, common_dtype
from .semidefinite import Directions
from .values import Call

_DOUBT = 0.5  # a pivot under this power of what is lost in rounding gets a closer look


class Batched(NamedTuple):
    """A Gaussian's parameters, and the batch shape that they are broadcast to."""

    parameters: Parameters
    batch: Shape


def examine_value(layouts: Layouts, count: int, batch: Shape) -> tuple[np.dtype, Shape]:
    dtype, shape = common_dtype(layouts), layouts["value"].shape
    if shape[-1:] != (count,):
        raise ValueError(f"value must have shape (..., {count}), an entry for each of indices, not {shape}")
    return dtype, common_batch({"value": shape[:-1], "the distribution": batch})


def examine_linear(layouts: Layouts, shape: Shape, error_shape: Shape | None) -> tuple[np.dtype, Shape]:
    """The Gaussians' shapes are their `batch_shape + event_shape`."""
    dtype, matrix = common_dtype(layouts), layouts["matrix"].shape
    if len(matrix) < 2 or matrix[-1] != shape[-1]:
        raise ValueError(f"matrix must have shape (..., m, {shape[-1]}), not {matrix}")
    batches = {"the distribution": shape[:-1], "matrix": matrix[:-2]}
    for name, found in (
        ("error", error_shape),
        ("value", layouts["value"].shape if "value" in layouts else None),
    ):
        if found is not None:
            if found[-1:] != matrix[-2:-1]:
                raise ValueError(
                    f"{name} must have shape (..., {matrix[-2]}), as matrix has rows, not {found}"
                )
            batches[name] = found[:-1]
    return dtype, common_batch(batches)


def _result(call: Call, loc: Array, **spread: Array) -> Batched:
    return Batched(Parameters.of_result(call.arguments, {"loc": loc, **spread}, call.dtype), call.shape)


def _require_finite(call: Call, root: Array) -> None:
    device = call.arguments.device
    if not all_finite(device, root):
        if "matrix" in call.arguments.arrays:
            bad = ~np.isfinite(wide(call.input("matrix"))).all((-2, -1))
            refuse_first(device, "matrix", bad, lambda index: "is not finite")
        refuse_first(device, "the result", ~np.isfinite(root).all((-2, -1)), lambda index: "overflows")


def _from_triangle(call: Call, loc: Array, tril: Array) -> Batched:
    try:
        return _result(call, loc, scale_tril=tril)
    except ValueError:  # unless something is not finite, a pivot has underflowed
        return _from_root(call, loc, tril, _lengths(tril))


def _lengths(root: Array) -> Array:
    """Of the rows, roughly."""
    return abs(wide(root)).sum(-1)


def _directions(call: Call, root: Array, scales: Array) -> Directions:
    _require_finite(call, root)
    on_host = (call.arguments.device.download(wide(each)) for each in (root, scales))
    return semidefinite.directions_of(*on_host, precision_for(call.dtype))


def _from_directions(call: Call, loc: Array, found: Directions) -> Batched:
    ((name, matrices),) = semidefinite.parameter_of(found).items()
    return _result(call, loc, **{name: call.arguments.device.upload(matrices)})


def _from_root(call: Call, loc: Array, root: Array, scales: Array) -> Batched:
    """For a result that may be singular. `semidefinite.py` says what the scales are."""
    return _from_directions(call, loc, _directions(call, root, scales))


def _given_directions(call: Call, loc: Array, root: Array, seen: Directions, surprise: Array) -> Batched:
    """The conditional Gaussian, where the vector that is seen may be singular."""
    device = call.arguments.device
    shift, rest = semidefinite.given(seen, device.download(wide(root)), device.download(wide(surprise)))
    return _from_root(call, wide(loc) + device.upload(shift), device.upload(rest), _lengths(root))


def _restricted(factor: Diagonal | LowRank, chosen: np.ndarray) -> dict[str, Array]:
    """The parameters of the covariance of some coordinates."""
    spread = {FACTOR: take(factor.device, factor.root, chosen, -2)} if isinstance(factor, LowRank) else {}
    return spread | {DIAGONAL: take(factor.device, factor.noise, chosen, -1)}


def marginal(prior: Batched, indices: Any) -> Batched:
    parameters = prior.parameters
    call, (loc, factor) = Call(parameters.arguments, parameters.dtype, prior.batch), parameters.own
    device, chosen = factor.device, checked_indices(indices, factor.d)
    with device.computing():
        loc = take(device, loc, chosen, -1)
        if isinstance(factor, Diagonal | LowRank):
            return _result(call, loc, **_restricted(factor, chosen))
        if isinstance(factor, Degenerate):
            root = take(device, factor.root, chosen, -2)
            return _from_root(call, loc, root, _lengths(root))
        in_use = int(chosen.max(initial=-1)) + 1  # the later columns are zero in these rows
        if (np.diff(chosen) > 0).all():  # their own columns are a triangle already
            tril, columns = blocks(device, factor.tril, chosen, chosen, others(chosen, in_use))
        else:
            (columns,) = blocks(device, factor.tril, chosen, np.arange(in_use))
            tril = np.zeros_like(columns, shape=2 * chosen.shape)
        return _from_triangle(call, loc, rotations.add_columns(device, tril, columns))


def _updated_mean(
    factor: Factor, loc: Array, found: rotations.Conditional, value: Array, mean: Array
) -> Array:
    draws = triangular.whiten(factor.device, found.seen, value, mean)
    return rotations.affine(factor.device, found.gain, draws, loc)


def condition(prior: Batched, indices: Any, value: Any) -> Batched:
    parameters, chosen = prior.parameters, checked_indices(indices, prior.parameters.d)
    arguments = parameters.arguments.joined(Arguments({"value": value}, ("value",)))
    call = Call(arguments, *arguments.examine(examine_value, len(chosen), prior.batch))
    device, (whole_loc, factor) = arguments.device, parameters.factored(arguments.device, call.dtype)
    order, free = np.argsort(chosen), others(chosen, factor.d)
    with device.computing():
        chosen, value = chosen[order], take(device, call.input("value"), order, -1)
        mean, loc = (take(device, whole_loc, each, -1) for each in (chosen, free))
        if isinstance(factor, Diagonal):
            return _result(call, loc, **_restricted(factor, free))
        if isinstance(factor, LowRank):  # the coordinates that are given tell only of the latent factors
            solver, spread = (
                LowRank(device, *_restricted(factor, chosen).values()).solver,
                _restricted(factor, free),
            )
            loadings, latent = wide(spread[FACTOR]), solver.solve(value, mean)[1]
            spread[FACTOR] = loadings @ transposed(solver.latent_root)
            return _result(call, loc + apply(loadings, latent), **spread)
        if isinstance(factor, Degenerate):
            seen, root = (take(device, factor.root, each, -2) for each in (chosen, free))
            return _given_directions(
                call, loc, root, _directions(call, seen, _lengths(seen)), wide(value) - mean
            )
        tril, columns, gain, rest = (
            block for rows in (chosen, free) for block in blocks(device, factor.tril, rows, chosen, free)
        )
        found = rotations.Conditional(tril, gain, rest)
        if chosen.max(initial=-1) > free.min(initial=factor.d):  # or else `columns` is zero already
            found = rotations.condition(device, tril, columns, gain, rest)
        return _from_triangle(call, _updated_mean(factor, loc, found, value, mean), found.rest)


class _Linear:
    """A checked call on the vector `matrix @ x + e`."""

    def __init__(self, prior: Batched, error: Batched | None, given: dict[str, Any]) -> None:
        arguments, error_shape = prior.parameters.arguments.joined(Arguments(given, tuple(given))), None
        if error is not None:
            arguments = arguments.joined(error.parameters.arguments.prefixed("error."))
            error_shape = *error.batch, error.parameters.d
        shape = *prior.batch, prior.parameters.d
        self.call = Call(arguments, *arguments.examine(examine_linear, shape, error_shape))
        self.device, dtype = arguments.device, self.call.dtype
        self.x: Factored = prior.parameters.factored(self.device, dtype)
        self.e: Factored | None = error and error.parameters.factored(self.device, dtype)

    def parts(self) -> tuple[Array, Array, Array | None]:
        """The matrix, the vector's mean, and the error's Cholesky factor if it has one."""
        matrix = self.call.input("matrix")
        offset = self.e.loc if self.e else np.zeros_like(matrix, shape=matrix.shape[-2:-1])
        error = self.e.factor.tril if self.e and not isinstance(self.e.factor, Degenerate) else None
        return matrix, rotations.affine(self.device, matrix, self.x.loc, offset), error

    def scales(self, matrix: Array) -> Array:
        scales = apply(abs(wide(matrix)), wide(self.x.factor.stddev))
        return scales + self.e.factor.stddev if self.e else scales


def transform(prior: Batched, matrix: Any, error: Batched | None) -> Batched:
    linear = _Linear(prior, error, {"matrix": matrix})
    call, device, factor = linear.call, linear.device, linear.x.factor
    with device.computing():
        matrix, mean, tril = linear.parts()
        is_definite = tril is not None
        if tril is None:
            tril = np.zeros_like(matrix, shape=2 * matrix.shape[-2:-1])
            tril = rotations.add_columns(device, tril, linear.e.factor.root) if linear.e else tril
        if isinstance(factor, Dense):
            tril = rotations.transform(device, factor.tril, matrix, tril)
        else:
            tril = rotations.add_columns(device, tril, matrix @ factor.root)
            if factor.noise is not None:
                deviations = converted(np.sqrt(wide(factor.noise)), matrix.dtype)
                tril = rotations.add_columns(device, tril, matrix * deviations[..., None, :])
        if not is_definite:
            scales, doubt = linear.scales(matrix), semidefinite.lost_in_rounding(tril.dtype) ** _DOUBT
            if not device.download((diagonal(tril) > doubt * scales).all()):
                return _from_root(call, mean, tril, scales)
        return _from_triangle(call, mean, tril)


def _observe_exactly(linear: _Linear, matrix: Array, mean: Array, value: Array) -> tuple[Batched, Array]:
    """Where some combination of the measurements has no error."""
    call, (loc, factor) = linear.call, linear.x
    root = wide(factor.root if isinstance(factor, Degenerate) else factor.tril)
    seen = wide(matrix) @ root
    if linear.e:
        batch = common_shape(seen.shape[:-2], linear.e.factor.batch)
        seen = np.concatenate(
            [np.broadcast_to(x, batch + x.shape[-2:]) for x in (seen, linear.e.factor.root)], -1
        )
        root = np.concatenate([root, np.zeros_like(root, shape=(*root.shape[:-1], linear.e.factor.d))], -1)
    found = _directions(call, seen, linear.scales(matrix))
    evidence = _from_directions(call, mean, found).parameters.own.factor.log_density(value, mean)
    return _given_directions(call, loc, root, found, wide(value) - mean), evidence


def observe(prior: Batched, matrix: Any, error: Batched | None, value: Any) -> tuple[Batched, Any]:
    linear = _Linear(prior, error, {"matrix": matrix, "value": value})
    call, device, (loc, factor) = linear.call, linear.device, linear.x
    with device.computing():
        (matrix, mean, noise), value = linear.parts(), call.input("value")
        if noise is None:
            posterior, evidence = _observe_exactly(linear, matrix, mean, value)
            return posterior, call.deliver(evidence)
        if isinstance(factor, Degenerate):  # updating its standard normal draws keeps it on its support
            found = rotations.observe(device, factor.identity(), wide(matrix) @ factor.root, noise)
            found = found._replace(gain=factor.root @ found.gain, rest=factor.root @ found.rest)
            _require_finite(call, found.rest)
            spread = {COVARIANCE: found.rest @ transposed(found.rest)}
            posterior = _result(call, _updated_mean(factor, loc, found, value, mean), **spread)
        else:
            found = rotations.observe(device, factor.tril, matrix, noise)
            posterior = _from_triangle(call, _updated_mean(factor, loc, found, value, mean), found.rest)
        try:
            seen = Dense(device, TRIL, found.seen)
        except ValueError:
            _require_finite(call, found.seen)
            raise
        return posterior, call.deliver(seen.log_density(value, mean))
