"""Givens rotations that gather one column of some rows into a single row, and that can be played again.

Rotating rows leaves `rows.T @ rows` as it was. The rotations of a step are all that the smoother and the
derivatives need in order to follow the filter, forwards or backwards, without inverting anything.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numkern._lanes import Vector, fma, select, sqrt
from numkern._lanes.statements import rolled

from ..matrices import Variable, View, Word, when
from ..matrices.wide import along, any_item
from .rows import TINY, added, backwards, between, clear


class Turns(NamedTuple):
    """The rotation of each row, along the last axis. A row that had none has a sine of 0, and no cosine."""

    cosines: View
    sines: View

    def at(self, index: Word) -> Turns:
        return Turns(self.cosines[index], self.sines[index])

    def taken(self, *, undo: bool) -> Iterator[tuple[Word, Vector, Vector]]:
        """For a `for` statement over each row's number, cosine and sine, or those that `undo` them."""
        for k in (backwards if undo else rolled)(self.sines.length):
            with when(any_item(self.sines, self.sines[k] != 0)):
                yield k, self.cosines[k], -self.sines[k] if undo else self.sines[k]


def rotate(cosine: Vector, sine: Vector, gathered: View, row: View, rounding: Vector | None = None) -> None:
    for j in along(row):
        ours, theirs = gathered[j], row[j]
        row[j] = added(cosine * theirs, -sine, ours, rounding)
        gathered[j] = fma(cosine, ours, sine * theirs)


class Gathering:
    """Rotates rows, one by one, into the row `gathered`, whose entry in the column at hand is `length`."""

    def __init__(self, gathered: View, length: Vector, turns: Turns | None) -> None:
        self.length, self._squares = Variable(length), Variable(length * length)
        self._gathered, self._turns = gathered, turns
        if turns:
            clear(turns.sines)

    def take(self, k: Word, row: View, entry: Vector, rounding: Vector | None) -> None:
        """Row number `k`, whose entry in that column becomes 0."""
        counts = ~(entry * entry < TINY)
        with when(any_item(row, counts)):  # so a sparse transition costs little
            if row.storage.lane_group:  # there is only one series
                counts = counts.like(True)
            self._squares.value = squares = fma(entry, entry, self._squares.value)
            longer = sqrt(squares)
            inverse = longer * (1 / squares)  # the division does not wait for the root
            cosine: Vector = select(counts, self.length.value * inverse, 1)
            sine: Vector = select(counts, entry * inverse, 0)
            self.length.value = select(counts, longer, self.length.value)
            rotate(cosine, sine, self._gathered, row, rounding)
            if self._turns:
                self._turns.cosines[k], self._turns.sines[k] = cosine, sine


def add_rows(root: View, rows: View, rounding: Vector | None = None, turns: Turns | None = None) -> None:
    """Make the lower triangle `root` a root of `root.T @ root + rows.T @ rows`. It uses up `rows`."""
    for j in backwards(root.length):
        gathering = Gathering(root[j], root[j, j], turns and turns.at(j))
        for k in rolled(rows.length):
            gathering.take(k, rows[k].rows_before(j), rows[k, j], rounding)
        root[j, j] = gathering.length.value
        # A vector reaches past the diagonal, and leaves the rounding of zeros there.
        if root.storage.lane_group:
            for i in between(j + 1, root.length.minimum(j + root.zero.lanes - 1)):
                root[j, i] = 0


def replay(
    turns: Turns, number: Vector, numbers: View, blocks: Sequence[tuple[View, View]], *, undo: bool = False
) -> Vector:
    """Rotate further columns as a `Gathering` rotated its own, or `undo` that.

    Each block is a gathered row and the rows. `number` and `numbers` are the same for a single column, and
    the result is what `number` becomes.
    """
    carried = Variable(number)
    for k, cosine, sine in turns.taken(undo=undo):
        ours, theirs = carried.value, numbers[k]
        numbers[k], carried.value = fma(-sine, ours, cosine * theirs), fma(cosine, ours, sine * theirs)
        for gathered, rows in blocks:
            rotate(cosine, sine, gathered, rows[k])
    return carried.value
