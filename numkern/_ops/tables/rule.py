"""What the derivatives of embedding and embedding_bag share: the gradient of the table."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._dispatch import Arguments, as_flag
from ..._dispatch.dtypes import floating, precision_for
from ..._dispatch.rows import RowResult, RowTask
from ..._formulas.embedding import Pool
from ..linearize import Rule
from ..sparse_rows import SparseRows
from .entries import Entries, first_integers
from .lookups import Lookups
from .pooling import pooled, zeros


class TableRule(Rule):
    def __init__(
        self, arguments: Arguments, lookups: Lookups, scale_grad_by_freq: bool, sparse: bool
    ) -> None:
        self.arguments, self._lookups, self.value_shape = arguments, lookups, lookups.value_shape
        self._scaled = as_flag("scale_grad_by_freq", scale_grad_by_freq)
        self._sparse = as_flag("sparse", sparse)
        self._entries: Entries | None = None

    def _checked(self) -> Entries:
        """Every use checks the indices, but goes on with the first copy, which the rest was made from."""
        latest = Entries(self.arguments, self._lookups)
        self._entries = self._entries or latest
        return self._entries

    def _gradient_dtype(self, name: str) -> np.dtype:
        return floating(self.arguments.arrays[name].dtype)

    def _precision(self, name: str) -> np.dtype:
        """For the gradient of `name`, which is float64 for integers even where the value is not."""
        return precision_for(max(self._lookups.dtype, self._gradient_dtype(name), key=lambda x: x.itemsize))

    def _table_gradient(self, arguments: Arguments, entries: Entries, out: Any, **terms: Any) -> Any:
        """The sums by row of `terms`, which are operands of `Pool`. With no terms, zeros."""
        shape, dtype = self._lookups.table, self._gradient_dtype("weight")
        if self._sparse:
            if out is not None:
                raise ValueError(
                    "out cannot be used with sparse=True: the number of rows is not known beforehand"
                )
            shape = int(arguments.device.download(entries.runs().bounds["found"])[0]), shape[1]
        if terms:
            runs, result = entries.runs(), RowResult("out", shape, dtype, zeroed=not self._sparse)
            n = runs.n._replace(items=min(runs.n.items, shape[0]), derivative=1)
            task = RowTask(Pool, self._precision("weight"), n, (result,), (("table", self.value_shape),))
            hits, targets = runs.counts() if self._scaled else None, None if self._sparse else runs.targets
            values = pooled(arguments, task, out, hits, targets, **terms, **runs.bounds)
        else:
            values = zeros(arguments, shape, dtype, out)
        if not self._sparse:
            return values
        rows = first_integers(arguments, entries.runs().targets, shape[0])
        return SparseRows(self.arguments.give(rows), values, self._lookups.table)
