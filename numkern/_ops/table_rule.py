"""What embedding and embedding_bag share: their checks, and the gradient of the table."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .._dispatch import Arguments, Layouts, Operands, as_flag
from .._dispatch.dtypes import check_numeric, check_real, floating, precision_for, promote
from .._dispatch.rows import RowInput, RowResult, RowTask
from .._ir.rows import PADDING, Sizes
from . import indices as indexing
from .indices import Lookups
from .linearize import Rule
from .pooling import Pool, pooled
from .sparse_rows import SparseRows

SAMPLE = "per_sample_weights"
_MOST_AXES = 64  # of a NumPy array


def as_padding(padding_idx: Any) -> int | None:
    if padding_idx is None:
        return None
    try:
        if not isinstance(padding_idx, bool | np.bool_):
            return operator.index(padding_idx)
    except TypeError:
        pass
    raise TypeError(f"padding_idx must be an integer or None, not {padding_idx!r}")


def lookups_of(layouts: Layouts, padding: int | None) -> Lookups:
    floats = [name for name in ("weight", SAMPLE) if name in layouts]
    for name in floats:
        check_numeric(name, layouts[name].dtype)
    indexing.check_integers("indices", layouts)
    if len(layouts["indices"].shape) == _MOST_AXES:
        raise ValueError(f"indices has {_MOST_AXES} dimensions, which leaves none for the table's columns")
    table = layouts["weight"].shape
    if len(table) != 2:
        raise ValueError(f"weight must be 2-D, but it has shape {table}")
    if padding is not None and not -table[0] <= padding < table[0]:
        raise IndexError(f"padding_idx is {padding}, which is outside a table of {table[0]} rows")
    dtype = promote([layouts[name] for name in floats])
    return Lookups(layouts["indices"].shape, table, dtype, PADDING if padding is None else padding % table[0])


def _refuse_complex(arguments: Arguments) -> None:
    for name, array in arguments.arrays.items():
        check_real(name, array.dtype)


def _describe_factors(layouts: Layouts, lookups: Lookups, weights: str, counts: str, owners: str) -> RowTask:
    inputs = (
        RowInput("ids", "ids"),
        RowInput("weights", weights),
        RowInput("counts", counts),
        RowInput("owners", owners),
    )
    precision = precision_for(lookups.dtype)
    result = RowResult("factors", (lookups.entries,), precision)
    return RowTask("indices.share", precision, Sizes(lookups.entries), inputs, (result,))


def _describe_zeros(layouts: Layouts, lookups: Lookups, rows: int) -> RowTask:
    result = RowResult("out", (rows, lookups.table[1]), floating(layouts["weight"].dtype), True, zeroed=True)
    return RowTask("embedding.clear", precision_for(lookups.dtype), Sizes(0), (), (result,))


class TableRule(Rule):
    """Keeps what has been worked out from the indices: their checked copy, runs, counts and owners."""

    def __init__(
        self, arguments: Arguments, lookups: Lookups, scale_grad_by_freq: bool, sparse: bool
    ) -> None:
        self.arguments, self._lookups, self.value_shape = arguments, lookups, lookups.value_shape
        self._scaled = as_flag("scale_grad_by_freq", scale_grad_by_freq)
        self._sparse = as_flag("sparse", sparse)
        self._kept: dict[str, Any] = {}

    def _checked(self, arguments: Arguments) -> Operands:
        if self._lookups.dtype.kind == "c":
            _refuse_complex(arguments)
        # Every use checks the indices, but goes on with the first copy, which the rest was made from.
        self._kept = indexing.checked(Operands(self.arguments), self._lookups) | self._kept
        return Operands(arguments, self._kept)

    def _with(self, operands: Operands, name: str, describe: Any, *options: Any) -> Operands:
        if name not in self._kept:
            self._kept[name] = operands.run(describe, (self._lookups, *options))[-1]
        return operands.with_arrays(self._kept)

    def _with_runs(self, operands: Operands) -> Operands:
        if "order" not in self._kept:
            self._kept.update(indexing.runs(operands, self._lookups))
        operands = operands.with_arrays(self._kept)
        return self._with(operands, "hits", indexing.describe_counts, True) if self._scaled else operands

    def _with_factors(self, operands: Operands, weights: str, counts: str, owners: str) -> Operands:
        """Adds `weights / counts[owners]`, for each entry, as "factors"."""
        options = self._lookups, weights, counts, owners
        return operands.with_arrays({"factors": operands.run(_describe_factors, options)[0]})

    def _with_frequency_factors(self, operands: Operands, weights: str) -> Operands:
        operands = self._with(self._with_runs(operands), "run owners", indexing.describe_owners, True)
        return self._with_factors(operands, weights, "hits", "run owners")

    def _check_out(self, name: str, out: Any) -> None:
        if self._sparse and name == "weight" and out is not None:
            raise ValueError(
                "out cannot be used with sparse=True: the number of rows is not known beforehand"
            )

    def _table_gradient(self, operands: Operands, pool: Pool | None, out: Any) -> Any:
        """The sums of `pool` by row, or zeros for None."""
        lookups, runs = self._lookups, None
        if pool or self._sparse:
            operands = self._with_runs(operands)
        if self._sparse:
            runs = int(operands.device.download(operands.arrays["found"])[0])
        if pool:
            values = pooled(operands, lookups, pool._replace(counts="hits", by_row=True), out, runs)
        else:
            values = operands.call(
                _describe_zeros, (lookups, lookups.table[0] if runs is None else runs), out
            )
        if runs is None:
            return values
        rows = indexing.first_integers(operands, "targets", runs)
        return SparseRows(self.arguments.give(rows), values, lookups.table)
