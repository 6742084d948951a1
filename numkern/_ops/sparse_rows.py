"""The gradient of a table of which few rows were used."""

from __future__ import annotations

import numbers
import operator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from .._dispatch import Arguments, Layouts
from .._dispatch.arrays.dtypes import FLOAT64, check_integers, check_real, floating, precision_for, promote
from .._dispatch.devices import empty
from .._dispatch.plans.rows import RowResult, RowTask
from .._dispatch.plans.task import Layout, Shape
from .._formulas.tables.embedding import Pool
from .._ir.typing import UserArray
from .._op_types.tables.entries import CheckedIndices, first_integers
from .._op_types.tables.lookups import Lookups
from .._op_types.tables.pooling import pooled


def _as_shape(shape: Any) -> Shape:
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a pair of integers, not {shape!r}") from None
    if len(extents) != 2 or min(extents) < 0:
        raise ValueError(f"shape must be a table's numbers of rows and columns, not {extents}")
    return extents


def _lookups(layouts: Layouts, shape: Shape) -> Lookups:
    check_integers("rows", layouts["rows"])
    check_real("values", layouts["values"].dtype)
    rows, values = layouts["rows"].shape, layouts["values"].shape
    if len(rows) != 1 or values != (*rows, shape[1]):
        raise ValueError(f"rows must have shape (n,) and values (n, {shape[1]}), not {rows} and {values}")
    return Lookups(rows, shape, floating(layouts["values"].dtype))


def _end_to_end(first: Arguments, second: Arguments, lookups: Lookups) -> Arguments:
    """The `rows` and `values` of both."""
    both, split = first.joined(second.prefixed("the other's ")), first.arrays["rows"].shape[0]
    device, precision = both.device, precision_for(lookups.dtype)
    rows = empty(device, lookups.shape, np.dtype(np.int64))
    values = empty(device, lookups.value_shape, precision)
    with device.computing():
        for prefix, start, stop in ("", 0, split), ("the other's ", split, lookups.entries):
            rows[start:stop] = first_integers(both, both.arrays[prefix + "rows"], stop - start)
            values[start:stop] = device.convert(both.arrays[prefix + "values"], precision)
    return both.replaced({"rows": rows, "values": values})


def _with_unique_rows(arguments: Arguments, lookups: Lookups) -> SparseRows:
    runs = CheckedIndices(arguments, lookups, "rows").runs()
    count = int(arguments.device.download(runs.bounds["found"])[0])
    result = RowResult("out", (count, lookups.table[1]), lookups.dtype)
    task = RowTask(Pool, precision_for(lookups.dtype), runs.n._replace(items=count), (result,))
    values = pooled(arguments, task, None, table=arguments.arrays["values"], **runs.bounds)
    return SparseRows(arguments.give(runs.first_targets(count)), values, lookups.table)


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A table of `shape` that is zero apart from `rows`, which hold `values`.

    In a gradient the rows are sorted and unique, so ``weight[g.rows] -= rate * g.values`` is an update.
    Two of one shape can be added, and one can be multiplied by a number.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.SparseRows([1], [[2.0, 3.0]], (2, 2)).toarray()
    array([[0., 0.],
           [2., 3.]])
    """

    __module__ = "numkern"  # the first release's pickles name this file instead, so the class must stay here
    __array_ufunc__ = None  # so that a NumPy number on the left of `*` leaves the product to this class

    rows: UserArray
    values: UserArray
    shape: tuple[int, ...]

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("SparseRows does not become a dense array implicitly; call its toarray()")

    def _checked(self) -> tuple[Arguments, Lookups, CheckedIndices]:
        arguments = Arguments({"values": self.values, "rows": self.rows}, ("values", "rows"))
        lookups = arguments.examine(_lookups, _as_shape(self.shape))
        return arguments, lookups, CheckedIndices(arguments, lookups, "rows")

    def toarray(self) -> UserArray:
        """The whole table, as the same kind of array as `values`. Repeated rows are summed."""
        arguments, lookups, entries = self._checked()
        runs, result = entries.runs(), RowResult("out", lookups.table, lookups.dtype, zeroed=True)
        task = RowTask(Pool, precision_for(lookups.dtype), runs.n, (result,))
        return pooled(
            arguments, task, None, targets=runs.targets, table=arguments.arrays["values"], **runs.bounds
        )

    def __add__(self, other: object) -> SparseRows:
        """The sum's rows are sorted and unique. 0 may be added too, since Python's `sum` starts from it."""
        if type(other) is int and other == 0:
            return self * 1
        if not isinstance(other, SparseRows):
            found = type(other).__name__
            raise TypeError(f"SparseRows can be added only to SparseRows, not to {found}; call its toarray()")
        (left, own, _), (right, others, _) = self._checked(), other._checked()
        if own.table != others.table:
            raise ValueError(f"SparseRows of shapes {own.table} and {others.table} cannot be added")
        dtype = promote([Layout((), (), each.dtype) for each in (own, others)])
        lookups = Lookups((own.entries + others.entries,), own.table, dtype)
        return _with_unique_rows(_end_to_end(left, right, lookups), lookups)

    __radd__ = __add__

    def __mul__(self, factor: object) -> SparseRows:
        """The values keep their floating dtype."""
        number = factor[()] if isinstance(factor, np.ndarray) else factor
        if not isinstance(number, numbers.Real):
            raise TypeError(
                f"SparseRows can be multiplied only by a real number, not by {type(factor).__name__}"
            )
        arguments, lookups, entries = self._checked()
        device = arguments.device
        with device.computing():  # in float64, where the number itself can neither overflow nor underflow
            values = device.convert(
                device.convert(arguments.arrays["values"], FLOAT64) * float(number), lookups.dtype
            )
        return SparseRows(arguments.give(entries.ids), arguments.give(values), lookups.table)

    __rmul__ = __mul__
