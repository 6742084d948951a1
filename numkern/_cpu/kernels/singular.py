"""The rank of a Gaussian that may be singular, and its factor.

Such a Gaussian has a *root*, for which `root @ root.T` is the covariance, and a *basis*, whose columns span
the support. The root cannot tell a direction that is missing from one whose variance is far below the
others, so the rank comes from the basis alone. `errors` bounds the rounding in each entry of the basis, and
an entry within its error counts as 0. That test does not depend on the units of a row or a column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numkern._formulas.gaussians.rotations import copy, find_rotations, rotate
from numkern._formulas.matrices import Variable, View, Word, each, matrix_kernel, sum_of_logs, when
from numkern._formulas.matrices.wide import along, fill
from numkern._lanes import Mask, Vector, any_lane, fma, maximum, minimum, select

_NONE = -1  # stands for no index
_MOST_DOUBT = 2.0**-10


def _pick(rows: View, index: Vector, found: View) -> None:
    """Set `rows[index]`, for an index that differs between the lanes. It is 0 at `_NONE`."""
    found.fill(0)
    for i in each(rows.length):
        with when(any_lane(is_here := index == index.like(i))):
            for j in each(found.length):
                found[j] = select(is_here, rows[i, j], found[j])


class _Elimination:
    """Gaussian elimination on the columns of a basis, with complete pivoting.

    Fill in `basis` and `errors`, and `run` it. Afterwards `pivots` has each column's pivot row. A column
    without one is zero in the rows that took part.
    """

    def __init__(self, basis: View, errors: View, pivots: View, by_row: View, by_column: View) -> None:
        self.basis, self.errors, self.pivots = basis, errors, pivots
        self._row_weights, self._column, self._column_errors = (by_row[k] for k in range(3))
        self._column_weights, self._row, self._row_errors, self._numbers = (by_column[k] for k in range(4))
        for matrix in basis, errors, by_column:  # this clears the padding of their rows too
            for i in each(matrix.length):
                fill(matrix[i], 0)
        fill(pivots, 0)
        fill(self._numbers, np.inf)
        for j in each(pivots.length):
            self._numbers[j] = pivots.zero.like(j)

    def real_entry(self, i: Word, j: Word) -> Vector:
        return select(abs(self.basis[i, j]) > self.errors[i, j], self.basis[i, j], 0)

    def run(self, units: View, tolerance: Vector | None = None) -> None:
        """Rows are compared in their `units`, and those whose unit is 0 take no part.

        With the `tolerance` of a difference, the pivots' rows end as those of the identity.
        """
        self._weigh(units)
        self.pivots.fill(_NONE)
        going = Variable(units.zero == 0)
        for _ in each(units.length.minimum(self.pivots.length)):
            with when(any_lane(going.value)):
                row, column = self._largest()
                going.value = row != _NONE
                self._clear(row, column, tolerance)
                self._retire(row)

    def _weigh(self, units: View) -> None:
        tiny = np.finfo(units.zero.dtype).tiny
        for i in each(units.length):
            self._row_weights[i] = select(units[i] >= tiny, 1 / units[i], 0)
        for j in each(self.pivots.length):
            largest = Variable(units.zero.like(tiny))
            for i in each(units.length):
                largest.value = maximum(self.errors[i, j] * self._row_weights[i], largest.value)
            self._column_weights[j] = 1 / largest.value

    def _largest(self) -> tuple[Vector, Vector]:
        """The row and column of the next pivot."""
        size, row, column = (Variable(self.pivots.zero.like(_NONE)) for _ in range(3))

        def compared(i: Word, j: Word) -> tuple[Vector, Mask]:
            entry, weight = abs(self.real_entry(i, j)), self._row_weights[i]
            own = entry * weight * self._column_weights[j]
            return own, (entry > 0) & (weight > 0) & (self.pivots[j] == _NONE) & (own > size.value)

        for i in each(self.basis.length):
            has_larger = Variable(size.value != size.value)
            with when(any_lane(self._row_weights[i] > 0)):
                for j in along(self.pivots):
                    has_larger.value |= compared(i, j)[1]
            with when(any_lane(has_larger.value)):  # which is rare, so that the entries do not wait in turn
                for j in each(self.pivots.length):
                    own, larger = compared(i, j)
                    size.value = select(larger, own, size.value)
                    row.value = select(larger, own.like(i), row.value)
                    column.value = select(larger, own.like(j), column.value)
        return row.value, column.value

    def _clear(self, row: Vector, column: Vector, tolerance: Vector | None) -> None:
        """Divide the pivot's column by the pivot, and subtract it from others so that their row is 0."""
        divided, divided_errors = self._column, self._column_errors
        multiples, multiple_errors = self._row, self._row_errors
        for whole, part in (self.basis, multiples), (self.errors, multiple_errors):
            _pick(whole, row, part)
        for whole, part in (self.basis, divided), (self.errors, divided_errors):
            _pick(whole.T, column, part)
        pivot, pivot_error = Variable(row.like(1)), Variable(row.like(0))
        for j in each(multiples.length):
            is_new = column == column.like(j)
            pivot.value = select(is_new, multiples[j], pivot.value)
            pivot_error.value = select(is_new, multiple_errors[j] / abs(multiples[j]), pivot_error.value)
        for i in each(divided.length):
            with when(any_lane((divided[i] != 0) | (divided_errors[i] != 0))):
                share = select(abs(divided[i]) > divided_errors[i], divided[i], 0) / pivot.value
                share_error = divided_errors[i] / abs(pivot.value)
                self._subtract(i, column, share, share_error, pivot_error.value, tolerance)
        for j in each(multiples.length):
            self.pivots[j] = select(column == column.like(j), row, self.pivots[j])

    def _subtract(
        self,
        i: Word,
        column: Vector,
        share: Vector,
        share_error: Vector,
        pivot_error: Vector,
        tolerance: Vector | None,
    ) -> None:
        """Take `share` times the pivot's row from row `i`, and leave `share` in the pivot's `column`."""
        basis, errors, multiples, multiple_errors = self.basis, self.errors, self._row, self._row_errors
        takes_part = self._row_weights[i] > 0
        for j in along(multiples):
            is_new, is_free = column == self._numbers[j], self.pivots[j] == _NONE
            changes = (multiples[j] != 0) | (multiple_errors[j] != 0)
            with when(any_lane(changes & is_free if tolerance is None else changes)):
                multiple = select(takes_part | (abs(multiples[j]) > multiple_errors[j]), multiples[j], 0)
                multiple_error = maximum(multiple_errors[j], abs(multiple) * pivot_error)
                # A doubtful pivot only mixes the other rows' columns. It must not cost them a direction.
                multiple_error = select(
                    takes_part, multiple_error, minimum(multiple_error, _MOST_DOUBT * abs(multiple))
                )
                old, new = basis[i, j], fma(-multiple, share, basis[i, j])
                if tolerance is not None:
                    old = select(abs(new) > tolerance * abs(old), new, 0)
                basis[i, j] = select(is_new, share, select(is_free, new, old))
                # A sum of the errors would grow exponentially with the steps, which the true errors do not.
                added = maximum(abs(share) * multiple_error, share_error * abs(multiple))
                error = select(is_free, maximum(errors[i, j], added), errors[i, j])
                errors[i, j] = select(is_new, select(share == 0, 0, share_error), error)

    def _retire(self, row: Vector) -> None:
        """A pivot's row is exactly 0 in the columns that are still free, so later steps can pass it by."""
        for i in each(self.basis.length):
            with when(any_lane(is_here := row == row.like(i))):
                self._row_weights[i] = select(is_here, 0, self._row_weights[i])
                for j in each(self.pivots.length):
                    self.errors[i, j] = select(is_here & (self.pivots[j] == _NONE), 0, self.errors[i, j])

    def keep(self, columns: Mask, j: Word) -> None:
        """Set column `j` to 0 in the other lanes."""
        for i in each(self.basis.length):
            self.basis[i, j] = select(columns, self.basis[i, j], 0)
            self.errors[i, j] = select(columns, self.errors[i, j], 0)


@matrix_kernel("(d,n),(d,n)->(d,n),(d,n)", scratch="(d,n),(d,n),(n),(3,d),(4,n),(d)", large=True, padded=True)
def triangular_basis(root: View, root_errors: View, basis: View, errors: View, *scratch: View) -> None:
    """A basis from a root, in which no column has both a wide coordinate and the whole of a narrow one."""
    found, units = _Elimination(*scratch[:-1]), scratch[-1]
    copy(root, found.basis)
    copy(root_errors, found.errors)
    units.fill(1)
    found.run(units)
    for j in each(root.shape[1]):
        found.keep(found.pivots[j] != _NONE, j)
    copy(found.basis, basis)
    copy(found.errors, errors)


def _find_support(found: _Elimination, seen: View, units: View, rest: View, rest_errors: View) -> None:
    """Leave a basis of the rows that are seen, and set one of the others once those are known."""
    for i in each(seen.length):
        total = Variable(seen.zero)
        for j in each(rest.shape[1]):
            total.value += found.errors[i, j]
        units[i] = select(seen[i] == 0, 0, total.value)
    found.run(units)
    for j in each(rest.shape[1]):
        is_free = found.pivots[j] == _NONE
        for i in each(seen.length):
            rest[i, j] = entry = select(is_free, found.real_entry(i, j), 0)
            rest_errors[i, j] = select(entry == 0, 0, found.errors[i, j])
        found.keep(~is_free, j)


def _reduce(found: _Elimination, deviations: View, tolerance: Vector, reduced: View) -> None:
    """Choose the coordinates that the others depend on. The least correlated lose the fewest digits."""
    for i in each(deviations.length):
        for j in each(found.pivots.length):
            found.errors[i, j] = tolerance * abs(found.basis[i, j])
    found.run(deviations, tolerance)
    reduced.fill(0)
    for j in each(found.pivots.length):
        for column in each(reduced.length):
            with when(any_lane(is_here := found.pivots[j] == tolerance.like(column))):
                for i in each(reduced.length):
                    reduced[i, column] = select(is_here, found.basis[i, j], reduced[i, column])


def _factorise(rest: View, reduced: View, deviations: View, factor: View, row: View, turns: View) -> None:
    """Rotate each pivot's row of `rest` into one column of `factor`, and all the other rows with it."""
    limits, columns = np.finfo(rest.zero.dtype), row.length
    factor.fill(0)
    for i in each(rest.length):
        with when(any_lane(is_pivot := reduced[i, i] != 0)):
            for j in each(columns):
                row[j], rest[i, j] = select(is_pivot, rest[i, j], 0), select(is_pivot, 0, rest[i, j])
            pivot = find_rotations(row.zero, row, turns)
            for k in each(rest.length):
                factor[k, i] = rotate(row.zero, rest[k], columns, turns)
            # The direction is real even if rounding has left nothing of it.
            pivot = select(pivot < limits.tiny, maximum(limits.eps * deviations[i], limits.tiny), pivot)
            factor[i, i] = select(is_pivot, pivot, 0)


@matrix_kernel(
    "(k,n),(k,n),(k,n),(k)->(k,k),(k,k),(k,n),(k,n),(k,n)",
    scratch="(k,n),(k,n),(n),(3,k),(4,n),(k),(n),(n,2)",
    large=True,
    padded=True,
)
def split(root: View, basis: View, errors: View, seen: View, *others: Any) -> None:
    """Split a Gaussian into the coordinates that are `seen`, and the rest given those.

    Those seen have as many *pivots* as their rank: coordinates of which the others are functions. The first
    result is their root, and in the rows not seen it is the gain. The second is their basis, which is the
    identity in the pivots' rows. Both have a column for each pivot, and zeros in the other columns. Then come
    the rest's root, basis and errors. The constant is the share of a number that is only rounding.
    """
    factor, reduced, rest, rest_basis, rest_errors, *space, units, row, turns, tolerance = others
    found, tiny = _Elimination(*space), np.finfo(seen.zero.dtype).tiny
    copy(basis, found.basis)
    copy(errors, found.errors)
    _find_support(found, seen, units, rest_basis, rest_errors)
    for i in each(seen.length):
        deviation = find_rotations(seen.zero, root[i], turns)
        units[i] = select(seen[i] == 0, 0, maximum(deviation, tiny))
    _reduce(found, units, tolerance, reduced)
    for i in each(seen.length):  # a coordinate that the basis holds fixed has only rounding in its row
        varies = Variable(seen[i] == 0)
        for j in each(seen.length):
            varies.value |= reduced[i, j] != 0
        for j in each(row.length):
            rest[i, j] = select(varies.value, root[i, j], 0)
    _factorise(rest, reduced, units, factor, row, turns)


# Compiled code holds a Gaussian's spread as one array. That is its Cholesky factor, or else its root, basis
# and errors, one under the other, and a last row for the leeway that `singular/roots.py` explains.


def _place(spread: View, parts: Sequence[View], leeway: View, tolerance: Vector) -> None:
    """Set the leading rows and columns of the root, basis and errors, which are zero so far."""
    d = spread.shape[1]
    for i in each(d):
        for j in each(d):
            parts[0][i, j] = spread[i, j]
            leeway[i] = maximum(leeway[i], tolerance * abs(spread[i, j]))
        with when(spread.length.equals(d)):
            parts[1][i, i], parts[2][i, i] = 1, tolerance
        with when(d < spread.length):
            for j in each(d):
                parts[1][i, j], parts[2][i, j] = spread[d + i, j], spread[2 * d + i, j]
            leeway[i] = maximum(leeway[i], spread[3 * d, i])


@matrix_kernel("(m,d),(p,d),(q,m),(k,n)->(k,n),(k,n),(k,n),(k),(k),()", scratch="(d,d),(d,d),(d,d),(d)")
def join(matrix: View, prior: View, error: View, sizes: View, *others: Any) -> Vector:
    """The root, basis, errors and leeway of `matrix @ x + e`, and under them those of `x` if there is room.

    Then come which rows are the former's, and a sum that is finite if they are. `sizes` only has their shape.
    """
    parts, (leeway, seen), own, (own_leeway, tolerance) = others[:3], others[3:5], others[5:8], others[8:]
    (m, d), total = matrix.shape, Variable(matrix.zero)
    for view in others[:9]:
        view.fill(0)
    _place(prior, own, own_leeway, tolerance)
    _place(error, [part.T.rows_from(d).T for part in parts], leeway, tolerance)
    for i in each(m):
        seen[i] = 1
        for k in each(d):
            weight = matrix[i, k]
            leeway[i] = maximum(leeway[i], abs(weight) * own_leeway[k])
            for j in each(d):
                parts[0][i, j] = fma(weight, own[0][k, j], parts[0][i, j])
                with when(m < error.length):  # or else the error's support is the whole space already
                    parts[1][i, j] = fma(weight, own[1][k, j], parts[1][i, j])
                    parts[2][i, j] = fma(abs(weight), own[2][k, j], parts[2][i, j])
        for j in each(d):
            total.value += abs(parts[0][i, j])
    with when(m < sizes.length):
        _place(prior, [part.rows_from(m) for part in parts], leeway.rows_from(m), tolerance)
    return total.value


@matrix_kernel("(d,d),(d,d),(d),(p,d)->(p,d),()")
def stack(factor: View, reduced: View, leeway: View, sizes: View, spread: View, tolerance: Vector) -> Vector:
    """The spread from the first results of `split`, and half the log-determinant: NaN if it is singular."""
    d = factor.length
    for i in each(d):
        spread[3 * d, i] = leeway[i]
        for j in each(d):
            spread[i, j], spread[d + i, j] = factor[i, j], reduced[i, j]
            spread[2 * d + i, j] = tolerance * abs(reduced[i, j])
            spread[3 * d, i] = select(reduced[i, j] == 0, spread[3 * d, i], 0)
    return sum_of_logs(factor.diagonal())
