"""Run a task on named arrays. Describing and planning it happen once for each layout."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from numpy import ndarray

from ..._ir.slices import Launcher
from ..arrays.arguments import PLANS_KEPT, Arguments, examined, layouts_from, layouts_key
from ..arrays.out import Out
from ..devices import CPU, Device
from .lowering import lower
from .patterns import plan_by_pattern
from .recording import active, launched
from .rows import RowTask, plan_rows
from .task import Task

Arrays = tuple[Any, ...]
Describe = Callable[..., Task | RowTask]  # takes the layouts, then the op's options


class _Plan(NamedTuple):
    launch: Launcher
    pick: Callable[[dict[str, Any]], Arrays]  # the inputs, from the named arrays
    run: Callable[[dict[str, Any]], Arrays]  # from the named arrays to new results
    makers: list[Callable[[], Any]]  # each allocates one of the results, apart from `out`
    in_place: bool  # whether the first result may replace an input entry for entry


def named_picker(names: tuple[str, ...]) -> Callable[[dict[str, Any]], Arrays]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return (lambda arrays: (arrays[names[0]],)) if names else lambda arrays: ()


def _planned(
    launch: Launcher, names: tuple[str, ...], makers: list[Callable[[], Any]], in_place: bool
) -> _Plan:
    """The usual cases are spelt out, because a small call is mostly Python."""
    first = names[0] if names else ""
    make: Callable[[], Any] = makers[0] if makers else tuple
    pick = named_picker(names)

    def one_to_one(arrays: dict[str, Any]) -> Arrays:
        launch((arrays[first], result := make()))
        return (result,)

    def to_one(arrays: dict[str, Any]) -> Arrays:
        launch(pick(arrays) + (results := (make(),)))
        return results

    def to_several(arrays: dict[str, Any]) -> Arrays:
        launch(pick(arrays) + (results := tuple([each() for each in makers])))
        return results

    run = to_several if len(makers) != 1 else one_to_one if len(names) == 1 else to_one
    return _Plan(launch, pick, run, makers, in_place)


@functools.lru_cache(PLANS_KEPT)
def _plan(
    device: Device,
    describe: Describe,
    options: tuple[Any, ...],
    weak: tuple[str, ...],
    described: tuple[Any, ...],
) -> _Plan:
    layouts = layouts_from(weak, described)
    task = describe(layouts, *options)
    if isinstance(task, RowTask):
        return _planned(*plan_rows(device, task, layouts), in_place=False)
    if device is CPU and (small := plan_by_pattern(task, layouts)):
        return _planned(*small, task.in_place)
    work, inputs, results, _ = lower(task, layouts)
    launch = device.plan(work) if work.slices else lambda arrays: None
    makers = [device.allocator(layout) for layout in results["out" in layouts :]]
    return _planned(launch, inputs, makers, task.in_place)


class Operands:
    """What tasks can read, by name: a call's arguments, and the arrays that earlier tasks made."""

    __slots__ = "arguments", "arrays", "device"

    def __init__(self, arguments: Arguments, made: dict[str, Any] | None = None) -> None:
        self.arguments, self.device = arguments, arguments.device
        self.arrays = arguments.arrays | made if made else arguments.arrays

    def with_arrays(self, made: dict[str, Any]) -> Operands:
        wider = Operands(self.arguments)
        wider.arrays = self.arrays | made
        return wider

    def examine(self, check: Callable[..., Any], *options: Hashable) -> Any:
        """`check(layouts, *options)`, remembered."""
        return examined(check, options, self.arguments.weak, layouts_key(self.arrays))

    def run(self, describe: Describe, options: tuple[Hashable, ...]) -> Arrays:
        """Run the task `describe(layouts, *options)`, and return its results as the device's arrays."""
        key = layouts_key(self.arrays)
        plan = _plan(self.device, describe, options, self.arguments.weak, key)
        results = plan.run(self.arrays)
        if (recording := active()) is not None:
            recording.launched(plan.launch, plan.pick(self.arrays) + results, plan.makers)
        return results

    def run_into(self, describe: Describe, options: tuple[Hashable, ...], out: Out) -> Arrays:
        """Like `run`, with the first result stored in `out`."""
        key = layouts_key(self.arrays | {"out": out.array})
        plan = _plan(self.device, describe, options, self.arguments.weak, key)
        inputs = plan.pick(self.arrays)
        if any(out.overlaps(x) and not (plan.in_place and out.coincides_with(x)) for x in inputs):
            first, *others = self.run(describe, options)
            self.device.copy(first, out.array)
            results = out.array, *others
        else:
            results = out.array, *[make() for make in plan.makers]
            plan.launch(inputs + results)
            launched(plan.launch, inputs + results, plan.makers)
        return results

    def fill(self, describe: Describe, options: tuple[Hashable, ...], target: Any) -> None:
        """Run a task whose one result goes to an array of the device's, which no input overlaps."""
        key = layouts_key(self.arrays | {"out": target})
        plan = _plan(self.device, describe, options, self.arguments.weak, key)
        plan.launch(arrays := (*plan.pick(self.arrays), target))
        launched(plan.launch, arrays)

    def call(self, describe: Describe, options: tuple[Hashable, ...], out: Any = None) -> Any:
        """Run a task and return its first result, to the user."""
        if out is None:
            return self.arguments.give(self.run(describe, options)[0])
        self.run_into(describe, options, target := Out(self.arguments, out))
        return target.written()


def _gathered(describe: Describe, options: tuple[Hashable, ...], arguments: Arguments, out: Any) -> Any:
    target = None if out is None else Out(arguments, out)
    operands = Operands(arguments)
    first, *others = (
        operands.run_into(describe, options, target) if target else operands.run(describe, options)
    )
    answer = target.written() if target else arguments.give(first)
    return (answer, *map(arguments.give, others)) if others else answer


def run_on(
    device: Device, describe: Describe, options: tuple[Hashable, ...], arrays: dict[str, Any]
) -> Arrays:
    """`Operands.run` for a device's own arrays. No recording sees it."""
    return _plan(device, describe, options, (), layouts_key(arrays)).run(arrays)


def exact_plan(
    describe: Describe, options: tuple[Hashable, ...], arrays: dict[str, Any]
) -> tuple[Launcher, list[Callable[[], Any]]]:
    """For NumPy arrays of just these layouts, the launcher and the makers of its results."""
    plan = _plan(CPU, describe, options, (), layouts_key(arrays))
    return plan.launch, plan.makers


def dispatch(
    describe: Describe,
    options: tuple[Hashable, ...],
    given: dict[str, Any],
    required: tuple[str, ...],
    out: Any,
) -> Any:
    """The result of an op that is one task, or a tuple if the task has several.

    Plain NumPy arrays need no gathering, and for small ones that is a third of the call.
    """
    described: tuple[Any, ...] = ()
    for name, value in given.items():
        if type(value) is ndarray and out is None and not (dtype := value.dtype).hasobject:
            described += name, value.shape, value.strides, dtype
        elif value is not None or name in required:
            return _gathered(describe, options, Arguments(given, required), out)
    results = _plan(CPU, describe, options, (), described).run(given)
    if len(results) > 1:
        return tuple(each[()] for each in results)
    return results[0] if results[0].ndim else results[0][()]
