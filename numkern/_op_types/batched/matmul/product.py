"""log_matmul and its derivatives, for two stacks of matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from numkern._dispatch.arrays.axes import common_shape
from numkern._dispatch.arrays.dtypes import FLOAT64
from numkern._dispatch.devices import Device, filled
from numkern._dispatch.plans.matrices import run
from numkern._dispatch.plans.task import Shape
from numkern._formulas.matmul import small as kernels
from numkern._ops.logsumexp import logsumexp

from ..point import Arrays, Point, Site
from .multiplying import factored, in_tiles, log_product, matmul, transposed

SMALL = 32  # matrices with no longer side go in our lanes, several at a time
_FEW = 4  # of them, which would leave most of the CPU's lanes idle


def _rows(x: Any) -> Any:
    """The rows of a left operand, placed to meet every column of the right one."""
    return x[..., :, None, :]


def _columns(x: Any) -> Any:
    return transposed(x)[..., None, :, :]


def _folded(x: Any, axes: list[int], ndim: int) -> Any:
    """With the batch axes `axes` moved into the columns."""
    x = x[(None,) * (ndim - x.ndim)]
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape[:-1])]
    return np.moveaxis(x, axes, range(-1 - len(axes), -1)).reshape((*kept, -1))


class Product:
    """Its derivatives are products of the factors too. If those are not finite, they go term by term."""

    def __init__(self, device: Device, a: Any, b: Any, is_transposed: bool = False) -> None:
        self.device, self.a, self.b, self._is_transposed = device, a, b, is_transposed
        self.shape: Shape = (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        self.has_terms = 0 not in (*self.shape, a.shape[-1])

    def _filled(self, number: float, shape: Shape) -> Any:
        return filled(self.device, number, shape, self.a.dtype)

    @property
    def in_lanes(self) -> bool:
        few = math.prod(self.shape[:-2]) <= _FEW and in_tiles(self.device, self.a, self.b)
        return max(*self.a.shape[-2:], self.b.shape[-1]) <= SMALL and not few

    def value(self) -> Any:
        if not self.has_terms:
            return self._filled(-math.inf, self.shape).copy()
        if self.in_lanes:
            return run(self.device, kernels.small_product, self.a, self.b)
        return log_product(self.device, self.a, self.b)

    def _times(self, x: Any, y: Any) -> Any:
        """`x @ y`, in the order of the other arrays in memory. Arithmetic between the two orders is slow."""
        if self._is_transposed:
            return transposed(matmul(self.device, transposed(y), transposed(x)))
        return matmul(self.device, x, y)

    @functools.cached_property
    def _factors(self) -> tuple[Any, Any, Any, Any]:
        """Both operands' factors, their product, and where the value is `-inf` if it is anywhere."""
        (left,) = factored(self.device, self.a, -1, "plain_factor")
        (right,) = factored(self.device, self.b, -2, "plain_factor")
        product = self._times(left, right)
        # A product of 0 may also come from terms that are all far below the maxima.
        dropped = self.value() == -math.inf if self.device.download((product == 0).any()) else None
        return left, right, product, dropped

    @functools.cached_property
    def _widened(self) -> Product:
        a, b = (self.device.convert(x, FLOAT64) for x in (self.a, self.b))
        return Product(self.device, a, b, self._is_transposed)

    def _tries(self) -> Iterator[Product]:
        """What lies too far down for float32's factors may still suit float64's, at twice the cost."""
        yield self
        if self.a.dtype != FLOAT64:
            yield self._widened

    def _own(self, *arrays: Any) -> tuple[Any, ...]:
        return tuple(self.device.convert(x, self.a.dtype) for x in arrays)

    def _is_finite(self, x: Any) -> bool:
        return bool(self.device.download(np.isfinite(x).all()))

    def _over_product(self, x: Any) -> Any:
        _, _, product, dropped = self._factors
        return x / product if dropped is None else np.where(dropped, 0, x / product)

    def _quick_jvp(self, v_a: Any, v_b: Any) -> Any:
        left, right, _, _ = self._factors
        return self._over_product(self._times(left * v_a, right) + self._times(left, right * v_b))

    def _exact_jvp(self, v_a: Any, v_b: Any) -> Any:
        """What the weights are relative to, and then the tangent."""
        operands = _rows(self.a), _columns(self.b), _rows(v_a), _columns(v_b)
        return run(self.device, kernels.exact_tangent, *operands)

    def jvp(self, v_a: Any, v_b: Any) -> Any:
        if not self.has_terms:
            return self._filled(0, self.shape).copy()
        for product in self._tries():
            if self._is_finite(quick := product._quick_jvp(*product._own(v_a, v_b))):
                return quick
        return self._exact_jvp(v_a, v_b)[-1]

    def _quick_gradient(self, g: Any, v: tuple[Any, ...]) -> Any:
        left, right, _, _ = self._factors
        scaled = self._over_product(g)
        gradient = self._times(scaled, transposed(right))
        if v:
            moved = self._times(scaled, transposed(right * v[1]))
            gradient = gradient * v[0] + (
                moved - self._times(scaled * self._quick_jvp(*v), transposed(right))
            )
        return left * gradient

    def _exact_gradient(self, g: Any, v: tuple[Any, ...]) -> Any:
        # The vjp is the hvp's sum with 1 for `v_a + v_b - v_c`.
        v_a, v_b = v or (self._filled(1, self.a.shape), self._filled(0, self.b.shape))
        *scales, v_c = self._exact_jvp(v_a, v_b)
        v_c = v_c if v else self._filled(0, self.shape)
        b, v_b = self.b[..., None, :, :], v_b[..., None, :, :]
        operands = self.a, b, *map(_rows, (*scales, g)), v_a, v_b, _rows(v_c)
        return run(self.device, kernels.exact_gradient, *operands)

    def left_gradient(self, g: Any, v: tuple[Any, ...]) -> Any:
        """The vjp for `a`, or its derivative if `v` holds the two tangents."""
        if not self.has_terms:
            return self._filled(0, self.a.shape).copy()
        ndim = len(self.shape)
        own = (1,) * (ndim - self.a.ndim) + self.a.shape
        if shared := [axis for axis in range(ndim - 2) if own[axis] != self.shape[axis]]:
            # The matrices that share an `a` are more columns of one `b`, so the product sums over them.
            wide = Product(self.device, self.a, _folded(self.b, shared, ndim))
            return wide.left_gradient(_folded(g, shared, ndim), v and (v[0], _folded(v[1], shared, ndim)))
        for product in self._tries():
            if self._is_finite(quick := product._quick_gradient(product._own(g)[0], product._own(*v))):
                return quick
        return self._exact_gradient(g, v)

    def transposed(self) -> Product:
        other = Product(self.device, transposed(self.b), transposed(self.a), not self._is_transposed)
        if "_factors" in vars(self):
            left, right, product, dropped = (x if x is None else transposed(x) for x in self._factors)
            other._factors = right, left, product, dropped
        return other

    def small_gradients(self, g: Any) -> Arrays:
        """Both vjps from one launch, or neither if that does not serve."""
        if not (self.has_terms and self.in_lanes and self.a.shape[:-2] == self.b.shape[:-2]):
            return {}
        for product in self._tries():
            for_a, for_b, check = run(
                self.device, kernels.small_gradients, product.a, product.b, *product._own(g)
            )
            if self._is_finite(check):
                return {"a": for_a, "b": for_b}
        return {}


class MatmulPoint(Point):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._product = Product(site.device, **site.arrays)

    def results(self) -> tuple[Any, ...]:
        (a, b), kept = self.site.arrays.values(), self.site.batching.kept
        if len(kept["b"]) == 1:
            return (logsumexp(a, -1, bias=b[:, 0]),)
        if len(kept["a"]) == 1:
            return (logsumexp(b, -2, bias=transposed(a)),)
        return (self._product.value(),)

    def jvp(self, v: Arrays) -> Any:
        return self._product.jvp(*v.values())

    def _gradient(self, name: str, g: Any, tangents: tuple[Any, ...]) -> Any:
        if name == "a":
            return self._product.left_gradient(g, tangents)
        tangents = tuple(map(transposed, tangents[::-1]))
        return transposed(self._product.transposed().left_gradient(transposed(g), tangents))

    def vjp(self, g: Any, names: tuple[str, ...]) -> Arrays:
        return self._product.small_gradients(g) or {name: self._gradient(name, g, ()) for name in names}

    def hvp(self, g: Any, v: Arrays, names: tuple[str, ...]) -> Arrays:
        return {name: self._gradient(name, g, tuple(v.values())) for name in names}
