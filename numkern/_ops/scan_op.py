"""What a scan adds to an op on slices: the entry that `exclusive` leaves out, and two passes for hvp."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

from .._dispatch import Arguments, Input, Layouts, Operands, Out, Result, Slicing, Span, Task
from .._formulas.inputs import COPY
from .slice_op import SliceOp
from .slice_rule import SliceRule, describe_gradient, describe_results


def _describe_edge(layouts: Layouts, slicing: Slicing, name: str) -> Task:
    assert slicing.scan
    result = Result(
        "value",
        slicing.shape,
        layouts["out"].dtype,
        start=0 if slicing.scan.start(name) else slicing.length - 1,
    )
    return Task(
        COPY, slicing.shape, slicing.axes, slicing.precision, (Input("x", "edge"),), (result,), (), Span(1)
    )


def _finished(arguments: Arguments, slicing: Slicing, name: str, result: Any, out: Out | None) -> Any:
    """Fill the entry that an exclusive scan leaves out, and give the result to the user."""
    if slicing.scan and slicing.scan.exclusive and slicing.length:
        edge = Operands(arguments.including({"edge": -inf if name == "value" else 0.0}))
        edge.run_into(_describe_edge, (slicing, name), out or Out(arguments, result))
    return out.written() if out else arguments.give(result)


def _first(operands: Operands, describe: Any, options: tuple[Any, ...], out: Out | None) -> Any:
    return (operands.run_into(describe, options, out) if out else operands.run(describe, options))[0]


def _scanned(operands: Operands, slicing: Slicing, name: str, out: Any) -> Any:
    target = None if out is None else Out(operands.arguments, out)
    result = _first(operands, describe_results, (slicing, (name,)), target)
    return _finished(operands.arguments, slicing, name, result, target)


class _ScanRule(SliceRule):
    """Keeps two arrays of the input's size."""

    def value(self) -> Any:
        return _finished(self.arguments, self.slicing, "value", self._value_array(), None)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return _scanned(self._with_state(arguments, self.slicing), self.slicing, "jvp", out)

    def gradient(self, derivative: str, arguments: Arguments, name: str, out: Any) -> Any:
        slicing, wanted = self._slicing_for(name), f"{derivative}_x"
        operands = self._with_state(arguments, slicing)
        target = into = None if out is None else Out(arguments, out)
        if derivative == "hvp":
            # The forward scan leaves its means where the result will be, if that is precise enough and free.
            precise = slicing.dtype == slicing.precision
            free = target and precise and not any(map(target.overlaps, operands.arrays.values()))
            means = _first(operands, describe_results, (slicing, ("means",)), target if free else None)
            operands = operands.with_arrays({"means": means})
            into = target or (Out(arguments, means) if precise else None)
        result = _first(operands, describe_gradient, (slicing, wanted, name), into)
        return _finished(arguments, slicing, wanted, result, target)


class ScanOp(SliceOp):
    rule = _ScanRule

    def evaluator(self) -> Callable[..., Any]:
        def evaluate(
            _: Any, options: tuple[Any, ...], given: dict[str, Any], required: tuple[str, ...], out: Any
        ) -> Any:
            arguments = Arguments(given, required)
            return _scanned(Operands(arguments), arguments.examine(self.examine, *options), "value", out)

        return evaluate
