"""Turn a stage into a routine `(origins, views, lines, width)` that runs it on one tile."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np

from numkern._cpu.kernels.scans import run_scan
from numkern._cpu.runtime.compiler import traced_routine
from numkern._cpu.runtime.memory import load_first, load_splat, store_first, write
from numkern._ir.stages import Kind, Stage, several
from numkern._lanes.values import FLOAT64, FLOAT_TYPES, Number, Vector, Word, each, zeros

from ..parts import Adjacent, Mirrored, Part, vectors_in
from .records import read_view


class Role(enum.Enum):
    ABSENT = enum.auto()
    ENTRIES = enum.auto()
    MIRRORED = enum.auto()  # entries whose lanes run backwards in memory
    PER_SLICE = enum.auto()
    CONSTANT = enum.auto()  # its view's offset holds the bits of a float64


def _operand(role: Role, part: Part, index: Word, address: Word, view: Any) -> Any:
    """In part number `index` of a tile. For a value that each slice has one of, its address."""
    zero = part.zero
    if role is Role.CONSTANT:
        return zero.like(Number(zero.builder, zero.builder.bitcast(view.offset.llvm, FLOAT_TYPES[FLOAT64])))
    if role is Role.PER_SLICE:
        return address + index * ((1 if part.horizontal else zero.lanes) * zero.dtype.itemsize)
    strides = view.line_stride, view.lane_stride * zero.lanes
    between, within = strides if part.horizontal else strides[::-1]
    kind = Mirrored if role is Role.MIRRORED else Adjacent
    return None if role is Role.ABSENT else kind(address + index * between, within, view.ahead)


def _loaded(part: Part, operand: Any) -> Any:
    if not isinstance(operand, Word):
        return operand
    return load_splat(operand, part.zero) if part.horizontal else load_first(operand, part.width, part.zero)


def _run(stage: Stage, part: Part, taken: list[Any], made: list[Any]) -> None:
    """A scan takes its carry, its operands and its targets, and makes the next carry."""
    if stage.kind is Kind.ELEMENTWISE:
        return part.store(stage.formula, taken, made)
    results: tuple[Vector, ...]
    if stage.kind is Kind.SCAN:
        first, end = len(made), len(made) + len(stage.takes)
        results = run_scan(part, stage, tuple(taken[:first]), taken[first:end], taken[end:])
    else:
        results = several(
            stage.formula(*taken) if stage.kind is Kind.SLICEWISE else stage.formula(part, *taken)
        )
    for address, result in zip(made, results, strict=True):
        if part.horizontal:
            write(address, result.pick([0]).llvm)
        else:
            store_first(address, part.width, result)


def stage_routine(
    stage: Stage,
    takes: tuple[Role, ...],
    makes: tuple[Role, ...],
    precision: np.dtype,
    lanes: int,
    horizontal: bool,
) -> int:
    """Each direction has its own code: along a slice, a per-slice value needs only one register."""
    roles = takes + makes
    backward = Role.MIRRORED in roles and Role.ENTRIES not in roles

    def on_tile(origins: Word, views: Word, lines: Word, width: Word) -> None:
        zero, located = zeros(width.builder, precision, lanes), functools.partial(read_view, origins, views)
        for index in each(lines if horizontal else vectors_in(width, zero.lanes)):
            if horizontal:
                part = Part.along(zero, width, backward)
            else:
                part = Part(zero, lines, width - index * zero.lanes, horizontal=False)
            operands = [_operand(role, part, index, *located(k)) for k, role in enumerate(roles)]
            _run(
                stage, part, [_loaded(part, each) for each in operands[: len(takes)]], operands[len(takes) :]
            )

    return traced_routine(
        on_tile,
        stage.label,
        stage.formula,
        stage.kind,
        stage.sums,
        takes,
        makes,
        precision,
        lanes,
        horizontal,
    ).address
