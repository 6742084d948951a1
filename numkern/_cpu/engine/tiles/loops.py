"""Turn a stage into a routine `(origins, views, lines, width)` that runs it on one tile."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.runtime.compiler import routine
from numkern._cpu.runtime.memory import load_first, load_splat, store_first, write
from numkern._cpu.runtime.tracing import traced
from numkern._ir.stages import Kind
from numkern._lanes.target import lanes
from numkern._lanes.values import FLOAT64, FLOAT_TYPES, Number, Vector, zeros

from .groups import (
    Along,
    Backward,
    Entries,
    Group,
    Mirrored,
    accumulate,
    fetch_ahead,
    fetch_all,
    load,
    new_sum,
    store,
    total,
    without_tail,
)
from .records import read_view


class Role(enum.Enum):
    ABSENT = enum.auto()
    ENTRIES = enum.auto()
    MIRRORED = enum.auto()  # entries whose lanes run backwards in memory
    PER_SLICE = enum.auto()
    CONSTANT = enum.auto()  # its view's offset holds the bits of a float64


class _Tile(NamedTuple):
    origins: Any
    views: Any
    lines: Any
    width: Any


def _several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


@traced
def _values_at(group: Group, operands: tuple[Any, ...], step: Any) -> tuple[Any, ...]:
    fetch_all(step, operands)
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

    def __init__(
        self, takes: tuple[Role, ...], results: tuple[Role, ...], precision: np.dtype, along: bool
    ) -> None:
        self.takes, self.results, self.roles = takes, len(results), takes + results
        self.precision, self.along = precision, along
        self.lanes = lanes(precision)

    def _vectors(self, width: Any) -> Any:
        return (width + (self.lanes - 1)) >> (self.lanes.bit_length() - 1)

    def groups(self, tile: _Tile) -> Any:
        return tile.lines if self.along else self._vectors(tile.width)

    def group(self, tile: _Tile, index: Any) -> Group:
        if self.along:
            backward = Role.MIRRORED in self.roles and Role.ENTRIES not in self.roles
            return (Backward if backward else Along)(self._vectors(tile.width), tile.width)
        return Group(tile.lines, tile.width - index * self.lanes)

    def _entries(self, tile: _Tile, index: Any, number: int) -> Entries:
        address, view = read_view(tile.origins, tile.views, number)
        strides = view.line_stride, view.lane_stride * self.lanes
        between, within = strides if self.along else strides[::-1]
        kind = Mirrored if self.roles[number] is Role.MIRRORED else Entries
        return kind(
            address + index * between, within, view.ahead, zeros(index.builder, self.precision).like(-inf)
        )

    def _slice_address(self, tile: _Tile, index: Any, number: int) -> Any:
        slices = 1 if self.along else self.lanes
        return read_view(tile.origins, tile.views, number)[0] + index * (slices * self.precision.itemsize)

    def _per_slice(self, tile: _Tile, index: Any, number: int) -> Vector:
        address, zero = self._slice_address(tile, index, number), zeros(index.builder, self.precision)
        return (
            load_splat(address, zero)
            if self.along
            else load_first(address, self.group(tile, index).width, zero)
        )

    def _constant(self, tile: _Tile, index: Any, number: int) -> Vector:
        builder, bits = index.builder, read_view(tile.origins, tile.views, number)[1].offset
        return zeros(builder, self.precision).like(
            Number(builder, builder.bitcast(bits.llvm, FLOAT_TYPES[FLOAT64]))
        )

    def operands(self, tile: _Tile, index: Any) -> tuple[Any, ...]:
        find = {
            Role.ENTRIES: self._entries,
            Role.MIRRORED: self._entries,
            Role.PER_SLICE: self._per_slice,
            Role.CONSTANT: self._constant,
        }
        return tuple(
            None if role is Role.ABSENT else find[role](tile, index, k) for k, role in enumerate(self.takes)
        )

    def targets(self, tile: _Tile, index: Any) -> tuple[Entries, ...]:
        return tuple(self._entries(tile, index, len(self.takes) + k) for k in range(self.results))

    def sums(self, group: Group) -> tuple[Any, ...]:
        return (new_sum(group, zeros(group.steps.builder, self.precision)),) * self.results

    def deposit(self, tile: _Tile, index: Any, results: Any) -> None:
        for k, result in enumerate(_several(results)):
            address = self._slice_address(tile, index, len(self.takes) + k)
            if self.along:
                write(address, result.pick([0]).llvm)
            else:
                store_first(address, self.group(tile, index).width, result)


def _loops(function: Any, binding: _Binding) -> dict[Kind, Callable[..., int]]:
    # Numba takes functions, but not bound methods.
    groups_in = traced(lambda tile: binding.groups(tile))
    group_at = traced(lambda tile, index: binding.group(tile, index))
    operands_at = traced(lambda tile, index: binding.operands(tile, index))
    targets_at = traced(lambda tile, index: binding.targets(tile, index))
    new_sums = traced(lambda group: binding.sums(group))
    deposit = traced(lambda tile, index, results: binding.deposit(tile, index, results))

    def entrywise(origins: int, views: int, lines: int, width: int) -> int:
        tile = _Tile(origins, views, lines, width)
        for index in range(groups_in(tile)):
            group, operands, targets = (
                group_at(tile, index),
                operands_at(tile, index),
                targets_at(tile, index),
            )
            for step in range(group.steps):
                _store_each(group, targets, step, function(*_values_at(group, operands, step)))
        return 0

    def summed(origins: int, views: int, lines: int, width: int) -> int:
        tile = _Tile(origins, views, lines, width)
        for index in range(groups_in(tile)):
            group, operands = group_at(tile, index), operands_at(tile, index)
            sums = new_sums(group)
            for step in range(group.steps):
                sums = _accumulate_each(group, sums, step, function(*_values_at(group, operands, step)))
            deposit(tile, index, _total_each(group, sums))
        return 0

    def slicewise(origins: int, views: int, lines: int, width: int) -> int:
        tile = _Tile(origins, views, lines, width)
        for index in range(groups_in(tile)):
            deposit(tile, index, function(*operands_at(tile, index)))
        return 0

    def fold(origins: int, views: int, lines: int, width: int) -> int:
        tile = _Tile(origins, views, lines, width)
        for index in range(groups_in(tile)):
            deposit(tile, index, function(group_at(tile, index), *operands_at(tile, index)))
        return 0

    return {Kind.ENTRYWISE: entrywise, Kind.SUMMED: summed, Kind.SLICEWISE: slicewise, Kind.FOLD: fold}


@functools.cache
def stage_routine(
    kind: Kind,
    function: Any,
    takes: tuple[Role, ...],
    results: tuple[Role, ...],
    precision: np.dtype,
    along: bool,
) -> int:
    """Each direction has its own code: along a slice, a per-slice value needs only one register."""
    loop = _loops(function, _Binding(takes, results, precision, along))[kind]
    return routine(loop, function.__module__, function.__qualname__, takes, results, precision, along).address
