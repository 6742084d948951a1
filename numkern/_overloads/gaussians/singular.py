"""`transform` and `observe` where a Gaussian may be singular. They follow `singular/roots.py`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..._cpu.kernels import singular
from ..._dispatch import Layout
from ..._distributions.singular.roots import tolerance_for
from ..._distributions.singular.support import lost_in_rounding
from ..._formulas.gaussians import rotations
from ..._ir.typing import Array
from ..call import jit
from .checks import OPTIONS, Implementation, PromotedKernels
from .value import FULL, SINGULAR, assemble_any_rank

_tolerance = jit(tolerance_for, **OPTIONS)


@functools.cache
def singular_algebra(dtype: np.dtype) -> tuple[Implementation, Implementation, Implementation]:
    """Compiled functions: for an error that may be None, for `transform` and for `observe`."""
    kernels, lost = PromotedKernels(Layout((), (), dtype)), lost_in_rounding(dtype)
    join, split, stack = kernels[singular.join], kernels[singular.split], kernels[singular.stack]
    update = kernels[rotations.update]

    @jit(**OPTIONS)
    def or_zero(error: Any, m: int) -> Any:
        if error is None:
            return assemble_any_rank(np.zeros(m, dtype), np.zeros((3 * m + 1, m), dtype), 0.0, SINGULAR)
        return error

    @jit(**OPTIONS)
    def joined(prior: Array, matrix: Array, error: Array, rows: int) -> tuple[Array, ...]:
        m, d = matrix.shape
        sizes = np.empty((rows, d + m), dtype)
        root, basis, errors, leeway, seen, total = join((matrix, prior, error, sizes, _tolerance(lost, d)))
        if not math.isfinite(total):
            raise ValueError("matrix is not finite, or the result overflows")
        return root, basis, errors, leeway, seen

    @jit(**OPTIONS)
    def result(loc: Array, root: Array, basis: Array, errors: Array, leeway: Array) -> Any:
        d, tolerance = len(loc), _tolerance(lost, len(loc))
        seen = np.zeros(d, dtype)
        seen.fill(1)
        factor, reduced, _, _, _ = split((root, basis, errors, seen, tolerance))
        spread, half_logdet = stack((factor, reduced, leeway, np.empty((3 * d + 1, d), dtype), tolerance))
        is_full = math.isfinite(half_logdet)
        return assemble_any_rank(
            loc, factor if is_full else spread, half_logdet, FULL if is_full else SINGULAR
        )

    @jit(**OPTIONS)
    def transform(prior: Array, matrix: Array, error: Array, mean: Array) -> Any:
        root, basis, errors, leeway, _ = joined(prior, matrix, error, len(matrix))
        return result(mean, root, basis, errors, leeway)

    @jit(**OPTIONS)
    def observe(prior: Array, matrix: Array, error: Array, mean: Array, loc: Array, value: Array) -> Any:
        m = len(matrix)
        root, basis, errors, leeway, seen = joined(prior, matrix, error, m + len(loc))
        factor, _, root, basis, errors = split((root, basis, errors, seen, _tolerance(lost, m)))
        for i in range(m):
            if factor[i, i] == 0:
                raise ValueError("in @njit code no combination of the values may be known exactly already")
        moved, log_evidence = update((factor[:m, :m], factor[m:, :m], value, mean, loc))
        return result(moved, root[m:], basis[m:], errors[m:], leeway[m:]), log_evidence

    return or_zero, transform, observe
