"""embedding_bag."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from .._dispatch import Arguments, Layouts, as_flag
from .._dispatch.arrays.kinds import Portable
from .._dispatch.plans.rows import FaultError, RowResult, RowTask
from .._formulas.tables.embedding import Dots, Max, Pool
from .._ir.rows import Constants
from .._op_types.groups import Groups, run_starts
from .._op_types.linearize import rule_of, tangent
from .._op_types.tables.entries import Entries
from .._op_types.tables.lookups import SAMPLE, Lookups, answer, as_padding, check_integers, lookups_of, run
from .._op_types.tables.one_launch import one_launch
from .._op_types.tables.pooling import needs_chunks, pooled, zeros
from .._op_types.tables.rule import TableRule, gradient_precision

_MODES = "sum", "mean", "max"
_REQUIRED = "weight", "indices"


def embedding_bag(
    indices: Any,
    weight: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    out: Any = None,
) -> Any:
    """Pool bags of a table's rows, without building the lookup.

    Parameters
    ----------
    indices
        Integers in ``[0, rows)``: a bag to a row if 2-D, or bags end to end if 1-D.
    weight
        The table, of shape ``(rows, columns)``.
    offsets
        For 1-D `indices`, where each bag starts. They start at 0 and never fall. Or a `Groups` of
        consecutive runs.
    mode
        "sum", "mean" or "max". A tie in "max" goes to the first entry, and NaN beats every number.
    per_sample_weights
        A factor for each index, of the same shape, in "sum" or "mean".
    padding_idx
        A row that is left out of the pool, and out of the mean's count.
    scale_grad_by_freq, sparse, out
        As in `embedding`.

    Returns
    -------
    An array of shape ``(bags, columns)``. An empty bag gives zeros.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.embedding_bag([[1, 2], [2, 0]], [[9.0], [1.0], [2.0]], padding_idx=0)
    array([[1.5],
           [2. ]])
    """
    given = {
        "weight": weight,
        "indices": indices,
        "offsets": as_offsets(offsets, indices),
        SAMPLE: per_sample_weights,
    }
    padding = as_padding(padding_idx)
    _check_mode(mode, per_sample_weights)
    as_flag("scale_grad_by_freq", scale_grad_by_freq)
    as_flag("sparse", sparse)
    if (
        out is None
        and type(weight) is type(indices) is ndarray
        and weight.size
        and _fits_one_launch(indices, given["offsets"], mode)
    ):
        try:
            return _in_one_launch(weight, indices, given["offsets"], per_sample_weights, padding, mode)
        except FaultError:
            pass  # the check below names the index or offset
    arguments = Arguments(given, _REQUIRED)
    lookups = arguments.examine(_bags, padding)
    return _value(arguments, lookups, Entries(arguments, lookups), mode, out)


def as_offsets(offsets: Any, indices: Any) -> Any:
    if not isinstance(offsets, Groups):
        return offsets
    shape = indices.shape if hasattr(indices, "shape") else np.shape(indices)
    return Portable(run_starts("offsets", offsets, shape[0] if len(shape) == 1 else offsets.size))


def _check_mode(mode: str, per_sample_weights: Any) -> None:
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
    if mode == "max" and per_sample_weights is not None:
        raise ValueError(f"{SAMPLE} is for the modes 'sum' and 'mean', not 'max'")


def _bags(layouts: Layouts, padding: int | None) -> Lookups:
    lookups = lookups_of(layouts, padding)
    shape = lookups.shape
    if SAMPLE in layouts and layouts[SAMPLE].shape != shape:
        raise ValueError(f"{SAMPLE} has shape {layouts[SAMPLE].shape}, but indices has shape {shape}")
    if len(shape) != (1 if "offsets" in layouts else 2):
        raise ValueError(f"indices must be 2-D, or 1-D with offsets, but it has shape {shape}")
    if "offsets" not in layouts:
        return lookups._replace(bags=shape[0])
    check_integers("offsets", layouts)
    if len(offsets := layouts["offsets"].shape) != 1:
        raise ValueError(f"offsets must be 1-D, but it has shape {offsets}")
    if shape[0] and not offsets[0]:
        raise ValueError(f"offsets must start at 0, but it is empty and there are {shape[0]} indices")
    return lookups._replace(bags=offsets[0])


def _fits_one_launch(indices: ndarray, offsets: Any, mode: str) -> bool:
    length = indices.shape[1] if indices.ndim == 2 else 0
    return mode == "max" or not needs_chunks(indices.size, length, offsets)


def _checking_task(lookups: Lookups, padding: int | None, mode: str) -> RowTask:
    return lookups.checking_task(Max if mode == "max" else Pool, mean=int(mode == "mean"))


_in_one_launch = one_launch(lambda layouts, padding, mode: _bags(layouts, padding), _checking_task)


def _divisors(entries: Entries, mode: str) -> Any:
    return entries.bags.counts() if mode == "mean" else None


def _value(arguments: Arguments, lookups: Lookups, entries: Entries, mode: str, out: Any) -> Any:
    rows = {"table": arguments.arrays["weight"], "ids": entries.ids, **entries.bags.bounds}
    if mode == "max":
        return answer(arguments, lookups.task(Max), out, **rows)
    factors = arguments.arrays.get(SAMPLE)
    return pooled(arguments, lookups.task(Pool), out, _divisors(entries, mode), factors=factors, **rows)


@rule_of(embedding_bag)
class _BagRule(TableRule):
    differentiable = "weight", SAMPLE

    def __init__(
        self,
        indices: Any,
        weight: Any,
        offsets: Any = None,
        *,
        mode: str = "mean",
        per_sample_weights: Any = None,
        padding_idx: int | None = None,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> None:
        _check_mode(mode, per_sample_weights)
        given = {
            "weight": weight,
            "indices": indices,
            "offsets": as_offsets(offsets, indices),
            SAMPLE: per_sample_weights,
        }
        arguments = Arguments(given, _REQUIRED)
        super().__init__(
            arguments, arguments.examine(_bags, as_padding(padding_idx)), scale_grad_by_freq, sparse
        )
        self._mode = mode
        self._kept_winners = None

    def _winners(self, entries: Entries) -> Any:
        """Which entry won each column of each bag, in the mode "max"."""
        if self._mode == "max" and self._kept_winners is None:
            task, weight = self._lookups.task(Max), self.arguments.arrays["weight"]
            task = task._replace(
                results=(*task.results, RowResult("winners", self.value_shape, task.precision))
            )
            _, self._kept_winners = run(
                self.arguments, task, table=weight, ids=entries.ids, **entries.bags.bounds
            )
        return self._kept_winners

    def value(self) -> Any:
        return _value(self.arguments, self._lookups, self._checked(), self._mode, None)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        entries, task, arrays = self._checked(), self._lookups.task(Pool), arguments.arrays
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
        return pooled(arguments, task, out, _divisors(entries, self._mode), **terms)

    def _weight_gradient(self, arguments: Arguments, factors: Any, out: Any) -> Any:
        entries = self._checked()
        if self._mode == "mean":
            factors = entries.bags.shares(
                factors, gradient_precision(self._lookups, self._gradient_dtype("weight"))
            )
        g, bags, winners = arguments.arrays["g"], entries.bags.owners(), self._winners(entries)
        return self._table_gradient(
            arguments, entries, out, table=g, ids=bags, factors=factors, winners=winners
        )

    def _sample_gradient(self, arguments: Arguments, table: Any, out: Any) -> Any:
        entries, lookups = self._checked(), self._lookups
        result = RowResult("out", lookups.shape, self._gradient_dtype(SAMPLE))
        if table is None or not lookups.table[1]:
            return zeros(arguments, result.shape, result.dtype, out)
        n = Constants(lookups.entries, lookups.table[1], derivative=1)
        task = RowTask(
            Dots, gradient_precision(lookups, result.dtype), n, (result,), (("g", self.value_shape),)
        )
        g, bags, counts = arguments.arrays["g"], entries.bags.owners(), _divisors(entries, self._mode)
        return answer(arguments, task, out, g=g, table=table, ids=entries.ids, owners=bags, counts=counts)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        if name == SAMPLE:
            return self._sample_gradient(arguments, arguments.arrays["weight"], out)
        return self._weight_gradient(arguments, arguments.arrays.get(SAMPLE), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        """Each gradient is linear in the other argument, whose tangent takes its place."""
        if name == SAMPLE:
            return self._sample_gradient(arguments, arguments.arrays.get(tangent("weight")), out)
        if tangent(SAMPLE) not in arguments.arrays:
            return self._table_gradient(arguments, self._checked(), out)
        return self._weight_gradient(arguments, arguments.arrays[tangent(SAMPLE)], out)
