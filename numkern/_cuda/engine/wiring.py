"""Join a kernel's stages by name, over the numbers that one thread holds in registers.

A thread holds a *fragment* of each entry input, and a number for each thing that a slice has one of. An
elementwise stage is never stored: it is computed wherever its result is read. Loops over a fragment are
unrolled while they are traced. Left to the optimiser, a long one might move the fragment to local memory.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numkern._ir.slices import Work
from numkern._ir.stages import LOWEST, Kind, Stage, State, several
from numkern._lanes.values import FLOAT_TYPES, Number, Scalar, Vector, Word

from ..kernels.scans import running_of
from .geometry import Access, Geometry
from .instructions import in_precision
from .memory import Format, StoredFragment
from .parts import Part, mapped
from .thread_groups import Assignment, StateVariable, Window


class _Computed(NamedTuple):
    stage: Stage
    operands: tuple[Any, ...]
    number: int  # among the stage's results


def identity_of(stage: Stage) -> tuple[float, ...]:
    """What each slice has one of after a stage, on no entries. For a scan that is its carry."""
    if stage.kind is Kind.SCAN:
        return running_of(stage).identity(stage.sums)
    return stage.identity or (0.0,) * len(stage.makes)


class Wiring:
    """What each name stands for in one thread. Run the stages in order: a name means its latest value."""

    def __init__(
        self,
        work: Work,
        shape: Geometry,
        own: Assignment,
        accesses: Sequence[Access],
        constants: Sequence[Number],
    ) -> None:
        self._work, self._shape, self._own, self._accesses = work, shape, own, accesses
        builder = own.slice.builder
        self.zero = Scalar(builder, FLOAT_TYPES[work.precision](0))
        self._formats = [Format(builder, operand.dtype, work.precision) for operand in work.operands]
        self._fragments: dict[int, StateVariable] = {}
        self._names: dict[str | None, Any] = {None: None}
        for k, operand in enumerate(work.operands):
            if not operand.written and operand.per_slice:
                self._names[operand.name] = self._formats[k].load(self._address(k))
            elif not operand.written:
                self._names[operand.name] = self._fragments[k] = StateVariable([self.zero] * shape.fragment)
        for (name, _), number in zip(work.constants, constants, strict=True):
            self._names[name] = in_precision(builder, number.llvm, work.precision)

    def _address(self, k: int, window: Window | None = None) -> Word:
        """Of operand `k`'s number for the slice, or of the thread's first entry in a window."""
        access = self._accesses[k]
        steps = list(zip(self._own.position, access.kept_strides, strict=True))
        if window is not None:
            steps += [
                (window.first, access.run_stride),
                *zip(window.position, access.outer_strides, strict=True),
            ]
        return sum((index * stride for index, stride in steps), access.address)

    def _stored(self, k: int, window: Window) -> StoredFragment:
        address, stride = self._address(k, window), self._accesses[k].run_stride
        return StoredFragment(self._formats[k], window.walk, address, stride, self._shape.mirrored)

    def _evaluate(self, wanted: Iterable[Any], scanned: dict[Any, Any] | None = None) -> list[Any]:
        """A list of numbers for entries, one for a slice's value, and None for what is absent."""
        known = dict(scanned or {})

        def find(item: Any) -> Any:
            if isinstance(item, _Computed):
                if item.stage not in known:
                    operands = list(map(find, item.operands))
                    known[item.stage] = mapped(item.stage.formula, operands, self._shape.fragment)
                return known[item.stage][item.number]
            return list(item.value) if isinstance(item, StateVariable) else item

        return list(map(find, wanted))

    def _operands(self, stage: Stage) -> tuple[Any, ...]:
        return tuple(self._names[name] for name in stage.takes)

    def _outputs(self, per_slice: bool) -> dict[int, Any]:
        operands = enumerate(self._work.operands)
        return {
            k: self._names[each.name] for k, each in operands if each.written and each.per_slice == per_slice
        }

    def load_entries(self, window: Window) -> None:
        for k, fragment in self._fragments.items():
            fragment.value = self._stored(k, window).load()

    def forget_entries(self) -> None:
        """Free their registers. In place of undefined numbers, the compiler would keep the old ones."""
        for fragment in self._fragments.values():
            fragment.value = (self.zero,) * self._shape.fragment

    def define(self, stage: Stage) -> None:
        """Note a stage that makes entries."""
        operands = self._operands(stage)
        self._names |= {name: _Computed(stage, operands, k) for k, name in enumerate(stage.makes)}

    def keep(self, stage: Stage, results: State) -> None:
        """Note the results of a stage that makes one of each for the slice."""
        self._names.update(zip(stage.makes, results, strict=True))

    def run_slicewise(self, stage: Stage) -> None:
        self.keep(stage, several(stage.formula(*self._evaluate(self._operands(stage)))))

    def identity(self, stage: Stage) -> State:
        lowest = np.finfo(self._work.precision).min
        return tuple(self.zero.like(lowest if number == LOWEST else number) for number in identity_of(stage))

    def reduce(self, stage: Stage, window: Window) -> State:
        """A reduction's results on the thread's own entries."""
        operands = self._evaluate(self._operands(stage))
        return several(stage.formula(Part(window.walk, self.zero), *operands))

    def scan(self, stage: Stage, state: State) -> tuple[State, list[list[Vector]]]:
        """From a scan's state before the thread's entries: its state after them, and what it makes."""
        running, operands = running_of(stage)(state), self._names[stage.makes[0]].operands
        made = mapped(
            functools.partial(stage.formula, running), self._evaluate(operands), self._shape.fragment
        )
        return running.state, made

    def store_entries(self, window: Window, scanned: dict[Stage, list[list[Vector]]] | None = None) -> None:
        outputs = self._outputs(per_slice=False)
        for k, numbers in zip(outputs, self._evaluate(outputs.values(), scanned), strict=True):
            self._stored(k, window).store(numbers)

    def store_values(self) -> None:
        outputs = self._outputs(per_slice=True)
        for k, number in zip(outputs, self._evaluate(outputs.values()), strict=True):
            self._formats[k].store(self._address(k), number)
