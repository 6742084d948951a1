"""log_matmul's derivatives on large matrices: `_formulas/matmul/derivatives.py` between plain products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern._dispatch.arrays.dtypes import FLOAT64
from numkern._dispatch.devices import Device, transposed
from numkern._dispatch.plans.matrices import run
from numkern._formulas.matmul import derivatives as formulas
from numkern._ir.typing import Array

from .multiplying import log_product, matmul, staged

Tangents = tuple[Array, ...]  # of `a` and of `b`, or nothing for a vjp

# An entry in doubt costs about this many of those that go through the products in float64.
_COST_OF_DOUBT = 16
# And in float64 this many times as much, since a vector has half the lanes and one in doubt slows them all.
_COST_OF_WIDTH = 4


class _SideArray(NamedTuple):
    """`a` or the transpose of `b`, and its factors. With a tangent `v`, they have one too."""

    x: Array
    factor: Array
    v: Array | None = None
    moved: Array | None = None


class _EntryWeights(NamedTuple):
    """What each entry of the value brings to a gradient. `doubt` is None if no entry is in doubt."""

    g: Array
    share: Array
    moved_share: Array | None
    doubt: Array | None


def _each(change: Callable[[Array], Array], arrays: tuple[Array | None, ...]) -> list[Any]:
    """None stays None."""
    return [x if x is None else change(x) for x in arrays]


def _folded(x: Array, axes: list[int], ndim: int, into: int) -> Array:
    """With the batch axes `axes` moved into the rows (-2) or the columns (-1)."""
    x = x[(None,) * (ndim - x.ndim)]
    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    shape[into] = -1
    return np.moveaxis(x, axes, range(into - len(axes), into)).reshape(shape)


class Derivatives:
    """At two stacks of matrices that are not empty."""

    def __init__(self, device: Device, a: Array, b: Array) -> None:
        self._device, self._a, self._b = device, a, b
        (self._left,) = staged(formulas.EXACT_FACTORS, ("factor",), -1, x=a)
        (self._right,) = staged(formulas.EXACT_FACTORS, ("factor",), -2, x=b)
        self._totals = {"total": matmul(device, self._left, self._right)}
        # A total of 0 may come from terms that are all dropped, or all far below the maxima.
        if device.download((self._totals["total"] == 0).any()):
            self._totals["value"] = log_product(device, a, b)

    @functools.cached_property
    def _widened(self) -> Derivatives:
        return Derivatives(self._device, *self._wide(self._a, self._b))

    def _wide(self, *arrays: Array) -> tuple[Array, ...]:
        return tuple(self._device.convert(x, FLOAT64) for x in arrays)

    def _doubted(self, doubt: Array) -> float:
        """The share of the entries that are in doubt."""
        return float(self._device.download(doubt.sum())) / math.prod(doubt.shape)

    def _is_better_widened(self, doubted: float) -> bool:
        """What is out of float32's range is seldom out of float64's. If it is, it costs more there."""
        if self._a.dtype == FLOAT64 or doubted * _COST_OF_DOUBT <= 1:
            return False
        totals = self._widened._totals
        still, _ = staged(formulas.ENTRIES, ("doubt", "share"), **totals, g=np.zeros_like(totals["total"]))
        return self._doubted(still) * _COST_OF_WIDTH < doubted

    def _moving(self, v: Tangents) -> tuple[_SideArray, _SideArray, dict[str, Array]]:
        """Both operands, and the totals with the two parts of their tangents."""
        device, a, b, left, right = self._device, self._a, self._b, self._left, self._right
        if not v:
            return _SideArray(a, left), _SideArray(transposed(b), transposed(right)), self._totals
        (moved_left,) = staged(formulas.MOVED_FACTORS, ("moved",), x=a, factor=left, v=v[0])
        (moved_right,) = staged(formulas.MOVED_FACTORS, ("moved",), x=b, factor=right, v=v[1])
        parts = {"by_left": matmul(device, moved_left, right), "by_right": matmul(device, left, moved_right)}
        columns = _SideArray(*map(transposed, (b, right, v[1], moved_right)))
        return _SideArray(a, left, v[0], moved_left), columns, self._totals | parts

    def jvp(self, v: Tangents) -> Array:
        rows, columns, totals = self._moving(v)
        quick, doubt = staged(formulas.ENTRIES, ("tangent", "tangent_doubt"), **totals)
        if not (doubted := self._doubted(doubt)):
            return quick
        if self._is_better_widened(doubted):
            return self._widened.jvp(self._wide(*v))
        return run(self._device, formulas.mended_tangents, *_lines(rows, columns), doubt, quick)

    def gradients(self, g: Array, v: Tangents, names: tuple[str, ...]) -> dict[str, Array]:
        """The vjps or, with tangents, the hvps."""
        rows, columns, totals = self._moving(v)
        wanted = ("doubt", "share", "moved_share")[: 3 if v else 2]
        doubt, share, *moved_share = staged(formulas.ENTRIES, wanted, **totals, g=g)
        del totals
        if self._is_better_widened(doubted := self._doubted(doubt)):
            return self._widened.gradients(self._wide(g)[0], self._wide(*v), names)
        if doubted:  # a NaN has put its line in doubt, where the shares are 0
            rows, columns = _without_nans(rows), _without_nans(columns)
        entries = _EntryWeights(g, share, moved_share[0] if v else None, doubt if doubted else None)
        found = {}
        if "a" in names:
            found["a"] = self._gradient(rows, columns, entries, is_transposed=False)
        if "b" in names:
            entries = _EntryWeights(*_each(transposed, entries))
            found["b"] = transposed(self._gradient(columns, rows, entries, is_transposed=True))
        return found

    def _gradient(
        self, own: _SideArray, other: _SideArray, entries: _EntryWeights, is_transposed: bool
    ) -> Array:
        def times(x: Array, y: Array) -> Array:
            """`x @ y`, in the order of `own` in memory. Arithmetic between the two orders is slow."""
            if is_transposed:
                return transposed(matmul(self._device, transposed(y), transposed(x)))
            return matmul(self._device, x, y)

        ndim, shape = entries.share.ndim, entries.share.shape
        extents = (1,) * (ndim - own.x.ndim) + own.x.shape
        if shared := [axis for axis in range(ndim - 2) if extents[axis] != shape[axis]]:
            # The matrices that share this operand are more lines of one other, so the product sums over them.
            other = _SideArray(*_each(lambda x: _folded(x, shared, ndim, -2), other))
            entries = _EntryWeights(*_each(lambda x: _folded(x, shared, ndim, -1), entries))
        arrays = {"factor": own.factor, "shares": times(entries.share, other.factor)}
        if own.moved is not None and other.moved is not None and entries.moved_share is not None:
            moved_shares = times(entries.share, other.moved) + times(entries.moved_share, other.factor)
            arrays |= {"moved": own.moved, "moved_shares": moved_shares}
        (quick,) = staged(formulas.GRADIENT, ("gradient",), **arrays)
        if entries.doubt is None:
            return quick
        kernel = formulas.mended_vjp if own.v is None else formulas.mended_hvp
        return run(self._device, kernel, *_lines(own, other), entries.doubt, entries.g, quick)


def _without_nans(operand: _SideArray) -> _SideArray:
    factor, moved = _each(lambda x: np.where(np.isfinite(x), x, 0), (operand.factor, operand.moved))
    return operand._replace(factor=factor, moved=moved)


def _lines(own: _SideArray, other: _SideArray) -> list[Array]:
    """For a kernel whose item is one line of `own`, with all the lines of `other`."""
    arrays = [own.x, other.x[..., None, :, :]]
    return arrays if own.v is None or other.v is None else [*arrays, own.v, other.v[..., None, :, :]]
