"""logsumexp, softmax and log_softmax."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._dispatch import (
    Arguments,
    Input,
    Layouts,
    Operands,
    Out,
    Slicing,
    Task,
    as_axis,
    as_flag,
    dispatch,
    slicing_of,
)
from .._dispatch.axes import AxisLike
from .linearize import Rule, rule_of, tangent

# What a value kernel leaves for each slice, and the derivative kernels start from.
_STATE = "peak", "rest"
_WEIGHTED_STATE = "peak", "power", "scale"


def logsumexp(
    a: Any,
    axis: AxisLike = None,
    b: Any = None,
    keepdims: bool = False,
    return_sign: bool = False,
    *,
    where: Any = None,
    out: Any = None,
) -> Any:
    """``log(sum(b * exp(a)))``, without overflow and accurate near zero.

    Parameters
    ----------
    a
        The logarithms to sum.
    axis
        The axis or axes to sum over. The default is all of them.
    b
        Weights that broadcast with `a`. A zero drops its entry, even a NaN. A negative sum gives NaN,
        unless `return_sign` is set.
    keepdims
        Keep the summed axes, with length 1.
    return_sign
        Return the logarithm of the sum's magnitude and the sum's sign, as a pair.
    where
        Booleans that broadcast to the input. False drops an entry, even a NaN.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Returns
    -------
    An array of the same kind as `a`. A slice that is empty, or all dropped or ``-inf``, gives ``-inf``.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.logsumexp([[1000.0, 1000.0], [0.0, -40.0]], axis=1)
    array([1.00069315e+03, 4.24835426e-18])
    """
    given = {"a": a, "b": b, "where": where}
    options = as_axis(axis), as_flag("keepdims", keepdims), as_flag("return_sign", return_sign)
    if not return_sign:
        return dispatch(_describe_logsumexp, options, given, ("a",), out)
    arguments = Arguments(given, ("a",))
    if out is None:
        return tuple(map(arguments.give, _operands(arguments).run(_describe_logsumexp, options)))
    return out, arguments.give(
        _operands(arguments).run_into(_describe_logsumexp, options, Out(arguments, out))[1]
    )


def softmax(x: Any, axis: AxisLike = None, *, where: Any = None, out: Any = None) -> Any:
    """``exp(x) / sum(exp(x))``, without overflow.

    Parameters
    ----------
    x
        The logits.
    axis
        The axis or axes to normalise over. The default is all of them.
    where
        Booleans that broadcast to `x`. False drops an entry, even a NaN.
    out
        An array of the result's shape and dtype to store it in. It may be `x` itself.

    Returns
    -------
    An array of the same kind and shape as `x`. Entries that are dropped or ``-inf`` give 0, also where
    the slice holds nothing else. Entries at ``+inf`` share all the weight.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.softmax([3.0, 3.0, 9.0], where=[True, True, False])
    array([0.5, 0.5, 0. ])
    """
    return dispatch(_describe_normalised, ("softmax", as_axis(axis)), {"x": x, "where": where}, ("x",), out)


def log_softmax(x: Any, axis: AxisLike = None, *, where: Any = None, out: Any = None) -> Any:
    """``x - logsumexp(x)``, accurate also where it is nearly zero.

    The parameters are those of `softmax`. Entries that are dropped or ``-inf`` give ``-inf``.

    Examples
    --------
    >>> import numkern as nk
    >>> nk.log_softmax([0.0, -40.0])
    array([-4.24835426e-18, -4.00000000e+01])
    """
    return dispatch(
        _describe_normalised, ("log_softmax", as_axis(axis)), {"x": x, "where": where}, ("x",), out
    )


def _point(main: str) -> tuple[Input, ...]:
    return Input("x", main), Input("b", "b"), Input("where", "where")


def _family(layouts: Layouts, slicing: Slicing) -> str:
    if slicing.dtype.kind == "c":
        return "complex_logsumexp"
    return "weighted_logsumexp" if "b" in layouts else "logsumexp"


def _describe_logsumexp(
    layouts: Layouts, axis: AxisLike, keepdims: bool, signed: bool, state: tuple[str, ...] = ()
) -> Task:
    slicing = slicing_of(layouts, ("a", "b"), axis, keepdims)
    kernel = f"{_family(layouts, slicing)}.{'signed_logsumexp' if signed else 'logsumexp'}"
    results = [slicing.slice_result(name) for name in (("out", "sign") if signed else ("out",))]
    if signed and slicing.dtype.kind == "c":  # the sign takes the phase
        results[0] = results[0]._replace(dtype=np.finfo(slicing.dtype).dtype)
    return slicing.task(kernel, _point("a"), *results, *slicing.state(*state))


def _describe_normalised(layouts: Layouts, op: str, axis: AxisLike, state: tuple[str, ...] = ()) -> Task:
    slicing = slicing_of(layouts, ("x",), axis)
    kernel = f"{_family(layouts, slicing)}.{op}"
    return slicing.task(kernel, _point("x"), slicing.entry_result(), *slicing.state(*state))


def _describe_state(layouts: Layouts, slicing: Slicing, main: str, state: tuple[str, ...]) -> Task:
    # The value comes too, so that this is the kernel that logsumexp has already compiled.
    kernel = f"{_family(layouts, slicing)}.logsumexp"
    return slicing.task(kernel, _point(main), slicing.slice_result(), *slicing.state(*state))


class _FamilyRule(Rule):
    """Keeps each slice's state, from whichever kernel ran first."""

    _slicing: Slicing
    _state_names: tuple[str, ...] = _STATE
    _state: dict[str, Any] | None = None

    def _keep_state(self, results: tuple[Any, ...]) -> dict[str, Any]:
        self._state = dict(zip(self._state_names, results[1:], strict=True))
        return self._state

    def _run_value(self, describe: Any, *options: Any) -> Any:
        results = _operands(self.arguments).run(describe, (*options, self._state_names))
        self._keep_state(results)
        return self.arguments.give(results[0])

    def _with_state(self, arguments: Arguments) -> Arguments:
        options = self._slicing, self.differentiable[0], self._state_names
        return _operands(arguments).with_arrays(
            self._state or self._keep_state(_operands(self.arguments).run(_describe_state, options))
        )


def _logsumexp_inputs(slicing: Slicing) -> tuple[Input, ...]:
    per_slice = slicing.per_slice("g", "anchor", "offset", "rest", *_WEIGHTED_STATE)
    return *_point("a"), Input("v", tangent("a")), Input("v_b", tangent("b")), *per_slice


def _describe_gradient(layouts: Layouts, slicing: Slicing, derivative: str, name: str) -> Task:
    kernel = (
        f"weighted_logsumexp.{derivative}_{name}" if "b" in layouts else f"logsumexp.logsumexp_{derivative}"
    )
    return slicing.gradient_task(kernel, _logsumexp_inputs(slicing), layouts[name])


def _describe_jvp(layouts: Layouts, slicing: Slicing) -> Task:
    kernel = "weighted_logsumexp.jvp" if "b" in layouts else "logsumexp.logsumexp_jvp"
    return slicing.task(kernel, _logsumexp_inputs(slicing), slicing.slice_result())


def _describe_centre(layouts: Layouts, slicing: Slicing) -> Task:
    return slicing.task(
        "weighted_logsumexp.centre", _logsumexp_inputs(slicing), *slicing.state("anchor", "offset")
    )


@rule_of(logsumexp)
class _LogsumexpRule(_FamilyRule):
    differentiable = "a", "b"

    def __init__(
        self,
        a: Any,
        axis: AxisLike = None,
        b: Any = None,
        keepdims: bool = False,
        return_sign: bool = False,
        *,
        where: Any = None,
    ) -> None:
        if as_flag("return_sign", return_sign):
            raise ValueError("linearize does not take return_sign=True: a sign has no derivative")
        self.arguments = Arguments({"a": a, "b": b, "where": where}, ("a",))
        self._options = as_axis(axis), as_flag("keepdims", keepdims)
        self._slicing = self.arguments.examine(slicing_of, self.differentiable, *self._options)
        self._state_names = _STATE if b is None else _WEIGHTED_STATE
        self.value_shape = self._slicing.reduced_shape

    def value(self) -> Any:
        return self._run_value(_describe_logsumexp, *self._options, False)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._with_state(arguments).call(_describe_gradient, (self._slicing, "vjp", name), out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return self._with_state(arguments).call(_describe_jvp, (self._slicing,), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        arguments = self._with_state(arguments)
        if "b" in arguments.arrays:
            # A broadcast argument's gradient sums over other axes than the slices', so this goes first.
            if tangent("a") not in arguments.arrays:
                arguments = self._with_state(arguments.arguments.including({tangent("a"): 0.0}))
            anchor, offset = _operands(arguments).run(_describe_centre, (self._slicing,))
            arguments = _operands(arguments).with_arrays({"anchor": anchor, "offset": offset})
        return _operands(arguments).call(_describe_gradient, (self._slicing, "hvp", name), out)


def _describe_normalised_derivative(layouts: Layouts, slicing: Slicing, kernel: str) -> Task:
    directions = Input("g", "g"), Input("v", tangent("x"))
    if kernel == "softmax_vjp":  # its Jacobian is symmetric
        kernel, directions = "softmax_jvp", (Input("v", "g"),)  # type: ignore[assignment]
    inputs = *_point("x"), *directions, *slicing.per_slice(*_STATE)
    return slicing.task(f"logsumexp.{kernel}", inputs, slicing.entry_result())


@rule_of(softmax)
class _SoftmaxRule(_FamilyRule):
    differentiable = ("x",)
    _op = "softmax"

    def __init__(self, x: Any, axis: AxisLike = None, *, where: Any = None) -> None:
        self.arguments = Arguments({"x": x, "where": where}, ("x",))
        self._axis = as_axis(axis)
        self._slicing = self.arguments.examine(slicing_of, self.differentiable, self._axis)
        self.value_shape = self._slicing.shape

    def value(self) -> Any:
        return self._run_value(_describe_normalised, self._op, self._axis)

    def _derive(self, derivative: str, arguments: Arguments, out: Any) -> Any:
        options = self._slicing, f"{self._op}_{derivative}"
        return self._with_state(arguments).call(_describe_normalised_derivative, options, out)

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._derive("vjp", arguments, out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return self._derive("jvp", arguments, out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._derive("hvp", arguments, out)


@rule_of(log_softmax)
class _LogSoftmaxRule(_SoftmaxRule):
    _op = "log_softmax"


def _operands(arguments: Any) -> Operands:
    return arguments if isinstance(arguments, Operands) else Operands(arguments)
