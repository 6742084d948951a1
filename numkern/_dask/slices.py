"""What the ops on slices share: their arguments as blocks that line up, and distances from a peak."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import numpy as np

from .._dispatch import Arguments, Slicing, as_axis, as_flag, slicing_of
from .arguments import chunked_as, common_chunks, read, stand_ins
from .graphs import Axes, collapsed, merged, per_block, trailing, without


class Slices:
    """The `numbers` broadcast together and cut into slices along `axis`, as the plain ops check them."""

    def __init__(
        self,
        numbers: dict[str, Any],
        axis: Any,
        keepdims: Any = True,
        *,
        where: Any = None,
        real: bool = False,
    ) -> None:
        names = tuple(numbers)
        arrays = read(numbers | {"where": where}, names)
        self.stand_ins = stand_ins(arrays)
        options = names, as_axis(axis), as_flag("keepdims", keepdims), real
        slicing: Slicing = Arguments(self.stand_ins, names).examine(slicing_of, *options)
        self.axes, self.dtype, self._keepdims = slicing.axes, slicing.dtype, slicing.keepdims
        self.chunks = common_chunks(arrays)
        self._arrays = {name: chunked_as(array, self.chunks) for name, array in arrays.items()}
        # Cast first, or a block's part of the result would be rounded to a half dtype.
        self._arrays |= {name: self._arrays[name].astype(slicing.precision) for name in names}

    @property
    def cross_chunks(self) -> bool:
        return any(len(self.chunks[axis]) > 1 for axis in self.axes)

    def per_entry(self, f: Callable[..., Any], **states: Any) -> Any:
        """The result `f(**blocks, **states)`, of the arguments' shape."""
        return per_block(f, trailing(self._arrays | states, len(self.chunks)), self.chunks, self.dtype)

    def parts(self, f: Callable[..., Any]) -> Any:
        """The state `f(**blocks, axis=axes)` of each block's part of its slices."""
        placed = trailing(self._arrays, len(self.chunks))
        return per_block(partial(f, axis=self.axes), placed, collapsed(self.chunks, self.axes))

    def states(self, f: Callable[..., Any], merge: Callable[[Any], Any]) -> Any:
        """The states of whole slices."""
        return merged(self.parts(f), merge, self.axes) if self.cross_chunks else self.parts(f)

    def per_slice(self, f: Callable[..., Any], states: Any, dtype: np.dtype | None = None) -> Any:
        """The result `f(state)`, with one entry for each slice."""
        placed = trailing({"state": states}, states.ndim)
        result = per_block(f, placed, states.chunks, self.dtype if dtype is None else dtype)
        return result if self._keepdims else without(result, self.axes)


def itself(state: Any) -> Any:
    return state


def widened(x: Any) -> Any:
    """In double precision, which states are kept in so that a deep tree adds no error."""
    return np.asarray(x, np.result_type(x, np.float64))


def masked(x: np.ndarray, where: Any) -> np.ndarray:
    return x if where is None else np.where(where, x, -inf)


def peak_of(x: np.ndarray, axis: Axes) -> Any:
    return x.max(axis, keepdims=True, initial=-inf)


def gap(x: Any, peak: Any) -> Any:
    """`x - peak`, but 0 where both are +inf, and -inf for a dropped entry whatever the peak is."""
    if np.isfinite(peak).all():
        return x - peak
    return np.where(x.real == -inf, -inf, np.where(x == peak, 0, x - peak))


def lowered(log_total: Any, fall: Any) -> Any:
    """A part's `log_total`, measured from a peak that is `-fall` higher. A dropped part stays dropped."""
    return np.where(fall.real == -inf, -inf, fall + log_total)
