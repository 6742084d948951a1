"""logcumsumexp.

The kernels know only the inclusive scan, front to back. `reverse` turns the arrays round. `exclusive`
leaves out the last input and the first output, so that the rest line up; that one entry is then filled in.
"""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

from .._dispatch import (
    Arguments,
    Input,
    Layouts,
    Operands,
    Out,
    Result,
    Slicing,
    Span,
    Task,
    as_axis,
    as_flag,
    slicing_of,
)
from .._dispatch.axes import AxisLike
from .linearize import Rule, rule_of, tangent

_STATE = "levels", "rests"


def logcumsumexp(
    x: Any, axis: int | None = None, *, reverse: bool = False, exclusive: bool = False, out: Any = None
) -> Any:
    """The running logsumexp: ``log(cumsum(exp(x)))``, with every prefix accurate.

    Parameters
    ----------
    x
        The logarithms to sum.
    axis
        The axis to scan along. It may be left out only if `x` has one dimension.
    reverse
        Scan from the end.
    exclusive
        Leave each entry out of its own sum, so that the scan starts at ``-inf``.
    out
        An array of the result's shape and dtype to store it in. It may be `x` itself.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.logcumsumexp([-2000.0, 0.0, -40.0, 1000.0])
    array([-2.00000000e+03,  0.00000000e+00,  4.24835426e-18,  1.00000000e+03])
    """
    arguments = Arguments({"x": x}, ("x",))
    scan = _scan_of(arguments, axis, reverse, exclusive)
    return _finish(arguments, scan, _run(arguments, _describe_value, (scan, ("out",)), out)[0], out, -inf)


class _Scan(NamedTuple):
    slicing: Slicing
    reverse: bool
    exclusive: bool

    @property
    def extent(self) -> int:
        return self.slicing.shape[self.slicing.axes[0]] if self.slicing.axes else 1

    def start(self, of_value: bool) -> int:
        """Where the entries that take part begin, in an array like the value or like `x`."""
        return int(self.exclusive and of_value != self.reverse)

    def task(self, kernel: str, inputs: tuple[Input, ...], *results: Result, backward: bool = False) -> Task:
        span = Span(max(self.extent - self.exclusive, 0), backward != self.reverse)
        return self.slicing.task(f"logcumsumexp.{kernel}", inputs, *results)._replace(span=span)

    def inputs(self) -> tuple[Input, ...]:
        like_x = {"x": "x", "levels": "levels", "rests": "rests", "v": tangent("x"), "means": "means"}
        return *(Input(*names, start=self.start(False)) for names in like_x.items()), Input(
            "g", "g", start=self.start(True)
        )

    def result(self, of_value: bool) -> Result:
        return self.slicing.entry_result()._replace(start=self.start(of_value))

    def temporary(self, name: str) -> Result:
        return Result(name, self.slicing.shape, self.slicing.precision, start=self.start(False))


def _examine(layouts: Layouts, axis: AxisLike, reverse: bool, exclusive: bool) -> _Scan:
    ndim = len(layouts["x"].shape)
    if isinstance(axis, tuple):
        raise TypeError(f"axis must be one integer, not {axis}")
    if axis is None and ndim > 1:
        raise ValueError(f"axis must be given, because x has {ndim} dimensions")
    return _Scan(slicing_of(layouts, ("x",), axis, real=True), reverse, exclusive)


def _scan_of(arguments: Arguments, axis: Any, reverse: Any, exclusive: Any) -> _Scan:
    flags = as_flag("reverse", reverse), as_flag("exclusive", exclusive)
    scan: _Scan = arguments.examine(_examine, as_axis(axis), *flags)
    return scan


def _describe_value(layouts: Layouts, scan: _Scan, wanted: tuple[str, ...]) -> Task:
    results = (scan.result(True) if name == "out" else scan.temporary(name) for name in wanted)
    return scan.task("logcumsumexp", scan.inputs(), *results)


def _describe_jvp(layouts: Layouts, scan: _Scan, for_hvp: bool) -> Task:
    return scan.task("jvp", scan.inputs(), scan.temporary("out") if for_hvp else scan.result(True))


def _describe_gradient(layouts: Layouts, scan: _Scan, kernel: str) -> Task:
    return scan.task(kernel, scan.inputs(), scan.result(False), backward=True)


def _describe_edge(layouts: Layouts, scan: _Scan, of_value: bool) -> Task:
    result = scan.slicing.entry_result()._replace(start=0 if scan.start(of_value) else scan.extent - 1)
    return scan.slicing.task("copy.copy", (Input("x", "edge"),), result)._replace(span=Span(1))


def _run(arguments: Arguments, describe: Any, options: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    return (
        _operands(arguments).run(describe, options)
        if out is None
        else _operands(arguments).run_into(describe, options, Out(_operands(arguments).arguments, out))
    )


def _finish(
    arguments: Arguments, scan: _Scan, result: Any, out: Any, edge: float, of_value: bool = True
) -> Any:
    """Fill the entry that an exclusive scan leaves out, and give the result to the user."""
    if scan.exclusive and scan.extent:
        Operands(arguments.including({"edge": edge})).run_into(
            _describe_edge, (scan, of_value), Out(arguments, result if out is None else out)
        )
    return arguments.give(result) if out is None else out


@rule_of(logcumsumexp)
class _LogcumsumexpRule(Rule):
    """Keeps two arrays of the input's size."""

    differentiable = ("x",)

    def __init__(
        self, x: Any, axis: int | None = None, *, reverse: bool = False, exclusive: bool = False
    ) -> None:
        self.arguments = Arguments({"x": x}, ("x",))
        self._scan = _scan_of(self.arguments, axis, reverse, exclusive)
        self.value_shape = self._scan.slicing.shape
        self._state: tuple[Any, ...] = ()

    def value(self) -> Any:
        value, *state = _operands(self.arguments).run(
            _describe_value, (self._scan, ("out",) if self._state else ("out", *_STATE))
        )
        self._state = self._state or tuple(state)
        return _finish(self.arguments, self._scan, value, None, -inf)

    def _with_state(self, arguments: Arguments) -> Arguments:
        self._state = self._state or _operands(self.arguments).run(_describe_value, (self._scan, _STATE))
        return _operands(arguments).with_arrays(dict(zip(_STATE, self._state, strict=True)))

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        (result,) = _run(self._with_state(arguments), _describe_gradient, (self._scan, "vjp"), out)
        return _finish(self.arguments, self._scan, result, out, 0.0, of_value=False)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        (result,) = _run(self._with_state(arguments), _describe_jvp, (self._scan, False), out)
        return _finish(self.arguments, self._scan, result, out, 0.0)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        # The forward scan leaves its means where the result will be, if that is precise enough and free.
        arguments, slicing = self._with_state(arguments), self._scan.slicing
        precise = slicing.dtype == slicing.precision
        free = (
            out is not None
            and precise
            and not any(map(Out(self.arguments, out).overlaps, arguments.arrays.values()))
        )
        (means,) = _run(arguments, _describe_jvp, (self._scan, True), out if free else None)
        target = means if out is None and precise else out
        (result,) = _run(
            _operands(arguments).with_arrays({"means": means}),
            _describe_gradient,
            (self._scan, "hvp"),
            target,
        )
        return _finish(self.arguments, self._scan, result, out, 0.0, of_value=False)


def _operands(arguments: Any) -> Operands:
    return arguments if isinstance(arguments, Operands) else Operands(arguments)
