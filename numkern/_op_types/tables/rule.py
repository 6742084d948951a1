"""What the derivatives of embedding and embedding_bag share: the gradient of the table."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from ..._dispatch import Arguments
from ..._dispatch.arrays.dtypes import floating, precision_for
from ..._dispatch.plans.rows import RowResult, RowTask
from ..._dispatch.plans.task import Shape
from ..._formulas.tables.embedding import Pool
from ..._ir.rows import Constants
from ..._ops.sparse_rows import SparseRows
from ..rule import Rule, SeparateGradients
from .entries import CheckedIndices
from .lookups import Lookups, TableOptions, examine, remembered
from .pooling import pooled, zeros


def gradient_precision(lookups: Lookups, gradient: np.dtype) -> np.dtype:
    """The gradient of integers is float64, even where the value is not."""
    return precision_for(gradient if gradient.itemsize > lookups.dtype.itemsize else lookups.dtype)


@remembered
def _gradient_task(lookups: Lookups, runs: Constants, shape: Shape, dtype: np.dtype, sparse: bool) -> RowTask:
    n, out = (
        runs._replace(items=min(runs.items, shape[0]), derivative=1),
        RowResult("out", shape, dtype, not sparse),
    )
    return RowTask(Pool, gradient_precision(lookups, dtype), n, (out,), (("table", lookups.value_shape),))


class TableRule(SeparateGradients):
    def __init__(self, arguments: Arguments, options: TableOptions, differentiable: tuple[str, ...]) -> None:
        self.arguments, self._options, self.differentiable = arguments, options, differentiable
        self.lookups: Lookups = arguments.examine(examine, *options)
        self.value_shape = self.lookups.value_shape
        self._scaled, self._sparse = options.scale_grad_by_freq, options.sparse
        self._entries: CheckedIndices | None = None

    @abc.abstractmethod
    def result(self, out: Any) -> Any:
        """What the op itself returns."""

    def value(self) -> Any:
        return self.result(None)

    def stacked(self, count: int) -> Rule:
        if self._sparse:
            raise ValueError("stacked=True cannot be used with sparse=True")
        return super().stacked(count)

    def _checked(self) -> CheckedIndices:
        """Every use checks the indices, but goes on with the first copy, which the rest was made from."""
        latest = CheckedIndices(self.arguments, self.lookups)
        self._entries = self._entries or latest
        return self._entries

    def _gradient_dtype(self, name: str) -> np.dtype:
        return floating(self.arguments.arrays[name].dtype)

    def _table_gradient(self, arguments: Arguments, entries: CheckedIndices, out: Any, **terms: Any) -> Any:
        """The sums by row of `terms`, which are operands of `Pool`. With no terms, zeros."""
        shape, dtype = self.lookups.table, self._gradient_dtype("weight")
        if self._sparse:
            if out is not None:
                raise ValueError(
                    "out cannot be used with sparse=True: the number of rows is not known beforehand"
                )
            shape = int(arguments.device.download(entries.runs().bounds["found"])[0]), shape[1]
        if terms:
            runs = entries.runs()
            task = _gradient_task(self.lookups, runs.n, shape, dtype, self._sparse)
            hits, targets = runs.counts() if self._scaled else None, None if self._sparse else runs.targets
            values = pooled(arguments, task, out, hits, targets, **terms, **runs.bounds)
        else:
            values = zeros(arguments, shape, dtype, out)
        if not self._sparse:
            return values
        rows = entries.runs().first_targets(shape[0])
        return SparseRows(self.arguments.give(rows), values, self.lookups.table)
