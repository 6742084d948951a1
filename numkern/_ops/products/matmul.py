"""log_matmul and its derivatives, for two stacks of matrices."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..._dispatch.arguments import PLANS_KEPT, layouts_from, layouts_key
from ..._dispatch.axes import common_shape
from ..._dispatch.devices import Device
from ..._dispatch.matrices import run
from ..._dispatch.rows import RowResult, RowTask, plan_rows
from ..._dispatch.task import Shape
from ..._formulas.log_matmul import Finish
from ..._formulas.matrices import products as kernels
from ..._ir.rows import Constants
from ..logsumexp import logsumexp
from .rule import Arrays, filled

SMALL = 32  # matrices with no longer side go in our lanes, and others to BLAS


def _transposed(x: Any) -> Any:
    return np.swapaxes(x, -1, -2)


def _rows(x: Any) -> Any:
    """The rows of a left operand, placed to meet every column of the right one."""
    return x[..., :, None, :]


def _columns(x: Any) -> Any:
    return _transposed(x)[..., None, :, :]


@functools.lru_cache(PLANS_KEPT)
def _finishing(device: Device, described: tuple[Any, ...]) -> Any:
    layouts = layouts_from((), described)
    (*batch, n, m), dtype, k = layouts["product"].shape, layouts["product"].dtype, layouts["a"].shape[-1]
    shapes = {"a": (n, k), "b": (k, m), "row_shifts": (n,), "column_shifts": (m,)}
    task = RowTask(
        Finish,
        dtype,
        Constants(math.prod(batch) * n, m, length=k, rows=n),
        (RowResult("out", (*batch, n, m), dtype),),
        tuple((name, (*batch, *core)) for name, core in shapes.items()),
    )
    return plan_rows(device, task, layouts)


def _folded(x: Any, axes: list[int], ndim: int) -> Any:
    """With the batch axes `axes` moved into the columns."""
    x = x[(None,) * (ndim - x.ndim)]
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape[:-1])]
    return np.moveaxis(x, axes, range(-1 - len(axes), -1)).reshape((*kept, -1))


class Product:
    """Its derivatives are products of the factors too. If those are not finite, they go term by term."""

    def __init__(self, device: Device, a: Any, b: Any) -> None:
        self.device, self.a, self.b = device, a, b
        self.shape: Shape = (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        self.has_terms = 0 not in (*self.shape, a.shape[-1])

    def _filled(self, number: float, shape: Shape) -> Any:
        return filled(self.device, number, shape, self.a.dtype)

    def value(self) -> Any:
        device, a, b = self.device, self.a, self.b
        if not self.has_terms:
            return self._filled(-math.inf, self.shape).copy()
        if max(*a.shape[-2:], b.shape[-1]) <= SMALL:
            return run(device, kernels.small_product, a, b)
        rows, row_shifts = run(device, kernels.factors, a)
        columns, column_shifts = run(device, kernels.factors, _transposed(b))
        arrays = {"a": a, "b": b, "row_shifts": row_shifts, "column_shifts": column_shifts}
        arrays["product"] = rows @ _transposed(columns)
        del rows, columns  # the result can then have their memory
        launch, names, (make,) = _finishing(device, layouts_key(arrays))
        launch((*(arrays[name] for name in names), result := make()))
        return result

    @functools.cached_property
    def _factors(self) -> tuple[Any, Any, Any, Any]:
        """Both operands' factors, their product, and where the value is `-inf`."""
        left = run(self.device, kernels.plain_factors, self.a)
        right = _transposed(run(self.device, kernels.plain_factors, _transposed(self.b)))
        product = left @ right
        # A product of 0 may also come from terms that are all far below the maxima.
        dropped = product == 0
        if self.device.download(dropped.any()):
            dropped = self.value() == -math.inf
        return left, right, product, dropped

    def _is_finite(self, x: Any) -> bool:
        return bool(self.device.download(np.isfinite(x).all()))

    def _over_product(self, x: Any) -> Any:
        _, _, product, dropped = self._factors
        return np.where(dropped, 0, x / product)

    def _quick_jvp(self, v_a: Any, v_b: Any) -> Any:
        left, right, _, _ = self._factors
        return self._over_product((left * v_a) @ right + left @ (right * v_b))

    def _exact_jvp(self, v_a: Any, v_b: Any) -> Any:
        """What the weights are relative to, and then the tangent."""
        operands = _rows(self.a), _columns(self.b), _rows(v_a), _columns(v_b)
        return run(self.device, kernels.exact_tangent, *operands)

    def jvp(self, v_a: Any, v_b: Any) -> Any:
        if not self.has_terms:
            return self._filled(0, self.shape).copy()
        quick = self._quick_jvp(v_a, v_b)
        return quick if self._is_finite(quick) else self._exact_jvp(v_a, v_b)[-1]

    def _quick_gradient(self, g: Any, v: tuple[Any, ...]) -> Any:
        left, right, _, _ = self._factors
        scaled = self._over_product(g)
        gradient = scaled @ _transposed(right)
        if v:
            moved = scaled @ _transposed(right * v[1]) - (scaled * self._quick_jvp(*v)) @ _transposed(right)
            gradient = gradient * v[0] + moved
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
        quick = self._quick_gradient(g, v)
        return quick if self._is_finite(quick) else self._exact_gradient(g, v)

    def transposed(self) -> Product:
        other = Product(self.device, _transposed(self.b), _transposed(self.a))
        if "_factors" in vars(self):
            left, right, product, dropped = map(_transposed, self._factors)
            other._factors = right, left, product, dropped
        return other


def _as_matrices(a: Any, b: Any) -> tuple[Any, Any]:
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


class MatmulPoint:
    """A `Product` whose operands may be vectors."""

    def __init__(self, device: Device, a: Any, b: Any) -> None:
        self._a, self._b, self._product = a, b, Product(device, *_as_matrices(a, b))

    def value(self) -> Any:
        if self._b.ndim == 1:
            return logsumexp(self._a, -1, bias=self._b)
        if self._a.ndim == 1:
            return logsumexp(self._b, -2, bias=self._a[:, None])
        return self._product.value()

    def jvp(self, v: Arrays) -> Any:
        return self._product.jvp(*_as_matrices(**v))

    def gradient(self, name: str, g: Any, v: Arrays | None) -> Any:
        g, tangents = g.reshape(self._product.shape), _as_matrices(**v) if v else ()
        if name == "a":
            return self._product.left_gradient(g, tangents)
        tangents = tuple(map(_transposed, tangents[::-1]))
        return _transposed(self._product.transposed().left_gradient(_transposed(g), tangents))
