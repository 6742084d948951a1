"""Run all of a kernel's stages on runs of unequal lengths, with no copy that leaves the cache.

A long run is taken where it lies. Short ones are transposed into buffers, a run to a lane, because adding up
across the lanes would cost more than all the rest of their work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._ir.placeholders import OpenLauncher, Placeholder
from numkern._ir.runs import SHORT_RUN, RunOperand, RunPass, RunTables, RunWork
from numkern._ir.slices import Launcher
from numkern._ir.stages import Kernel, Way
from numkern._lanes import Mask, Vector, select
from numkern._lanes.statements import Variable, repeat_while, rolled, steps, when
from numkern._lanes.values import Word, branch, zeros

from ..runtime import parallel
from ..runtime.compiler import traced_task
from ..runtime.memory import CACHE_LINE, load_first, load_splat, on_stack, prefetch_line, store_first
from ..runtime.native import Table, Words, array_data, read_fields, release, work_space
from .linked.whole import run_stages
from .matrices.buffers import gather, scatter
from .parts import Adjacent, Entries, Mirrored, Part
from .transposing import joined, transpose_parts

_LANES, _SIDE = 16, 8  # short runs at a time, and entries of each that are transposed at a time


class _RunJob(NamedTuple):
    entries: Any
    runs: Any
    pieces: Any
    longest: Any


class _Variant(NamedTuple):
    """Everything about a `RunWork` that the code depends on."""

    kernel: Kernel
    precision: np.dtype
    operands: tuple[RunOperand, ...]
    passes: tuple[RunPass, ...]


class _Run(NamedTuple):
    addresses: list[Word]  # for each operand
    length: Word


def _are_tiny(runs: list[_Run]) -> Mask:
    """Whether to move their entries one by one, which needs no masks. The runs are sorted by length."""
    return runs[0].length.equals(runs[-1].length) & (runs[0].length < _SIDE)


class _Stages:
    def __init__(self, work: _Variant) -> None:
        *self._inputs, self._result = work.operands
        self._precision, self._passes = work.precision, []
        self.kept = [name for each in work.passes[:-1] for name in each.makes]
        entries = [each.name for each in work.operands if not each.per_run] + self.kept
        given = [each.name for each in self._inputs]
        for each in work.passes:
            self._passes.append((each, work.kernel.resolve(given, each.makes, entries, Way.APART)))
            given += each.makes

    def _run(
        self, part: Part, numbers: dict[str, Vector], places: dict[str, Word], entries: Callable[..., Entries]
    ) -> None:
        """`entries(place, backward)` gives access to what lies at one of the `places`."""
        for (makes, backward), stages in self._passes:
            given = {name: entries(place, backward) for name, place in places.items()}
            targets = {name: given.pop(name) for name in makes}
            run_stages(part, stages, {**numbers, **given}, targets)

    def on_long(self, run: _Run, spare: dict[str, Word]) -> None:
        """`spare` has room for each result that is `kept`."""
        zero, size = zeros(run.length.builder, self._precision), self._precision.itemsize

        def entries(first: Word, backward: bool) -> Entries:
            stride = zero.lanes * size
            return Mirrored(first + (run.length - 1) * size, -stride) if backward else Adjacent(first, stride)

        places = {
            each.name: at for each, at in zip((*self._inputs, self._result), run.addresses, strict=True)
        }
        numbers = {name: load_splat(places.pop(name), zero) for name, per_run in self._inputs if per_run}
        self._run(Part.along(zero, run.length), numbers, places | spare, entries)

    def on_short(self, runs: list[_Run], spare: dict[str, Word]) -> None:
        """The last is the longest."""
        longest, precision, stride = runs[-1].length, self._precision, _LANES * self._precision.itemsize
        zero = zeros(longest.builder, precision).pick([0] * _LANES)
        part, room = Part(zero, longest, longest.like(_LANES), False), ir.ArrayType(zero.llvm.type, SHORT_RUN)

        def entries(first: Word, backward: bool = False) -> Adjacent:
            return Adjacent(first + (longest - 1) * stride, -stride) if backward else Adjacent(first, stride)

        numbers, places = {}, {self._result.name: on_stack(zero.builder, room)}
        for k, (name, per_run) in enumerate(self._inputs):
            if per_run:
                numbers[name] = gather(tuple(run.addresses[k] for run in runs), precision, precision)
            else:
                places[name] = on_stack(zero.builder, room)
                self._move_in(part, runs, k, entries(places[name]), padding=0 if k else -inf)
        self._run(part, numbers, places | spare, entries)
        result = entries(places[self._result.name])
        if self._result.per_run:
            scatter(tuple(run.addresses[-1] for run in runs), result.read(part, longest.like(0)), precision)
        else:
            self._move_out(part, runs, result)

    def _stretches(self, runs: list[_Run], operand: int, step: Word) -> Iterator[tuple[Word, Word]]:
        """Where each run's entries from `step` on are, and how many."""
        for run in runs:
            yield run.addresses[operand] + step * self._precision.itemsize, run.length - step

    def _singly(self, runs: list[_Run], operand: int) -> Iterator[tuple[Word, tuple[Word, ...]]]:
        """For a `for` statement over the steps of runs of one length, with each run's address there."""
        for step in rolled(runs[0].length):
            yield step, tuple(run.addresses[operand] + step * self._precision.itemsize for run in runs)

    def _move_in(self, part: Part, runs: list[_Run], operand: int, buffer: Adjacent, padding: float) -> None:
        with when(are_tiny := _are_tiny(runs)):
            for step, addresses in self._singly(runs, operand):
                buffer.write(part, step, gather(addresses, self._precision, self._precision))
        fill = part.zero.pick(range(_SIDE)).like(padding)
        for step in steps(0, select(are_tiny, 0, part.steps), _SIDE):
            rows = [load_first(*stretch, fill) for stretch in self._stretches(runs, operand, step)]
            for k, x in enumerate(transpose_parts([joined(rows[k::_SIDE]) for k in range(_SIDE)])):
                buffer.write(part, step + k, x)

    def _move_out(self, part: Part, runs: list[_Run], buffer: Adjacent) -> None:
        with when(are_tiny := _are_tiny(runs)):
            for step, addresses in self._singly(runs, -1):
                scatter(addresses, buffer.read(part, step), self._precision)
        for step in steps(0, select(are_tiny, 0, part.steps), _SIDE):
            rows = transpose_parts([buffer.read(part, step + k) for k in range(_SIDE)])
            for lane, stretch in enumerate(self._stretches(runs, -1, step)):
                first = lane - lane % _SIDE
                store_first(*stretch, rows[lane % _SIDE].pick(range(first, first + _SIDE)))


@functools.cache
def _task(variant: _Variant) -> int:
    stages, precision, operands = _Stages(variant), variant.precision, variant.operands

    def runs(address: Word, arrays: Word, start: Word, stop: Word) -> None:
        job, tables = read_fields(_RunJob, address), len(RunTables._fields) - 1
        bounds, order, firsts = (Words(array_data(arrays, k)) for k in range(tables))
        origins = [array_data(arrays, tables + k) for k in range(len(operands))]
        room = (job.longest + _LANES * SHORT_RUN) * precision.itemsize
        memory = work_space(len(stages.kept) * room + 1)
        spare = {name: memory + k * room for k, name in enumerate(stages.kept)}

        def run_at(row: Word, place: Word) -> _Run:
            run = order[place]
            first = bounds[run]
            offsets = [
                row * job.runs + run if each.per_run else row * job.entries + first for each in operands
            ]
            addresses = [
                at + offset * precision.itemsize for at, offset in zip(origins, offsets, strict=True)
            ]
            return _Run(addresses, bounds[run + 1] - first)

        def fetch(row: Word, first: Word, stop: Word, count: Word) -> None:
            """Short runs are taken out of order, where the processor cannot foresee them."""
            low, high = ((row * job.entries + entry) * precision.itemsize for entry in (first, stop))
            with when(stop - first < count * SHORT_RUN):
                for at in (at for at, each in zip(origins, operands, strict=True) if not each.per_run):
                    for offset in steps(low, high, CACHE_LINE):
                        prefetch_line(at + offset, level=1)

        def take(row: Word, place: Word, end: Word) -> Word:
            """Some runs from `place` on. Lanes past the end repeat the last one."""

            def long() -> Word:
                stages.on_long(run_at(row, place), spare)
                return place + 1

            def short() -> Word:
                stages.on_short([run_at(row, (place + lane).minimum(last)) for lane in range(_LANES)], spare)
                return last + 1

            last = (place + _LANES).minimum(end) - 1
            return branch(run_at(row, last).length > SHORT_RUN, long, short)

        for number in steps(start, stop):
            row, piece = divmod(number, job.pieces)
            place, end = Variable(firsts[piece]), firsts[piece + 1]
            fetch(row, bounds[place.value], bounds[end], end - place.value)
            for _ in repeat_while(address.builder, lambda: place.value < end):  # noqa: B023 (called at once)
                place.value = take(row, place.value, end)
        release(memory)

    return traced_task(runs, f"{variant.kernel.name}.runs", variant)


@functools.lru_cache
def _plan_any_size(variant: _Variant) -> OpenLauncher:
    """On one thread. A launch's numbers are the fields of a `_RunJob`, and then all the rows' pieces."""
    *job, pieces = (Placeholder(1, k) for k in range(len(_RunJob._fields) + 1))
    return parallel.launcher(_task(variant), Table([job]), pieces, 0)


def plan_runs(work: RunWork) -> Launcher:
    variant = _Variant(work.kernel, work.precision, work.operands, work.passes)
    job, pieces = _RunJob(work.entries, work.runs, work.pieces, work.longest), work.rows * work.pieces
    if (nbytes := work.rows * (work.entries + work.runs) * work.precision.itemsize) < parallel.SERIAL_BYTES:
        return functools.partial(_plan_any_size(variant), *job, pieces)
    return parallel.launcher(_task(variant), Table([job]), pieces, nbytes)
