"""Building a Gaussian inside `@njit` code."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload_attribute

from ..._dispatch.arrays.dtypes import floating
from ..._distributions.factors.dense import COVARIANCE, PRECISION, TRIL
from ..._distributions.normal import DiagonalNormal, LowRankMultivariateNormal, MultivariateNormal
from ..._distributions.parameters import allowed_asymmetry, one_matrix, singular_allowed
from ..._distributions.singular import detection
from ..._formulas.gaussians import dense, diagonal
from ..._ir.typing import Array
from ..call import jit, known
from .checks import OPTIONS, PromotedKernels, array_of, as_matrix, function, refusal
from .value import DIAGONAL, FULL, GaussianType, assemble, assemble_any_rank, fields_of


def _factoriser(name: str, kernels: PromotedKernels, stored: np.dtype) -> Callable[[Any], Any]:
    """From the parameter `name`, the Cholesky factor and half the log-determinant."""
    cholesky, half_logdet, whiten = kernels[dense.cholesky], kernels[dense.half_logdet], kernels[dense.whiten]
    tolerance, least, dtype = (
        allowed_asymmetry(stored),
        detection.least_eigenvalue(stored, kernels.dtype),
        kernels.dtype,
    )

    def from_tril(matrix: Array) -> Any:
        return np.ascontiguousarray(matrix.astype(dtype)), half_logdet((matrix,))

    def from_covariance(matrix: Array) -> Any:
        return cholesky((matrix, tolerance, least))

    def from_precision(matrix: Array) -> Any:
        """Turned about its other diagonal, its factor is the inverse of the covariance's, turned too."""
        turned, half = cholesky((matrix[::-1, ::-1], tolerance, least))
        tril, origin = np.eye(len(matrix), dtype=dtype), np.zeros(len(matrix), dtype)
        for row in tril:
            for j, entry in enumerate(whiten((turned, row[::-1], origin))[::-1]):
                row[j] = entry
        return tril, -half

    return jit({TRIL: from_tril, COVARIANCE: from_covariance, PRECISION: from_precision}[name], **OPTIONS)


@function(MultivariateNormal, prefer_literal=True)
def _full(
    loc: Any,
    covariance_matrix: Any = None,
    precision_matrix: Any = None,
    scale_tril: Any = None,
    allow_singular: Any = False,
) -> Callable[..., Any]:
    if not isinstance(may_be_singular := known(allow_singular), bool):
        raise refusal("allow_singular must be a constant")
    matrices = covariance_matrix, precision_matrix, scale_tril
    try:
        (name,) = given = one_matrix(*map(known, matrices))
        singular_allowed(may_be_singular, given)
    except ValueError as error:
        raise refusal(str(error)) from None
    position = (COVARIANCE, PRECISION, TRIL).index(name)
    layout = array_of(name, matrices[position], 2, or_fewer=True)
    kernels = PromotedKernels(array_of("loc", loc, 1, or_fewer=True), layout)
    factorise, dtype = _factoriser(name, kernels, floating(layout.dtype)), kernels.dtype
    misshapen = f"{name} must have shape (d, d), with d as in loc"
    invalid = f"{name} is not finite, symmetric and positive definite"
    if name == TRIL:
        invalid = f"{name} is not finite and lower triangular with a positive diagonal"

    fields = GaussianType(dtype).fields

    def refuse(mean: Array, matrix: Array) -> Any:
        if matrix.size:  # so that Numba sees a result
            raise ValueError(invalid)
        return assemble(mean, matrix.astype(dtype).copy(), 0.0, FULL)

    def singular(mean: Array, matrix: Array) -> Any:
        with numba.objmode(found=fields):  # it takes eigenvalues
            found = fields_of(MultivariateNormal(mean, matrix, allow_singular=True))
        return assemble_any_rank(*found)

    otherwise = jit(singular if may_be_singular else refuse, **OPTIONS)

    def build(
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        allow_singular: Any = False,
    ) -> Any:
        mean = np.asarray(loc).astype(dtype).reshape(-1)
        matrix = as_matrix((covariance_matrix, precision_matrix, scale_tril)[position])
        if matrix.shape != (len(mean), len(mean)):
            raise ValueError(misshapen)
        tril, half_logdet = factorise(matrix)
        if not math.isfinite(half_logdet):
            return otherwise(mean, matrix)
        return assemble(mean, tril, half_logdet, FULL)

    return build


@function(DiagonalNormal)
def _diagonal(loc: Any, cov_diag: Any) -> Callable[..., Any]:
    kernels = PromotedKernels(
        array_of("loc", loc, 1, or_fewer=True), array_of("cov_diag", cov_diag, 1, or_fewer=True)
    )
    factorise, dtype = kernels[diagonal.factorise], kernels.dtype

    def build(loc: Any, cov_diag: Any) -> Any:
        mean, noise = (
            np.asarray(loc).astype(dtype).reshape(-1),
            np.asarray(cov_diag).astype(dtype).reshape(-1),
        )
        if len(noise) != len(mean):
            raise ValueError("cov_diag must have shape (d,), with d as in loc")
        scales, half_logdet = factorise((noise,))
        if not math.isfinite(half_logdet):
            raise ValueError("cov_diag is not positive and finite")
        spread = np.empty((2, len(mean)), dtype)
        for i in range(len(mean)):
            spread[0, i], spread[1, i] = noise[i], scales[i]
        return assemble(mean, spread, half_logdet, DIAGONAL)

    return build


@function(LowRankMultivariateNormal)
def _low_rank(loc: Any, cov_factor: Any, cov_diag: Any) -> None:
    raise refusal("LowRankMultivariateNormal is not supported; use MultivariateNormal or DiagonalNormal")


@overload_attribute(types.Function, "fit")
def _fit(owner: Any) -> None:
    if owner.typing_key in (MultivariateNormal, DiagonalNormal):
        raise refusal("fit is not supported; call it from Python, and pass the result in")
