"""The derivatives of any op on slices: its kernel's results `vjp_*`, `jvp` and `hvp_*`."""

from __future__ import annotations

from typing import Any

from .._dispatch import Arguments, Layouts, Operands, Slicing, Task
from .._dispatch.dtypes import FLOAT64, floating
from .linearize import Rule


def describe_results(layouts: Layouts, slicing: Slicing, wanted: tuple[str, ...]) -> Task:
    return slicing.task(layouts, wanted)


def describe_gradient(layouts: Layouts, slicing: Slicing, wanted: str, argument: str) -> Task:
    return slicing.gradient_task(layouts, wanted, argument)


def _reductions_for(layouts: Layouts, slicing: Slicing, wanted: str) -> tuple[str, ...]:
    return slicing.reductions_for(layouts, wanted)


def _made(operands: Operands, slicing: Slicing, names: tuple[str, ...]) -> dict[str, Any]:
    return dict(zip(names, operands.run(describe_results, (slicing, names)), strict=True)) if names else {}


class SliceRule(Rule):
    """Keeps the kernel's state, from whichever launch ran first."""

    def __init__(self, arguments: Arguments, slicing: Slicing, differentiable: tuple[str, ...]) -> None:
        if len(slicing.results) > 1:
            raise ValueError("linearize does not take return_sign=True: a sign has no derivative")
        self.arguments, self.slicing, self.differentiable = arguments, slicing, differentiable
        self.value_shape = slicing.value_shape
        self._states: dict[Any, dict[str, Any]] = {}  # for each precision

    def _value_array(self) -> Any:
        slicing = self.slicing
        kept = () if slicing.precision in self._states else slicing.kernel.state
        value, *state = Operands(self.arguments).run(describe_results, (slicing, ("value", *kept)))
        self._states.setdefault(slicing.precision, dict(zip(kept, state, strict=True)))
        return value

    def value(self) -> Any:
        return self.arguments.give(self._value_array())

    def _with_state(self, arguments: Arguments, slicing: Slicing) -> Operands:
        if slicing.precision not in self._states:
            # A reduction's value comes too, so that this is the kernel that the op has already compiled.
            names = ("value",) * (slicing.reduces and slicing.kernel.has_slices) + slicing.kernel.state
            self._states[slicing.precision] = state = _made(Operands(self.arguments), slicing, names)
            state.pop("value", None)
        return Operands(arguments, self._states[slicing.precision])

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
        if arguments.arrays[name].shape != slicing.shape:
            first = operands.examine(_reductions_for, slicing, wanted)
            operands = operands.with_arrays(_made(operands, slicing, first))
        return operands.call(describe_gradient, (slicing, wanted, name), out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self.gradient("vjp", arguments, name, out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self.gradient("hvp", arguments, name, out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return self._with_state(arguments, self.slicing).call(describe_results, (self.slicing, ("jvp",)), out)
