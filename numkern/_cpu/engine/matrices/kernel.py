"""The loop around a formula: find each piece's items, fill the buffers, and empty them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import inline, routine
from numkern._cpu.runtime.memory import read_word
from numkern._cpu.runtime.native import WORD, allocate, array_data, invoke, read_fields, release
from numkern._cpu.runtime.tracing import traced
from numkern._ir.matrices import MatrixWork, parse_cores
from numkern._ir.slices import Launcher
from numkern._lanes import Vector
from numkern._lanes.values import Word, branch, counted

from ..formats import read_as, write_as
from .buffers import gather, item_addresses, scatter
from .schedule import Job, Place, schedule
from .views import ENTRY_BYTES, Form, View


class _Role(NamedTuple):
    form: Form
    dtype: np.dtype | None  # in its array; None for scratch
    written: bool


def _place(job: Job, index: int) -> Place:
    return read_fields(Place, job.places + index * len(Place._fields) * WORD)


def _view(form: Form, place: Place, address: Word, space: Word) -> View:
    shape, core = (place.rows, place.columns), slice(2 - form.ndim, None)
    if form.shared is not None:
        return View.at(form, address, shape[core], (place.row_stride, place.column_stride)[core])
    strides = [place.columns * ENTRY_BYTES, ENTRY_BYTES]
    return View.at(form, space + place.buffer, shape[core], strides[core])


def _move(place: Place, address: Word, space: Word, count: Word) -> None:
    invoke(place.mover, (address, space + place.buffer, count, place.runs))


def _load_number(role: _Role, place: Place, address: Word, count: Word) -> Vector:
    form, lanes = role.form, role.form.lanes
    assert role.dtype is not None
    if form.shared is not None:
        return read_as(address, 1, role.dtype, form.precision).pick([0] * lanes)
    return gather(item_addresses(address, place.lane_stride, 0, count, lanes), role.dtype, form.precision)


def _store_number(form: Form, place: Place, address: Word, count: Word, x: Vector) -> None:
    if form.shared is not None:
        write_as(address, x.pick([0]), x.dtype)
        return
    branch(
        count < form.lanes,
        lambda: scatter(item_addresses(address, place.lane_stride, 0, count, form.lanes), x, x.dtype),
        lambda: scatter(tuple(address + k * place.lane_stride for k in range(form.lanes)), x, x.dtype),
    )


def _driver(formula: Callable[..., Any], roles: tuple[_Role, ...], constants: int) -> Callable[..., int]:
    precision, lanes = roles[0].form.precision, roles[0].form.lanes
    operands = sum(role.dtype is not None for role in roles)

    @traced
    def open_job(address: Any) -> Job:
        return read_fields(Job, address)

    @traced
    def locate(job: Job, arrays: Any, group: Any, outer: Any) -> tuple[Word, ...]:
        """Each operand's address at the first step."""

        def along_axis(axis: Word, rest: Word, *addresses: Word) -> tuple[Word, ...]:
            row = job.outer_axes + axis * (1 + operands) * WORD
            rest, index = divmod(rest, read_word(row))
            return rest, *(at + index * read_word(row + (1 + k) * WORD) for k, at in enumerate(addresses))

        firsts = [array_data(arrays, k) + group * lanes * _place(job, k).lane_stride for k in range(operands)]
        return counted(job.outer_rank, (outer, *firsts), along_axis)[1:]

    @traced
    def fill(job: Job, origins: Any, step: Any, count: Any, space: Any) -> tuple[Any, ...]:
        """The formula's arguments."""
        arguments: list[Any] = []
        for k, role in enumerate(roles):
            place = _place(job, k)
            address = origins[k] + step * place.step_stride if k < operands else space
            if role.form.ndim:
                if role.form.shared is None and not role.written:
                    with step.builder.if_then((step.equals(0) | ~place.step_stride.equals(0)).llvm):
                        _move(place, address, space, count)
                arguments.append(_view(role.form, place, address, space))
            elif not role.written:
                arguments.append(_load_number(role, place, address, count))
        numbers = (read_as(job.constants + k * WORD, 1, precision, precision) for k in range(constants))
        return *arguments, *(number.pick([0] * lanes) for number in numbers)

    @traced
    def empty(job: Job, origins: Any, step: Any, count: Any, space: Any, number: Any) -> None:
        for k, role in enumerate(roles[:operands]):
            place = _place(job, k)
            if role.written and not role.form.ndim:
                _store_number(role.form, place, origins[k] + step * place.step_stride, count, number)
            elif role.written and role.form.shared is None:
                _move(place, origins[k] + step * place.step_stride, space, count)

    def matrices(address: int, arrays: int, start: int, stop: int) -> int:
        job = open_job(address)
        memory = allocate(job.space_bytes)
        if memory == 0:
            return 1
        space, groups = memory + (-memory & (ENTRY_BYTES - 1)), (job.lane_extent + lanes - 1) // lanes
        outer, group = start // groups, start % groups
        for _ in range(start, stop):
            origins, count = locate(job, arrays, group, outer), min(job.lane_extent - group * lanes, lanes)
            for step in range(job.steps):
                empty(job, origins, step, count, space, formula(*fill(job, origins, step, count, space)))
            outer, group = (outer, group + 1) if group + 1 < groups else (outer + 1, 0)
        release(memory)
        return 0

    return matrices


class MatrixKernel:
    def __init__(self, formula: Callable[..., Any], scratch: str) -> None:
        self._formula, self._scratch = inline(formula), parse_cores(scratch)
        self._task = functools.cache(self._compile)

    def _compile(self, kernel: str, roles: tuple[_Role, ...], constants: int) -> int:
        return routine(_driver(self._formula, roles, constants), kernel, roles).address

    def plan(self, work: MatrixWork) -> Launcher:
        job, pieces, sharing = schedule(work, work.shapes_of(self._scratch))
        roles = []
        for operand, shared in zip(work.operands, sharing, strict=True):
            dtype, widened = operand.dtype, operand.dtype != work.precision
            form = Form(work.precision, len(operand.core), dtype if shared else None, widened)
            roles.append(_Role(form, dtype, operand.written))
        roles += [_Role(Form(work.precision, len(core), None), None, True) for core in self._scratch]
        # A product takes about a quarter of the time of the exp that the launcher counts in.
        nbytes = work.items * sum(operand.size for operand in work.operands) * work.precision.itemsize // 4
        task = self._task(work.kernel, tuple(roles), len(work.constants))
        return parallel.launcher(task, job, pieces, nbytes)


def matrix_kernel(scratch: str = "") -> Callable[[Callable[..., Any]], MatrixKernel]:
    """Make a kernel of a formula, which also takes the cores `scratch`, such as "(d),(r,r)"."""
    return functools.partial(MatrixKernel, scratch=scratch)
