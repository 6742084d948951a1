"""One pass over a matrix, in blocks of whole slices: what a block reads, and the totals that it adds to.

Inside a pass every array has the same number of axes, and the first runs over a stack of directions.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._cpu.runtime.memory import CACHE_LINE
from ..._cpu.runtime.parallel import CORES
from ..._dispatch.arrays.arguments import PLANS_KEPT
from ..._dispatch.arrays.axes import padded
from ..._dispatch.arrays.dtypes import FLOAT64
from ..._dispatch.devices import CPU, Device, empty, filled
from ..._dispatch.plans.task import Shape
from ..._formulas.lazy.contractions import Contraction
from ..._ir.slices import ceil_div
from ..._ir.typing import Array
from .contracting import Along, adjacent_along, contract, sum_into
from .work_space import WorkSpace

# A tile stays in the CPU's last cache, and is enough work to hide the Python around it. A GPU needs more.
CPU_TILE_BYTES, GPU_TILE_BYTES = min(CORES, 8) * 2**22, 2**27
# Each block reads the whole of the other side of the matrix. So a block has as many slices as that side has
# columns, within these limits. The reading then costs little, and the tile is no larger than that side.
_FEWEST_SLICES, _ENOUGH_SLICES = 4, 256
_SHORT_SLICE_BYTES = 1024  # under this, the lanes run across the slices
_NARROW = 8  # entries in a table's row
# A total takes this many additions in its own precision before it is set aside in float64.
_ADDITIONS = 16

Bounds = tuple[tuple[int, int], ...]  # where a block starts and stops on each axis


class Side(enum.Enum):
    """What an array's last two axes are. Its value gives the matrix's axes for them, or None for its own."""

    ENTRIES = -2, -1
    ROWS = -2, None
    COLUMNS = -1, None

    __hash__ = object.__hash__  # an enum's own is in Python, and every block looks up its parts by this


class Placing(NamedTuple):
    """How an array of the user's lines up with the matrix."""

    side: Side = Side.ENTRIES
    lacks: int | None = None  # one of the last two axes, counted from the end
    stacked: bool = False

    @functools.lru_cache(PLANS_KEPT)  # noqa: B019 (a placing is a small value)
    def lifted(self, shape: Shape, ndim: int) -> Shape:
        """The array's shape inside a pass of `ndim` axes."""
        stack, own = (shape[:1], shape[1:]) if self.stacked else ((1,), shape)
        if self.lacks is not None:
            own = padded(own, ndim - 2)
            own = (*own, 1) if self.lacks == -1 else (*own[:-1], 1, own[-1])
        return stack + padded(own, ndim - 1)


@functools.lru_cache(PLANS_KEPT)
def _part(bounds: Bounds, shape: Shape, side: Side) -> tuple[tuple[slice, ...], Shape]:
    """The index of a block's part of an array, and where that starts."""
    last = [None if axis is None else bounds[axis] for axis in side.value]
    pairs = zip((*bounds[:-2], *last), shape, strict=True)
    spans = [(0, extent) if own is None or extent == 1 else own for own, extent in pairs]
    return tuple(itertools.starmap(slice, spans)), tuple(start for start, _ in spans)


class _Total:
    """A result that the blocks write or add to. Rounding does not pile up however many do."""

    def __init__(self, device: Device, shape: Shape, dtype: np.dtype, side: Side) -> None:
        self.device, self.side, self._recent = device, side, empty(device, shape, dtype)
        self._settled: Array | None = None
        self._additions: dict[Shape, int] = {}  # for each part

    def open(self, bounds: Bounds) -> tuple[Array, Array | None]:
        index, key = _part(bounds, self._recent.shape, self.side)
        part = self._recent[index]
        count = self._additions.get(key, 0)
        if count == _ADDITIONS:
            if self._settled is None:
                self._settled = filled(self.device, 0, self._recent.shape, FLOAT64).copy()
            sum_into(self.device, self._settled[index], part, earlier=self._settled[index])
            count = 0
        self._additions[key] = count + 1
        return part, part if count else None

    def result(self) -> Array:
        if not self._additions:
            self._recent[...] = 0
        if self._settled is None:
            return self._recent
        sum_into(self.device, self._settled, self._recent, earlier=self._settled)
        return self._settled


class Pass:
    """One pass over a matrix, a block at a time.

    `shape` is the matrix's behind the stack's length, and the slices run along `axis`, -1 or -2.

    `width` is the length of the longest rows that a tile is multiplied with.
    """

    def __init__(self, device: Device, precision: np.dtype, shape: Shape, axis: int, width: int) -> None:
        self.device, self.precision, self.shape, self.axis = device, precision, shape, axis
        self.arrays: dict[str, tuple[Array, Side]] = {}
        self.totals: dict[str, _Total] = {}
        slice_bytes = max(shape[axis], 1) * precision.itemsize
        fitting = (CPU_TILE_BYTES if device is CPU else GPU_TILE_BYTES) // max(slice_bytes, CACHE_LINE)
        self._slices = max(fitting, min(width, _ENOUGH_SLICES), _FEWEST_SLICES) // max(shape[0], 1)
        self._across = slice_bytes < _SHORT_SLICE_BYTES and shape[-3 - axis] > shape[axis]
        self.space = WorkSpace(device, by_columns=self._across == (axis == -1))

    def read(self, name: str, array: Array, placing: Placing, dtype: np.dtype | None = None) -> None:
        array = self.device.convert(array, array.dtype if dtype is None else dtype)
        self.arrays[name] = array.reshape(placing.lifted(array.shape, len(self.shape))), placing.side

    def prepare_for_tiles(self, name: str) -> None:
        """Every block transposes the table that its slices run along. A narrow one is worth doing once."""
        table, side = self.arrays[name]
        is_shared = self.shape[-3 - self.axis] > self._slices
        if self.device is CPU and is_shared and table.shape[-1] <= _NARROW and not self._across:
            self.arrays[name] = adjacent_along(table, -2), side

    def make(self, name: str, shape: Shape, placing: Placing, dtype: np.dtype | None = None) -> None:
        lifted = placing.lifted(shape, len(self.shape))
        self.totals[name] = _Total(
            self.device, lifted, self.precision if dtype is None else dtype, placing.side
        )

    def result(self, name: str, shape: Shape, dtype: np.dtype) -> Array:
        return self.device.convert(self.totals[name].result().reshape(shape), dtype)

    def __iter__(self) -> Iterator[Block]:
        """An empty matrix still has one block, whose sums of nothing are the results."""
        room, cuts = self._slices, []
        for k in reversed(range(len(self.shape))):
            extent = self.shape[k]
            if k in (0, len(self.shape) + self.axis) or 0 in self.shape[1:-2] or extent <= 1:
                cuts.append([(0, extent)])
                continue
            size = ceil_div(extent, ceil_div(extent, max(room, 1)))
            cuts.append([(start, min(start + size, extent)) for start in range(0, extent, size)])
            room //= extent
        for bounds in itertools.product(*cuts[::-1]):
            yield Block(self, bounds)
        self.space.release()


class Block:
    def __init__(self, whole: Pass, bounds: Bounds) -> None:
        self.whole, self.device, self.bounds = whole, whole.device, bounds
        self.shape = tuple([stop - start for start, stop in bounds])
        self._tile_numbers = itertools.count()

    def get(self, name: str) -> Array | None:
        """This block's part of an array, if the pass reads one of that name."""
        if name not in self.whole.arrays:
            return None
        array, side = self.whole.arrays[name]
        return array if self.shape == self.whole.shape else array[_part(self.bounds, array.shape, side)[0]]

    def __getitem__(self, name: str) -> Array:
        array = self.get(name)
        assert array is not None
        return array

    def makes(self, name: str) -> bool:
        return name in self.whole.totals

    def open(self, name: str) -> tuple[Array, Array | None]:
        """The part of a result to write now, and what must be added to that: the same array, or None."""
        return self.whole.totals[name].open(self.bounds)

    def add(self, name: str, weights: Array, factors: Array | None = None) -> None:
        """Add to a result, summing over the axes that it is broadcast along."""
        target, earlier = self.open(name)
        sum_into(self.device, target, weights, b=factors, earlier=earlier)

    def contract(self, contraction: Contraction, tile: Array, **operands: Array | None) -> None:
        """Into a tile."""
        contract(
            self.device, contraction, Along.LEFT if self.whole.axis == -1 else Along.RIGHT, tile, **operands
        )

    def slices_in(self, name: str) -> Along:
        """In the contraction that takes a tile to a result like one of the tables."""
        return Along.TERMS if self.whole.totals[name].side.value[0] == self.whole.axis else Along.LEFT

    def new_tile(self, shape: Shape, dtype: np.dtype | None = None) -> Array:
        dtype = self.whole.precision if dtype is None else dtype
        return self.whole.space.tile(next(self._tile_numbers), shape, dtype)
