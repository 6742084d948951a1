"""The value and derivatives of an op on slices that has a lazy matrix among its arguments."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..._dispatch import Arguments, Slicing
from ..._dispatch.arrays.dtypes import FLOAT64, check_real, floating, precision_for
from ..._dispatch.arrays.out import deliver
from ..._dispatch.devices import CPU
from ..._dispatch.plans.task import Shape
from ..._ir.typing import Array
from ..rule import Gradients, Outs, Rule
from .blocks import Bounds, Pass, Placing
from .contracting import Arrays, sum_into
from .matrix import LazyMatrix, matrix_layout, parts_of
from .stages import BlockStages
from .tiles import StoredTiles, Tiles

Step = Callable[[BlockStages], None]
Results = dict[str, tuple[Shape, np.dtype]]  # of a pass, without any stack


def gather(
    arrays: dict[str, Any], required: tuple[str, ...], lazy: tuple[str, ...]
) -> tuple[Arguments, Arguments]:
    """An op's arguments with each lazy matrix's parts, and the same with just its layout, for the checks."""
    flat = parts_of(arrays, lazy)
    arguments = Arguments(flat, tuple(name for name in flat if name in required or name not in arrays))
    outline = arguments.replaced({})
    outline.arrays = {
        name: arguments.examine(matrix_layout, f"{name}.") if name not in flat else arguments.arrays[name]
        for name in arrays
        if name not in flat or name in arguments.arrays
    }
    return arguments, outline


def slice_axis(slicing: Slicing) -> int:
    """Counted from the end."""
    ndim = len(slicing.shape)
    if slicing.axes not in ((ndim - 1,), (ndim - 2,)):
        raise ValueError(
            f"axis must be one of a lazy matrix's last two axes, -1 or -2, but the op would run over the "
            f"axes {slicing.axes}; take one axis at a time, or use toarray()"
        )
    return slicing.axes[0] - ndim


def tiles_of(name: str, argument: Any, placing: Placing) -> Tiles:
    return argument._tiles(f"{name}.") if isinstance(argument, LazyMatrix) else StoredTiles(name, placing)


def _delivered(arguments: Arguments, gradients: list[Array], outs: Outs) -> Gradients:
    return tuple(deliver(arguments, *pair) for pair in zip(gradients, outs.values(), strict=True))


class LazyRule(Rule):
    """The rule of an op that has a lazy matrix among its arguments.

    `arrays` are as the user gave them, and `derived` gives what the op makes of them for its kernel.
    """

    def __init__(
        self,
        arrays: dict[str, Any],
        arguments: Arguments,
        slicing: Slicing,
        differentiable: tuple[str, ...],
        derived: Callable[[], Arrays] = dict,
    ) -> None:
        self.arguments, self.slicing, self._derived = arguments, slicing, derived
        self.value_shape, self._axis = slicing.value_shape, slice_axis(slicing)
        for name, _ in slicing.operands:
            if name in arguments.arrays:
                check_real(name, arguments.arrays[name].dtype)
        per_slice = Placing(lacks=None if slicing.keepdims else self._axis)
        self._value_placing = per_slice if slicing.reduces else Placing()
        self._operands: dict[str, Tiles] = {
            name: tiles_of(
                argument, arrays.get(argument), per_slice if name in slicing.kernel.per_slice else Placing()
            )
            for argument, name in slicing.operands
        }
        self._placings = {
            name: own for each in self._operands.values() for name, own in each.placings.items()
        }
        self._width = max(each.width(arguments) for each in self._operands.values())
        self.differentiable = tuple(
            part for name in differentiable for part in tiles_of(name, arrays[name], Placing()).placings
        )
        self._stack: Shape = ()
        self._states: dict[tuple[np.dtype, Bounds], Arrays] = {}

    def stacked(self, count: int) -> Rule:
        twin = copy.copy(self)
        twin._stack = (count,)
        return twin

    def _read(self, whole: Pass, arguments: Arguments) -> None:
        for operand in self._operands.values():
            operand.read(whole, arguments, bool(self._stack))

    def _read_cotangent(self, whole: Pass, g: Array, stacked: bool) -> None:
        whole.read("g", g, self._value_placing._replace(stacked=stacked))

    def _precision(self, results: Results) -> np.dtype:
        """A gradient has its own dtype's accuracy, which for integers may be more than the value's."""
        return FLOAT64 if any(dtype == FLOAT64 for _, dtype in results.values()) else self.slicing.precision

    def _sweep(
        self, arguments: Arguments, results: Results, step: Step, stacked_g: bool = False, keep: bool = True
    ) -> list[Array]:
        """One pass, which makes gradients or results like the value, and may `keep` the slices' state."""
        slicing, device, stacked = self.slicing, arguments.device, bool(self._stack)
        precision = self._precision(results)
        whole = Pass(device, precision, (*(self._stack or (1,)), *slicing.shape), self._axis, self._width)
        with device.computing():
            self._read(whole, arguments.replaced(self._derived()))
            if "g" in arguments.arrays:
                self._read_cotangent(whole, arguments.arrays["g"], stacked_g)
            for name, (shape, _) in results.items():
                placing = self._placings.get(name, self._value_placing)._replace(stacked=stacked)
                is_total = slicing.total is not None and name not in self._placings
                whole.make(name, self._stack + shape, placing, FLOAT64 if is_total else precision)
            for block in whole:
                state = self._states.setdefault((precision, block.bounds[1:]), {}) if keep else {}
                step(BlockStages(block, slicing, self._operands, state))
            return [
                whole.result(name, self._stack + shape, dtype) for name, (shape, dtype) in results.items()
            ]

    def _value_step(self, stages: BlockStages) -> None:
        if not self.slicing.reduces:
            stages.fill("value", stages.block.open("value")[0])
            return
        for name in self.slicing.results:
            stages.block.add(name, stages.summary()[name])

    def _plain_step(self, stages: BlockStages) -> None:
        """With no state to make, a reduction too can go straight to its place."""
        if self.slicing.reduces and self.slicing.total is None and len(self.slicing.results) == 1:
            stages.fill("value", stages.block.open("value")[0])
        else:
            self._value_step(stages)

    def _jvp_step(self, stages: BlockStages) -> None:
        known = stages.state | stages.tangents
        if self.slicing.total is not None:
            stages.block.add("jvp", stages.run(("jvp",), **known)["jvp"])
        else:
            stages.fill("jvp", stages.block.open("jvp")[0], **known)

    def _vjp_step(self, stages: BlockStages) -> None:
        stages.backward(stages.block["g"])

    def _hvp_step(self, stages: BlockStages) -> None:
        stages.second(stages.block["g"])

    def _like_the_value(self, *names: str) -> Results:
        return dict.fromkeys(names, (self.value_shape, self.slicing.value_dtype))

    def _like_the_arguments(self, names: Iterable[str]) -> Results:
        arrays = self.arguments.arrays
        return {name: (arrays[name].shape, floating(arrays[name].dtype)) for name in names}

    def results(self, out: Any = None) -> Any:
        """What the op returns. This keeps nothing for the derivatives."""
        arguments, wanted = self.arguments, self._like_the_value(*self.slicing.results)
        first, *others = self._sweep(arguments, wanted, self._plain_step, keep=False)
        answer = deliver(arguments, first, out)
        return (answer, *map(arguments.give, others)) if others else answer

    def value(self) -> Any:
        (value,) = self._sweep(self.arguments, self._like_the_value("value"), self._value_step)
        return self.arguments.give(value)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return deliver(arguments, self._sweep(arguments, self._like_the_value("jvp"), self._jvp_step)[0], out)

    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients:
        gradients = self._sweep(arguments, self._like_the_arguments(outs), self._vjp_step, bool(self._stack))
        return _delivered(arguments, gradients, outs)

    def hvp(self, arguments: Arguments, outs: Outs) -> Gradients:
        changes = self._sweep(arguments, self._like_the_arguments(outs), self._hvp_step)
        return _delivered(arguments, changes, outs)


class LazyTotalRule(LazyRule):
    """For a value that is one number, whose gradient for any cotangent is a multiple of that for 1.

    So the pass for the value makes that gradient too, and the tiles need not be made again.
    """

    _ahead: list[Array] | None = None
    _total: Array | None = None

    def _shares_a_pass(self, names: Iterable[str]) -> bool:
        return self._precision(self._like_the_arguments(names)) == self.slicing.precision

    def _unit_gradients(self, names: Iterable[str]) -> list[Array]:
        """In full precision. The value is found along the way, and no other state is kept."""
        like, device = self._like_the_arguments(names), self.arguments.device
        wanted = {name: (shape, precision_for(dtype)) for name, (shape, dtype) in like.items()}
        arguments = self.arguments.replaced({"g": device.upload(np.ones((), self.slicing.precision))})
        if not self._shares_a_pass(names):
            return self._sweep(arguments, wanted, self._vjp_step)

        def step(stages: BlockStages) -> None:
            self._vjp_step(stages)
            self._value_step(stages)

        *gradients, self._total = self._sweep(
            arguments, wanted | self._like_the_value("value"), step, keep=False
        )
        return gradients

    def value_before(self, names: tuple[str, ...]) -> Any:
        if self._total is None and not self._states and self._shares_a_pass(names):
            self._ahead = self._unit_gradients(names)
        return self.value() if self._total is None else self.arguments.give(self._total)

    def vjp(self, arguments: Arguments, outs: Outs) -> Gradients:
        if self._stack:
            return super().vjp(arguments, outs)
        # Taken in one step, because the arrays are handed over and two threads must not both get them.
        gradients = vars(self).pop("_ahead", None) or self._unit_gradients(outs)
        device, g = arguments.device, arguments.arrays["g"]
        with device.computing():
            if not (device is CPU and g == 1):
                g = device.convert(g, g.dtype)
                for gradient in gradients:
                    sum_into(device, gradient[None], gradient[None], b=g[(None,) * (gradient.ndim + 1)])
            dtypes = [dtype for _, dtype in self._like_the_arguments(outs).values()]
            return _delivered(arguments, list(map(device.convert, gradients, dtypes)), outs)
