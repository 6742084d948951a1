"""kl_div_logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from .._dispatch import (
    Arguments,
    Input,
    Layouts,
    Operands,
    Slicing,
    Task,
    as_axis,
    as_flag,
    dispatch,
    slicing_of,
)
from .._dispatch.axes import AxisLike
from .linearize import Rule, rule_of, tangent

_ARRAYS = "input", "target"
_STATE = "x_peak", "t_peak", "x_scale", "t_scale", "mean"
_TANGENT_MEANS = "q_mean", "p_mean", "target_mean", "target_slope"


def kl_div_logits(
    input: Any,
    target: Any,
    axis: AxisLike = -1,
    *,
    temperature: float = 1.0,
    keepdims: bool = False,
    out: Any = None,
) -> Any:
    """``KL(softmax(target / T) || softmax(input / T))``, accurate also when the two nearly agree.

    Parameters
    ----------
    input, target
        Logits, which broadcast together. ``-inf`` in `target` drops the entry's term. In `input` alone it
        gives ``+inf``.
    axis
        The axis or axes that each distribution lies along.
    temperature
        `T`, a positive number. The result has no factor ``T**2``.
    keepdims
        Keep those axes, with length 1.
    out
        An array of the result's shape and dtype to store it in.

    Returns
    -------
    One value for each pair of distributions. It is never negative.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> print(f"{nk.kl_div_logits(np.float32([0, 1, 2]), np.float32([0, 1 + 2**-13, 2])):.4e}")
    1.3772e-09
    """
    options = _options(axis, temperature, keepdims)
    return dispatch(_describe_value, (options, ()), {"input": input, "target": target}, _ARRAYS, out)


def _options(axis: Any, temperature: Any, keepdims: Any) -> tuple[AxisLike, float, bool]:
    if isinstance(temperature, np.ndarray):
        temperature = temperature[()]
    if not (isinstance(temperature, numbers.Real) and 0 < float(temperature) < math.inf):
        raise ValueError(f"temperature must be a positive, finite number, not {temperature!r}")
    return as_axis(axis), float(temperature), as_flag("keepdims", keepdims)


def _slicing(layouts: Layouts, axis: AxisLike, temperature: float, keepdims: bool) -> Slicing:
    slicing = slicing_of(layouts, _ARRAYS, axis, keepdims, real=True)
    if not (tiny := float(np.finfo(slicing.precision).tiny)) <= temperature <= 1 / tiny:
        raise ValueError(f"temperature must be within the range of {slicing.precision}, not {temperature}")
    return slicing._replace(constants=(("beta", 1 / temperature),))


def _inputs(slicing: Slicing) -> tuple[Input, ...]:
    tangents = (Input(f"v_{name}", tangent(name)) for name in _ARRAYS)
    return (
        Input("x", "input"),
        Input("t", "target"),
        *tangents,
        *slicing.per_slice("g", *_STATE, *_TANGENT_MEANS),
    )


def _describe_value(layouts: Layouts, options: tuple[AxisLike, float, bool], state: tuple[str, ...]) -> Task:
    slicing = _slicing(layouts, *options)
    return slicing.task(
        "kl_div_logits.value", _inputs(slicing), slicing.slice_result(), *slicing.state(*state)
    )


def _describe_jvp(layouts: Layouts, slicing: Slicing) -> Task:
    return slicing.task("kl_div_logits.jvp", _inputs(slicing), slicing.slice_result())


def _describe_means(layouts: Layouts, slicing: Slicing) -> Task:
    return slicing.task("kl_div_logits.tangent_means", _inputs(slicing), *slicing.state(*_TANGENT_MEANS))


def _describe_gradient(layouts: Layouts, slicing: Slicing, derivative: str, name: str) -> Task:
    return slicing.gradient_task(f"kl_div_logits.{derivative}_{name}", _inputs(slicing), layouts[name])


@rule_of(kl_div_logits)
class _KlDivLogitsRule(Rule):
    differentiable = _ARRAYS

    def __init__(
        self,
        input: Any,
        target: Any,
        axis: AxisLike = -1,
        *,
        temperature: float = 1.0,
        keepdims: bool = False,
    ) -> None:
        self._options = _options(axis, temperature, keepdims)
        self.arguments = Arguments({"input": input, "target": target}, _ARRAYS)
        self._slicing = self.arguments.examine(_slicing, *self._options)
        self.value_shape = self._slicing.reduced_shape
        self._results: tuple[Any, ...] = ()

    def _value_and_state(self) -> tuple[Any, ...]:
        self._results = self._results or _operands(self.arguments).run(
            _describe_value, (self._options, _STATE)
        )
        return self._results

    def _with_state(self, arguments: Arguments) -> Arguments:
        return _operands(arguments).with_arrays(dict(zip(_STATE, self._value_and_state()[1:], strict=True)))

    def value(self) -> Any:
        return self.arguments.give(self._value_and_state()[0])

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return self._with_state(arguments).call(_describe_gradient, (self._slicing, "vjp", name), out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return self._with_state(arguments).call(_describe_jvp, (self._slicing,), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        # A broadcast argument's gradient sums over other axes than the slices', so the means go first.
        arguments = self._with_state(arguments)
        means = dict(
            zip(_TANGENT_MEANS, _operands(arguments).run(_describe_means, (self._slicing,)), strict=True)
        )
        return (
            _operands(arguments)
            .with_arrays(means)
            .call(_describe_gradient, (self._slicing, "hvp", name), out)
        )


def _operands(arguments: Any) -> Operands:
    return arguments if isinstance(arguments, Operands) else Operands(arguments)
