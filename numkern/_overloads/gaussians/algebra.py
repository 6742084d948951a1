"""`marginal`, `condition`, `transform` and `observe`. A result that would be singular raises."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._distributions.normal import DiagonalNormal
from ..._distributions.singular.algebra import lost_in_rounding
from ..._formulas.gaussians import dense_gradients, rotations
from ..call import jit, known
from .checks import OPTIONS, Implementation, Kernels, array_of, gaussian_of, method, refusal
from .value import GaussianType, assemble


@jit(**OPTIONS)
def _places(indices: Any, d: int) -> Any:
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
def _block(matrix: Any, rows: Any, columns: Any) -> Any:
    block = np.empty((len(rows), len(columns)), matrix.dtype)
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            block[i, j] = matrix[row, column]
    return block


@jit(**OPTIONS)
def _entries(vector: Any, chosen: Any, dtype: Any) -> Any:
    entries = np.empty(len(chosen), dtype)
    for i, index in enumerate(chosen):
        entries[i] = vector[index]
    return entries


@jit(**OPTIONS)
def _from_triangle(loc: Any, tril: Any, half_logdet: float) -> Any:
    if not math.isfinite(half_logdet):
        raise ValueError("matrix is not finite, or the result is not finite and positive definite")
    return assemble(loc, tril, half_logdet, False)


def _check_indices(indices: Any) -> None:
    if array_of("indices", indices, 1).dtype.kind not in "iu":
        raise refusal(f"indices must be integers, not {indices}")


@method("marginal")
def _marginal(self: GaussianType, indices: Any) -> Implementation:
    _check_indices(indices)
    add_columns, dtype = Kernels(gaussian_of("self", self))[rotations.add_columns], self.precision

    def marginal(self: Any, indices: Any) -> Any:
        chosen, d = np.asarray(indices), len(self.loc)
        _places(chosen, d)
        loc = _entries(self.loc, chosen, dtype)
        if self._is_diagonal:
            return DiagonalNormal(loc, _entries(self.cov_diag, chosen, dtype))
        nothing = np.zeros((len(chosen), len(chosen)), dtype)
        return _from_triangle(loc, *add_columns((nothing, _block(self._spread, chosen, np.arange(d)))))

    return marginal


@method("condition")
def _condition(self: GaussianType, indices: Any, value: Any) -> Implementation:
    _check_indices(indices)
    kernels = Kernels(gaussian_of("self", self), array_of("value", value, 1))
    rotate, update, dtype = kernels[rotations.condition], kernels[rotations.update], kernels.dtype

    def condition(self: Any, indices: Any, value: Any) -> Any:
        places, given, tril = _places(np.asarray(indices), len(self.loc)), np.asarray(value), self._spread
        if len(given) != len(indices):
            raise ValueError("value must have an entry for each of indices")
        chosen, free = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
        loc = _entries(self.loc, free, dtype)
        if self._is_diagonal:
            return DiagonalNormal(loc, _entries(self.cov_diag, free, dtype))
        above = _block(tril, chosen, chosen), _block(tril, chosen, free)
        seen, gain, rest, half_logdet = rotate((*above, _block(tril, free, chosen), _block(tril, free, free)))
        in_order = _entries(given, _entries(places, chosen, np.int64), dtype)
        moved, _ = update((seen, gain, in_order, _entries(self.loc, chosen, dtype), loc))
        return _from_triangle(moved, rest, half_logdet)

    return condition


@jit(**OPTIONS)
def _check_shapes(prior: Any, matrix: Any, error_loc: Any) -> None:
    if matrix.shape[1] != len(prior.loc):
        raise ValueError("matrix must have shape (m, d), with d as in loc")
    if len(matrix) != len(error_loc):
        raise ValueError("error must have an entry for each row of matrix")


@method("transform")
def _transform(self: GaussianType, matrix: Any, error: Any = None) -> Implementation:
    errors = [] if known(error) is None else [gaussian_of("error", error)]
    kernels = Kernels(gaussian_of("self", self), array_of("matrix", matrix, 2), *errors)
    rotate, affine = kernels[rotations.transform], kernels[rotations.affine]
    precision = kernels[dense_gradients.precision]
    dtype, lost = kernels.dtype, lost_in_rounding(kernels.dtype)

    def with_error(self: Any, matrix: Any, error: Any = None) -> Any:
        rows = np.asarray(matrix)
        _check_shapes(self, rows, error.loc)
        return _from_triangle(
            affine((rows, self.loc, error.loc)), *rotate((self.scale_tril, rows, error.scale_tril))
        )

    @jit(**OPTIONS)
    def has_lost_a_direction(tril: Any, scales: Any) -> bool:
        """A pivot can be far above the least standard deviation. The trace of the precision finds that."""
        unit, trace = np.empty_like(tril), 0.0
        for i, scale in enumerate(scales):
            if not math.isfinite(scale):  # which has a message of its own
                return False
            for j in range(len(tril)):
                unit[i, j] = tril[i, j] / scale
        for i, row in enumerate(precision((unit,))):
            trace += row[i]
        return not trace * lost**2 < 1

    def without_error(self: Any, matrix: Any, error: Any = None) -> Any:
        rows = np.asarray(matrix)
        origin, nothing = np.zeros(len(rows), dtype), np.zeros((len(rows), len(rows)), dtype)
        _check_shapes(self, rows, origin)
        tril, half_logdet = rotate((self.scale_tril, rows, nothing))
        if has_lost_a_direction(tril, affine((np.abs(rows), self.stddev, origin))):
            raise ValueError("the rows of matrix are dependent, so the result is not positive definite")
        return _from_triangle(affine((rows, self.loc, origin)), tril, half_logdet)

    return with_error if errors else without_error


@method("observe")
def _observe(self: GaussianType, matrix: Any, error: Any, value: Any) -> Implementation:
    if known(error) is None:
        raise refusal("observe needs an error, because an exact measurement leaves a singular result")
    arrays = array_of("matrix", matrix, 2), array_of("value", value, 1)
    kernels = Kernels(gaussian_of("self", self), gaussian_of("error", error), *arrays)
    rotate, update, affine = kernels[rotations.observe], kernels[rotations.update], kernels[rotations.affine]

    def observe(self: Any, matrix: Any, error: Any, value: Any) -> Any:
        rows, given = np.asarray(matrix), np.asarray(value)
        _check_shapes(self, rows, error.loc)
        if len(given) != len(rows):
            raise ValueError("value must have an entry for each row of matrix")
        seen, gain, rest, half_logdet = rotate((self.scale_tril, rows, error.scale_tril))
        moved, log_evidence = update((seen, gain, given, affine((rows, self.loc, error.loc)), self.loc))
        return _from_triangle(moved, rest, half_logdet), log_evidence

    return observe
