"""The gradient of `sum(g * (half_distance + half_logdet))` over a few points, by each kind of matrix."""

from __future__ import annotations

from collections.abc import Callable

from numkern._lanes import Vector, fma

from ..matrices import Variable, View, Word, dot, each, matrix_kernel
from .dense import invert, solve, substitute_backward, whiten

_SIGNATURE = "(d,d),(n,d),(n,d),(n)->(d,d)"


def _total(g: View) -> Vector:
    total = Variable(g.zero)
    for k in each(g.length):
        total.value += g[k]
    return total.value


def _set_lower(matrix: View, entry: Callable[[Word, Word], Vector]) -> None:
    for i in each(matrix.length):
        for j in each(i + 1):
            matrix[i, j] = entry(i, j)


def _add_outer(matrix: View, weight: Vector, left: View, right: View) -> None:
    """To the lower triangle."""
    for i in each(matrix.length):
        weighted = weight * left[i]
        for j in each(i + 1):
            matrix[i, j] = fma(weighted, right[j], matrix[i, j])


def mirror(matrix: View) -> None:
    for i in each(matrix.length):
        for j in each(i):
            matrix[j, i] = matrix[i, j]


def _precision_entry(inverse: View, i: Word, j: Word) -> Vector:
    """Of `inverse.T @ inverse`, for `j <= i`."""
    columns = inverse.rows_from(i).T
    return dot(columns[i], columns[j], inverse.length - i)


@matrix_kernel("(d,d)->(d,d)", scratch="(d,d)")
def precision(tril: View, out: View, inverse: View) -> None:
    """`inv(tril @ tril.T)`, which is twice the gradient of `half_logdet` alone."""
    invert(tril, inverse)
    _set_lower(out, lambda i, j: _precision_entry(inverse, i, j))
    mirror(out)


@matrix_kernel("(d,d)->(d,d)")
def inverse_of(tril: View, inverse: View) -> None:
    invert(tril, inverse)


@matrix_kernel("(d,d),()->(d,d)")
def logdet_by_tril(tril: View, g: Vector, out: View) -> None:
    out.fill(0)
    for i in each(tril.length):
        out[i, i] = g / tril[i, i]


@matrix_kernel(_SIGNATURE, scratch="(d,d),(d)")
def by_covariance(tril: View, x: View, loc: View, g: View, out: View, inverse: View, u: View) -> None:
    weight = 0.5 * _total(g)
    invert(tril, inverse)
    _set_lower(out, lambda i, j: weight * _precision_entry(inverse, i, j))
    for k in each(g.length):
        solve.formula(tril, x[k], loc[k], u)
        _add_outer(out, -0.5 * g[k], u, u)
    mirror(out)


@matrix_kernel(_SIGNATURE, scratch="(d)")
def by_precision(tril: View, x: View, loc: View, g: View, out: View, gap: View) -> None:
    weight = -0.5 * _total(g)
    _set_lower(out, lambda i, j: weight * dot(tril[i], tril[j], j + 1))
    for k in each(g.length):
        for i in each(gap.length):
            gap[i] = x[k, i] - loc[k, i]
        _add_outer(out, 0.5 * g[k], gap, gap)
    mirror(out)


@matrix_kernel(_SIGNATURE, scratch="(d),(d)")
def by_tril(tril: View, x: View, loc: View, g: View, out: View, z: View, u: View) -> None:
    logdet_by_tril.formula(tril, _total(g), out)
    for k in each(g.length):
        whiten.formula(tril, x[k], loc[k], z)
        for i in each(z.length):
            u[i] = z[i]
        substitute_backward(tril, u)
        _add_outer(out, -g[k], u, z)
