"""From a call's arguments to arrays of one precision, and from the results back to the user."""

from __future__ import annotations

import abc
from typing import Any, Protocol

import numpy as np

from ..._dispatch import Arguments, Layouts
from ..._dispatch.arrays.dtypes import FLOAT32, check_real, floating, precision_for, promote
from ..._dispatch.arrays.out import deliver
from ..._dispatch.devices import CPU, Device
from ..._dispatch.plans.task import Shape
from ..linearize import Rule, tangent

Arrays = dict[str, Any]


class Point(Protocol):
    """An op at its arguments. Cotangents have the value's shape, and `v` has a tangent for every argument."""

    def value(self) -> Any: ...

    def jvp(self, v: Arrays) -> Any: ...

    def gradient(self, name: str, g: Any, v: Arrays | None) -> Any:
        """The vjp, or with `v` the hvp. One call's gradients are all asked for with the same `g` object."""


def real_dtype(layouts: Layouts) -> np.dtype:
    for name, layout in layouts.items():
        check_real(name, layout.dtype)
    return promote(list(layouts.values()))


def filled(device: Device, number: float, shape: Shape, dtype: np.dtype) -> Any:
    """A constant array that takes no memory."""
    if device is CPU:  # in a fifth of the time
        return np.ndarray(shape, dtype, dtype.type(number).tobytes(), 0, (0,) * len(shape))
    return np.broadcast_to(device.upload(np.full((), number, dtype)), shape)


class ProductRule(Rule):
    """Serves the plain op too, through `evaluate`."""

    dtype: np.dtype
    least_precision: np.dtype = FLOAT32

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.device = arguments, arguments.device
        self._points: dict[np.dtype, Point] = {}
        self._latest: tuple[Any, ...] = None, None, None

    @abc.abstractmethod
    def point(self, **arrays: Any) -> Point: ...

    def _precision(self, *dtypes: np.dtype) -> np.dtype:
        return np.result_type(self.least_precision, *map(precision_for, dtypes))

    def _at(self, precision: np.dtype) -> Point:
        if precision not in self._points:
            arrays = {name: self.device.convert(x, precision) for name, x in self.arguments.arrays.items()}
            self._points[precision] = self.point(**arrays)
        return self._points[precision]

    def _deliver(self, arguments: Arguments, result: Any, shape: Shape, dtype: np.dtype, out: Any) -> Any:
        return deliver(arguments, self.device.convert(result[...].reshape(shape), dtype), out)

    def _tangents(self, arguments: Arguments, precision: np.dtype) -> Arrays:
        given = arguments.arrays
        return {
            name: self.device.convert(given[tangent(name)], precision)
            if tangent(name) in given
            else filled(self.device, 0, x.shape, precision)
            for name, x in self.arguments.arrays.items()
        }

    def value_at(self, point: Any) -> Any:
        return point.value()

    def evaluate(self, out: Any) -> Any:
        with self.device.computing():
            value = self.value_at(self._at(self._precision(self.dtype)))
            return self._deliver(self.arguments, value, self.value_shape, self.dtype, out)

    def value(self) -> Any:
        return self.evaluate(None)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        precision = self._precision(self.dtype)
        with self.device.computing():
            moved = self._at(precision).jvp(self._tangents(arguments, precision))
            return self._deliver(arguments, moved, self.value_shape, self.dtype, out)

    def _gradient(self, arguments: Arguments, name: str, out: Any, second: bool) -> Any:
        # A gradient has its own dtype's accuracy, which for integers may be more than the value's.
        precision = self._precision(*(floating(x.dtype) for x in self.arguments.arrays.values()))
        with self.device.computing():
            latest = self._latest  # read once, since another thread may replace it
            if latest[0] is not arguments:
                g = np.broadcast_to(self.device.convert(arguments.arrays["g"], precision), self.value_shape)
                self._latest = latest = arguments, g, self._tangents(arguments, precision) if second else None
            gradient, given = self._at(precision).gradient(name, *latest[1:]), arguments.arrays[name]
            return self._deliver(arguments, gradient, given.shape, floating(given.dtype), out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._gradient(arguments, name, out, second=False)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._gradient(arguments, name, out, second=True)
