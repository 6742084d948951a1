"""Join a kernel's stages by name, as device functions over a thread's registers.

A thread holds `entries`, a fragment for each entry input, and `values`, a number for each thing that a
slice has one of. An elementwise stage is never stored: it is computed wherever its result is read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from numkern._ir.slices import Work
from numkern._ir.stages import LOWEST, Kind, Stage, State, several
from numkern._lanes.values import Scalar, Vector

from ..kernels.scans import running_of
from ..runtime.toolkit import intrinsic, types
from .fragments import FragmentType, Unroller
from .geometry import Access, Geometry
from .memory import Format, Run, Walk
from .parts import Part, mapped
from .thread_groups import Seat, Window


class _Held(NamedTuple):
    per_slice: bool
    number: int  # into `values` or `entries`


class _Computed(NamedTuple):
    stage: Stage
    operands: tuple[Any, ...]
    number: int  # among the stage's results


def identity_of(stage: Stage) -> tuple[float, ...]:
    """What each slice has one of after a stage, on no entries. For a scan that is its carry."""
    if stage.kind is Kind.SCAN:
        return running_of(stage).identity(stage.sums)
    return stage.identity or (0.0,) * len(stage.makes)


def _raw(numbers: Iterable[Vector]) -> list[ir.Value]:
    return [number.llvm for number in numbers]


def _numbers(code: Unroller, aggregate: ir.Value) -> State:
    return tuple(Scalar(code.builder, number) for number in code.unpack(aggregate))


class Wiring:
    """Each method gives a device function. Ask for the stages' in order: a name means its latest value."""

    def __init__(self, work: Work, stages: list[Stage], shape: Geometry) -> None:
        self.work, self.count, self._shape = work, shape.fragment, shape
        self.real = getattr(types, work.precision.name)
        inputs = [(k, operand) for k, operand in enumerate(work.operands) if not operand.written]
        self._entry_inputs = [k for k, operand in inputs if not operand.per_slice]
        self._slice_inputs = [k for k, operand in inputs if operand.per_slice]
        self._names: dict[str | None, Any] = {None: None}
        for per_slice, numbers in ((False, self._entry_inputs), (True, self._slice_inputs)):
            self._names |= {work.operands[k].name: _Held(per_slice, index) for index, k in enumerate(numbers)}
        self._used = len(self._slice_inputs)
        self._keep_constants = self._new_values(tuple(name for name, _ in work.constants))
        made = sum(len(identity_of(stage)) for stage in stages if stage.kind is not Kind.ELEMENTWISE)
        self._values = types.UniTuple(self.real, max(self._used + made, 1))
        self._entries = types.UniTuple(FragmentType(self.real, self.count), len(self._entry_inputs))

    def _function(self, result: types.Type, write: Callable[..., ir.Value | None]) -> Any:
        """A device function whose code is written by `write(unroller, *arguments)`."""

        def typed(typing_context: Any, *arguments: Any) -> Any:
            def lower(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> ir.Value:
                code = Unroller(context, builder, self.real)
                return write(code, *code.unpack(given[0])) or context.get_dummy_value()

            return result(types.StarArgTuple.from_types(arguments)), lower

        return intrinsic(typed)

    def state_type(self, stage: Stage) -> types.Type:
        return types.UniTuple(self.real, len(identity_of(stage)))

    def _address(self, code: Unroller, accesses: ir.Value, k: int, seat: ir.Value, window: Any = None) -> Any:
        """The address of a slice's number or of a thread's first entry, and the stride of the run."""
        builder, access = code.builder, Access(*code.unpack(code.unpack(accesses)[k]))
        steps = list(
            zip(
                code.unpack(Seat(*code.unpack(seat)).position),
                code.unpack(access.kept_strides),
                strict=True,
            )
        )
        if window is not None:
            first, position, _ = code.unpack(window)
            steps += [
                (first, access.run_stride),
                *zip(code.unpack(position), code.unpack(access.outer_strides), strict=True),
            ]
        return functools.reduce(
            builder.add, (builder.mul(*step) for step in steps), access.address
        ), access.run_stride

    def _walk(self, code: Unroller, window: ir.Value) -> Walk:
        return Walk(code, Window(*code.unpack(window)).cursor, self.count, self._shape.pack)

    def _run(self, code: Unroller, accesses: ir.Value, k: int, seat: ir.Value, window: ir.Value) -> Run:
        stored = Format(code, self.work.operands[k].dtype)
        address, stride = self._address(code, accesses, k, seat, window)
        return Run(stored, self._walk(code, window), address, stride, self._shape.mirrored)

    def _evaluate(
        self,
        code: Unroller,
        wanted: Iterable[Any],
        entries: Any,
        values: Any,
        scanned: dict[Any, Any] | None = None,
    ) -> list[Any]:
        """A list of numbers for entries, one for a slice's value, and None for what is absent."""
        known = dict(scanned or {})

        def find(item: Any) -> Any:
            if isinstance(item, _Computed):
                if item.stage not in known:
                    known[item.stage] = mapped(item.stage.formula, list(map(find, item.operands)), self.count)
                return known[item.stage][item.number]
            if item is None:
                return None
            held = code.builder.extract_value(values if item.per_slice else entries, item.number)
            return Scalar(code.builder, held) if item.per_slice else list(_numbers(code, held))

        return list(map(find, wanted))

    def _operands(self, stage: Stage) -> tuple[Any, ...]:
        return tuple(self._names[name] for name in stage.takes)

    def _new_values(
        self, names: tuple[str, ...]
    ) -> Callable[[Unroller, ir.Value, Sequence[ir.Value]], ir.Value]:
        first = self._used
        self._used += len(names)
        self._names |= {name: _Held(True, first + k) for k, name in enumerate(names)}

        def assign(code: Unroller, values: ir.Value, numbers: Sequence[ir.Value]) -> ir.Value:
            for k, number in enumerate(numbers):
                values = code.builder.insert_value(values, number, first + k)
            return values

        return assign

    def no_entries(self) -> Any:
        """`() -> entries`, of zeros. The compiler would keep the old ones in place of undefined ones."""
        return self._function(self._entries, lambda code: code.context.get_value_type(self._entries)(None))

    def load_entries(self) -> Any:
        """`(accesses, seat, window) -> entries`"""

        def write(code: Unroller, accesses: ir.Value, *where: ir.Value) -> ir.Value:
            return code.pack(
                [code.pack(self._run(code, accesses, k, *where).load()) for k in self._entry_inputs]
            )

        return self._function(self._entries, write)

    def load_values(self) -> Any:
        """`(accesses, seat, constants) -> values`"""

        def write(code: Unroller, accesses: ir.Value, seat: ir.Value, constants: ir.Value) -> ir.Value:
            values = code.context.get_value_type(self._values)(None)
            for index, k in enumerate(self._slice_inputs):
                stored = Format(code, self.work.operands[k].dtype)
                number = stored.decode(stored.read(self._address(code, accesses, k, seat)[0]))
                values = code.builder.insert_value(values, number, index)
            real = code.context.get_value_type(self.real)
            numbers = [code.builder.fptrunc(number, real) for number in code.unpack(constants)]
            return self._keep_constants(code, values, numbers)

        return self._function(self._values, write)

    def define(self, stage: Stage) -> None:
        """Note a stage that makes entries."""
        operands = self._operands(stage)
        self._names |= {name: _Computed(stage, operands, k) for k, name in enumerate(stage.makes)}

    def slicewise(self, stage: Stage) -> Any:
        """`(values) -> values`"""
        operands, assign = self._operands(stage), self._new_values(stage.makes)

        def write(code: Unroller, values: ir.Value) -> ir.Value:
            return assign(
                code, values, _raw(several(stage.formula(*self._evaluate(code, operands, None, values))))
            )

        return self._function(self._values, write)

    def _identity(self, code: Unroller, stage: Stage) -> State:
        zero, lowest = (
            Scalar(code.builder, code.context.get_value_type(self.real)(0)),
            np.finfo(self.work.precision).min,
        )
        return tuple(zero.like(lowest if number == LOWEST else number) for number in identity_of(stage))

    def _sweep(self, stage: Stage, state: State, given: list[Any]) -> tuple[State, list[list[Vector]]]:
        """A scan's state after a thread's entries, and the entries that it makes."""
        running = running_of(stage)(state)
        made = mapped(functools.partial(stage.formula, running), given, self.count)
        return running.state, made

    def store_scan(self, stage: Stage) -> Any:
        """`(accesses, seat, window, entries, state) -> None`, given the state before the thread's entries"""
        operands, outputs = self._operands(stage), self._outputs(per_slice=False)

        def write(
            code: Unroller, accesses: ir.Value, seat: ir.Value, window: ir.Value, *held: ir.Value
        ) -> None:
            entries, state = held
            _, made = self._sweep(stage, _numbers(code, state), self._evaluate(code, operands, entries, None))
            results = self._evaluate(code, outputs.values(), entries, None, {stage: made})
            for k, numbers in zip(outputs, results, strict=True):
                self._run(code, accesses, k, seat, window).store(_raw(numbers))

        return self._function(types.none, write)

    def summarise(self, stage: Stage) -> Any:
        """`(entries, values, window) -> state`"""
        operands = self._operands(stage)

        def write(code: Unroller, entries: ir.Value, values: ir.Value, window: ir.Value) -> ir.Value:
            given, identity = self._evaluate(code, operands, entries, values), self._identity(code, stage)
            if stage.kind is Kind.SCAN:
                return code.pack(_raw(self._sweep(stage, identity, given)[0]))
            return code.pack(
                _raw(several(stage.formula(Part(self._walk(code, window), identity[0].like(0)), *given)))
            )

        return self._function(self.state_type(stage), write)

    def combine(self, stage: Stage) -> Any:
        """`(earlier state, later state) -> state`"""
        combine = running_of(stage).combine if stage.kind is Kind.SCAN else stage.combine

        def write(code: Unroller, earlier: ir.Value, later: ir.Value) -> ir.Value:
            return code.pack(_raw(combine(_numbers(code, earlier), _numbers(code, later))))

        return self._function(self.state_type(stage), write)

    def identity(self, stage: Stage) -> Any:
        """`() -> state`, of no entries"""
        return self._function(
            self.state_type(stage), lambda code: code.pack(_raw(self._identity(code, stage)))
        )

    def keep(self, stage: Stage) -> Any:
        """`(values, state) -> values`"""
        assign = self._new_values(stage.makes)
        return self._function(
            self._values, lambda code, values, state: assign(code, values, code.unpack(state))
        )

    def _outputs(self, per_slice: bool) -> dict[int, Any]:
        operands = enumerate(self.work.operands)
        return {
            k: self._names[each.name] for k, each in operands if each.written and each.per_slice == per_slice
        }

    def store_entries(self) -> Any:
        """`(accesses, seat, window, entries, values) -> None`"""
        outputs = self._outputs(per_slice=False)

        def write(
            code: Unroller, accesses: ir.Value, seat: ir.Value, window: ir.Value, *held: ir.Value
        ) -> None:
            for k, numbers in zip(outputs, self._evaluate(code, outputs.values(), *held), strict=True):
                self._run(code, accesses, k, seat, window).store(_raw(numbers))

        return self._function(types.none, write)

    def store_values(self) -> Any:
        """`(accesses, seat, values) -> None`"""
        outputs = self._outputs(per_slice=True)

        def write(code: Unroller, accesses: ir.Value, seat: ir.Value, values: ir.Value) -> None:
            for k, number in zip(outputs, self._evaluate(code, outputs.values(), None, values), strict=True):
                stored = Format(code, self.work.operands[k].dtype)
                stored.write(self._address(code, accesses, k, seat)[0], stored.encode(number.llvm))

        return self._function(types.none, write)
