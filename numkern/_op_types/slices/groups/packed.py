"""An op on slices, run on groups: pack the arguments into buckets, run it on each, and unpack the result."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numkern._dispatch import Arguments, Layouts, Operands
from numkern._dispatch.devices import empty, filled
from numkern._dispatch.plans.recording import constant
from numkern._dispatch.plans.rows import RowResult, RowTask
from numkern._dispatch.plans.task import Shape
from numkern._formulas.tables.packing import PackNumbers, PackRows, UnpackNumbers, UnpackRows
from numkern._ir.rows import Constants
from numkern._ir.typing import Array

from ...linearize import Rule, tangent
from ..rule import SliceRule
from .buckets import Bucket, Picks
from .grouped import GroupedRule


def _describe_packing(layouts: Layouts) -> RowTask:
    """A `source` that is one number fills all the places."""
    out, (entries,) = layouts["out"], layouts["places"].shape
    *before, length, after = out.shape
    n = Constants(math.prod(before) * entries, after, entries, length=length)
    kernel, result = PackRows if after > 1 else PackNumbers, RowResult("out", out.shape, out.dtype)
    return RowTask(kernel, out.dtype, n, (result,), broadcast=(("source", (*before, entries, after)),))


def _describe_unpacking(layouts: Layouts, dtype: np.dtype) -> RowTask:
    source, (entries,) = layouts["source"], layouts["places"].shape
    *before, length, after = source.shape
    n = Constants(math.prod(before) * entries, after, entries, length=length)
    result = RowResult("out", (*before, entries, after), dtype)
    return RowTask(UnpackRows if after > 1 else UnpackNumbers, source.dtype, n, (result,))


class PackedRule(GroupedRule):
    """Packed arrays have the shape `(before, places, after)`, behind the stack's axis if they have one."""

    _rules: list[SliceRule] | None = None

    @property
    def _picks(self) -> Picks:
        return self._groups._buckets.picks_on(self._device)

    def _moving(self, source: Any, places: Any) -> Operands:
        operands = Operands(self.arguments)
        operands.arrays = {"source": source, "places": constant(places)}
        return operands

    def _pack(self, array: Any, per_group: bool = False, stack: Shape = (), logs: bool = False) -> Any:
        """Padding is -inf for `logs`, and otherwise 0."""
        shape, (before, after) = self._shape(per_group), self._sides
        array = self._device.convert(array, array.dtype)
        is_as_packed = array.shape == stack + shape and array.dtype == self._precision
        if is_as_packed and self._groups._buckets.are_in_place:
            return array.reshape(*stack, before, shape[self._axis], after)
        if array.shape != stack + shape:
            own = array.shape[len(stack) :]
            array = np.broadcast_to(
                array.reshape(stack + (1,) * (len(shape) - len(own)) + own), stack + shape
            )
        places, packed = self._picks.groups if per_group else self._picks.entries, self._new(per_group, stack)
        loose = array.reshape(*stack, before, places.shape[0], after)
        self._moving(loose, places).fill(_describe_packing, (), packed)
        if not per_group and self._picks.padding.shape[0]:
            filler = filled(self._device, -np.inf if logs else 0, (), self._precision)
            self._moving(filler, self._picks.padding).fill(_describe_packing, (), packed)
        return packed

    def _unpack(self, packed: Any, per_group: bool, dtype: np.dtype) -> Any:
        places = self._picks.groups if per_group else self._picks.entries
        if not (self._groups._buckets.are_in_place and dtype == packed.dtype):
            (packed,) = self._moving(packed, places).run(_describe_unpacking, (dtype,))
        return packed.reshape(packed.shape[:-3] + self._shape(per_group))

    def _new(self, per_group: bool, stack: Shape = ()) -> Any:
        picks, (before, after) = (
            self._picks.packed_groups if per_group else self._picks.packed_entries,
            self._sides,
        )
        return empty(self._device, (*stack, before, picks.shape[0], after), self._precision)

    @staticmethod
    def _of(bucket: Bucket, packed: Any, per_group: bool = False) -> Any:
        """A view, with the bucket's groups along one axis and their entries along the next."""
        if per_group:
            return packed[..., bucket.groups, :]
        return packed[..., bucket.entries, :].reshape(
            *packed.shape[:-2], bucket.slices, bucket.length, packed.shape[-1]
        )

    def _each_bucket(self) -> list[tuple[Bucket, SliceRule]]:
        if self._rules is None:
            slicing, arrays, (before, after) = self._slicing, self.arguments.arrays, self._sides
            packed = {name: self._pack(x, logs=name == self.differentiable[0]) for name, x in arrays.items()}
            if self._needs_a_mask():
                packed["where"] = self._pack(filled(self._device, 1, (), self._precision))
                slicing = slicing._replace(operands=(*slicing.operands, ("where", "where")))
            slicing = slicing._replace(
                axes=(2,), keepdims=False, dtype=self._precision, precision=self._precision
            )
            self._rules = [
                self._dense(
                    Arguments({name: self._of(bucket, x) for name, x in packed.items()}, ()),
                    slicing._replace(shape=(before, bucket.slices, bucket.length, after)),
                    self.differentiable,
                )
                for bucket in self._groups._buckets.each
            ]
        return list(zip(self._groups._buckets.each, self._rules, strict=True))

    def _results(self, keep_state: bool) -> list[Array]:
        slicing, per_group = self._slicing, self._slicing.reduces
        with self._device.computing():
            packed = [self._new(per_group) for _ in slicing.results]
            for bucket, rule in self._each_bucket():
                rule.store([self._of(bucket, each, per_group) for each in packed], keep_state)
            return [self._unpack(each, per_group, slicing.dtype) for each in packed]

    def stacked(self, count: int) -> Rule:
        with self._device.computing():
            self._each_bucket()  # so that the twin shares them
        return super().stacked(count)

    def _derive(self, derivative: str, arguments: Arguments, *name: str) -> Any:
        arrays, reduces, stack = arguments.arrays, self._slicing.reduces, self._stack
        per_group = reduces and not name
        with self._device.computing():
            directions = {
                v: (self._pack(arrays[v], stack=stack), False)
                for v in map(tangent, self.differentiable)
                if v in arrays
            }
            if name:
                directions["g"] = (
                    self._pack(arrays["g"], reduces, stack if derivative == "vjp" else ()),
                    reduces,
                )
            packed = self._new(per_group, stack)
            for bucket, rule in self._each_bucket():
                given = rule.arguments.replaced(
                    {key: self._of(bucket, *each) for key, each in directions.items()}
                )
                derive = getattr(rule.stacked(*stack) if stack else rule, derivative)
                target = self._of(bucket, packed, per_group)
                derive(given, {name[0]: target} if name else target)
            return self._unpack(packed, per_group, self._derived_dtype(*name))
