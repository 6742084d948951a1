"""A plain lookup of rows, and its derivatives."""

from __future__ import annotations

from typing import Any

from ..._dispatch import Arguments
from ..._formulas.tables.embedding import Gather
from ..linearize import tangent
from .entries import CheckedIndices
from .lookups import answer
from .rule import TableRule


class LookupRule(TableRule):
    def result(self, out: Any) -> Any:
        arguments, lookups = self.arguments, self.lookups.for_value(self._options)
        ids = CheckedIndices(arguments, lookups).ids
        return answer(arguments, lookups.task(Gather), out, table=arguments.arrays["weight"], ids=ids)

    def vjp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._table_gradient(arguments, self._checked(), out, table=arguments.arrays["g"])

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        entries, task, v = self._checked(), self.lookups.task(Gather), arguments.arrays[tangent("weight")]
        factors = entries.runs().shares(None, task.precision) if self._scaled else None
        return answer(arguments, task, out, table=v, ids=entries.ids, factors=factors)

    def hvp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._table_gradient(arguments, self._checked(), out)
