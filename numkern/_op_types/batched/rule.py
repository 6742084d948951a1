"""From a call's arguments to a `Point`, and from that point's results back to the user."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..._dispatch import Arguments, Layout
from ..._dispatch.arrays.dtypes import floating, precision_for
from ..._dispatch.arrays.out import deliver
from ..._dispatch.devices import filled, refuse_impossible, sum_to
from ..._dispatch.plans.slicing import tangent
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from ..groups import run_starts
from ..op import Call
from ..rule import Gradients, Outs, Rule
from .point import Arrays, Point, Site
from .signature import Batching

if TYPE_CHECKING:
    from .op import BatchedOp


class BatchedRule(Rule):
    """Serves the plain op too, through `results`."""

    def __init__(self, op: BatchedOp, call: Call) -> None:
        self._op, self._call, self.differentiable = op, call, op.differentiable
        self.arguments = Arguments(call.arrays, op.required)
        self.batching: Batching = self.arguments.examine(op.examine, *call.options)
        runs = None
        if call.groups is not None and op.runs:
            run_starts("groups", call.groups, self.batching.sizes[op.runs])
            runs = op.runs, call.groups.count
        self._layouts: list[Layout] = self.batching.results(runs)
        self.value_shape = self.layouts[0].shape
        self._points: dict[np.dtype, Point] = {}

    @property
    def layouts(self) -> list[Layout]:
        return self._layouts

    def _whole(self, name: str, array: Array | None, fill: float, precision: np.dtype) -> Array:
        """An argument or its tangent, with all the axes of its core."""
        device, shape = self.arguments.device, self.batching.shapes[name]
        if array is None:
            return filled(device, fill, shape, precision)
        converted = device.convert(array, precision)
        return converted if array.shape == shape else converted.reshape(shape)

    def _at(self, precision: np.dtype) -> Point:
        if precision not in self._points:
            op, call, batching, device = self._op, self._call, self.batching, self.arguments.device
            for layout in self.layouts:
                refuse_impossible(device, layout.shape, layout.dtype)
            arrays = {
                name: self._whole(name, self.arguments.arrays.get(name), op.fills.get(name, 0), precision)
                for name in op.arrays
            }
            for name in op.judged:
                given = self.arguments.arrays[name]
                if (own := precision_for(floating(given.dtype))).itemsize < precision.itemsize:
                    arrays[name] = self._whole(name, given, 0, own)
            kernels = op.kernels(*call.options)
            site = Site(
                device,
                arrays,
                precision,
                batching,
                call.options,
                call.groups,
                call.tolerant,
                kernels,
                call.corner,
            )
            self._points[precision] = op.point_at(site)
        return self._points[precision]

    def _deliver(self, arguments: Arguments, result: Array, shape: Shape, dtype: np.dtype, out: Any) -> Any:
        return deliver(arguments, arguments.device.convert(result[...].reshape(shape), dtype), out)

    def _tangents(self, arguments: Arguments, precision: np.dtype) -> Arrays:
        given = arguments.arrays
        return {
            name: self._whole(name, given.get(tangent(name)), 0, precision) for name in self.differentiable
        }

    def results(self, out: Any = None) -> Any:
        """What the op itself returns."""
        with self.arguments.device.computing():
            pairs = zip(self._at(self.batching.precision).results(), self.layouts, strict=False)
            results = [self._deliver(self.arguments, x, like.shape, like.dtype, out) for x, like in pairs]
        return tuple(results) if len(results) > 1 else results[0]

    def value(self) -> Any:
        return self.results()

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        precision = self.batching.precision
        with arguments.device.computing():
            moved = self._at(precision).jvp(self._tangents(arguments, precision))
            return self._deliver(arguments, moved, self.value_shape, self.batching.dtype, out)

    def _cotangent(self, arguments: Arguments, precision: np.dtype) -> Array:
        batching, g = self.batching, arguments.device.convert(arguments.arrays["g"], precision)
        g = g if g.shape == self.value_shape else np.broadcast_to(g, self.value_shape)
        core = batching.signature.results[0]
        if len(batching.result_axes(core)) == len(core.axes):
            return g
        return g.reshape(batching.batch + core.shape(batching.sizes))

    def _gradients(self, arguments: Arguments, outs: Outs, second: bool) -> Gradients:
        given, names = arguments.arrays, tuple(outs)
        # A gradient has its own dtype's accuracy, which for integers may be more than the value's.
        dtypes = {name: floating(given[name].dtype) for name in names}
        precision = np.result_type(self.batching.precision, *map(precision_for, dtypes.values()))
        with arguments.device.computing():
            point, g = self._at(precision), self._cotangent(arguments, precision)
            found = (
                point.hvp(g, self._tangents(arguments, precision), names) if second else point.vjp(g, names)
            )
            sums = {name: sum_to(found.pop(name), self.batching.shapes[name]) for name in names}
            return tuple(
                self._deliver(arguments, sums[name], given[name].shape, dtypes[name], out)
                for name, out in outs.items()
            )

    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients:
        return self._gradients(arguments, outs, second=False)

    def hvp(self, arguments: Arguments, outs: Outs) -> Gradients:
        if self._op.order < 2:
            raise NotImplementedError(f"{self._op.name} has no hvp, only vjp and jvp")
        return self._gradients(arguments, outs, second=True)
