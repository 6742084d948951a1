"""What is known of a call on a table before any index is read."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._dispatch import Arguments, Layouts, Operands
from ..._dispatch.arrays.arguments import PLANS_KEPT
from ..._dispatch.arrays.dtypes import check_integers, check_real, precision_for, promote
from ..._dispatch.arrays.kinds import MOST_AXES
from ..._dispatch.plans.rows import RowResult, RowTask
from ..._dispatch.plans.task import Shape
from ..._ir.rows import PADDING, Constants, RowKernel

SAMPLE = "per_sample_weights"
remembered = functools.lru_cache(PLANS_KEPT)  # building a task costs as much as a small launch
_OPERAND_OF = ("weight", "table"), ("indices", "ids"), ("offsets", "starts"), (SAMPLE, "factors")


class TableOptions(NamedTuple):
    padding_idx: int | None = None
    zero_padding: bool = True
    mode: str | None = None  # of pooling; None for a plain lookup
    scale_grad_by_freq: bool = False
    sparse: bool = False


class Lookups(NamedTuple):
    shape: Shape  # of the indices
    table: Shape
    dtype: np.dtype  # of the value
    padding: int = PADDING
    bags: int | None = None  # None for a plain lookup

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    @property
    def value_shape(self) -> Shape:
        return (*(self.shape if self.bags is None else (self.bags,)), self.table[1])

    def for_value(self, options: TableOptions) -> Lookups:
        """With a padding row only if that comes back as zeros."""
        return self if options.zero_padding else self._replace(padding=PADDING)

    def constants(self, mean: int = 0) -> Constants:
        """With an item for each bag or, in a plain lookup, for each entry."""
        entries, length = self.entries, self.shape[1] if len(self.shape) == 2 else 0
        items = entries if self.bags is None else self.bags
        return Constants(items, self.table[1], entries, items, length, self.table[0], self.padding, mean)

    def task(self, kernel: type[RowKernel]) -> RowTask:
        """A kernel whose result is like the value."""
        out = RowResult("out", self.value_shape, self.dtype)
        return RowTask(kernel, precision_for(self.dtype), self.constants(), (out,))

    def checking_task(self, kernel: type[RowKernel], mean: int = 0) -> RowTask:
        """The same on the user's own arguments, whose indices the kernel checks as it goes."""
        results, precision = (RowResult("out", self.value_shape, self.dtype),), precision_for(self.dtype)
        return RowTask(kernel, precision, self.constants(mean), results, (), _OPERAND_OF, True)


def _as_given(layouts: Layouts, task: RowTask) -> RowTask:
    return task


def _operands(arguments: Arguments, arrays: dict[str, Any]) -> Operands:
    operands = Operands(arguments)
    operands.arrays = {name: array for name, array in arrays.items() if array is not None}
    return operands


def run(arguments: Arguments, task: RowTask, /, **arrays: Any) -> tuple[Any, ...]:
    """A task's results on the device of `arguments`. The keywords are the kernel's operands, or None."""
    return _operands(arguments, arrays).run(_as_given, (task,))  # type: ignore[arg-type]


def answer(arguments: Arguments, task: RowTask, out: Any, /, **arrays: Any) -> Any:
    """Like `run`, for a result that goes to the user."""
    return _operands(arguments, arrays).call(_as_given, (task,), out)  # type: ignore[arg-type]


def lookups_of(layouts: Layouts, padding: int | None) -> Lookups:
    floats = [name for name in ("weight", SAMPLE) if name in layouts]
    for name in floats:
        check_real(name, layouts[name].dtype)
    check_integers("indices", layouts["indices"])
    if len(layouts["indices"].shape) == MOST_AXES:
        raise ValueError(f"indices has {MOST_AXES} dimensions, which leaves none for the table's columns")
    table = layouts["weight"].shape
    if len(table) != 2:
        raise ValueError(f"weight must be 2-D, but it has shape {table}")
    if padding is not None and not -table[0] <= padding < table[0]:
        raise IndexError(f"padding_idx is {padding}, which is outside a table of {table[0]} rows")
    dtype = promote([layouts[name] for name in floats])
    return Lookups(layouts["indices"].shape, table, dtype, PADDING if padding is None else padding % table[0])


def _bags(layouts: Layouts, padding: int | None) -> Lookups:
    lookups = lookups_of(layouts, padding)
    shape = lookups.shape
    if SAMPLE in layouts and layouts[SAMPLE].shape != shape:
        raise ValueError(f"{SAMPLE} has shape {layouts[SAMPLE].shape}, but indices has shape {shape}")
    if len(shape) != (1 if "offsets" in layouts else 2):
        raise ValueError(f"indices must be 2-D, or 1-D with offsets, but it has shape {shape}")
    if "offsets" not in layouts:
        return lookups._replace(bags=shape[0])
    check_integers("offsets", layouts["offsets"])
    if len(offsets := layouts["offsets"].shape) != 1:
        raise ValueError(f"offsets must be 1-D, but it has shape {offsets}")
    if shape[0] and not offsets[0]:
        raise ValueError(f"offsets must start at 0, but it is empty and there are {shape[0]} indices")
    return lookups._replace(bags=offsets[0])


def examine(layouts: Layouts, *settings: Any) -> Lookups:
    options = TableOptions(*settings)
    if options.mode == "max" and SAMPLE in layouts:
        raise ValueError(f"{SAMPLE} is for the modes 'sum' and 'mean', not 'max'")
    return (lookups_of if options.mode is None else _bags)(layouts, options.padding_idx)
