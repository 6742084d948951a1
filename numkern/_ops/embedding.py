"""embedding."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from .._dispatch import Arguments, Layouts, as_flag
from .._dispatch.plans.rows import FaultError
from .._formulas.tables.embedding import Gather
from .._ir.rows import PADDING
from .._op_types.linearize import rule_of, tangent
from .._op_types.tables.entries import Entries
from .._op_types.tables.lookups import Lookups, answer, as_padding, lookups_of
from .._op_types.tables.one_launch import one_launch
from .._op_types.tables.rule import TableRule

_REQUIRED = "weight", "indices"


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
    """``weight[indices]``, with every index checked. A bad one leaves `out` as it was.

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
    padding, zero_padding = as_padding(padding_idx), as_flag("zero_padding", zero_padding)
    as_flag("scale_grad_by_freq", scale_grad_by_freq)
    as_flag("sparse", sparse)
    if out is None and type(weight) is ndarray and weight.size:
        try:
            return _in_one_launch(weight, indices, None, None, padding, zero_padding)
        except FaultError:
            pass  # the check below names the index
    arguments = Arguments({"weight": weight, "indices": indices}, _REQUIRED)
    return _value(arguments, arguments.examine(_zeroed_lookups, padding, zero_padding), out)


def _zeroed_lookups(layouts: Layouts, padding: int | None, zero_padding: bool) -> Lookups:
    """With a padding row only if that comes back as zeros."""
    lookups = lookups_of(layouts, padding)
    return lookups if zero_padding else lookups._replace(padding=PADDING)


_in_one_launch = one_launch(_zeroed_lookups, lambda lookups, *options: lookups.checking_task(Gather))


def _value(arguments: Arguments, lookups: Lookups, out: Any) -> Any:
    ids = Entries(arguments, lookups).ids
    return answer(arguments, lookups.task(Gather), out, table=arguments.arrays["weight"], ids=ids)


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
        arguments = Arguments({"weight": weight, "indices": indices}, _REQUIRED)
        self._options = as_padding(padding_idx), as_flag("zero_padding", zero_padding)
        super().__init__(
            arguments, arguments.examine(lookups_of, self._options[0]), scale_grad_by_freq, sparse
        )

    def value(self) -> Any:
        return _value(self.arguments, self.arguments.examine(_zeroed_lookups, *self._options), None)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._table_gradient(arguments, self._checked(), out, table=arguments.arrays["g"])

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        entries, task, v = self._checked(), self._lookups.task(Gather), arguments.arrays[tangent("weight")]
        factors = entries.runs().shares(None, task.precision) if self._scaled else None
        return answer(arguments, task, out, table=v, ids=entries.ids, factors=factors)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._table_gradient(arguments, self._checked(), out)
