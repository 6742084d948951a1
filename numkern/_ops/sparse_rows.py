"""The gradient of a table of which few rows were used."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from .._dispatch import Arguments, Layouts
from .._dispatch.arrays.dtypes import check_real, floating, precision_for
from .._dispatch.plans.rows import RowResult, RowTask
from .._dispatch.plans.task import Shape
from .._formulas.tables.embedding import Pool
from .._op_types.tables.entries import Entries
from .._op_types.tables.lookups import Lookups, check_integers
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
    check_integers("rows", layouts)
    check_real("values", layouts["values"].dtype)
    rows, values = layouts["rows"].shape, layouts["values"].shape
    if len(rows) != 1 or values != (*rows, shape[1]):
        raise ValueError(f"rows must have shape (n,) and values (n, {shape[1]}), not {rows} and {values}")
    return Lookups(rows, shape, floating(layouts["values"].dtype))


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A table of `shape` that is zero apart from `rows`, which hold `values`.

    In a gradient the rows are sorted and unique, so ``weight[g.rows] -= rate * g.values`` is an update.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.SparseRows([1], [[2.0, 3.0]], (2, 2)).toarray()
    array([[0., 0.],
           [2., 3.]])
    """

    rows: Any
    values: Any
    shape: tuple[int, ...]

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise TypeError("SparseRows does not become a dense array implicitly; call its toarray()")

    def toarray(self) -> Any:
        """The whole table, as the same kind of array as `values`. Repeated rows are summed."""
        arguments = Arguments({"values": self.values, "rows": self.rows}, ("values", "rows"))
        lookups = arguments.examine(_lookups, _as_shape(self.shape))
        runs, result = (
            Entries(arguments, lookups, "rows").runs(),
            RowResult("out", lookups.table, lookups.dtype, zeroed=True),
        )
        task = RowTask(Pool, precision_for(lookups.dtype), runs.n, (result,))
        return pooled(
            arguments, task, None, targets=runs.targets, table=arguments.arrays["values"], **runs.bounds
        )
