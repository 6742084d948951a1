"""The derivatives of any op on slices: its kernel's results `vjp_*`, `jvp` and `hvp_*`."""

from __future__ import annotations

import copy
from typing import Any

from ..._dispatch import Arguments, Layout, Layouts, Operands, Out, Slicing, Task
from ..._dispatch.arrays.dtypes import FLOAT64, floating
from ..._formulas.slices.inputs import COPY
from ..linearize import Rule, tangent
from ..rule import SeparateGradients


def describe_results(layouts: Layouts, slicing: Slicing, wanted: tuple[str, ...]) -> Task:
    return slicing.task(layouts, wanted)


def describe_gradient(
    layouts: Layouts, slicing: Slicing, wanted: str, argument: str, state: tuple[str, ...] = ()
) -> Task:
    return slicing.gradient_task(layouts, wanted, layouts[argument], state)


def _reductions_for(layouts: Layouts, slicing: Slicing, wanted: str) -> tuple[str, ...]:
    return slicing.reductions_for(layouts, wanted)


def _made(operands: Operands, slicing: Slicing, names: tuple[str, ...]) -> dict[str, Any]:
    return dict(zip(names, operands.run(describe_results, (slicing, names)), strict=True)) if names else {}


def _describe_sum(layouts: Layouts, stacked: int) -> Task:
    shape, dtype = layouts["x"].shape, layouts["x"].dtype
    slicing = Slicing(COPY, (("x", "x"),), shape, (), dtype, dtype, stacked=("x",) * stacked)
    return slicing.gradient_task(layouts, "value", layouts["like"])


def summed_to(arguments: Arguments, gradient: Any, like: Any, stacked: int, out: Any) -> Any:
    """From a gradient of the broadcast shape in full precision, to that of the argument `like`."""
    operands = Operands(arguments)
    operands.arrays = {"x": gradient, "like": like}
    return operands.call(_describe_sum, (stacked,), out)


class SliceRule(SeparateGradients):
    """Keeps the kernel's state, from whichever launch ran first."""

    def __init__(self, arguments: Arguments, slicing: Slicing, differentiable: tuple[str, ...]) -> None:
        self.arguments, self.slicing, self.differentiable = arguments, slicing, differentiable
        self.value_shape = slicing.value_shape
        self.states: dict[Any, dict[str, Any]] = {}  # for each precision
        self._stack: int | None = None

    @property
    def layouts(self) -> list[Layout]:
        return [Layout(self.value_shape, (), self.slicing.value_dtype)]

    def _results(self, out: Out | None, keep_state: bool = True) -> tuple[Any, ...]:
        slicing, operands = self.slicing, Operands(self.arguments)
        kept = slicing.kernel.state if keep_state and slicing.precision not in self.states else ()
        options, count = (slicing, slicing.results + kept), len(slicing.results)
        made = (
            operands.run_into(describe_results, options, out)
            if out
            else operands.run(describe_results, options)
        )
        if kept:
            self.states[slicing.precision] = dict(zip(kept, made[count:], strict=True))
        return made[:count]

    def value(self) -> Any:
        return self.arguments.give(self._results(None)[0])

    def store(self, targets: list[Any], keep_state: bool) -> None:
        """The op's results, into arrays of the device's."""
        _, *others = self._results(Out(self.arguments, targets[0]), keep_state)
        for result, target in zip(others, targets[1:], strict=True):
            self.arguments.device.copy(result, target)

    def stacked(self, count: int) -> Rule:
        twin = copy.copy(self)
        twin._stack = count
        return twin

    def _along(self, slicing: Slicing, derivative: str) -> Slicing:
        """With the stack of directions, if there is one."""
        if self._stack is None:
            return slicing
        return slicing.with_stack(
            self._stack, ("g",) if derivative == "vjp" else tuple(map(tangent, self.differentiable))
        )

    def derived(self) -> dict[str, Any]:
        """The arrays that the op makes of its arguments, for its kernel to read."""
        return {}

    def _operands(self, arguments: Arguments) -> Operands:
        """What kernels read, apart from the state."""
        return Operands(arguments, self.derived())

    def state_names(self, slicing: Slicing) -> tuple[str, ...]:
        """A reduction's value comes too, so that this is the kernel that the op has already compiled."""
        return ("value",) * (slicing.reduces and slicing.kernel.has_slices) + slicing.kernel.state

    def _with_state(self, arguments: Arguments, slicing: Slicing) -> Operands:
        if slicing.precision not in self.states:
            state = _made(self._operands(self.arguments), slicing, self.state_names(slicing))
            state.pop("value", None)
            self.states[slicing.precision] = state
        return self._operands(arguments).with_arrays(self.states[slicing.precision])

    def _slicing_for(self, name: str) -> Slicing:
        """A gradient has its own dtype's accuracy, which for integers may be more than the value's."""
        dtype, slicing = self.arguments.arrays[name].dtype, self.slicing
        if dtype != slicing.precision and floating(dtype).itemsize > slicing.precision.itemsize:
            return slicing._replace(precision=FLOAT64)
        return slicing

    def gradient(self, derivative: str, arguments: Arguments, name: str, out: Any) -> Any:
        slicing = self._slicing_for(name)
        operands, wanted = (
            self._with_state(arguments, slicing),
            f"{derivative}_{dict(slicing.operands)[name]}",
        )
        slicing = self._along(slicing, derivative)
        if arguments.arrays[name].shape != self.slicing.shape:
            first = operands.examine(_reductions_for, slicing, wanted)
            operands = operands.with_arrays(_made(operands, slicing, first))
        return operands.call(describe_gradient, (slicing, wanted, name), out)

    def vjp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self.gradient("vjp", arguments, name, out)

    def hvp_for(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self.gradient("hvp", arguments, name, out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return self._with_state(arguments, self.slicing).call(
            describe_results, (self._along(self.slicing, "jvp"), ("jvp",)), out
        )
