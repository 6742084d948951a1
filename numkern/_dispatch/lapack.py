"""The CPU's linear algebra for matrices too large for our kernels, through SciPy's LAPACK and BLAS."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._runtime.first_use import undisturbed

_REFLECTIONS = 32  # how many are applied together
_STRIP = 64  # rows that are transposed at a time, which stay in the cache


@functools.cache
def _linalg() -> Any:
    """SciPy's, which takes longer to load than a small call does."""
    with undisturbed():
        import scipy.linalg
    return scipy.linalg


def cholesky(matrices: np.ndarray) -> np.ndarray:
    factorise = _linalg().get_lapack_funcs("potrf", (matrices,))
    tril = np.array(matrices, order="C")
    for index in np.ndindex(matrices.shape[:-2]) if tril.size else ():
        # Transposed, it is in LAPACK's order.
        if factorise(tril[index].T, lower=False, overwrite_a=True)[1]:
            tril[index] = np.nan
    return tril


def cholesky_amid_products(matrices: np.ndarray) -> np.ndarray:
    """For use between NumPy's matrix products.

    NumPy and SciPy each bring a BLAS with its own threads. One's idle threads spin for a while, and the
    other's then wait for a core at every step: far longer than the work takes.
    """
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:  # which does not say for which matrix
        return cholesky(matrices)


def solve_triangular(tril: np.ndarray, rows: np.ndarray, transposed: bool = False) -> np.ndarray:
    many, one = _linalg().get_blas_funcs(("trsm", "trsv"), (tril,))
    solved = np.array(rows, tril.dtype, order="C")
    for index in np.ndindex(tril.shape[:-2]) if solved.size else ():
        if rows.shape[-2] == 1:  # `trsm` would first copy the whole matrix
            one(tril[index].T, solved[index][0], trans=not transposed, overwrite_x=True)
        else:
            many(1.0, tril[index].T, solved[index].T, trans_a=not transposed, overwrite_b=True)
    return solved


def fold_columns(
    tril: np.ndarray, columns: np.ndarray, gain: np.ndarray, rest: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reflect the columns of `[[tril, columns], [gain, rest]]` until it is lower triangular, in float64."""
    routines, block = _linalg().lapack, min(_REFLECTIONS, tril.shape[-1])
    # A reflection changes its pivot's sign, so starting from negative ones leaves few to put right.
    tril, gain, rest = np.negative(tril, order="C"), np.negative(gain, order="C"), np.array(rest, order="C")
    for index in np.ndindex(tril.shape[:-2]):
        _, vectors, blocks, _ = routines.dtpqrt(0, block, tril[index].T, columns[index].T, overwrite_a=True)
        if rest.size:
            below = gain[index].T, rest[index].T
            routines.dtpmqrt(0, vectors, blocks, *below, trans="T", overwrite_a=True, overwrite_b=True)
            upper = _linalg().qr(rest[index].T, mode="r", check_finite=False)[0]
            rest[index] = upper.T * np.copysign(1, upper.diagonal())
        negative = np.flatnonzero(tril[index].diagonal() < 0)
        tril[index][:, negative] *= -1
        gain[index][:, negative] *= -1
    return tril, gain, rest


def _mirror(matrix: np.ndarray) -> None:
    """Copy the lower triangle over the upper."""
    for start in range(0, len(matrix), _STRIP):
        strip = slice(start, start + _STRIP)
        matrix[:start, strip] = matrix[strip, :start].T
        corner = matrix[strip, strip]
        corner[...] = np.where(np.tri(len(corner), dtype=bool), corner, corner.T)


def precision(
    tril: np.ndarray, update: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """`inv(tril @ tril.T)`. An `update` of `(scale, a, b)` makes it `scale * that + a.T @ b`."""
    invert, multiply = _linalg().get_lapack_funcs("potri", (tril,)), _linalg().get_blas_funcs("gemm", (tril,))
    result = np.array(tril, order="C")
    for index in np.ndindex(tril.shape[:-2]) if result.size else ():
        invert(result[index].T, lower=False, overwrite_c=True)
        if update is not None:
            scale, left, right = (each[index] for each in update)
            multiply(1.0, left.T, right.T, scale, result[index].T, trans_b=True, overwrite_c=True)
        _mirror(result[index])
    return result
