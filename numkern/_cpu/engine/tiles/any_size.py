"""Plans for small work, which leave its extents, strides, offsets and constants open.

Such a plan is made once for each *kind* of work and each rough size. Work that qualifies always gets one,
even on its first call, so that a result's bits do not depend on which calls came before.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import struct
from collections.abc import Iterable, Sequence

from numkern._cpu.runtime import parallel
from numkern._cpu.runtime.compiler import traced_task
from numkern._ir.placeholders import AnySize, Placeholder, picker
from numkern._ir.slices import Axis, Launcher, Work
from numkern._ir.stages import Kind, Way

from . import driver
from .schedule import Schedule
from .tiling import SHORT_SLICE_BYTES, WHOLE_SLICE_BYTES, Tiling, choose
from .writing import written_out

_KINDS_KEPT = 1024
_FAR = 2  # in a kind, stands for any stride but 0 and one entry


def _stride_kind(stride: int, itemsize: int) -> int:
    """All that a plan may know of a stride: its sign, and whether it is of one entry."""
    return stride and (1 if abs(stride) == itemsize else _FAR) * (1 if stride > 0 else -1)


def _kind_of(work: Work) -> Work:
    itemsizes = [operand.dtype.itemsize for operand in work.operands]
    axes = (Axis(0, axis.reduced, tuple(map(_stride_kind, axis.strides, itemsizes))) for axis in work.axes)
    constants = tuple((name, 0.0) for name, _ in work.constants)
    return Work(work.kernel, work.precision, work.operands, (*axes,), (*map(bool, work.offsets),), constants)


class _OpenWork:
    """Work of one kind with placeholders for its sizes, planned as if it had the extents `stand_ins`.

    A launch's numbers are its row tiles, its column tiles, and then its sizes at `places`.
    """

    def __init__(self, kind: Work, stand_ins: list[int]) -> None:
        self.places: list[int] = []
        self._place = itertools.count()  # the sizes come in the order that `AnySize` takes them
        extents = [self._size(extent, extent > 1) for extent in stand_ins]
        axes = [
            Axis(extents[k], axis.reduced, self._strides(kind, axis, math.prod(stand_ins[:k])))
            for k, axis in enumerate(kind.axes)
        ]
        offsets = tuple(self._size(0, bool(offset)) for offset in kind.offsets)
        constants = tuple((name, self._size(0, True)) for name, _ in kind.constants)
        self.work = kind._replace(axes=tuple(axes), offsets=offsets, constants=constants)

    def _size(self, stand_in: int, varies: bool) -> int:
        place = next(self._place)
        if not varies:
            return stand_in
        self.places.append(place)
        return Placeholder(stand_in, 1 + len(self.places))

    def _strides(self, kind: Work, axis: Axis, closer: int) -> tuple[int, ...]:
        """The planner uses an open stride only to prefetch, so it sees one just past the `closer` entries."""
        return tuple(
            self._size(stride // _FAR * (closer + 1) * operand.dtype.itemsize, True)
            if abs(stride) == _FAR
            else self._size(stride * operand.dtype.itemsize, False)
            for stride, operand in zip(axis.strides, kind.operands, strict=True)
        )


class _OpenPlan:
    def __init__(self, open_work: _OpenWork, tiling: Tiling) -> None:
        row_tiles, column_tiles = tiling.count(reduced=False), tiling.count(reduced=True)
        way = Way.WHOLE if column_tiles == 1 else Way.GENERAL
        schedule = Schedule(tiling, tiling.work.stages(way), shared=False)
        job = written_out(tiling, schedule, column_tiles=Placeholder(column_tiles, 1))
        self._launch = parallel.launcher(traced_task(driver.run_row_tiles), job, Placeholder(row_tiles, 0), 0)
        self._pick = picker(open_work.places)
        self._cut = [
            (k, axis.reduced, chunk)
            for k, axis in enumerate(tiling.work.axes)
            if (chunk := tiling.chunk(k)) < axis.extent
        ]

    def filled(self, sizes: tuple[int, ...]) -> Launcher:
        tiles = [1, 1]
        for axis, reduced, chunk in self._cut:
            tiles[reduced] *= -(-sizes[axis] // chunk)
        return functools.partial(self._launch, *tiles, *self._pick(sizes))


def _plan(kind: Work, stand_ins: list[int], small: bool) -> _OpenPlan | None:
    open_work = _OpenWork(kind, stand_ins)
    tiling = choose(open_work.work, any(stage.kind is Kind.SCAN for stage in open_work.work.stages()))
    return _OpenPlan(open_work, tiling) if small or tiling.count(reduced=True) == 1 else None


@functools.lru_cache(_KINDS_KEPT)
def _launchers(kind: Work) -> AnySize:
    itemsize, count, plans = (
        kind.precision.itemsize,
        len(kind.constants),
        dict[Sequence[int], _OpenPlan | None](),
    )
    serial = parallel.SERIAL_BYTES // itemsize
    # One slice has no use for threads while it is one tile.
    longest = WHOLE_SLICE_BYTES // itemsize if kind.axes[0].reduced else 0
    # An extent is planned as the next larger of these. One of them is the longest slice that counts as short,
    # so that rounding up never changes whether vectors run along the slices or across them.
    powers = (2**k for k in range(max(serial, longest).bit_length()))
    ladder = sorted([*powers, SHORT_SLICE_BYTES // itemsize - 1])
    rung = functools.partial(bisect.bisect_left, ladder)
    floats, words = struct.Struct(f"{count}d"), struct.Struct(f"{count}q")

    def launcher_for(
        extents: Sequence[int], steps: Sequence[int], constants: Iterable[float]
    ) -> Launcher | None:
        size = math.prod(extents)
        if not (small := size < serial) and not size == extents[0] <= longest:
            return None
        if (key := (small, *map(rung, extents))) not in plans:
            plans[key] = _plan(kind, [ladder[k] for k in key[1:]], small)
        plan, bits = plans[key], words.unpack(floats.pack(*constants)) if count else ()
        return plan.filled((*extents, *steps, *bits)) if plan else None

    return launcher_for


def launchers(work: Work) -> AnySize | None:
    """For all work of this one's kind."""
    return _launchers(_kind_of(work)) if work.size else None


def plan(work: Work) -> Launcher | None:
    """None for work that deserves a plan of its own."""
    extents, _, strides = zip(*work.axes, strict=True)
    constants = [number for _, number in work.constants]
    launcher_for = launchers(work)
    return launcher_for(extents, sum((*strides, work.offsets), ()), constants) if launcher_for else None
