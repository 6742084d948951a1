"""Bags of rows, pooled by their sum, mean or maximum, and their derivatives."""

from __future__ import annotations

from typing import Any

from ..._dispatch import Arguments
from ..._dispatch.plans.rows import RowResult, RowTask
from ..._formulas.tables.embedding import Dots, Max, Pool
from ..._ir.rows import Constants
from ..._ir.typing import Array
from ..linearize import tangent
from .entries import CheckedIndices
from .lookups import SAMPLE, answer, run
from .pooling import pooled, zeros
from .rule import TableRule, gradient_precision


class BagRule(TableRule):
    _kept_winners = None

    def _winners(self, entries: CheckedIndices) -> Any:
        """Which entry won each column of each bag, in the mode "max"."""
        if self._options.mode == "max" and self._kept_winners is None:
            task, weight = self.lookups.task(Max), self.arguments.arrays["weight"]
            task = task._replace(
                results=(*task.results, RowResult("winners", self.value_shape, task.precision))
            )
            _, self._kept_winners = run(
                self.arguments, task, table=weight, ids=entries.ids, **entries.bags.bounds
            )
        return self._kept_winners

    def _divisors(self, entries: CheckedIndices) -> Any:
        return entries.bags.counts() if self._options.mode == "mean" else None

    def result(self, out: Any) -> Any:
        arguments, entries = self.arguments, self._checked()
        rows = {"table": arguments.arrays["weight"], "ids": entries.ids, **entries.bags.bounds}
        if self._options.mode == "max":
            return answer(arguments, self.lookups.task(Max), out, **rows)
        factors = arguments.arrays.get(SAMPLE)
        return pooled(
            arguments, self.lookups.task(Pool), out, self._divisors(entries), factors=factors, **rows
        )

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        entries, task, arrays = self._checked(), self.lookups.task(Pool), arguments.arrays
        v, v_sample = arrays.get(tangent("weight")), arrays.get(tangent(SAMPLE))
        terms = {"table": arrays["weight"], "factors": v_sample}
        if v is not None:
            factors = (
                entries.runs().shares(arrays.get(SAMPLE), task.precision)
                if self._scaled
                else arrays.get(SAMPLE)
            )
            other = None if v_sample is None else arrays["weight"]
            terms = {"table": v, "factors": factors, "other": other, "other_factors": v_sample}
        terms |= {"ids": entries.ids, "winners": self._winners(entries), **entries.bags.bounds}
        task = task._replace(n=task.n._replace(derivative=1))
        return pooled(arguments, task, out, self._divisors(entries), **terms)

    def _weight_gradient(self, arguments: Arguments, factors: Any, out: Any) -> Any:
        entries = self._checked()
        if self._options.mode == "mean":
            factors = entries.bags.shares(
                factors, gradient_precision(self.lookups, self._gradient_dtype("weight"))
            )
        g, bags, winners = arguments.arrays["g"], entries.bags.owners(), self._winners(entries)
        return self._table_gradient(
            arguments, entries, out, table=g, ids=bags, factors=factors, winners=winners
        )

    def _sample_gradient(self, arguments: Arguments, table: Array | None, out: Array | None) -> Array:
        entries, lookups = self._checked(), self.lookups
        result = RowResult("out", lookups.shape, self._gradient_dtype(SAMPLE))
        if table is None or not lookups.table[1]:
            return zeros(arguments, result.shape, result.dtype, out)
        n = Constants(lookups.entries, lookups.table[1], derivative=1)
        task = RowTask(
            Dots, gradient_precision(lookups, result.dtype), n, (result,), (("g", self.value_shape),)
        )
        g, bags, counts = arguments.arrays["g"], entries.bags.owners(), self._divisors(entries)
        return answer(arguments, task, out, g=g, table=table, ids=entries.ids, owners=bags, counts=counts)

    def vjp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        if name == SAMPLE:
            return self._sample_gradient(arguments, arguments.arrays["weight"], out)
        return self._weight_gradient(arguments, arguments.arrays.get(SAMPLE), out)

    def hvp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        """Each gradient is linear in the other argument, whose tangent takes its place."""
        if name == SAMPLE:
            return self._sample_gradient(arguments, arguments.arrays.get(tangent("weight")), out)
        if tangent(SAMPLE) not in arguments.arrays:
            return self._table_gradient(arguments, self._checked(), out)
        return self._weight_gradient(arguments, arguments.arrays[tangent(SAMPLE)], out)
