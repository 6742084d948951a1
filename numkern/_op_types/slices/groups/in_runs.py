"""An op on groups that the CPU takes without packing them: consecutive runs along the last axis."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from numkern._dispatch import Arguments, Slicing
from numkern._dispatch.devices import CPU
from numkern._dispatch.plans import runs
from numkern._dispatch.plans.recording import step
from numkern._dispatch.plans.task import Shape
from numkern._ir.runs import RunOperand, RunPass
from numkern._ir.typing import Array
from numkern._op_types.groups import Groups

from ...linearize import tangent
from .grouped import GroupedRule


def lie_in_runs(arguments: Arguments, slicing: Slicing, groups: Groups, axis: int) -> bool:
    simple = (
        not (slicing.scan and slicing.scan.exclusive) and len(slicing.results) == 1 and 0 not in slicing.shape
    )
    return simple and arguments.device is CPU and axis == len(slicing.shape) - 1 and groups._runs is not None


def _passes(slicing: Slicing, wanted: str) -> tuple[RunPass, ...]:
    """A scan's derivatives start from its state, and its gradients run the other way."""
    if slicing.scan is None:
        return (RunPass((wanted,)),)
    reverse, derivative = slicing.scan.reverse, wanted.partition("_")[0]
    state, means = RunPass(slicing.kernel.state, reverse), RunPass(("means",), reverse)
    earlier = {"value": (), "jvp": (state,), "vjp": (state,), "hvp": (state, means)}[derivative]
    return *earlier, RunPass((wanted,), reverse != (derivative in ("vjp", "hvp")))


def _spread(shape: Shape, dtype: np.dtype, array: np.ndarray) -> np.ndarray:
    spread = np.empty(shape, dtype)
    spread[...] = array
    return spread


class RunsRule(GroupedRule):
    """The rule of an op on consecutive runs.

    It keeps nothing: a short run's maximum and sum are found again sooner than they are read.
    """

    def _laid_out(self, array: np.ndarray, per_group: bool) -> np.ndarray:
        shape = self._shape(per_group)
        if array.shape == shape and array.dtype == self._precision and array.flags.c_contiguous:
            return array
        return step(partial(_spread, shape, self._precision), array)

    def _fill(self, wanted: RunOperand, result: np.ndarray, arrays: dict[str, Any]) -> None:
        slicing, found = self._slicing, self._groups._runs
        assert found is not None
        sources = {name: argument for argument, name in slicing.operands}
        sources |= {f"v_{name}": tangent(argument) for name, argument in sources.items()} | {"g": "g"}
        operands = {}
        for name, source in sources.items():
            if source in arrays:
                operand = RunOperand(name, name == "g" and slicing.reduces)
                operands[operand] = self._laid_out(arrays[source], operand.per_run)
        if self._needs_a_mask():
            operands[RunOperand("where", False)] = step(partial(np.ones, slicing.shape, self._precision))
        runs.fill(slicing.kernel, _passes(slicing, wanted.name), found, operands | {wanted: result})

    def _results(self, keep_state: bool) -> list[Array]:
        slicing = self._slicing
        with CPU.computing():
            value = step(partial(np.empty, self.value_shape, self._precision))
            self._fill(RunOperand(slicing.results[0], slicing.reduces), value, self.arguments.arrays)
            return [CPU.convert(value, slicing.dtype)]

    def _derive(self, derivative: str, arguments: Arguments, *name: str) -> Any:
        arrays, slicing = arguments.arrays, self._slicing
        label = derivative
        if name:  # a scan has one gradient for its input and its bias
            label += "_x" if slicing.scan else f"_{dict(slicing.operands)[name[0]]}"
        wanted = RunOperand(label, slicing.reduces and not name)
        directions = ["g"] if derivative == "vjp" else list(map(tangent, self.differentiable))
        with CPU.computing():
            result = step(partial(np.empty, self._stack + self._shape(wanted.per_run), self._precision))
            for index in np.ndindex(self._stack):
                turn = {each: arrays[each][(*index, ...)] for each in directions if each in arrays}
                self._fill(wanted, result[index], arrays | turn)
            return CPU.convert(result, self._derived_dtype(*name))
