"""`marginal`, `condition`, `transform` and `observe` inside `@njit` code."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._dispatch import Layout
from ..._distributions.normal import DiagonalNormal
from ..._formulas.gaussians import rotations
from ..._ir.typing import Array
from ..call import jit, known
from .checks import (
    OPTIONS,
    Implementation,
    PromotedKernels,
    array_of,
    as_matrix,
    as_vector,
    gaussian_of,
    method,
    refusal,
)
from .singular import singular_algebra
from .value import DIAGONAL, FULL, SINGULAR, GaussianType, assemble, assemble_any_rank


@jit(**OPTIONS)
def _places(indices: Array, d: int) -> Any:
    """For each coordinate, where it is among `indices`, or -1."""
    places = np.full(d, -1)
    for place, index in enumerate(indices):
        if not -d <= float(index) < d:
            raise IndexError("indices holds one that is out of range")
        if places[index] >= 0:
            raise ValueError("indices must be distinct")
        places[index] = place
    return places


@jit(**OPTIONS)
def _block(matrix: Array, rows: Array, columns: Array) -> Any:
    block = np.empty((len(rows), len(columns)), matrix.dtype)
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            block[i, j] = matrix[row, column]
    return block


@jit(**OPTIONS)
def _entries(vector: Array, chosen: Array, dtype: Any) -> Any:
    entries = np.empty(len(chosen), dtype)
    for i, index in enumerate(chosen):
        entries[i] = vector[index]
    return entries


@jit(**OPTIONS)
def _check_result(half_logdet: float) -> None:
    if not math.isfinite(half_logdet):
        raise ValueError("matrix is not finite, or the result is not finite and positive definite")


@jit(**OPTIONS)
def _from_triangle(loc: Array, tril: Array, half_logdet: float) -> Any:
    _check_result(half_logdet)
    return assemble(loc, tril, half_logdet, FULL)


def _check_indices(indices: Any) -> None:
    if array_of("indices", indices, 1).dtype.kind not in "iu":
        raise refusal(f"indices must be integers, not {indices}")


@method("marginal")
def _marginal(self: GaussianType, indices: Any) -> Implementation:
    _check_indices(indices)
    add_columns, dtype = PromotedKernels(gaussian_of("self", self))[rotations.add_columns], self.precision

    def marginal(self: Any, indices: Any) -> Any:
        chosen, d = np.asarray(indices), len(self.loc)
        _places(chosen, d)
        loc = _entries(self.loc, chosen, dtype)
        if self._kind == DIAGONAL:
            return DiagonalNormal(loc, _entries(self.cov_diag, chosen, dtype))
        nothing = np.zeros((len(chosen), len(chosen)), dtype)
        return _from_triangle(loc, *add_columns((nothing, _block(self.scale_tril, chosen, np.arange(d)))))

    return marginal


@method("condition")
def _condition(self: GaussianType, indices: Any, value: Any) -> Implementation:
    _check_indices(indices)
    kernels = PromotedKernels(gaussian_of("self", self), array_of("value", value, 1, or_fewer=True))
    rotate, update, dtype = kernels[rotations.condition], kernels[rotations.update], kernels.dtype

    def condition(self: Any, indices: Any, value: Any) -> Any:
        places, given = _places(np.asarray(indices), len(self.loc)), as_vector(value)
        if len(given) != len(indices):
            raise ValueError("value must have an entry for each of indices")
        chosen, free = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
        loc = _entries(self.loc, free, dtype)
        if self._kind == DIAGONAL:
            return DiagonalNormal(loc, _entries(self.cov_diag, free, dtype))
        tril = self.scale_tril
        above = _block(tril, chosen, chosen), _block(tril, chosen, free)
        seen, gain, rest, half_logdet = rotate((*above, _block(tril, free, chosen), _block(tril, free, free)))
        in_order = _entries(given, _entries(places, chosen, np.int64), dtype)
        moved, _ = update((seen, gain, in_order, _entries(self.loc, chosen, dtype), loc))
        return _from_triangle(moved, rest, half_logdet)

    return condition


@jit(**OPTIONS)
def _check_shapes(prior: Any, matrix: Array, error_loc: Array, value: Any = None) -> None:
    if matrix.shape[1] != len(prior.loc):
        raise ValueError("matrix must have shape (m, d), with d as in loc")
    if len(matrix) != len(error_loc):
        raise ValueError("error must have an entry for each row of matrix")
    if value is not None and len(value) != len(matrix):
        raise ValueError("value must have an entry for each row of matrix")


def _linear_call(prior: Any, matrix: Any, error: Any, *others: Layout) -> tuple[PromotedKernels, bool]:
    """The kernels for `transform` or `observe`, and whether the result may be singular."""
    gaussians = {"self": prior} if known(error) is None else {"self": prior, "error": error}
    layouts = [gaussian_of(*each) for each in gaussians.items()]
    kernels = PromotedKernels(*layouts, array_of("matrix", matrix, 2, or_fewer=True), *others)
    return kernels, known(error) is None or prior.may_be_singular or error.may_be_singular


@method("transform")
def _transform(self: GaussianType, matrix: Any, error: Any = None) -> Implementation:
    kernels, may_be_singular = _linear_call(self, matrix, error)
    rotate, affine = kernels[rotations.transform], kernels[rotations.affine]
    or_zero, transform_any_rank, _ = singular_algebra(kernels.dtype)

    def of_full_rank(self: Any, matrix: Any, error: Any = None) -> Any:
        rows = as_matrix(matrix)
        _check_shapes(self, rows, error.loc)
        loc = affine((rows, self.loc, error.loc))
        return _from_triangle(loc, *rotate((self._root, rows, error._root)))

    def of_any_rank(self: Any, matrix: Any, error: Any = None) -> Any:
        rows = as_matrix(matrix)
        noise = or_zero(error, len(rows))
        _check_shapes(self, rows, noise.loc)
        return transform_any_rank(self._root, rows, noise._root, affine((rows, self.loc, noise.loc)))

    return of_any_rank if may_be_singular else of_full_rank


@method("observe")
def _observe(self: GaussianType, matrix: Any, error: Any, value: Any) -> Implementation:
    kernels, may_be_singular = _linear_call(self, matrix, error, array_of("value", value, 1, or_fewer=True))
    rotate, update, affine = kernels[rotations.observe], kernels[rotations.update], kernels[rotations.affine]
    or_zero, _, observe_any_rank = singular_algebra(kernels.dtype)

    @jit(**OPTIONS)
    def of_triangles(prior: Array, matrix: Array, error: Array, mean: Array, loc: Array, value: Array) -> Any:
        seen, gain, rest, half_logdet = rotate((prior, matrix, error))
        _check_result(half_logdet)
        moved, log_evidence = update((seen, gain, value, mean, loc))
        return moved, rest, half_logdet, log_evidence

    def of_full_rank(self: Any, matrix: Any, error: Any, value: Any) -> Any:
        rows, given = as_matrix(matrix), as_vector(value)
        _check_shapes(self, rows, error.loc, given)
        mean = affine((rows, self.loc, error.loc))
        moved, rest, half_logdet, log_evidence = of_triangles(
            self._root, rows, error._root, mean, self.loc, given
        )
        return assemble(moved, rest, half_logdet, FULL), log_evidence

    def of_any_rank(self: Any, matrix: Any, error: Any, value: Any) -> Any:
        rows, given = as_matrix(matrix), as_vector(value)
        noise = or_zero(error, len(rows))
        _check_shapes(self, rows, noise.loc, given)
        prior, spread, mean = self._root, noise._root, affine((rows, self.loc, noise.loc))
        if self._kind == SINGULAR or noise._kind == SINGULAR:
            return observe_any_rank(prior, rows, spread, mean, self.loc, given)
        moved, rest, half_logdet, log_evidence = of_triangles(prior, rows, spread, mean, self.loc, given)
        return assemble_any_rank(moved, rest, half_logdet, FULL), log_evidence

    return of_any_rank if may_be_singular else of_full_rank
