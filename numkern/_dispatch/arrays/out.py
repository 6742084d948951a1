"""`out=`: checking the user's array, and storing a result in it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._ir.typing import Array
from ..plans.lowering import check_out
from ..plans.task import Layout, Shape
from .arguments import Arguments
from .kinds import identify
from .peers import note_change


class Out:
    """An array that the user gave for a result. `array` is the device's view of it."""

    def __init__(self, arguments: Arguments, given: Any) -> None:
        found, self._device = identify("out", given), arguments.device
        if not found.is_view:
            raise TypeError(f"out must be an array that can be written to, not {type(given).__name__}")
        if found.device != self._device:
            raise ValueError(f"out is on {found.device}, but the input is on {self._device}")
        if not (found.array.flags.writeable if isinstance(found.array, np.ndarray) else found.writable):
            raise ValueError("out is read-only")
        self.array, self._given, self._found = found.array, given, found

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        check_out(Layout(self.array.shape, self.array.strides, self.array.dtype), shape, dtype)

    def overlaps(self, array: Array) -> bool:
        """Whether writing here might change one of the device's arrays."""
        return self._device.may_overlap(self.array, array)

    def coincides_with(self, array: Array) -> bool:
        """Whether the two are the same memory, entry for entry."""
        own, address = self.array, self._device.address
        alike = (own.shape, own.strides, own.dtype) == (array.shape, array.strides, array.dtype)
        return alike and address(own) == address(array)

    def written(self) -> Any:
        """The user's array, to return once `array` holds the result. Its library is told of the change."""
        note_change(self._given)
        return self._given

    def store(self, result: Any) -> Any:
        self.check(result.shape, result.dtype)
        self._device.copy(result, self.array)
        return self.written()


def deliver(arguments: Arguments, result: Any, out: Any) -> Any:
    """A new array of the device's, to the user: in the kind of the arguments, or stored in `out`."""
    return arguments.give(result) if out is None else Out(arguments, out).store(result)
