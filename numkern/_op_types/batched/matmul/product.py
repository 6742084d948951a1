"""Which way a call of log_matmul takes: the kernels for one pair of matrices, or large products."""

from __future__ import annotations

import functools
import math

from numkern._dispatch.devices import filled, transposed
from numkern._formulas.matmul import small
from numkern._formulas.slices.logsumexp import LOGSUMEXP
from numkern._ir.typing import Array

from ..point import Arrays, Kernels, Point, Site
from ..signature import Batching
from .derivatives import Derivatives
from .multiplying import in_tiles, log_product, staged

KERNELS = Kernels(small.small_product, small.small_vjp, small.small_jvp, small.small_hvp)

_SMALL_SIDE = 32  # matrices with no side longer than this go in the lanes, several at a time
_FEW = 4  # this few matrices would leave most of the CPU's lanes idle
_EXP = 16  # multiply-adds that take as long as an exp or a log
# This many multiply-adds in one lane take as long as the Python around a large product.
_SMALL_WORK = 2**15


def is_small(batching: Batching) -> bool:
    n, k, m = (batching.sizes[axis] for axis in ("rows", "terms", "columns"))
    work = batching.items * (n * k * m + _EXP * (n * k + k * m + n * m))
    return 0 not in (batching.items, n, k, m) and work <= _SMALL_WORK


class MatmulPoint(Point):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._a, self._b = a, b = site.arrays.values()
        self._shape = *site.batching.batch, a.shape[-2], b.shape[-1]
        self._has_terms = 0 not in (*self._shape, a.shape[-1])

    @property
    def in_lanes(self) -> bool:
        few = self.site.batching.items <= _FEW and in_tiles(self.site.device, self._a, self._b)
        return max(self.site.batching.sizes.values()) <= _SMALL_SIDE and not few

    def _filled(self, number: float, shape: tuple[int, ...]) -> Array:
        return filled(self.site.device, number, shape, self.site.precision).copy()

    @functools.cached_property
    def _derivatives(self) -> Derivatives:
        return Derivatives(self.site.device, self._a, self._b)

    def results(self) -> tuple[Array, ...]:
        device, kept = self.site.device, self.site.batching.kept
        if not self._has_terms:
            return (self._filled(-math.inf, self._shape),)
        if len(kept["b"]) == 1:
            return staged(LOGSUMEXP, ("value",), -1, x=self._a, bias=transposed(self._b))
        if len(kept["a"]) == 1:
            return staged(LOGSUMEXP, ("value",), -2, x=self._b, bias=transposed(self._a))
        return super().results() if self.in_lanes else (log_product(device, self._a, self._b),)

    def jvp(self, v: Arrays) -> Array:
        if not self._has_terms:
            return self._filled(0, self._shape)
        return super().jvp(v) if self.in_lanes else self._derivatives.jvp(tuple(v.values()))

    @property
    def _gradients_in_lanes(self) -> bool:
        """The kernels give a gradient for each item, which the products instead sum for a shared operand."""
        return self._has_terms and self.in_lanes and self._a.shape[:-2] == self._b.shape[:-2]

    def _gradients(self, g: Array, v: Arrays, names: tuple[str, ...]) -> Arrays:
        if not self._has_terms:
            return {name: self._filled(0, self.site.arrays[name].shape) for name in names}
        return self._derivatives.gradients(g, tuple(v.values()), names)

    def vjp(self, g: Array, names: tuple[str, ...]) -> Arrays:
        return super().vjp(g, names) if self._gradients_in_lanes else self._gradients(g, {}, names)

    def hvp(self, g: Array, v: Arrays, names: tuple[str, ...]) -> Arrays:
        return super().hvp(g, v, names) if self._gradients_in_lanes else self._gradients(g, v, names)
