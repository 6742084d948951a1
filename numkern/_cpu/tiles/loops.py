"""Turn a stage into a routine `(origins, views, lines, width, along)` that runs it on one tile."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from ..._stages import Kind
from ..compiler import routine
from ..simd import select
from ..simd.memory import load_first, load_splat, store_first, write
from ..simd.target import lanes
from ..simd.tracing import traced
from ..simd.values import FLOAT64, FLOAT_TYPES, Number, Vector, branch, zeros
from .groups import Entries, Group, accumulate, fetch_ahead, load, new_sum, store, total, without_tail
from .records import read_view


class Role(enum.Enum):
    ABSENT = enum.auto()
    ENTRIES = enum.auto()
    PER_SLICE = enum.auto()
    CONSTANT = enum.auto()  # its view's offset holds the bits of a float64


def _several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


@traced
def _values_at(group: Group, operands: tuple[Any, ...], step: Any) -> tuple[Any, ...]:
    for operand in operands:
        if isinstance(operand, Entries):
            fetch_ahead(operand, step)
    return tuple(
        load(group, operand, step) if isinstance(operand, Entries) else operand for operand in operands
    )


@traced
def _store_each(group: Group, targets: tuple[Entries, ...], step: Any, results: Any) -> None:
    for target, result in zip(targets, _several(results), strict=True):
        fetch_ahead(target, step)
        store(group, target, step, result)


@traced
def _accumulate_each(group: Group, sums: tuple[Any, ...], step: Any, terms: Any) -> tuple[Any, ...]:
    pairs = zip(sums, _several(terms), strict=True)
    return tuple(accumulate(running, step, without_tail(group, step, term)) for running, term in pairs)


@traced
def _total_each(group: Group, sums: tuple[Any, ...]) -> tuple[Vector, ...]:
    return tuple(total(group, running) for running in sums)


class _Binding:
    """Traced code that finds a stage's operands and results in group number `index` of a tile."""

    def __init__(self, takes: tuple[Role, ...], results: int, precision: np.dtype) -> None:
        self.takes, self.results, self.precision = takes, results, precision
        self.lanes = lanes(precision)

    def group(self, tile: Any, index: Any) -> Group:
        _, _, lines, width, along = tile
        vectors = (width + (self.lanes - 1)) >> (self.lanes.bit_length() - 1)
        left = select(along > 0, width, width - index * self.lanes)
        return Group(select(along > 0, vectors, lines), left, along * self.lanes)

    def _entries(self, tile: Any, index: Any, number: int) -> Entries:
        address, view = read_view(tile[0], tile[1], number)
        along, vector_stride = tile[4] > 0, view.lane_stride * self.lanes
        start = address + index * select(along, view.line_stride, vector_stride)
        missing = zeros(index.builder, self.precision).like(-inf)
        return Entries(start, select(along, vector_stride, view.line_stride), view.ahead, missing)

    def _slice_address(self, tile: Any, index: Any, number: int) -> Any:
        size = self.precision.itemsize
        return read_view(tile[0], tile[1], number)[0] + index * (
            self.lanes * size - tile[4] * (self.lanes - 1) * size
        )

    def _per_slice(self, tile: Any, index: Any, number: int) -> Any:
        address, zero = self._slice_address(tile, index, number), zeros(index.builder, self.precision)
        left = self.group(tile, index).width
        return branch(tile[4] > 0, lambda: load_splat(address, zero), lambda: load_first(address, left, zero))

    def _constant(self, tile: Any, index: Any, number: int) -> Vector:
        builder, bits = index.builder, read_view(tile[0], tile[1], number)[1].offset
        return zeros(builder, self.precision).like(
            Number(builder, builder.bitcast(bits.llvm, FLOAT_TYPES[FLOAT64]))
        )

    def operands(self, tile: Any, index: Any) -> tuple[Any, ...]:
        find = {
            Role.ENTRIES: self._entries,
            Role.PER_SLICE: self._per_slice,
            Role.CONSTANT: self._constant,
            Role.ABSENT: lambda *_: None,
        }
        return tuple(find[role](tile, index, number) for number, role in enumerate(self.takes))

    def targets(self, tile: Any, index: Any) -> tuple[Entries, ...]:
        return tuple(self._entries(tile, index, len(self.takes) + k) for k in range(self.results))

    def sums(self, index: Any) -> tuple[Any, ...]:
        return (new_sum(zeros(index.builder, self.precision)),) * self.results

    def deposit(self, tile: Any, index: Any, results: Any) -> None:
        left = self.group(tile, index).width
        for k, result in enumerate(_several(results)):
            address = self._slice_address(tile, index, len(self.takes) + k)
            one = functools.partial(write, address, result.pick([0]).llvm)
            branch(tile[4] > 0, one, functools.partial(store_first, address, left, result))


def _loops(function: Any, binding: _Binding) -> dict[Kind, Callable[..., int]]:
    # Numba takes functions, but not bound methods.
    group_at = traced(lambda tile, index: binding.group(tile, index))
    operands_at = traced(lambda tile, index: binding.operands(tile, index))
    targets_at = traced(lambda tile, index: binding.targets(tile, index))
    new_sums = traced(lambda index: binding.sums(index))
    deposit = traced(lambda tile, index, results: binding.deposit(tile, index, results))
    per_vector = binding.lanes

    def entrywise(origins: int, views: int, lines: int, width: int, along: int) -> int:
        tile = origins, views, lines, width, along
        for index in range(lines if along else (width + per_vector - 1) // per_vector):
            group, operands, targets = (
                group_at(tile, index),
                operands_at(tile, index),
                targets_at(tile, index),
            )
            for step in range(group.steps):
                _store_each(group, targets, step, function(*_values_at(group, operands, step)))
        return 0

    def summed(origins: int, views: int, lines: int, width: int, along: int) -> int:
        tile = origins, views, lines, width, along
        for index in range(lines if along else (width + per_vector - 1) // per_vector):
            group, operands, sums = group_at(tile, index), operands_at(tile, index), new_sums(index)
            for step in range(group.steps):
                sums = _accumulate_each(group, sums, step, function(*_values_at(group, operands, step)))
            deposit(tile, index, _total_each(group, sums))
        return 0

    def slicewise(origins: int, views: int, lines: int, width: int, along: int) -> int:
        tile = origins, views, 1, width, 0
        for index in range((width + per_vector - 1) // per_vector):
            deposit(tile, index, function(*operands_at(tile, index)))
        return 0

    def fold(origins: int, views: int, lines: int, width: int, along: int) -> int:
        tile = origins, views, lines, width, along
        for index in range(lines if along else (width + per_vector - 1) // per_vector):
            deposit(tile, index, function(group_at(tile, index), *operands_at(tile, index)))
        return 0

    return {Kind.ENTRYWISE: entrywise, Kind.SUMMED: summed, Kind.SLICEWISE: slicewise, Kind.FOLD: fold}


@functools.cache
def stage_routine(
    kind: Kind, function: Any, takes: tuple[Role, ...], results: int, precision: np.dtype
) -> int:
    loop = _loops(function, _Binding(takes, results, precision))[kind]
    return routine(loop, function.__module__, function.__qualname__, takes, precision).address
