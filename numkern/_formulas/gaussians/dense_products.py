"""Products of small matrices. Each takes its operands as they lie in memory, so there is one for each way."""

from __future__ import annotations

from numkern._lanes import Vector, select

from ..matrices import View, each, matrix_kernel, row_products


def _multiply(left: View, right: View, out: View, scale: Vector) -> None:
    for i in each(left.length):
        for j, total in row_products(right.T, left[i], right.length):
            out[i, j] = scale * total


def _multiply_lower(left: View, right: View, out: View, scale: Vector, mirrors: Vector) -> None:
    """Above the diagonal is the mirror image if `mirrors` is 1, and 0 if it is 0."""
    for i in each(left.length):
        for j, total in row_products(right.T.rows_before(i + 1), left[i], right.length):
            out[j, i] = select(mirrors == 0, 0, scale * total)
            out[i, j] = scale * total


@matrix_kernel("(n,k),(k,m)->(n,m)")
def product(a: View, b: View, out: View, scale: Vector) -> None:
    _multiply(a, b, out, scale)


@matrix_kernel("(k,n),(k,m)->(n,m)")
def of_columns(a: View, b: View, out: View, scale: Vector) -> None:
    _multiply(a.T, b, out, scale)


@matrix_kernel("(n,k),(k,n)->(n,n)")
def lower(a: View, b: View, out: View, scale: Vector, mirrors: Vector) -> None:
    _multiply_lower(a, b, out, scale, mirrors)


@matrix_kernel("(k,n),(k,n)->(n,n)")
def lower_of_columns(a: View, b: View, out: View, scale: Vector, mirrors: Vector) -> None:
    _multiply_lower(a.T, b, out, scale, mirrors)


@matrix_kernel("(n,k),(n,k)->(n,n)")
def lower_of_rows(a: View, b: View, out: View, scale: Vector, mirrors: Vector) -> None:
    _multiply_lower(a, b.T, out, scale, mirrors)
