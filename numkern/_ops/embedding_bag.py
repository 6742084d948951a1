"""embedding_bag."""

from __future__ import annotations

from typing import Any

from .._dispatch import Arguments, Layouts, Operands
from .._dispatch.dtypes import floating, precision_for
from .._dispatch.rows import RowInput, RowResult, RowTask
from .._ir.rows import Sizes
from . import indices as indexing
from .indices import Lookups
from .linearize import rule_of, tangent
from .pooling import Pool, pooled
from .table_rule import SAMPLE, TableRule, as_padding, lookups_of

_MODES = "sum", "mean", "max"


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
        For 1-D `indices`, where each bag starts. They start at 0 and never fall.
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
    return _BagRule(
        indices,
        weight,
        offsets,
        mode=mode,
        per_sample_weights=per_sample_weights,
        padding_idx=padding_idx,
        scale_grad_by_freq=scale_grad_by_freq,
        sparse=sparse,
    ).value(out)


def _bags(layouts: Layouts, padding: int | None) -> Lookups:
    lookups = lookups_of(layouts, padding)
    shape = lookups.shape
    if SAMPLE in layouts and layouts[SAMPLE].shape != shape:
        raise ValueError(f"{SAMPLE} has shape {layouts[SAMPLE].shape}, but indices has shape {shape}")
    if len(shape) != (1 if "offsets" in layouts else 2):
        raise ValueError(f"indices must be 2-D, or 1-D with offsets, but it has shape {shape}")
    if "offsets" not in layouts:
        return lookups._replace(bags=shape[0])
    indexing.check_integers("offsets", layouts)
    if len(offsets := layouts["offsets"].shape) != 1:
        raise ValueError(f"offsets must be 1-D, but it has shape {offsets}")
    if shape[0] and not offsets[0]:
        raise ValueError(f"offsets must start at 0, but it is empty and there are {shape[0]} indices")
    return lookups._replace(bags=offsets[0])


def _describe_peak(layouts: Layouts, lookups: Lookups, with_winners: bool) -> RowTask:
    inputs = (
        RowInput("table", "weight", lookups.table),
        RowInput("ids", "ids"),
        *indexing.segment_inputs(False),
    )
    out, precision = RowResult("out", lookups.value_shape, lookups.dtype, True), precision_for(lookups.dtype)
    # A winner's position is kept in the bits of a float, so that it travels in the same lanes as its number.
    results = (out, RowResult("winners", out.shape, precision, True))[: 1 + with_winners]
    return RowTask(
        "embedding.peak",
        precision,
        lookups.segments(False)._replace(columns=lookups.table[1]),
        inputs,
        results,
    )


def _describe_dots(layouts: Layouts, lookups: Lookups, table: str, counts: str) -> RowTask:
    inputs = RowInput("g", "g", lookups.value_shape), RowInput("table", table, lookups.table)
    per_entry = RowInput("ids", "ids"), RowInput("owners", "bag owners"), RowInput("counts", counts)
    sizes = Sizes(lookups.entries if table in layouts else 0, lookups.table[1])
    result = RowResult("out", lookups.shape, floating(layouts[SAMPLE].dtype), zeroed=0 in sizes[:2])
    return RowTask("embedding.dots", precision_for(lookups.dtype), sizes, inputs + per_entry, (result,))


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
        if not isinstance(mode, str) or mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
        if mode == "max" and per_sample_weights is not None:
            raise ValueError(f"{SAMPLE} is for the modes 'sum' and 'mean', not 'max'")
        given = {"weight": weight, "indices": indices, "offsets": offsets, SAMPLE: per_sample_weights}
        arguments = Arguments(given, ("weight", "indices"))
        super().__init__(
            arguments, arguments.examine(_bags, as_padding(padding_idx)), scale_grad_by_freq, sparse
        )
        self._mode = mode

    def _prepared(self, arguments: Arguments) -> Operands:
        """With the mean's "lengths", or the maximum's "winners"."""
        operands = self._checked(arguments)
        if self._mode == "mean":
            return self._with(operands, "lengths", indexing.describe_counts, False)
        return self._with(operands, "winners", _describe_peak, True) if self._mode == "max" else operands

    def value(self, out: Any = None) -> Any:
        if self._mode == "max":
            return self._checked(self.arguments).call(_describe_peak, (self._lookups, False), out)
        return pooled(
            self._prepared(self.arguments), self._lookups, Pool("weight", "ids", SAMPLE, "lengths"), out
        )

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        operands = self._prepared(arguments)
        pool = Pool("weight", "ids", tangent(SAMPLE), "lengths", winners="winners")
        if tangent("weight") in operands.arrays:
            if pool.factors in operands.arrays:
                pool = pool._replace(other=pool.table, other_factors=pool.factors)
            if self._scaled:
                operands = self._with_frequency_factors(operands, SAMPLE)
            pool = pool._replace(table=tangent("weight"), factors="factors" if self._scaled else SAMPLE)
        return pooled(operands, self._lookups, pool, out)

    def _backward(self, arguments: Arguments, name: str, table: str, factors: str, out: Any) -> Any:
        """Each gradient is linear in the other argument, which is `table` or `factors`."""
        operands = self._with(self._prepared(arguments), "bag owners", indexing.describe_owners, False)
        if name == SAMPLE:
            return operands.call(_describe_dots, (self._lookups, table, "lengths"), out)
        if self._mode == "mean":
            operands, factors = self._with_factors(operands, factors, "lengths", "bag owners"), "factors"
        return self._table_gradient(operands, Pool("g", "bag owners", factors, winners="winners"), out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        return self._backward(arguments, name, "weight", SAMPLE, out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        if name == "weight" and tangent(SAMPLE) not in arguments.arrays:
            return self._table_gradient(self._checked(arguments), None, out)
        return self._backward(arguments, name, tangent("weight"), tangent(SAMPLE), out)
