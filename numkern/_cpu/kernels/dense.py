"""Gaussians whose covariance is `tril @ tril.T`. An invalid matrix has no finite `half_logdet`."""

from __future__ import annotations

from math import inf, nan
from typing import Any

from numkern._lanes import Vector, any_lane, fma, select, sqrt
from numkern._lanes.values import branch, counted

from ..engine.matrices import (
    ROWS,
    View,
    add_outer_products,
    diagonal,
    dot,
    flipped,
    matrix_kernel,
    row_dots,
    rows_from,
    sum_of_logs,
    transposed,
    zero_like,
)
from ..runtime.compiler import inline
from ..runtime.tracing import traced

_BLOCK = 33  # points. An odd number spreads their coordinates over the cache.


@inline
def factorise(matrix: View, tril: View) -> None:
    """Cholesky, a column at a time, from the lower triangle."""
    d = len(matrix)
    for j in range(d):
        root = sqrt(matrix[j, j] - dot(tril[j], tril[j], j))
        tril[j, j], inverse = root, 1 / root
        for first in range(j + 1, d, ROWS):
            sums = row_dots(tril, first, tril[j], j)
            for k in range(ROWS):
                i = first + k
                if i < d:
                    tril[i, j], tril[j, i] = (matrix[i, j] - sums[k]) * inverse, zero_like(tril)


@inline
def set_diagonal(matrix: View, number: float) -> None:
    for j in range(len(matrix)):
        for k in range(len(matrix)):
            matrix[j, k] = zero_like(matrix) + (number if j == k else 0.0)


@traced
def substitute(tril: View, x: View, loc: View | None, z: View) -> Vector:
    """Solve `tril @ z = x - loc`, and return `z @ z`. `x` may be `z`."""
    d = tril.shape[0]

    def finish_rows(first: Any, sums: tuple[Vector, ...], found: list[Vector], total: Vector) -> Vector:
        """Each entry goes on to the rows below it in registers."""
        if len(found) == ROWS:
            return total
        i = first + len(found)

        def solve_row() -> Vector:
            rest = (x[i] if loc is None else x[i] - loc[i]) - sums[len(found)]
            for k, earlier in enumerate(found):
                rest = fma(-tril[i, first + k], earlier, rest)
            z[i] = entry = rest * (1 / tril[i, i])  # the division does not wait for the row above
            return finish_rows(first, sums, [*found, entry], fma(entry, entry, total))

        result: Vector = branch(i < d, solve_row, lambda: total)
        return result

    def solve_block(block: Any, total: Vector) -> tuple[Vector]:
        first = block * ROWS
        return (finish_rows(first, row_dots(tril, first, z, first), [], total),)

    total: Vector = counted(divmod(d + (ROWS - 1), ROWS)[0], (zero_like(z),), solve_block)[0]
    return total


@inline
def density_at(distance: Vector, x: View, loc: View, offset: Vector) -> Vector:
    """`-offset - distance / 2`. A distance that is NaN though no coordinate is, is one that overflowed."""
    if any_lane(distance != distance):
        distance = select(distance != distance, inf, distance)
        for i in range(len(x)):
            gap = x[i] - loc[i]
            distance = select(gap != gap, gap, distance)
    return fma(distance, -0.5, -offset)


@matrix_kernel(scratch="(d)")
def cholesky(matrix: View, tril: View, scales: View, tolerance: Vector) -> Vector:
    verdict = zero_like(tril)
    for i in range(len(matrix)):
        scales[i] = sqrt(matrix[i, i])
        allowed = tolerance * scales[i]
        for j in range(i):
            verdict = select(abs(matrix[i, j] - matrix[j, i]) <= allowed * scales[j], verdict, nan)
    factorise(matrix, tril)
    return verdict + sum_of_logs(diagonal(tril))


@matrix_kernel()
def half_logdet(tril: View) -> Vector:
    verdict = zero_like(tril)
    for i in range(len(tril)):
        for j in range(i):
            verdict = select((abs(tril[i, j]) < inf) & (tril[j, i] == 0), verdict, nan)
    return verdict + sum_of_logs(diagonal(tril))


@matrix_kernel(scratch="(d)")
def log_density(tril: View, x: View, loc: View, half_logdet: Vector, z: View, shift: Vector) -> Vector:
    return density_at(substitute(tril, x, loc, z), x, loc, half_logdet + shift)


@matrix_kernel()
def whiten(tril: View, x: View, loc: View, z: View) -> None:
    substitute(tril, x, loc, z)


@matrix_kernel()
def solve(tril: View, x: View, loc: View, u: View) -> None:
    substitute(tril, x, loc, u)
    substitute(flipped(transposed(tril)), flipped(u), None, flipped(u))


@matrix_kernel(scratch=f"(d,{_BLOCK})")
def moments(tril: View, x: View, loc: View, g: View, first: View, second: View, z: View) -> None:
    """Weighted sums of the whitened points, and the lower triangle of those of their outer products."""
    set_diagonal(second, 0.0)
    for j in range(len(first)):
        first[j] = zero_like(first)
    for start in range(0, len(g), _BLOCK):
        weights, count = rows_from(g, start), min(len(g) - start, _BLOCK)
        for i in range(count):
            substitute(tril, x[start + i], loc, transposed(z)[i])
        add_outer_products(transposed(z), weights, count, second)
        for j in range(len(first)):
            first[j] += dot(z[j], weights, count)


@matrix_kernel()
def colour(tril: View, noise: View, loc: View, x: View) -> None:
    for first in range(0, len(tril), ROWS):
        sums = row_dots(tril, first, noise, first)
        for k in range(ROWS):
            i = first + k
            if i < len(tril):
                total = sums[k]
                for j in range(k + 1):
                    total = fma(tril[i, first + j], noise[first + j], total)
                x[i] = loc[i] + total
