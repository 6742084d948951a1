"""The declaration of an op on the rows of a table."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..._dispatch import Arguments, dispatch
from ..._dispatch.arrays.kinds import Portable
from ..._dispatch.plans.rows import FaultError
from ..._dispatch.plans.shortcuts import Family, Values
from ..examples import Example
from ..groups import Groups, run_starts
from ..op import Call, Op
from ..options import Check
from .bag_rule import BagRule
from .lookup_rule import LookupRule
from .lookups import SAMPLE, TableOptions, examine
from .one_launch import OneLaunch, describe_checking, fits_one_launch
from .pooling import needs_chunks
from .rule import TableRule


def _as_offsets(groups: Groups, indices: Any) -> Portable:
    shape = indices.shape if hasattr(indices, "shape") else np.shape(indices)
    return Portable(run_starts("offsets", groups, shape[0] if len(shape) == 1 else groups.size))


class TableOp(Op):
    """An op on the rows of a table.

    Its options are fields of `TableOptions`, and a call has them all. With a `mode`, it pools bags.
    """

    examine = staticmethod(examine)

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Iterable[str],
        options: dict[str, Check],
        examples: Iterable[Example],
    ) -> None:
        super().__init__(function, arrays, options, examples)
        self.differentiable = tuple(name for name in self.arrays if name in ("weight", SAMPLE))

    def sort(self, values: Values) -> Call:
        arrays = (call := super().sort(values)).arrays
        if isinstance(offsets := arrays.get("offsets"), Groups):
            arrays["offsets"] = _as_offsets(offsets, arrays["indices"])
        return call._replace(options=TableOptions(**super().options_by_name(call)))

    def options_by_name(self, call: Call) -> dict[str, Any]:
        return TableOptions(*call.options)._asdict()

    def rule(self, call: Call) -> TableRule:
        options = TableOptions(*call.options)
        rule_type = LookupRule if options.mode is None else BagRule
        return rule_type(Arguments(call.arrays, self.required), options, self.differentiable)

    def evaluate(self, call: Call) -> Any:
        if call.out is None and fits_one_launch(call.arrays, TableOptions(*call.options)):
            with contextlib.suppress(FaultError):  # the rule's check names the index or offset
                return dispatch(describe_checking, call.options, call.arrays, self.required, None)
        return self.rule(call).result(call.out)

    def can_repeat(self, call: Call) -> bool:
        """Long segments and sparse gradients take launches that depend on the indices."""
        return not (TableOptions(*call.options).sparse or needs_chunks(call.arrays["indices"].size, 0))

    def _value_family(self, values: Values) -> Family | None:
        call = self.sort(values)
        places = self.plain_places(values)
        if places is None or "out" in places:
            return None
        return OneLaunch(TableOptions(*call.options), places, self._values.general)
