"""embedding."""

from __future__ import annotations

from typing import Any

from .._dispatch import Arguments, Layouts, as_flag
from .._dispatch.dtypes import precision_for
from .._dispatch.rows import RowInput, RowResult, RowTask
from .._ir.rows import PADDING, Sizes
from . import indices as indexing
from .indices import Lookups
from .linearize import rule_of, tangent
from .pooling import Pool
from .table_rule import TableRule, as_padding, lookups_of


def embedding(
    indices: Any,
    weight: Any,
    padding_idx: int | None = None,
    *,
    zero_padding: bool = True,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    out: Any = None,
) -> Any:
    """``weight[indices]``, with every index checked before anything is written.

    Parameters
    ----------
    indices
        Integers of any shape, each in ``[0, rows)``.
    weight
        The table, of shape ``(rows, columns)``. It is read in place, whatever its dtype and layout.
    padding_idx
        A row whose positions come back as zeros, and whose derivatives are 0. It may count from the end.
    zero_padding
        False returns the stored row at those positions, as PyTorch does. The derivatives stay 0.
    scale_grad_by_freq
        Divide each row's gradient, and its tangent in `jvp`, by how often `indices` holds the row.
    sparse
        Have `vjp` and `hvp` return `SparseRows`, at a cost that does not depend on the table's length.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.embedding([2, 0], [[1.0, 1.0], [2.0, 2.0], [3.0, 3.0]], padding_idx=0)
    array([[3., 3.],
           [0., 0.]])
    """
    options = {"zero_padding": zero_padding, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
    return _LookupRule(indices, weight, padding_idx, **options).value(out)


def _describe_gather(layouts: Layouts, lookups: Lookups, table: str) -> RowTask:
    inputs = RowInput("table", table, lookups.table), RowInput("ids", "ids"), RowInput("factors", "factors")
    result = RowResult("out", lookups.value_shape, lookups.dtype, has_columns=True)
    sizes = Sizes(lookups.entries, lookups.table[1])
    return RowTask("embedding.gather", precision_for(lookups.dtype), sizes, inputs, (result,))


@rule_of(embedding)
class _LookupRule(TableRule):
    differentiable = ("weight",)

    def __init__(
        self,
        indices: Any,
        weight: Any,
        padding_idx: int | None = None,
        *,
        zero_padding: bool = True,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> None:
        arguments = Arguments({"weight": weight, "indices": indices}, ("weight", "indices"))
        super().__init__(
            arguments, arguments.examine(lookups_of, as_padding(padding_idx)), scale_grad_by_freq, sparse
        )
        self._zero_padding = as_flag("zero_padding", zero_padding)

    def value(self, out: Any = None) -> Any:
        operands = self._checked(self.arguments)
        if not self._zero_padding and self._lookups.padding != PADDING:
            operands = operands.with_arrays({"ids": indexing.checked_ids(operands, self._lookups, PADDING)})
        return operands.call(_describe_gather, (self._lookups, "weight"), out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        return self._table_gradient(self._checked(arguments), Pool("g", ""), out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        operands = self._checked(arguments)
        if self._scaled:
            operands = self._with_frequency_factors(operands, "")
        return operands.call(_describe_gather, (self._lookups, tangent("weight")), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        return self._table_gradient(self._checked(arguments), None, out)
