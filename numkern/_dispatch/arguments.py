"""The arrays of one call: gathered on one device, run through a kernel, and answered in kind."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from .._work import Launcher
from .devices import CPU, Device
from .dtypes import check_numeric
from .kinds import Found, Restore, identify
from .lowering import check_out, lower
from .rows import RowTask, plan_rows
from .task import Layout, Layouts, Shape, Task

Arrays = tuple[Any, ...]
Describe = Callable[..., Task | RowTask]  # takes the layouts, then the op's options
PLANS_KEPT = 2048


class _Plan(NamedTuple):
    launch: Launcher
    pick: Callable[[dict[str, Any]], Arrays]  # the inputs, from the arguments
    allocate: Callable[[], Arrays]  # the results, apart from `out`
    entrywise: bool  # whether the first result may replace an input entry for entry


def _layouts(weak: tuple[str, ...], described: tuple[Any, ...]) -> Layouts:
    fields = (described[k : k + 4] for k in range(0, len(described), 4))
    return {name: Layout(shape, strides, dtype, name in weak) for name, shape, strides, dtype in fields}


def _picker(names: tuple[str, ...]) -> Callable[[dict[str, Any]], Arrays]:
    first = names[0]
    return operator.itemgetter(*names) if len(names) > 1 else lambda arrays: (arrays[first],)


def _allocator(makers: list[Callable[[], Any]]) -> Callable[[], Arrays]:
    if len(makers) == 1:
        make = makers[0]
        return lambda: (make(),)
    return lambda: tuple([make() for make in makers])


@functools.lru_cache(PLANS_KEPT)
def _plan(
    device: Device,
    describe: Describe,
    options: tuple[Any, ...],
    weak: tuple[str, ...],
    described: tuple[Any, ...],
) -> _Plan:
    layouts = _layouts(weak, described)
    task = describe(layouts, *options)
    if isinstance(task, RowTask):
        launch, inputs, makers = plan_rows(device, task, layouts)
        return _Plan(launch, _picker(inputs) if inputs else lambda arrays: (), _allocator(makers), False)
    work, inputs, results = lower(task, layouts)
    launch = device.plan(work) if work.slices else lambda arrays: None
    makers = [device.allocator(layout) for layout in results["out" in layouts :]]
    return _Plan(launch, _picker(inputs), _allocator(makers), task.entrywise)


@functools.lru_cache(PLANS_KEPT)
def _examined(check: Callable[..., Any], options: tuple[Any, ...], *described: tuple[Any, ...]) -> Any:
    return check(_layouts(*described), *options)


class Arguments:
    """`required` names the arguments for which None is an error; any other None is left out."""

    # Defaults on the class, because a small call has no microsecond to spare for setting them.
    device = CPU
    _restore: Restore | None = None
    _weak: tuple[str, ...] = ()
    _placed: str | None = None  # the argument that settled the device and the kind of the results
    _loose = False  # whether all are numbers and lists, which could as well go to another device
    _homes: dict[Any, tuple[str, Any]] = {}  # noqa: RUF012 (replaced, never changed)

    def __init__(self, given: dict[str, Any], required: tuple[str, ...]) -> None:
        self.arrays: dict[str, Any] = {}
        for name, value in given.items():
            if type(value) is ndarray and not value.dtype.hasobject:
                self.arrays[name] = value
            elif value is not None or name in required:
                self.arrays = {}
                self._add(given, required)
                return

    def _add(self, given: dict[str, Any], required: tuple[str, ...]) -> None:
        loose = []
        for name, value in given.items():
            if value is not None or name in required:
                found = self._identify(name, value)
                self.arrays[name] = found.array
                if found.device is None:
                    loose.append(name)
        self._loose = self._placed is None
        for name in loose:
            check_numeric(name, self.arrays[name].dtype)
            self.arrays[name] = self.device.upload(self.arrays[name])
            if type(given[name]) in (float, int, bool, complex):
                self._weak += (name,)

    def _identify(self, name: str, value: Any) -> Found:
        found = identify(name, value)
        if found.device is not None:
            if self._placed is None:
                self.device, self._placed, self._restore = found.device, name, found.restore
            elif found.device != self.device:
                raise ValueError(f"{self._placed} is on {self.device}, but {name} is on {found.device}")
            if found.home is not None:
                self._check_home(name, *found.home)
        return found

    def _check_home(self, name: str, namespace: Any, home: Any) -> None:
        self._homes = {namespace: (name, home)} | self._homes
        first, wanted = self._homes[namespace]
        if home != wanted:
            raise ValueError(f"{first} is on {wanted}, but {name} is on {home}")

    def including(self, given: dict[str, Any]) -> Arguments:
        """These arguments and some more, all required, on the same device."""
        for value in given.values():
            if self.device is not CPU or type(value) is not ndarray or value.dtype.hasobject:
                break
        else:
            return self.with_arrays(given)
        wider = self.with_arrays({})
        wider._placed = self._placed or next(iter(self.arrays))
        wider._add(given, tuple(given))
        return wider

    def with_arrays(self, arrays: dict[str, Any]) -> Arguments:
        """These arguments and some arrays that a kernel made."""
        wider = Arguments.__new__(Arguments)
        wider.__dict__ = self.__dict__.copy()
        wider.arrays = self.arrays | arrays
        return wider

    def joined(self, other: Arguments) -> Arguments:
        """Two sets of arguments that were gathered apart, as if they had been gathered together."""
        first, second = (other, self) if self._loose else (self, other)
        if second._loose:
            return first.with_arrays({name: first.device.upload(x) for name, x in second.arrays.items()})
        if first.device != second.device:
            one, another = next(iter(first.arrays)), next(iter(second.arrays))
            raise ValueError(f"{one} is on {first.device}, but {another} is on {second.device}")
        both = first.with_arrays(second.arrays)
        for namespace, (name, home) in second._homes.items():
            both._check_home(name, namespace, home)
        return both

    def prefixed(self, prefix: str) -> Arguments:
        renamed = self.with_arrays({})
        renamed.arrays = {prefix + name: array for name, array in self.arrays.items()}
        renamed._homes = {space: (prefix + name, home) for space, (name, home) in self._homes.items()}
        return renamed

    def _describe(self) -> tuple[Any, ...]:
        """Names and layouts as one flat tuple, the quickest key to build and to hash."""
        described: tuple[Any, ...] = ()
        for name, array in self.arrays.items():
            described += name, array.shape, array.strides, array.dtype
        return described

    def examine(self, check: Callable[..., Any], *options: Hashable) -> Any:
        """`check(layouts, *options)`, remembered."""
        return _examined(check, options, self._weak, self._describe())

    def run(self, describe: Describe, options: tuple[Hashable, ...]) -> Arrays:
        """Run the task `describe(layouts, *options)`, and return its results as the device's arrays."""
        launch, pick, allocate, _ = _plan(self.device, describe, options, self._weak, self._describe())
        results = allocate()
        launch(pick(self.arrays) + results)
        return results

    def call(self, describe: Describe, options: tuple[Hashable, ...], out: Any = None) -> Any:
        """Run a task and return its first result, to the user."""
        if out is None:
            return self.give(self.run(describe, options)[0])
        self.run_into(describe, options, out)
        return out

    def writable(self, out: Any) -> Any:
        """The device's view of `out=`."""
        found = identify("out", out)
        if not found.is_view:
            raise TypeError(f"out must be an array that can be written to, not {type(out).__name__}")
        if found.device != self.device:
            raise ValueError(f"out is on {found.device}, but the input is on {self.device}")
        if not (found.array.flags.writeable if isinstance(found.array, ndarray) else found.writable):
            raise ValueError("out is read-only")
        return found.array

    def overlaps(self, target: Any) -> bool:
        """Whether writing to one of the device's arrays might change an argument."""
        return any(self.device.may_overlap(target, array) for array in self.arrays.values())

    def run_into(self, describe: Describe, options: tuple[Hashable, ...], out: Any) -> Arrays:
        """Like `run`, with the first result stored in the user's `out`."""
        device, target = self.device, self.writable(out)
        plan = _plan(device, describe, options, self._weak, self.with_arrays({"out": target})._describe())
        inputs = plan.pick(self.arrays)
        overlapping = [array for array in inputs if device.may_overlap(array, target)]
        if overlapping and not (
            plan.entrywise and all(self._coincide(array, target) for array in overlapping)
        ):
            results = self.run(describe, options)
            device.copy(results[0], target)
        else:
            results = (target, *plan.allocate())
            plan.launch(inputs + results)
        return results

    def _coincide(self, first: Any, second: Any) -> bool:
        alike = (first.shape, first.strides, first.dtype) == (second.shape, second.strides, second.dtype)
        return alike and self.device.address(first) == self.device.address(second)

    def give(self, result: Any) -> Any:
        """A device's array as the kind of array that the user passed."""
        if self._restore is not None:
            return self._restore(result)
        return result if result.shape or self.device is not CPU else result[()]

    def deliver(self, result: Any, dtype: np.dtype, out: Any) -> Any:
        """A new array of the device's, to the user in `dtype`: as it is, or stored in `out`."""
        result = result[...].astype(dtype, order="C", copy=False)
        if out is None:
            return self.give(result)
        target = self.writable(out)
        check_out(Layout(target.shape, target.strides, target.dtype), result.shape, dtype)
        self.device.copy(result, target)
        return out

    def give_view(self, array: Any, shape: Shape) -> Any:
        """An array that we keep, broadcast. Only NumPy's can be read-only, so other kinds view a copy."""
        if self.device is CPU and self._restore is None:
            for each in (array, array if array.base is None else array.base):
                each.flags.writeable = False
            return np.broadcast_to(array, shape)
        with self.device.computing():
            view = np.broadcast_to(array.copy(), shape)
        if self.device is CPU:
            view.flags.writeable = True  # some libraries refuse or warn otherwise
        return self.give(view)


def dispatch(
    describe: Describe,
    options: tuple[Hashable, ...],
    given: dict[str, Any],
    required: tuple[str, ...],
    out: Any,
) -> Any:
    """`Arguments(given, required).call(describe, options, out)`, for an op that is one task.

    Plain NumPy arrays need no gathering, and for small ones that is a third of the call.
    """
    described: tuple[Any, ...] = ()
    for name, value in given.items():
        if type(value) is ndarray and out is None and not (dtype := value.dtype).hasobject:
            described += name, value.shape, value.strides, dtype
        elif value is not None or name in required:
            return Arguments(given, required).call(describe, options, out)
    launch, pick, allocate, _ = _plan(CPU, describe, options, (), described)
    results = allocate()
    launch(pick(given) + results)
    return results[0] if results[0].ndim else results[0][()]
