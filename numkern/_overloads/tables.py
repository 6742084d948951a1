"""An op on the rows of a table in `@njit` code. It launches what its `TableRule` does from Python."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from .._cpu.engine.linked import (
    INDEX,
    BadIndex,
    BadValue,
    Frame,
    NdArray,
    copy,
    packed,
    refuse_index,
    run_rows,
    sorted_runs,
)
from .._cpu.runtime.native import Words
from .._dispatch import Layout, Layouts
from .._dispatch.arrays.dtypes import FLOAT32, precision_for
from .._formulas.tables.embedding import Clear, Dots, Gather, Max, Pool
from .._formulas.tables.indices import Check, CheckOffsets, Count, Own, Share
from .._ir.rows import PADDING, Constants, RowKernel
from .._lanes import select
from .._lanes.statements import when
from .._lanes.values import Word
from .._op_types.tables.lookups import SAMPLE, TableOptions
from .._op_types.tables.op import TableOp
from .._op_types.tables.rule import gradient_precision
from .call import Arrays, Emitter, ResultType, TypedCall
from .groups import GroupsType, as_grouping

_BAD_OFFSETS = "offsets must start at 0, never fall, and not pass the end of {} indices"


class TableCall(TypedCall):
    op: TableOp

    def layout(self, name: str, kind: Any) -> Layout:
        if name == "offsets" and isinstance(kind, GroupsType):
            return Layout((1,), (0,), INDEX)
        return super().layout(name, kind)

    def examine(self, layouts: Layouts) -> None:
        self.settings = TableOptions(**self.options)
        if self.settings.sparse:
            raise ValueError(
                "sparse is not supported: pass a dense array as out, to keep it from step to step"
            )
        self.lookups = self.op.examine(layouts, *self.settings)
        self.results = [ResultType(self.lookups.dtype, len(self.lookups.value_shape))]

    def at(self, frame: Frame, values: dict[str, ir.Value]) -> Emitter:
        return (_LookupEmitter if self.settings.mode is None else _BagEmitter)(self, frame, values)


def _integers(frame: Frame, kernel: type[RowKernel], n: Constants, items: Word, **operands: Any) -> NdArray:
    """The result of a kernel that gives an integer for each item."""
    out = frame.temporary((items,), INDEX)
    run_rows(frame, kernel, FLOAT32, n._replace(items=items, columns=1), out=out, **operands)
    return out


class _TracedSegments:
    """The bags of a call, or its runs of hits on one row. `bounds` are operands of `OverSegments`."""

    def __init__(
        self, frame: Frame, n: Constants, ids: NdArray, targets: NdArray | None, **bounds: Any
    ) -> None:
        self._frame, self._ids, self.n, self.targets, self.bounds = frame, ids, n, targets, bounds

    def counts(self) -> NdArray:
        ids = self._ids if self.targets is None else None
        return _integers(self._frame, Count, self.n, self.n.items, ids=ids, **self.bounds)

    def owners(self) -> NdArray:
        return _integers(self._frame, Own, self.n, self.n.entries, **self.bounds)

    def shares(self, weights: NdArray | None, precision: np.dtype) -> NdArray:
        out = self._frame.temporary((self.n.entries,), precision)
        operands = {"ids": self._ids, "weights": weights, "counts": self.counts(), "owners": self.owners()}
        run_rows(self._frame, Share, precision, Constants(self.n.entries), out=out, **operands)
        return out


class _TableEmitter(Emitter):
    """Writes the code of an op on a table.

    Every use checks the indices, and goes on with a copy that no other thread can change.
    """

    def __init__(self, call: TableCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        super().__init__(call, frame, values)
        self._call, self._settings, self._precision = call, call.settings, precision_for(call.lookups.dtype)
        self._table, self._indices = self.arrays["weight"], self.arrays["indices"]
        (rows, columns), entries, padding = self._table.shape, self._indices.size, frame.zero + PADDING
        if given := self.integers("padding_idx"):
            (padding,) = given
            template = "padding_idx is {}, which is outside a table of {} rows"
            frame.misfit((padding < 0 - rows) | ~(padding < rows), BadIndex, template, padding, rows)
            padding = select(padding < 0, padding + rows, padding)
        self._n = Constants(entries, columns, entries, entries, 0, rows, padding)
        self.shapes = [(*self._indices.shape, columns)]

    def _checked_ids(self, n: Constants) -> NdArray:
        frame, fault = self.frame, self.frame.number(INDEX, 0)
        indices = packed(frame, self._indices, self._indices.dtype)
        ids = _integers(frame, Check, n, n.entries, indices=indices, fault=fault)
        with when(Words(fault.address)[0] > 0, likely=False):
            refuse_index(frame, "indices", indices, n.rows, "a table of {} rows")
        return ids

    def _runs(self, ids: NdArray) -> _TracedSegments:
        n, most = self._n, self._n.entries.minimum(self._n.rows)
        return _TracedSegments(
            self.frame,
            Constants(most, n.columns, n.entries, most),
            ids,
            **sorted_runs(self.frame, ids, n.rows),
        )

    def _cotangent(self, g: NdArray) -> NdArray:
        return packed(self.frame, g.broadcast_to(self.shapes[0]), g.dtype)

    def _table_gradient(self, ids: NdArray, result: NdArray, /, **terms: NdArray | None) -> None:
        """The sums by row of `terms`, which are operands of `Pool`. With no terms, zeros."""
        precision = gradient_precision(self._call.lookups, result.dtype)
        run_rows(self.frame, Clear, precision, Constants(*result.shape), out=result)
        if terms:
            runs = self._runs(ids)
            terms |= {"counts": runs.counts() if self._settings.scale_grad_by_freq else None, **runs.bounds}
            run_rows(
                self.frame,
                Pool,
                precision,
                runs.n._replace(derivative=1),
                targets=runs.targets,
                out=result,
                **terms,
            )


class _LookupEmitter(_TableEmitter):
    def value(self, results: list[NdArray]) -> None:
        n = self._n if self._settings.zero_padding else self._n._replace(padding=PADDING)
        run_rows(
            self.frame,
            Gather,
            self._precision,
            n,
            table=self._table,
            ids=self._checked_ids(n),
            out=results[0],
        )

    def jvp(self, v: Arrays, result: NdArray) -> None:
        ids = self._checked_ids(self._n)
        factors = self._runs(ids).shares(None, self._precision) if self._settings.scale_grad_by_freq else None
        run_rows(
            self.frame,
            Gather,
            self._precision,
            self._n,
            table=v["weight"],
            ids=ids,
            factors=factors,
            out=result,
        )

    def gradients(self, g: NdArray, v: Arrays | None, results: Arrays) -> None:
        terms = {} if v else {"table": self._cotangent(g)}
        self._table_gradient(self._checked_ids(self._n), results["weight"], **terms)


class _BagEmitter(_TableEmitter):
    def __init__(self, call: TableCall, frame: Frame, values: dict[str, ir.Value]) -> None:
        super().__init__(call, frame, values)
        self._sample, self._grouping, entries = self.arrays.get(SAMPLE), None, self._n.entries
        if self._sample is not None:
            frame.check_shape(SAMPLE, self._sample.shape, "indices has", self._indices.shape)
        if isinstance(call.kinds["offsets"], GroupsType):
            self._grouping = as_grouping(frame, call.kinds["offsets"], values["offsets"])
            self._grouping.check_runs(frame, "offsets", entries)
            bags, length = self._grouping.count, frame.zero
        elif "offsets" in self.arrays:
            bags, length = self.arrays["offsets"].size, frame.zero
            frame.misfit((entries > 0) & bags.equals(0), BadValue, _BAD_OFFSETS, entries)
        else:
            bags, length = self._indices.shape
        self._n = self._n._replace(items=bags, segments=bags, length=length)
        self.shapes = [(bags, self._n.columns)]

    def _checked_starts(self) -> NdArray | None:
        frame, n = self.frame, self._n
        if self._grouping is not None:
            starts = frame.temporary((n.items,), INDEX)
            for bag, start, _ in self._grouping.runs():
                Words(starts.address)[bag] = start
            return starts
        if "offsets" not in self.arrays:
            return None
        fault = frame.number(INDEX, 0)
        starts = _integers(frame, CheckOffsets, n, n.items, starts=self.arrays["offsets"], fault=fault)
        frame.refuse(Words(fault.address)[0] > 0, BadValue, _BAD_OFFSETS, n.entries)
        return starts

    def _checked(self) -> tuple[NdArray, _TracedSegments]:
        ids = self._checked_ids(self._n)
        return ids, _TracedSegments(self.frame, self._n, ids, None, starts=self._checked_starts())

    def _maxima(self, ids: NdArray, bags: _TracedSegments, out: NdArray, winners: NdArray | None) -> None:
        operands = {"table": self._table, "ids": ids, "out": out, "winners": winners, **bags.bounds}
        run_rows(self.frame, Max, self._precision, self._n, **operands)

    def _winners(self, ids: NdArray, bags: _TracedSegments) -> NdArray | None:
        """Which entry won each column of each bag, in the mode "max"."""
        if self._settings.mode != "max":
            return None
        maxima, winners = (self.frame.temporary(self.shapes[0], self._precision) for _ in range(2))
        self._maxima(ids, bags, maxima, winners)
        return winners

    def _divisors(self, bags: _TracedSegments) -> NdArray | None:
        return bags.counts() if self._settings.mode == "mean" else None

    def _pool(self, n: Constants, ids: NdArray, bags: _TracedSegments, **terms: NdArray | None) -> None:
        run_rows(
            self.frame, Pool, self._precision, n, ids=ids, counts=self._divisors(bags), **bags.bounds, **terms
        )

    def value(self, results: list[NdArray]) -> None:
        if self._settings.mode == "max":
            self._maxima(*self._checked(), results[0], None)
        else:
            self._pool(self._n, *self._checked(), table=self._table, factors=self._sample, out=results[0])

    def jvp(self, v: Arrays, result: NdArray) -> None:
        (ids, bags), terms = self._checked(), {"table": self._table, "factors": v.get(SAMPLE)}
        if "weight" in v:
            is_scaled = self._settings.scale_grad_by_freq
            factors = self._runs(ids).shares(self._sample, self._precision) if is_scaled else self._sample
            other = self._table if SAMPLE in v else None
            terms = {"table": v["weight"], "factors": factors, "other": other, "other_factors": v.get(SAMPLE)}
        self._pool(
            self._n._replace(derivative=1), ids, bags, winners=self._winners(ids, bags), out=result, **terms
        )

    def gradients(self, g: NdArray, v: Arrays | None, results: Arrays) -> None:
        """Each is linear in the other argument, so in the hvp that one's tangent takes its place."""
        frame, (ids, bags), others = self.frame, self._checked(), v or self.arrays
        g, owners = self._cotangent(g), bags.owners()
        if (result := results.get("weight")) is not None:
            terms: dict[str, NdArray | None] = {}
            if v is None or SAMPLE in v:
                factors = others.get(SAMPLE)
                if self._settings.mode == "mean":
                    factors = bags.shares(factors, gradient_precision(self._call.lookups, result.dtype))
                terms = {"table": g, "ids": owners, "factors": factors, "winners": self._winners(ids, bags)}
            self._table_gradient(ids, result, **terms)
        if (result := results.get(SAMPLE)) is not None:
            dots = frame.temporary(result.shape, result.dtype)
            copy(frame, frame.number(result.dtype, 0.0), dots)  # for a table with no columns, or no tangent
            if "weight" in others:
                n = Constants(self._n.entries, self._n.columns, derivative=1)
                operands = {"g": g, "table": others["weight"], "ids": ids, "owners": owners, "out": dots}
                precision = gradient_precision(self._call.lookups, result.dtype)
                run_rows(frame, Dots, precision, n, counts=self._divisors(bags), **operands)
            copy(frame, dots, result)
