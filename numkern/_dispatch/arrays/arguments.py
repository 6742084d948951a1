"""The arrays of one call: gathered on one device, and answered in kind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import ndarray

from ..._ir.typing import Array
from ..devices import CPU
from ..plans.recording import active
from ..plans.task import Layout, Layouts, Shape
from .dtypes import check_numeric
from .kinds import PYTHON_NUMBERS, Found, Restore, identify

PLANS_KEPT = 2048


def layouts_key(arrays: dict[str, Any]) -> tuple[Any, ...]:
    """Names and layouts as one flat tuple, the quickest key to build and to hash."""
    described: tuple[Any, ...] = ()
    for name, array in arrays.items():
        described += name, array.shape, array.strides, array.dtype
    return described


def layouts_from(weak: tuple[str, ...], described: tuple[Any, ...]) -> Layouts:
    fields = (described[k : k + 4] for k in range(0, len(described), 4))
    return {name: Layout(shape, strides, dtype, name in weak) for name, shape, strides, dtype in fields}


@functools.lru_cache(PLANS_KEPT)
def examined(check: Callable[..., Any], options: tuple[Any, ...], *described: tuple[Any, ...]) -> Any:
    return check(layouts_from(*described), *options)


class Arguments:
    """The arrays of one call, by name, on one device.

    `required` names the arguments for which None is an error; any other None is left out.
    """

    # Defaults on the class, because a small call has no microsecond to spare for setting them.
    device = CPU
    _restore: Restore | None = None
    weak: tuple[str, ...] = ()  # the Python numbers among them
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

    @staticmethod
    def of_numpy(arrays: dict[str, ndarray]) -> Arguments:
        """For arrays that are known to be NumPy's own, and to hold numbers."""
        arguments = Arguments.__new__(Arguments)
        arguments.arrays = arrays
        return arguments

    @property
    def are_numpy(self) -> bool:
        """Whether results go back as NumPy's arrays."""
        return self._restore is None and self.device is CPU

    def _add(self, given: dict[str, Any], required: tuple[str, ...]) -> None:
        loose = []
        for name, value in given.items():
            if value is not None or name in required:
                found = self._identify(name, value, has_where="where" in given)
                self.arrays[name] = found.array
                if found.device is None:
                    loose.append(name)
        self._loose = self._placed is None
        for name in loose:
            check_numeric(name, self.arrays[name].dtype)
            self.arrays[name] = self.device.upload(self.arrays[name])
            if type(given[name]) in PYTHON_NUMBERS:
                self.weak += (name,)

    def _identify(self, name: str, value: Any, has_where: bool) -> Found:
        found = identify(name, value, has_where)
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
            return self.replaced(given)
        wider = self.replaced({})
        wider._placed = self._placed or next(iter(self.arrays))
        wider._add(given, tuple(given))
        return wider

    def replaced(self, arrays: dict[str, Any]) -> Arguments:
        """These arguments with some added or replaced, by arrays that are already on their device."""
        wider = Arguments.__new__(Arguments)
        wider.__dict__ = self.__dict__.copy()
        wider.arrays = self.arrays | arrays
        return wider

    def joined(self, other: Arguments) -> Arguments:
        """Two sets of arguments that were gathered apart, as if they had been gathered together."""
        first, second = (other, self) if self._loose else (self, other)
        if second._loose:
            both = first.replaced({name: first.device.upload(x) for name, x in second.arrays.items()})
            both.weak += second.weak
            return both
        if first.device != second.device:
            one, another = next(iter(first.arrays)), next(iter(second.arrays))
            raise ValueError(f"{one} is on {first.device}, but {another} is on {second.device}")
        both = first.replaced(second.arrays)
        both.weak += second.weak
        for namespace, (name, home) in second._homes.items():
            both._check_home(name, namespace, home)
        return both

    def prefixed(self, prefix: str) -> Arguments:
        renamed = self.replaced({})
        renamed.arrays = {prefix + name: array for name, array in self.arrays.items()}
        renamed._homes = {space: (prefix + name, home) for space, (name, home) in self._homes.items()}
        return renamed

    def examine(self, check: Callable[..., Any], *options: Hashable) -> Any:
        """`check(layouts, *options)`, remembered."""
        return examined(check, options, self.weak, layouts_key(self.arrays))

    def give(self, result: Any) -> Any:
        """A device's array as the kind of array that the user passed."""
        if self._restore is not None:
            return self._restore(result)
        answer = result if result.shape or self.device is not CPU else result[()]
        if (recording := active()) is not None:
            recording.gave(result, answer)
        return answer

    def give_view(self, array: Array, shape: Shape) -> Array:
        """An array that we keep, broadcast. Only NumPy's can be read-only, so other kinds view a copy."""
        if self.are_numpy:
            for each in (array, array if array.base is None else array.base):
                each.flags.writeable = False
            return np.broadcast_to(array, shape)
        with self.device.computing():
            view = np.broadcast_to(array.copy(), shape)
        if self.device is CPU:
            view.flags.writeable = True  # some libraries refuse or warn otherwise
        return self.give(view)
