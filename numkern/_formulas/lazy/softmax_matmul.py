"""`softmax(x + bias) @ values` and its derivatives for one item, a row at a time, as compiled code runs them.

`bias` and `where` may have one row, or one column, that stands for all. Each kernel returns 1 if the shape
of `bias` does not fit, 2 if that of `where` does not, and otherwise 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from ..._lanes import Mask, Vector, exp_nonpositive, largest_like, maximum, product, select, two_sum
from ..matrices import Variable, View, Word, dot, each, matrix_kernel
from ..slices.inputs import add_bias
from ..slices.normaliser import gap, is_dropped

_ARRAYS, _LIKE_THE_ARRAYS = "(n,m),(m,k),(p,q),(r,s)", "(n,m),(m,k),(p,q)"


def _broadcast(matrix: View, i: Word, j: Word) -> tuple[Word, Word]:
    return i.minimum(matrix.shape[0] - 1), j.minimum(matrix.shape[1] - 1)


def _sum(row: View, term: Callable[[Word], Vector]) -> Vector:
    """Over the places of a row. What rounding loses is added back, so that a long sum does not stall."""
    total, lost = Variable(row.zero), Variable(row.zero)
    for j in each(row.length):
        total.value, error = two_sum(total.value, term(j))
        lost.value += error
    return select(abs(total.value) < inf, total.value + lost.value, total.value)


class _Softmax(NamedTuple):
    x: View
    bias: View
    where: View
    weights: View  # of the row in hand, with -1 for an entry that is dropped

    def _fits(self, other: View) -> Mask:
        rows, columns = (
            own.equals(1) | own.equals(n) for own, n in zip(other.shape, self.x.shape, strict=True)
        )
        return rows & columns

    @property
    def fault(self) -> Vector:
        one = self.x.length.like(1)
        return self.x.zero.like(
            select(self._fits(self.bias), select(self._fits(self.where), 0, 2 * one), one)
        )

    def rows(self) -> Iterator[Word]:
        """For a `for` statement over the rows, with each one's `weights`."""
        x, bias, where, weights = self
        for i in each(select(self._fits(bias) & self._fits(where), x.length, 0)):
            top = Variable(-largest_like(x.zero))
            for j in each(weights.length):
                kept = where[_broadcast(where, i, j)] != 0
                weights[j] = select(kept, add_bias(x[i, j], bias[_broadcast(bias, i, j)]), -inf)
                top.value = maximum(top.value, weights[j])
            for j in each(weights.length):
                dropped = is_dropped(weights[j], top.value)
                weights[j] = select(dropped, -1, exp_nonpositive(gap(weights[j], top.value)))
            total = _sum(weights, lambda j: maximum(weights[j], 0))
            for j in each(weights.length):
                weights[j] = select(weights[j] < 0, -1, weights[j] / total)
            yield i

    def weighted(self, j: Word, term: Vector) -> Vector:
        return select(self.weights[j] < 0, 0, product(self.weights[j], term))

    def mean(self, entry: Callable[[Word], Vector]) -> Vector:
        return _sum(self.weights, lambda j: self.weighted(j, entry(j)))

    def centre(self, row: View, entry: Callable[[Word], Vector]) -> None:
        """Fill a row with the entries less their mean, which `normaliser.py` too takes in two parts."""
        anchor = Variable(row.zero)
        for j in each(row.length):
            row[j] = entry(j)
            anchor.value = select(self.weights[j] > 0.5, row[j], anchor.value)
        offset = self.mean(lambda j: row[j] - anchor.value)
        for j in each(row.length):
            row[j] = (row[j] - anchor.value) - offset

    def centre_tangent(self, row: View, i: Word, v_x: View, v_bias: View) -> None:
        self.centre(row, lambda j: v_x[i, j] + v_bias[_broadcast(v_bias, i, j)])

    def centre_cotangent(self, row: View, g: View, values: View) -> None:
        self.centre(row, lambda j: dot(g, values[j], g.length))


class _Gradients(NamedTuple):
    x: View
    values: View
    bias: View

    def cleared(self) -> _Gradients:
        self.values.fill(0)
        self.bias.fill(0)
        return self

    def add(
        self, softmax: _Softmax, i: Word, j: Word, slope: Vector, factor: Vector | float, g: View
    ) -> None:
        """The entry's weight times `slope` for `x` and `bias`, and times `factor * g` for its values."""
        self.x[i, j] = by_x = softmax.weighted(j, slope)
        self.bias[_broadcast(self.bias, i, j)] += by_x
        for k in each(g.length):
            self.values[j, k] += softmax.weighted(j, g[k] * factor)


@matrix_kernel(f"{_ARRAYS}->(n,k),()", scratch="(m)", large=True)
def value(x: View, values: View, bias: View, where: View, out: View, weights: View) -> Vector:
    softmax = _Softmax(x, bias, where, weights)
    for i in softmax.rows():
        for k in each(values.shape[1]):
            out[i, k] = softmax.mean(values.T[k].__getitem__)
    return softmax.fault


@matrix_kernel(f"{_ARRAYS},(n,k)->{_LIKE_THE_ARRAYS},()", scratch="(m),(m)", large=True)
def vjp(x: View, values: View, bias: View, where: View, g: View, *rest: View) -> Vector:
    gradients, (weights, slopes) = _Gradients(*rest[:3]).cleared(), rest[3:]
    softmax = _Softmax(x, bias, where, weights)
    for i in softmax.rows():
        softmax.centre_cotangent(slopes, g[i], values)
        for j in each(weights.length):
            gradients.add(softmax, i, j, slopes[j], 1, g[i])
    return softmax.fault


@matrix_kernel(f"{_ARRAYS},{_LIKE_THE_ARRAYS}->(n,k),()", scratch="(m),(m)", large=True)
def jvp(x: View, values: View, bias: View, where: View, *rest: View) -> Vector:
    v_x, v_values, v_bias, out, weights, moves = rest
    softmax = _Softmax(x, bias, where, weights)

    def change(k: Word) -> Vector:
        return softmax.mean(lambda j: product(moves[j], values[j, k]) + v_values[j, k])

    for i in softmax.rows():
        softmax.centre_tangent(moves, i, v_x, v_bias)
        for k in each(values.shape[1]):
            out[i, k] = change(k)
    return softmax.fault


@matrix_kernel(
    f"{_ARRAYS},(n,k),{_LIKE_THE_ARRAYS}->{_LIKE_THE_ARRAYS},()", scratch="(m),(m),(m)", large=True
)
def hvp(x: View, values: View, bias: View, where: View, g: View, *rest: View) -> Vector:
    (v_x, v_values, v_bias), gradients = rest[:3], _Gradients(*rest[3:6]).cleared()
    weights, slopes, moves = rest[6:]
    softmax = _Softmax(x, bias, where, weights)

    def add_row(i: Word) -> None:
        softmax.centre_cotangent(slopes, g[i], values)
        softmax.centre_tangent(moves, i, v_x, v_bias)
        softmax.centre(slopes, lambda j: slopes[j] * moves[j] + dot(g[i], v_values[j], values.shape[1]))
        for j in each(weights.length):
            gradients.add(softmax, i, j, slopes[j], moves[j], g[i])

    for i in softmax.rows():
        add_row(i)
    return softmax.fault
