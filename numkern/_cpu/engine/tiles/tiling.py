"""Choose which way the vectors run and how large a tile is, from the layout alone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from numkern._cpu.runtime.parallel import CORES, SERIAL_BYTES
from numkern._ir.placeholders import Placeholder, count_pieces
from numkern._ir.slices import Axis, Work, ceil_div
from numkern._ir.stages import KEPT, Way
from numkern._lanes.target import VECTOR_BYTES, lanes

KIB = 1024
SHORT_SLICE_BYTES = 3 * VECTOR_BYTES  # under this, transposing costs less than reducing the lanes
BUFFERED_TILE_BYTES = 8 * KIB  # a few buffers fit the first-level cache together
TILE_BYTES = 16 * KIB
WHOLE_SLICE_BYTES = 256 * KIB  # a slice that the second-level cache holds between two passes
WHOLE_STRIDED_BYTES = 128 * KIB  # and as much of strided slices, side by side
NARROW_STRIP_BYTES = 80 * KIB  # up to this, a strip that is one vector wide is as quick as a wider one
STRIP_BYTES = 40 * KIB  # strips are narrowed to this if they can be, so that the cache holds the next one too
ROW_TILE_BYTES = 8 * KIB * KIB  # that the last-level cache holds between two passes, beside the result
KEPT_BYTES = 16 * KIB * KIB  # of exps, beyond which they come back from memory no sooner than they are made
STRIDED_LINES = 32  # enough to pay for combining
CROWDED_STRIDE, CROWDED_LINES = 2 * KIB, 16  # lines this far apart compete for the same few cache sets
SCANNED_LINES = 8
STRIDED_LINE_BYTES, SHORTEST_LINE_BYTES = 2 * KIB, KIB // 2


def _is_small(work: Work) -> bool:
    """Whether it fits the second-level cache, and is not worth compiling code of its own for."""
    has_placeholders = any(
        isinstance(axis.extent, Placeholder) for axis in work.axes
    )  # their stand-ins overstate it
    return has_placeholders or work.size * work.precision.itemsize < SERIAL_BYTES


@dataclass(frozen=True)
class Tiling:
    work: Work
    horizontal: bool
    slice_axis: int  # the two axes that a tile spans, as positions in `work.axes`
    run_axis: int
    slices: int  # and its size on them
    length: int

    def strides(self, operand: int) -> tuple[int, int]:
        """An operand's bytes from line to line and from lane to lane."""
        between, within = (self.work.axes[k].strides[operand] for k in (self.slice_axis, self.run_axis))
        return (between, within) if self.horizontal else (within, between)

    @property
    def lines(self) -> int:
        return self.slices if self.horizontal else self.length

    @property
    def width(self) -> int:
        return self.length if self.horizontal else self.slices

    @property
    def lanes(self) -> int:
        """Of a vector. Where few slices lie side by side, half a vector may serve them better.

        It leaves fewer lanes idle, and a load that reaches over a line just stored would have to wait for it.
        """
        whole = lanes(self.work.precision)
        few = self.slices < whole or (self.slices < 5 * whole and -self.slices % whole >= whole // 2)
        interleaved = not self.horizontal and self.slice_axis < self.run_axis
        return whole // 2 if few and interleaved and not _is_small(self.work) else whole

    @property
    def way(self) -> Way:
        work = self.work
        if self.count(reduced=True) == 1:
            return Way.WHOLE
        stored = [k for k, operand in enumerate(work.operands) if operand.written and not operand.per_slice]
        row_tile_bytes = self.slices * (work.size // max(work.slices, 1)) * work.precision.itemsize
        is_cached = row_tile_bytes <= ROW_TILE_BYTES and all(map(self.is_direct, stored))
        # In float32 an exp costs no more than the pass that saves it.
        return Way.IN_PASSES if is_cached and work.precision.itemsize == 8 else Way.GENERAL

    @property
    def can_keep_terms(self) -> bool:
        """Whether storing each exp, and reading it back, costs less than taking it again."""
        size, way = self.work.precision.itemsize, self.way
        is_cheap = self.is_direct(0) or (size == 8 and way is Way.WHOLE)
        return is_cheap and self.work.kernel.stores(KEPT, way) and self.work.size * size <= KEPT_BYTES

    def is_crowded(self, operand: int) -> bool:
        stride = self.strides(operand)[0]
        return not self.horizontal and stride != 0 and stride % CROWDED_STRIDE == 0

    def next_tile(self, operand: int) -> int:
        """An operand's bytes from a tile to the one that is taken after it."""
        grid = self.grid(reduced=True) + self.grid(reduced=False)
        return next((axis.strides[operand] * chunk for axis, chunk in grid if chunk < axis.extent), 0)

    def is_direct(self, operand: int) -> bool:
        """Whether stages can use an operand's entries where they are."""
        precision = self.work.precision
        adjacent = self.width <= 1 or abs(self.strides(operand)[1]) == precision.itemsize
        return adjacent and self.work.operands[operand].dtype == precision

    def chunk(self, axis: int) -> int:
        """A tile's size on an axis."""
        return {self.slice_axis: self.slices, self.run_axis: self.length}.get(axis, 1)

    def grid(self, reduced: bool) -> list[tuple[Axis, int]]:
        """The axes that column tiles (`reduced`) or row tiles step over, each with a tile's size on it."""
        return [(axis, self.chunk(k)) for k, axis in enumerate(self.work.axes) if axis.reduced == reduced]

    def count(self, reduced: bool) -> int:
        return math.prod(tiles(axis, chunk) for axis, chunk in self.grid(reduced))


def tiles(axis: Axis, chunk: int) -> int:
    """Empty slices still have one tile, which gives their results."""
    return count_pieces(axis.extent, chunk) if axis.extent else 1


def _even(extent: int, most: int, multiple: int) -> int:
    """The size of the fewest equal chunks of about `most`, a multiple of `multiple` unless one is enough."""
    count = ceil_div(extent, max(most, multiple))
    return extent if count <= 1 else ceil_div(ceil_div(extent, count), multiple) * multiple


def _directions(work: Work) -> tuple[bool, int, int]:
    per_vector, short = lanes(work.precision), SHORT_SLICE_BYTES // work.precision.itemsize

    def extent(k: int) -> int:
        return work.axes[k].extent

    reduced = [k for k, axis in enumerate(work.axes) if axis.reduced]
    kept = [k for k, axis in enumerate(work.axes) if not axis.reduced]
    run = reduced[0] if extent(reduced[0]) >= short else max(reduced, key=extent)
    nearest, longest = kept[0], max(kept, key=extent)
    if nearest < run and extent(nearest) >= per_vector // 3:
        return False, nearest, run
    if extent(run) >= min(extent(longest), short):
        return True, nearest, run
    return False, nearest if extent(nearest) >= per_vector else longest, run


def _room_for_strips(work: Work) -> tuple[int, int]:
    """The most bytes in a strip of whole strided slices, and the fewest in one of its lines.

    Long narrow strips are slow to come from memory. But whole slices can keep their exps, for the value or
    for the gradient, which in float64 pays. A launch for the state alone does likewise, for the same bits.
    """
    kernel, size = work.kernel, work.precision.itemsize
    made = {name for stage in work.stages() for name in stage.makes}
    if not (kernel.stores(KEPT) and made.issuperset(kernel.state)):
        return WHOLE_STRIDED_BYTES, SHORTEST_LINE_BYTES
    if size == 8 and kernel.stores("value"):
        return WHOLE_SLICE_BYTES, VECTOR_BYTES
    is_cached = work.size * size <= ROW_TILE_BYTES
    return WHOLE_STRIDED_BYTES if size == 8 and is_cached else NARROW_STRIP_BYTES, VECTOR_BYTES


def choose(work: Work, scanning: bool) -> Tiling:
    horizontal, slice_axis, run_axis = _directions(work)
    slices, length = work.axes[slice_axis].extent, work.axes[run_axis].extent
    size, per_vector = work.precision.itemsize, lanes(work.precision)
    uncut = Tiling(work, horizontal, slice_axis, run_axis, slices, length)
    # An operand that is the same in all lanes has only a small buffer.
    varying = [k for k, operand in enumerate(work.operands) if not operand.per_slice and uncut.strides(k)[1]]
    direct = all(map(uncut.is_direct, varying))
    direct = direct and not scanning  # a scan has buffers of its own
    entries = (TILE_BYTES if direct else BUFFERED_TILE_BYTES) // size
    interleaved, small = slice_axis < run_axis, _is_small(work)
    if horizontal and interleaved:
        length = _even(length, entries // slices, per_vector)
    elif horizontal:
        if length * size > (WHOLE_SLICE_BYTES if direct else BUFFERED_TILE_BYTES if scanning else TILE_BYTES):
            length = _even(length, entries, per_vector)
        slices = _even(slices, entries // max(length, 1), 1)
    elif interleaved and scanning:
        # A scan has nothing to combine, so few lines will do, but it wants a row tile for each core.
        widest = min(STRIDED_LINE_BYTES // size, max(ceil_div(slices, CORES), 2 * per_vector))
        slices = _even(slices, widest, per_vector)
        length = _even(length, max(SCANNED_LINES, BUFFERED_TILE_BYTES // size // slices), 1)
    elif interleaved:
        line = _even(slices, (STRIDED_LINE_BYTES if direct else SHORTEST_LINE_BYTES) // size, per_vector)
        room, narrowest = _room_for_strips(work)
        if direct and length > STRIDED_LINES and any(map(uncut.is_crowded, varying)):
            length = _even(length, CROWDED_LINES, 1)
        elif direct and (length * min(line * size, narrowest) <= room or small):
            line = min(line, max(STRIP_BYTES // max(length, 1), narrowest) // size)
        else:
            length = _even(length, max(STRIDED_LINES, entries // line), 1)
        slices = _even(slices, max(line, entries // max(length, 1)), per_vector)
    else:
        slices = _even(slices, entries // max(length, 1), per_vector)
    return Tiling(work, horizontal, slice_axis, run_axis, slices, length)
