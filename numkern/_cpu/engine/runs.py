"""Run all of a kernel's stages on runs of unequal lengths, with no copy that leaves the cache.

A long run is taken where it lies. Short ones are transposed into buffers, a run to a lane, because adding up
across the lanes would cost more than all the rest of their work.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._ir.runs import SHORT_RUN, RunOperand, Runs, RunWork
from numkern._ir.slices import Launcher
from numkern._ir.stages import Kernel
from numkern._lanes import Vector
from numkern._lanes.statements import Variable, repeat_while, steps, when
from numkern._lanes.values import Word, branch, zeros

from ..runtime import parallel
from ..runtime.compiler import traced_routine
from ..runtime.memory import CACHE_LINE, load_first, load_splat, on_stack, prefetch_line, store_first
from ..runtime.native import Table, Words, array_data, read_fields
from .linked.whole import run_stages
from .matrices.buffers import gather, joined, scatter, transpose_parts
from .parts import Adjacent, Part

_LANES, _SIDE = 16, 8  # short runs at a time, and entries of each that are transposed at a time


class _Job(NamedTuple):
    entries: Any
    runs: Any
    pieces: Any


class _Run(NamedTuple):
    addresses: list[Word]  # for each operand
    length: Word


class _Stages:
    def __init__(self, kernel: Kernel, precision: np.dtype, operands: tuple[RunOperand, ...]) -> None:
        *self._inputs, self._result = operands
        self._precision, entries = precision, [each.name for each in operands if not each.per_run]
        given = [each.name for each in self._inputs]
        self._stages = kernel.resolve(given, [self._result.name], entries, whole=True)

    def on_long(self, run: _Run) -> None:
        zero = zeros(run.length.builder, self._precision)
        *sources, target = (Adjacent(at, zero.lanes * self._precision.itemsize) for at in run.addresses)
        given = {
            name: load_splat(source.address, zero) if per_run else source
            for (name, per_run), source in zip(self._inputs, sources, strict=True)
        }
        run_stages(Part.along(zero, run.length), self._stages, given, target, self._result.name)

    def on_short(self, runs: list[_Run]) -> None:
        """The last is the longest."""
        longest, precision = runs[-1].length, self._precision
        zero = zeros(longest.builder, precision).pick([0] * _LANES)
        part = Part(zero, longest, longest.like(_LANES), False)
        given: dict[str, Any] = {}
        for k, (name, per_run) in enumerate(self._inputs):
            if per_run:
                given[name] = gather(tuple(run.addresses[k] for run in runs), precision, precision)
            else:
                given[name] = self._buffer(zero)
                self._move_in(part, runs, k, given[name], padding=0 if k else -inf)
        run_stages(part, self._stages, given, result := self._buffer(zero), self._result.name)
        if self._result.per_run:
            scatter(tuple(run.addresses[-1] for run in runs), result.read(part, longest.like(0)), precision)
        else:
            self._move_out(part, runs, result)

    def _buffer(self, zero: Vector) -> Any:
        room = on_stack(zero.builder, ir.ArrayType(zero.llvm.type, SHORT_RUN))
        return Adjacent(room, _LANES * self._precision.itemsize)

    def _stretches(self, runs: list[_Run], operand: int, step: Word) -> Iterator[tuple[Word, Word]]:
        """Where each run's entries from `step` on are, and how many."""
        for run in runs:
            yield run.addresses[operand] + step * self._precision.itemsize, run.length - step

    def _move_in(self, part: Part, runs: list[_Run], operand: int, buffer: Adjacent, padding: float) -> None:
        fill = part.zero.pick(range(_SIDE)).like(padding)
        for step in steps(0, part.steps, _SIDE):
            rows = [load_first(*stretch, fill) for stretch in self._stretches(runs, operand, step)]
            for k, x in enumerate(transpose_parts([joined(rows[k::_SIDE]) for k in range(_SIDE)])):
                buffer.write(part, step + k, x)

    def _move_out(self, part: Part, runs: list[_Run], buffer: Adjacent) -> None:
        for step in steps(0, part.steps, _SIDE):
            rows = transpose_parts([buffer.read(part, step + k) for k in range(_SIDE)])
            for lane, stretch in enumerate(self._stretches(runs, -1, step)):
                first = lane - lane % _SIDE
                store_first(*stretch, rows[lane % _SIDE].pick(range(first, first + _SIDE)))


@functools.cache
def _task(kernel: Kernel, precision: np.dtype, operands: tuple[RunOperand, ...]) -> int:
    stages = _Stages(kernel, precision, operands)

    def runs(address: Word, arrays: Word, start: Word, stop: Word) -> None:
        job, tables = read_fields(_Job, address), len(Runs._fields)
        bounds, order, firsts = (Words(array_data(arrays, k)) for k in range(tables))
        origins = [array_data(arrays, tables + k) for k in range(len(operands))]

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
                        prefetch_line(at + offset)

        def take(row: Word, place: Word, end: Word) -> Word:
            """Some runs from `place` on. Lanes past the end repeat the last one."""

            def long() -> Word:
                stages.on_long(run_at(row, place))
                return place + 1

            def short() -> Word:
                stages.on_short([run_at(row, (place + lane).minimum(last)) for lane in range(_LANES)])
                return last + 1

            last = (place + _LANES).minimum(end) - 1
            after: Word = branch(run_at(row, last).length > SHORT_RUN, long, short)
            return after

        for number in steps(start, stop):
            row, piece = divmod(number, job.pieces)
            place, end = Variable(firsts[piece]), firsts[piece + 1]
            fetch(row, bounds[place.value], bounds[end], end - place.value)
            for _ in repeat_while(address.builder, lambda: place.value < end):  # noqa: B023 (called at once)
                place.value = take(row, place.value, end)

    return traced_routine(runs, f"{kernel.name}.runs", precision, operands).address


def plan_runs(work: RunWork) -> Launcher:
    task, job = _task(work.kernel, work.precision, work.operands), _Job(work.entries, work.runs, work.pieces)
    nbytes = work.rows * (work.entries + work.runs) * work.precision.itemsize
    return parallel.launcher(task, Table([job]), work.rows * work.pieces, nbytes)
