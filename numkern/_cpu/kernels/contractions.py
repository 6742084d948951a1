"""The contractions of `_formulas/lazy`, a tile of registers at a time.

The lanes run along the *columns* of the result, which must be adjacent in memory. The operands that have a
line of terms for each column are copied into *panels*, a vector's worth of columns to each. Those that have
one for each *row* are read where they lie. A thread takes a *piece*: some rows, some columns, and a *span* of
the terms. Where the terms make several spans, each span has a result of its own, for the caller to add up.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern._formulas.lazy.contractions import Contraction, finish, weighted_term
from numkern._ir.slices import Launcher, ceil_div
from numkern._ir.stages import Stage
from numkern._lanes import Vector, any_lane, fma, select
from numkern._lanes.statements import Variable, rolled, steps, when
from numkern._lanes.target import REGISTER_BYTES
from numkern._lanes.values import Word, branch, zeros

from ..engine.matrices.buffers import CoreRuns, mover
from ..runtime import memory, parallel
from ..runtime.compiler import traced_task
from ..runtime.native import (
    WORD,
    Table,
    Words,
    array_data,
    invoke,
    read_fields,
    release,
    work_space,
    write_fields,
)

PANEL_BYTES = max(2 * REGISTER_BYTES, 64)  # of one term of a panel
_SUMS = {16: 3, 32: 6, 64: 12}[REGISTER_BYTES]  # vectors of sums that leave registers for a term's operands
_MOST_RUNS = 32  # in one span, since the sums of its runs are added in order
_SHORTEST_SPAN = _DEEPEST = 512
_PACKED_BYTES = 128 * 1024  # a piece's panels stay in the second-level cache
# The rows of a piece share the cost of filling its panels.
_MOST_ROWS, _FEWEST_ROWS = 264, 32
_PIECES = 4 * parallel.CORES  # enough that a piece which is left over costs little

Add = Callable[[Vector, Vector, Vector], Vector]  # `a * b + total`


class Indexing(enum.Enum):
    ROWS = enum.auto()  # a number for each row and term
    COLUMNS = enum.auto()  # a number for each column and term
    ENTRIES = enum.auto()  # a number for each row and column, with adjacent columns
    REPEATED = enum.auto()  # a number for each row, which all its columns share
    RESULT = enum.auto()  # laid out as ENTRIES, once for each span


class Strides(NamedTuple):
    """An operand's, in bytes. For the result, `term` leads from one span's result to the next."""

    row: Any
    column: Any
    term: Any


class ContractionOperand(NamedTuple):
    name: str
    role: Indexing
    strides: Strides
    batch_strides: tuple[int, ...]


class Extents(NamedTuple):
    rows: Any
    columns: Any
    terms: Any


class _ContractionJob(NamedTuple):
    whole: Any  # `Extents`
    piece: Any  # `Extents`
    counts: Any  # `Extents`: how many pieces there are along each
    jumps: Any  # `Extents`: what the next piece along each adds to a piece's number
    item_pieces: Any
    run: Any
    depth: Any  # how many terms the panels hold at a time
    panel_bytes: Any  # of all of one operand's panels
    sums_stride: Any  # from row to row of the sums so far; 0 if a tile is finished before the next begins
    space_bytes: Any
    strides: Any  # `Strides` for each operand
    batch_rank: Any
    batch_axes: Any  # a row for each: its extent, then every operand's stride
    mover: Any


class _Variant(NamedTuple):
    """Everything that the code depends on. The last operand is the result."""

    factors: Stage
    weighted: bool
    precision: np.dtype
    roles: tuple[tuple[str, Indexing], ...]
    height: int  # the rows of a tile


class _TermRun(NamedTuple):
    """Terms that are added in order."""

    start: Word
    length: Word
    place: Word  # where the first term is in the panels


class _Piece:
    """The traced code for one piece."""

    def __init__(self, code: _Variant, job: _ContractionJob, arrays: Word, space: Word, number: Word) -> None:
        self.code, self.job, self.roles, self.size = code, job, dict(code.roles), code.precision.itemsize
        self.zero = zeros(number.builder, code.precision, PANEL_BYTES // self.size)
        self.strides = {name: read_fields(Strides, job.strides, k) for k, name in enumerate(self.roles)}
        whole, piece, counts, jumps = (read_fields(Extents, table) for table in job[:4])
        places = [
            divmod(divmod(number, jump)[0], count)[1] for jump, count in zip(jumps, counts, strict=True)
        ]
        row, column, term = map(operator.mul, places, piece)
        self.rows, self.columns, self.terms = (
            (extent - first).minimum(size)
            for extent, first, size in zip(whole, (row, column, term), piece, strict=True)
        )
        self.origins = self._item(arrays, divmod(number, job.item_pieces)[0])
        for name, strides in self.strides.items():
            along_terms = places[2] if self.roles[name] is Indexing.RESULT else term
            self.origins[name] += row * strides.row + column * strides.column + along_terms * strides.term
        packed = [name for name, role in code.roles if role is Indexing.COLUMNS]
        self.panels = {name: space + k * job.panel_bytes for k, name in enumerate(packed)}
        self.sums = space + len(packed) * job.panel_bytes

    def _item(self, arrays: Word, number: Word) -> dict[str, Word]:
        """Where each operand's matrix starts, for this item of the batch."""
        origins, rest = [Variable(array_data(arrays, k)) for k in range(len(self.roles))], Variable(number)
        for axis in rolled(self.job.batch_rank):
            fields = Words(self.job.batch_axes + axis * (1 + len(origins)) * WORD)
            rest.value, index = divmod(rest.value, fields[0])
            for k, origin in enumerate(origins):
                origin.value += index * fields[1 + k]
        return {name: origin.value for name, origin in zip(self.roles, origins, strict=True)}

    def _panel(self, name: str, column: Word) -> Word:
        return self.panels[name] + column * self.size * self.job.depth

    def _pack(self, name: str, first: Word, count: Word) -> None:
        """Copy `count` terms, from `first` on."""
        strides, lanes = self.strides[name], self.zero.lanes
        start, adjacent = self.origins[name] + first * strides.term, strides.column.equals(self.size)
        with when(adjacent):
            for k in rolled(count):
                for column in steps(0, self.columns, lanes):
                    address = start + k * strides.term + column * self.size
                    entry = memory.load_first(address, self.columns - column, self.zero)
                    memory.write(self._panel(name, column) + k * PANEL_BYTES, entry.llvm)
        with when(~adjacent):
            runs = self.sums - len(CoreRuns._fields) * WORD
            write_fields(runs, CoreRuns(strides.column, 1, 0, count, strides.term))
            for column in steps(0, self.columns, lanes):
                source, width = start + column * strides.column, (self.columns - column).minimum(lanes)
                invoke(self.job.mover, (source, self._panel(name, column), width, runs))

    def _load(self, address: Word) -> Vector:
        return Vector(address.builder, memory.read(address, self.zero.llvm.type))

    def _address(self, name: str, row: Word, column: Word | int) -> Word:
        return self.origins[name] + row * self.strides[name].row + column * self.size

    def _entry(self, name: str | None, row: Word, column: Word, width: Word) -> Vector | None:
        """Of an operand that is like the result."""
        if name and self.roles.get(name) is Indexing.ENTRIES:
            return memory.load_first(self._address(name, row, column), width, self.zero)
        if name and self.roles.get(name) is Indexing.REPEATED:
            return memory.load_splat(self._address(name, row, 0), self.zero)
        return None

    def _add_up(self, rows: list[Word], column: Word, run: _TermRun, add: Add) -> tuple[Vector, ...]:
        """A tile's sums over one run."""
        factors, totals = self.code.factors, [Variable(self.zero) for _ in rows]
        names, width = [name for name in factors.takes if name], self.columns - column
        fixed = [{name: self._entry(name, row, column, width) for name in names} for row in rows]
        for k in rolled(run.length):
            place = (run.place + k) * PANEL_BYTES
            shared = {name: self._load(self._panel(name, column) + place) for name in self.panels}
            for row, own, total in zip(rows, fixed, totals, strict=True):
                known = own | shared
                for name in (name for name in names if self.roles.get(name) is Indexing.ROWS):
                    line = self._address(name, row, 0) + run.start * self.strides[name].term
                    known[name] = memory.load_splat(line + k * self.strides[name].term, self.zero)
                a, b = factors.formula(*map(known.get, names))
                total.value = add(a, b, total.value)
        return tuple(total.value for total in totals)

    def _finish(self, total: Vector, row: Word, column: Word, width: Word) -> None:
        others = [self._entry(name, row, column, width) for name in finish.takes[1:]]
        memory.store_first(self._address("out", row, column), width, finish.formula(total, *others))

    def _tile(self, top: Word, column: Word, run: _TermRun) -> None:
        """The last row stands in for any that the tile lacks."""
        height, lanes = self.code.height, self.zero.lanes
        rows = [(top + i).minimum(self.rows - 1) for i in range(height)]
        add_up = functools.partial(self._add_up, rows, column, run)
        recent = add_up(fma)
        if self.code.weighted:  # only NaN shows that a weight of 0 had something to drop
            probe, quick = functools.reduce(operator.add, recent), recent
            careful = functools.partial(add_up, lambda a, b, total: total + weighted_term.formula(a, b))
            recent = branch(any_lane(probe != probe), careful, lambda: quick, likely=False)
        kept = self.sums + top * self.job.sums_stride + column * self.size * height

        def with_earlier_runs() -> tuple[Vector, ...]:
            return tuple(self._load(kept + i * PANEL_BYTES) + x for i, x in enumerate(recent))

        totals = branch(run.start > 0, with_earlier_runs, lambda: recent)
        is_last = ~(run.start + run.length < self.terms)

        def finish_whole() -> None:
            for i, total in enumerate(totals):
                self._finish(total, top + i, column, column.like(lanes))

        def keep_or_finish_the_edge() -> None:
            for i, total in enumerate(totals):
                memory.write(kept + i * PANEL_BYTES, total.llvm)
            with when(is_last):
                for row in rolled((self.rows - top).minimum(height)):
                    self._finish(
                        self._load(kept + row * PANEL_BYTES), top + row, column, self.columns - column
                    )

        is_whole = (self.rows - top > height - 1) & (self.columns - column > lanes - 1)
        branch(is_last & is_whole, finish_whole, keep_or_finish_the_edge)

    def run(self) -> None:
        end = select(self.terms > 0, self.terms, 1)
        for first in steps(0, end, self.job.depth):
            for name in self.panels:
                self._pack(name, first, (self.terms - first).minimum(self.job.depth))
            for top in steps(0, self.rows, self.code.height):
                for start in steps(first, end.minimum(first + self.job.depth), self.job.run):
                    run = _TermRun(start, (self.terms - start).minimum(self.job.run), start - first)
                    for column in steps(0, self.columns, self.zero.lanes):
                        self._tile(top, column, run)


@functools.cache
def _task(code: _Variant) -> int:
    def contract(address: Word, arrays: Word, start: Word, stop: Word) -> None:
        job = read_fields(_ContractionJob, address)
        space = work_space(job.space_bytes + PANEL_BYTES)
        for number in steps(start, stop):
            _Piece(code, job, arrays, (space + (PANEL_BYTES - 1)) & -PANEL_BYTES, number).run()
        release(space)

    return traced_task(contract, code.factors.label, code)


def _rounded_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def _even(extent: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most`."""
    return _rounded_up(ceil_div(max(extent, 1), ceil_div(max(extent, 1), max(most, 1))), multiple)


def height_for(contraction: Contraction, rows: int) -> int:
    """Differences need registers of their own. A lower tile also wastes less on a few rows."""
    low = 2 * _SUMS // 3
    if contraction.factors.optional:
        return low
    return low if _rounded_up(rows, low) * 1.1 < _rounded_up(rows, _SUMS) else _SUMS


def _counts(whole: Extents, piece: Sequence[int]) -> list[int]:
    """A sum of no terms still has one piece, which gives its result."""
    return [ceil_div(max(extent, 1), most) for extent, most in zip(whole, piece, strict=True)]


def piece_for(
    contraction: Contraction, precision: np.dtype, items: int, whole: Extents, shared: int
) -> Extents:
    """Only its span bears on the result's bits. `shared` is as in `plan`."""
    lanes, run = PANEL_BYTES // precision.itemsize, contraction.run
    widest = _PACKED_BYTES // precision.itemsize // min(max(whole.terms, 16), _DEEPEST // 2)
    multiples = height_for(contraction, whole.rows), lanes, run
    piece = list(map(_even, whole, (_MOST_ROWS, widest, _MOST_RUNS * run), multiples))
    # A sum in several spans takes another pass, which short ones would not pay for.
    least = _FEWEST_ROWS, 8 * lanes, _SHORTEST_SPAN if whole.terms >= 2 * _SHORTEST_SPAN else piece[2]

    def cut(axis: int, count: int) -> None:
        most = max(ceil_div(whole[axis], count), min(piece[axis], least[axis]))
        piece[axis] = _even(whole[axis], most, multiples[axis])

    if items < parallel.CORES:
        cut(shared, _rounded_up(_counts(whole, piece)[shared], parallel.CORES))
    for axis in (1, 2, 0):  # rows last, because each cut of those fills the same panels again
        counts = _counts(whole, piece)
        cut(axis, counts[axis] * ceil_div(_PIECES, items * math.prod(counts)))
    return Extents(*piece)


def plan(
    contraction: Contraction,
    precision: np.dtype,
    batch: tuple[int, ...],
    whole: Extents,
    shared: int,
    operands: list[ContractionOperand],
) -> Launcher:
    """The last operand is the result, `out`, which is not empty.

    Threads share out the one of the extents that is numbered `shared`. If other kernels on the same arrays do
    so too, each thread goes on with what is in its own cache.
    """
    items, size = math.prod(batch), precision.itemsize
    piece, height = (
        piece_for(contraction, precision, items, whole, shared),
        height_for(contraction, whole.rows),
    )
    line_bytes, run = piece.columns * size, contraction.run
    depth = min(max(_PACKED_BYTES // line_bytes // run, 1) * run, _DEEPEST, piece.terms, max(whole.terms, 1))
    panel_bytes = depth * line_bytes + PANEL_BYTES  # and room for a `CoreRuns`
    sums_stride = line_bytes if min(piece.terms, whole.terms) > depth else 0
    packed = sum(operand.role is Indexing.COLUMNS for operand in operands)
    space_bytes = packed * panel_bytes + max(piece.rows * sums_stride, height * line_bytes)
    axes = [(n, *(each.batch_strides[k] for each in operands)) for k, n in enumerate(batch) if n > 1]
    counts, jumps, item_pieces = _counts(whole, piece), [0, 0, 0], 1
    for axis in sorted(range(3), key=lambda axis: axis == shared):
        jumps[axis], item_pieces = item_pieces, item_pieces * counts[axis]
    job = _ContractionJob(
        Table([whole]),
        Table([piece]),
        Table([counts]),
        Table([jumps]),
        item_pieces,
        run,
        depth,
        panel_bytes,
        sums_stride,
        space_bytes,
        Table(operand.strides for operand in operands),
        len(axes),
        Table(axes[::-1]),
        mover(precision, precision, True, PANEL_BYTES),
    )
    roles = tuple((each.name, each.role) for each in operands)
    code = _Variant(contraction.factors, contraction.weighted, precision, roles, height)
    # An exp, which the launcher counts in, takes about as long as 16 multiply-adds.
    work = items * whole.rows * whole.columns * (whole.terms + 8) // 16 * size
    return parallel.launcher(_task(code), Table([job]), items * item_pieces, work)
