"""The memory of a pass's tiles."""

from __future__ import annotations

import collections
import contextlib
import math

import numpy as np

from ..._cpu.runtime.memory import CACHE_LINE
from ..._dispatch.devices import CPU, Device, empty, transposed
from ..._dispatch.plans.task import Shape
from ..._ir.slices import ceil_div
from ..._ir.typing import Array

# The system hands out fresh memory a page at a time, which takes as long as a small call's own work. So the
# last few blocks of a moderate size are kept for the next call.
_SPARE: collections.deque[np.ndarray] = collections.deque(maxlen=3)
_KEPT_BYTES = range(2**17, 2**24)


def _memory(nbytes: int) -> np.ndarray:
    with contextlib.suppress(IndexError):
        if nbytes in _KEPT_BYTES and (spare := _SPARE.pop()).size >= nbytes:
            return spare
    return np.empty(nbytes, np.uint8)


class WorkSpace:
    """The memory for tiles.

    Each block asks for the same tiles in turn, and gets the memory that the last one had.

    On the CPU a tile's rows are its *lines*, or else its columns are.
    """

    def __init__(self, device: Device, by_columns: bool) -> None:
        self._device, self._by_columns = device, by_columns
        self._tiles: dict[int, Array] = {}
        self._memories: dict[int, np.ndarray] = {}

    def tile(self, number: int, shape: Shape, dtype: np.dtype) -> Array:
        if self._device is not CPU:  # CuPy has a pool of its own
            return empty(self._device, shape, dtype)
        tile = self._tiles.get(number)
        if tile is None or (tile.shape, tile.dtype) != (shape, dtype):
            tile = self._tiles[number] = self._laid_out(number, shape, dtype)
        return tile

    def _laid_out(self, number: int, shape: Shape, dtype: np.dtype) -> Array:
        """Lines start on cache lines, an odd number apart, so that going across them uses all the cache."""
        *batch, lines, width = (*shape[:-2], shape[-1], shape[-2]) if self._by_columns else shape
        per_line = CACHE_LINE // dtype.itemsize
        pitch = (ceil_div(width, per_line) | 1) * per_line if width >= 4 * per_line else width
        nbytes = math.prod(batch) * lines * pitch * dtype.itemsize + CACHE_LINE
        if number not in self._memories or self._memories[number].size < nbytes:
            self._memories[number] = _memory(nbytes)
        memory = self._memories[number]
        tile = np.ndarray((*batch, lines, pitch), dtype, memory, -CPU.address(memory) % CACHE_LINE)[
            ..., :width
        ]
        return transposed(tile) if self._by_columns else tile

    def release(self) -> None:
        """No tile may be used after this."""
        _SPARE.extend(each for each in reversed(self._memories.values()) if each.size in _KEPT_BYTES)
        self._tiles, self._memories = {}, {}
