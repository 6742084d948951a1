"""The CPU's linear algebra for matrices too large for our kernels, through SciPy's LAPACK and BLAS."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._runtime.first_use import undisturbed


@functools.cache
def _linalg() -> Any:
    """SciPy's, which takes longer to load than a small call does."""
    with undisturbed():
        import scipy.linalg
    return scipy.linalg


def cholesky(matrices: np.ndarray) -> np.ndarray:
    factorise = _linalg().get_lapack_funcs("potrf", (matrices,))
    tril = np.empty(matrices.shape, matrices.dtype)
    for index in np.ndindex(matrices.shape[:-2]):
        upper, failed = factorise(matrices[index].T, lower=False)  # transposed, it is in LAPACK's order
        tril[index] = np.nan if failed else upper.T
    return tril


def solve_triangular(tril: np.ndarray, rows: np.ndarray, transposed: bool = False) -> np.ndarray:
    solve, solved = _linalg().get_blas_funcs("trsm", (tril,)), np.array(rows, tril.dtype, order="C")
    for index in np.ndindex(tril.shape[:-2]) if solved.size else ():
        solve(1.0, tril[index].T, solved[index].T, trans_a=not transposed, overwrite_b=True)
    return solved
