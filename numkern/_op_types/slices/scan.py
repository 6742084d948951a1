"""What a scan adds to an op on slices: the entry that `exclusive` leaves out, and two passes for hvp."""

from __future__ import annotations

from math import inf
from typing import Any

from ..._dispatch import Arguments, Input, Layouts, Operands, Out, Result, Slicing, Span, Task
from ..._dispatch.arrays.dtypes import floating
from ..._formulas.slices.inputs import COPY
from ..op import Call
from .op import SliceOp
from .rule import SliceRule, describe_gradient, describe_results, summed_to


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


def _fill_edge(arguments: Arguments, slicing: Slicing, name: str, result: Any) -> None:
    """Fill the entry that an exclusive scan leaves out."""
    if slicing.scan and slicing.scan.exclusive and slicing.length:
        edge = Operands(arguments.including({"edge": -inf if name == "value" else 0.0}))
        edge.fill(_describe_edge, (slicing, name), result)


def _first(operands: Operands, describe: Any, options: tuple[Any, ...], out: Out | None) -> Any:
    return (operands.run_into(describe, options, out) if out else operands.run(describe, options))[0]


def _scanned(operands: Operands, slicing: Slicing, name: str, out: Any) -> Any:
    target = None if out is None else Out(operands.arguments, out)
    result = _first(operands, describe_results, (slicing, (name,)), target)
    _fill_edge(operands.arguments, slicing, name, result)
    return target.written() if target else operands.arguments.give(result)


class _ScanRule(SliceRule):
    """Keeps two arrays of the input's size."""

    def _results(self, out: Out | None, keep_state: bool = True) -> tuple[Any, ...]:
        (value,) = super()._results(out, keep_state)
        _fill_edge(self.arguments, self.slicing, "value", value)
        return (value,)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return _scanned(
            self._with_state(arguments, self.slicing), self._along(self.slicing, "jvp"), "jvp", out
        )

    def gradient(self, derivative: str, arguments: Arguments, name: str, out: Any) -> Any:
        slicing, wanted, like = self._slicing_for(name), f"{derivative}_x", arguments.arrays[name]
        operands, slicing = self._with_state(arguments, slicing), self._along(slicing, derivative)
        whole = like.shape == self.slicing.shape
        target = into = Out(arguments, out) if whole and out is not None else None
        precise = not whole or floating(like.dtype) == slicing.precision
        if derivative == "hvp":
            # The forward scan leaves its means where the result will be, if that is precise enough and free.
            free = target and precise and not any(map(target.overlaps, operands.arrays.values()))
            means = _first(operands, describe_results, (slicing, ("means",)), target if free else None)
            operands = operands.with_arrays({"means": means})
            into = target or (Out(arguments, means) if precise else None)
        describe, options = (describe_gradient, (wanted, name)) if whole else (describe_results, ((wanted,),))
        result = _first(operands, describe, (slicing, *options), into)
        _fill_edge(arguments, slicing, wanted, result)
        if not whole:
            return summed_to(arguments, result, like, self._stack is not None, out)
        return target.written() if target else arguments.give(result)


class ScanOp(SliceOp):
    rule_type = _ScanRule

    def is_one_task(self, options: tuple[Any, ...]) -> bool:
        _, _, exclusive = options
        return not exclusive

    def _dense_value(self, call: Call) -> Any:
        arguments = Arguments(call.arrays, self.required)
        return _scanned(
            Operands(arguments), arguments.examine(self.examine, *call.options), "value", call.out
        )
