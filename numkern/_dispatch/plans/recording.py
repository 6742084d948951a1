"""Record the steps of a small call on the CPU, so that a call with the same layouts can just repeat them.

A step is a launch, or a function of arrays that goes through `step`. Every array that a step reads must be an
input, a `constant`, an earlier step's result, or a view of one of those. Any other array came from work that
the recording did not see, and spoils it. It cannot see a branch on an array's numbers, or a write outside a
step, so an op records only those calls that it knows to have neither.
"""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from ..._ir.placeholders import picker
from ..._ir.slices import Launcher
from ..._ir.typing import Array
from ..._runtime.numpy_warnings import without_warnings
from .task import Layout

T = TypeVar("T")
Maker = Callable[[], Array]
Slots = list[Any]  # the inputs, and then whatever each step has added
Script = Callable[[Slots], Any]  # repeats the steps, and gives what the call gave

_ACTIVE: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)
active = _ACTIVE.get


def _address(array: ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def _launching(launch: Launcher, pick: Callable[..., Any], makers: Sequence[Maker], slots: Slots) -> None:
    for make in makers:
        slots.append(make())
    launch(tuple(pick(slots)))


def _calling(function: Callable[..., Any], pick: Callable[..., Any], slots: Slots) -> None:
    slots.append(function(*pick(slots)))


def _viewing(slot: int, offset: int, like: Layout, slots: Slots) -> None:
    slots.append(ndarray(like.shape, like.dtype, slots[slot], offset, like.strides))


def _layout(array: ndarray) -> Layout:
    return Layout(array.shape, array.strides, array.dtype)


def _holding(array: ndarray, slots: Slots) -> None:
    slots.append(array)


class Recording:
    def __init__(self) -> None:
        self._slots: Slots = []  # they keep the arrays alive, so that no address is used twice
        self._by_address: dict[int, int] = {}
        self._steps: list[Callable[[Slots], None]] = []
        self._given: list[tuple[Any, int]] = []  # what the user got, and the slot that it came from
        self._inputs: list[ndarray] = []
        self._is_spoilt = False

    def __len__(self) -> int:
        return len(self._slots)

    def _add(self, value: Any) -> int:
        if type(value) is ndarray and value.size:
            self._by_address.setdefault(_address(value), len(self._slots))
        self._slots.append(value)
        return len(self._slots) - 1

    def add_inputs(self, *arrays: ndarray) -> None:
        """They must not overlap, or a step's operand could be either."""
        self._inputs += arrays
        self._is_spoilt |= any(
            itertools.starmap(np.may_share_memory, itertools.combinations(self._inputs, 2))
        )
        for array in arrays:
            self._add(array)

    def _start_of(self, array: Any) -> int:
        """A slot that starts at the same address, which is all that a launch reads of an array."""
        slot = self._by_address.get(_address(array)) if type(array) is ndarray and array.size else None
        return self._slot_of(array) if slot is None else slot

    def _slot_of(self, array: Any) -> int:
        """A slot that holds just this array, or a view like it of a slot that is one block of memory."""
        if type(array) is ndarray and not array.size:  # its address means nothing
            return self.holds(np.empty(array.shape, array.dtype))
        for start, slot in self._by_address.items() if type(array) is ndarray else ():
            own, offset = self._slots[slot], _address(array) - start
            if offset == 0 and _layout(own) == _layout(array):
                return slot
            if own.flags.c_contiguous and 0 <= offset < own.nbytes:
                self._steps.append(partial(_viewing, slot, offset, _layout(array)))
                return self._add(array)
        self._is_spoilt = True
        return 0

    def launched(self, launch: Launcher, arrays: Sequence[Array], makers: Sequence[Maker] = ()) -> None:
        """The last of the `arrays` came from the `makers`."""
        count = len(arrays) - len(makers)
        places = [*map(self._start_of, arrays[:count]), *map(self._add, arrays[count:])]
        self._steps.append(partial(_launching, launch, picker(places), makers))

    def called(self, function: Callable[..., Any], arrays: Sequence[Array], result: Any) -> None:
        pick = picker([self._slot_of(array) for array in arrays])
        self._steps.append(partial(_calling, without_warnings(function), pick))
        self._add(result)

    def holds(self, array: ndarray) -> int:
        self._steps.append(partial(_holding, array))
        return self._add(array)

    def gave(self, array: ndarray, answer: Any) -> None:
        self._given.append((answer, self._slot_of(array)))

    def run(self, call: Callable[[], T]) -> tuple[T, Script | None]:
        """The result, which is an array, a number or a tuple of those, and the script unless it is spoilt."""
        context = contextvars.copy_context()
        context.run(_ACTIVE.set, self)
        result = context.run(call)
        steps, slots, self._steps = self._steps, {id(answer): slot for answer, slot in self._given}, []
        several = isinstance(result, tuple)
        answers = [slots.get(id(each), -1) for each in (result if isinstance(result, tuple) else (result,))]
        if self._is_spoilt or -1 in answers:
            return result, None

        def script(slots: Slots) -> Any:
            for each in steps:
                each(slots)
            if several:
                return tuple([slots[k] if slots[k].ndim else slots[k][()] for k in answers])
            return answer if (answer := slots[answers[0]]).ndim else answer[()]

        return result, script


def step(function: Callable[..., T], *arrays: Array) -> T:
    """`function(*arrays)`, which gives a new array or None. A script keeps `function` alive."""
    if (recording := active()) is None:
        return function(*arrays)
    unseen = contextvars.copy_context()
    unseen.run(_ACTIVE.set, None)
    result = unseen.run(function, *arrays)
    recording.called(function, arrays, result)
    return result


def launched(launch: Launcher, arrays: Sequence[Array], makers: Sequence[Maker] = ()) -> None:
    if (recording := active()) is not None:
        recording.launched(launch, arrays, makers)


def constant(array: Array) -> Array:
    """An array that depends only on a call's layouts and options, and is never written to."""
    if (recording := active()) is not None:
        recording.holds(array)
    return array
