"""embedding and embedding_bag."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .._dispatch import Arguments, Layouts, as_flag
from .._dispatch.dtypes import check_numeric, check_real, floating, precision_for, promote
from .._dispatch.rows import RowInput, RowResult, RowTask
from .._row_work import PADDING, Sizes
from . import indices as indexing
from .indices import Lookups
from .linearize import Rule, rule_of, tangent
from .pooling import Pool, pooled
from .sparse_rows import SparseRows

_SAMPLE = "per_sample_weights"
_MODES = "sum", "mean", "max"
_MOST_AXES = 64  # of a NumPy array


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
    """``weight[indices]``, with every index checked before anything is written.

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
    options = {"zero_padding": zero_padding, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
    return _LookupRule(indices, weight, padding_idx, **options).value(out)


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


def _as_padding(padding_idx: Any) -> int | None:
    if padding_idx is None:
        return None
    try:
        if not isinstance(padding_idx, bool | np.bool_):
            return operator.index(padding_idx)
    except TypeError:
        pass
    raise TypeError(f"padding_idx must be an integer or None, not {padding_idx!r}")


def _lookups(layouts: Layouts, padding: int | None) -> Lookups:
    floats = [name for name in ("weight", _SAMPLE) if name in layouts]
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


def _bags(layouts: Layouts, padding: int | None) -> Lookups:
    lookups = _lookups(layouts, padding)
    shape = lookups.shape
    if _SAMPLE in layouts and layouts[_SAMPLE].shape != shape:
        raise ValueError(f"{_SAMPLE} has shape {layouts[_SAMPLE].shape}, but indices has shape {shape}")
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


def _refuse_complex(arguments: Arguments) -> None:
    for name, array in arguments.arrays.items():
        check_real(name, array.dtype)


def _describe_gather(layouts: Layouts, lookups: Lookups, table: str) -> RowTask:
    inputs = RowInput("table", table, lookups.table), RowInput("ids", "ids"), RowInput("factors", "factors")
    result = RowResult("out", lookups.value_shape, lookups.dtype, has_columns=True)
    sizes = Sizes(lookups.entries, lookups.table[1])
    return RowTask("embedding.gather", precision_for(lookups.dtype), sizes, inputs, (result,))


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


def _describe_dots(layouts: Layouts, lookups: Lookups, table: str, counts: str) -> RowTask:
    inputs = RowInput("g", "g", lookups.value_shape), RowInput("table", table, lookups.table)
    per_entry = RowInput("ids", "ids"), RowInput("owners", "bag owners"), RowInput("counts", counts)
    sizes = Sizes(lookups.entries if table in layouts else 0, lookups.table[1])
    result = RowResult("out", lookups.shape, floating(layouts[_SAMPLE].dtype), zeroed=0 in sizes[:2])
    return RowTask("embedding.dots", precision_for(lookups.dtype), sizes, inputs + per_entry, (result,))


def _describe_zeros(layouts: Layouts, lookups: Lookups, rows: int) -> RowTask:
    result = RowResult("out", (rows, lookups.table[1]), floating(layouts["weight"].dtype), True, zeroed=True)
    return RowTask("embedding.clear", precision_for(lookups.dtype), Sizes(0), (), (result,))


class _TableRule(Rule):
    """Keeps what has been worked out from the indices: their checked copy, runs, counts and owners."""

    def __init__(
        self, arguments: Arguments, lookups: Lookups, scale_grad_by_freq: bool, sparse: bool
    ) -> None:
        self.arguments, self._lookups, self.value_shape = arguments, lookups, lookups.value_shape
        self._scaled = as_flag("scale_grad_by_freq", scale_grad_by_freq)
        self._sparse = as_flag("sparse", sparse)
        self._kept: dict[str, Any] = {}

    def _checked(self, arguments: Arguments) -> Arguments:
        if self._lookups.dtype.kind == "c":
            _refuse_complex(arguments)
        # Every use checks the indices, but goes on with the first copy, which the rest was made from.
        self._kept = indexing.checked(self.arguments, self._lookups) | self._kept
        return arguments.with_arrays(self._kept)

    def _with(self, arguments: Arguments, name: str, describe: Any, *options: Any) -> Arguments:
        if name not in self._kept:
            self._kept[name] = arguments.run(describe, (self._lookups, *options))[-1]
        return arguments.with_arrays(self._kept)

    def _with_runs(self, arguments: Arguments) -> Arguments:
        if "order" not in self._kept:
            self._kept.update(indexing.runs(arguments, self._lookups))
        arguments = arguments.with_arrays(self._kept)
        return self._with(arguments, "hits", indexing.describe_counts, True) if self._scaled else arguments

    def _with_factors(self, arguments: Arguments, weights: str, counts: str, owners: str) -> Arguments:
        """Adds `weights / counts[owners]`, for each entry, as "factors"."""
        options = self._lookups, weights, counts, owners
        return arguments.with_arrays({"factors": arguments.run(_describe_factors, options)[0]})

    def _with_frequency_factors(self, arguments: Arguments, weights: str) -> Arguments:
        arguments = self._with(self._with_runs(arguments), "run owners", indexing.describe_owners, True)
        return self._with_factors(arguments, weights, "hits", "run owners")

    def _check_out(self, name: str, out: Any) -> None:
        if self._sparse and name == "weight" and out is not None:
            raise ValueError(
                "out cannot be used with sparse=True: the number of rows is not known beforehand"
            )

    def _table_gradient(self, arguments: Arguments, pool: Pool | None, out: Any) -> Any:
        """The sums of `pool` by row, or zeros for None."""
        lookups, runs = self._lookups, None
        if pool or self._sparse:
            arguments = self._with_runs(arguments)
        if self._sparse:
            runs = int(arguments.device.download(arguments.arrays["found"])[0])
        if pool:
            values = pooled(arguments, lookups, pool._replace(counts="hits", by_row=True), out, runs)
        else:
            values = arguments.call(
                _describe_zeros, (lookups, lookups.table[0] if runs is None else runs), out
            )
        if runs is None:
            return values
        rows = indexing.first_integers(arguments, "targets", runs)
        return SparseRows(arguments.give(rows), values, lookups.table)


@rule_of(embedding)
class _LookupRule(_TableRule):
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
        arguments = Arguments({"weight": weight, "indices": indices}, ("weight", "indices"))
        super().__init__(
            arguments, arguments.examine(_lookups, _as_padding(padding_idx)), scale_grad_by_freq, sparse
        )
        self._zero_padding = as_flag("zero_padding", zero_padding)

    def value(self, out: Any = None) -> Any:
        arguments = self._checked(self.arguments)
        if not self._zero_padding and self._lookups.padding != PADDING:
            arguments = arguments.with_arrays(
                {"ids": indexing.checked_ids(arguments, self._lookups, PADDING)}
            )
        return arguments.call(_describe_gather, (self._lookups, "weight"), out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        return self._table_gradient(self._checked(arguments), Pool("g", ""), out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        arguments = self._checked(arguments)
        if self._scaled:
            arguments = self._with_frequency_factors(arguments, "")
        return arguments.call(_describe_gather, (self._lookups, tangent("weight")), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        return self._table_gradient(self._checked(arguments), None, out)


@rule_of(embedding_bag)
class _BagRule(_TableRule):
    differentiable = "weight", _SAMPLE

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
            raise ValueError(f"{_SAMPLE} is for the modes 'sum' and 'mean', not 'max'")
        given = {"weight": weight, "indices": indices, "offsets": offsets, _SAMPLE: per_sample_weights}
        arguments = Arguments(given, ("weight", "indices"))
        super().__init__(
            arguments, arguments.examine(_bags, _as_padding(padding_idx)), scale_grad_by_freq, sparse
        )
        self._mode = mode

    def _prepared(self, arguments: Arguments) -> Arguments:
        """With the mean's "lengths", or the maximum's "winners"."""
        arguments = self._checked(arguments)
        if self._mode == "mean":
            return self._with(arguments, "lengths", indexing.describe_counts, False)
        return self._with(arguments, "winners", _describe_peak, True) if self._mode == "max" else arguments

    def value(self, out: Any = None) -> Any:
        if self._mode == "max":
            return self._checked(self.arguments).call(_describe_peak, (self._lookups, False), out)
        return pooled(
            self._prepared(self.arguments), self._lookups, Pool("weight", "ids", _SAMPLE, "lengths"), out
        )

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        arguments = self._prepared(arguments)
        pool = Pool("weight", "ids", tangent(_SAMPLE), "lengths", winners="winners")
        if tangent("weight") in arguments.arrays:
            if pool.factors in arguments.arrays:
                pool = pool._replace(other=pool.table, other_factors=pool.factors)
            if self._scaled:
                arguments = self._with_frequency_factors(arguments, _SAMPLE)
            pool = pool._replace(table=tangent("weight"), factors="factors" if self._scaled else _SAMPLE)
        return pooled(arguments, self._lookups, pool, out)

    def _backward(self, arguments: Arguments, name: str, table: str, factors: str, out: Any) -> Any:
        """Each gradient is linear in the other argument, which is `table` or `factors`."""
        arguments = self._with(self._prepared(arguments), "bag owners", indexing.describe_owners, False)
        if name == _SAMPLE:
            return arguments.call(_describe_dots, (self._lookups, table, "lengths"), out)
        if self._mode == "mean":
            arguments, factors = self._with_factors(arguments, factors, "lengths", "bag owners"), "factors"
        return self._table_gradient(arguments, Pool("g", "bag owners", factors, winners="winners"), out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        return self._backward(arguments, name, "weight", _SAMPLE, out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        self._check_out(name, out)
        if name == "weight" and tangent(_SAMPLE) not in arguments.arrays:
            return self._table_gradient(self._checked(arguments), None, out)
        return self._backward(arguments, name, tangent("weight"), tangent(_SAMPLE), out)
