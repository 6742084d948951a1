"""kl_div, from log-probabilities."""

from __future__ import annotations

import math
from typing import Any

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
_REDUCTIONS = "none", "sum", "mean", "batchmean"


def kl_div(
    input: Any,
    target: Any,
    *,
    reduction: str = "mean",
    log_target: bool = False,
    axis: AxisLike = None,
    out: Any = None,
) -> Any:
    """The terms ``p * (log(p) - input)`` of KL(target || input), as in ``torch.nn.functional.kl_div``.

    .. warning::
        This is not ``scipy.special.kl_div``, and its order is the reverse of ``kl_divergence(p, q)``: the
        approximation comes first. The default "mean" is over all entries; "batchmean" gives the mean KL.

    Parameters
    ----------
    input
        Log-probabilities.
    target
        Probabilities `p`, which broadcast with `input`. A zero drops its term whatever `input` is, and a
        negative one gives NaN.
    reduction
        "none", "sum", "mean", or "batchmean" for the sum divided by the length of the first axis.
    log_target
        `target` holds ``log(p)``.
    axis
        The axis or axes that "sum" and "mean" go over. The default is all of them.
    out
        An array of the result's shape and dtype to store it in. It may overlap the input.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> nk.kl_div([np.log(0.25), np.log(0.75), -np.inf], [0.5, 0.5, 0], reduction="sum").round(4)
    np.float64(0.1438)
    """
    options = _as_reduction(reduction), as_flag("log_target", log_target), as_axis(axis)
    return dispatch(_describe_value, options, {"input": input, "target": target}, _ARRAYS, out)


def _as_reduction(reduction: Any) -> str:
    if isinstance(reduction, str) and reduction in _REDUCTIONS:
        return reduction
    raise ValueError(f"reduction must be one of {', '.join(map(repr, _REDUCTIONS))}, not {reduction!r}")


def _slicing(layouts: Layouts, reduction: str, axis: AxisLike) -> Slicing:
    if axis is not None and reduction not in ("sum", "mean"):
        raise ValueError(f"axis is for the reductions 'sum' and 'mean', not for {reduction!r}")
    slicing = slicing_of(layouts, _ARRAYS, () if reduction == "none" else axis, real=True)
    counted = {"mean": slicing.axes, "batchmean": slicing.axes[:1]}.get(reduction, ())
    count = math.prod(slicing.shape[k] for k in counted)
    return slicing._replace(
        constants=(("share", 1 / count),) if count else (("share", 1), ("mean_of_nothing", math.nan))
    )


def _kernel(name: str, log_target: bool) -> str:
    return f"kl_div.{'log_' if log_target else ''}{name}"


def _inputs(slicing: Slicing) -> tuple[Input, ...]:
    tangents = (Input(f"v_{name}", tangent(name)) for name in _ARRAYS)
    return *(Input(name, name) for name in _ARRAYS), *tangents, Input("g", "g", slicing.axes)


def _describe_terms(layouts: Layouts, slicing: Slicing, kernel: str) -> Task:
    """The value or its tangent: the terms, summed if there are axes."""
    inputs = _inputs(slicing)
    if slicing.axes:
        return slicing.task(kernel, inputs, slicing.slice_result())
    return slicing.task(kernel, inputs, slicing.entry_result())._replace(axes=None)


def _describe_value(layouts: Layouts, reduction: str, log_target: bool, axis: AxisLike) -> Task:
    return _describe_terms(layouts, _slicing(layouts, reduction, axis), _kernel("value", log_target))


def _describe_gradient(layouts: Layouts, slicing: Slicing, kernel: str, name: str) -> Task:
    return slicing.gradient_task(kernel, _inputs(slicing), layouts[name])


@rule_of(kl_div)
class _KlDivRule(Rule):
    differentiable = _ARRAYS

    def __init__(
        self,
        input: Any,
        target: Any,
        *,
        reduction: str = "mean",
        log_target: bool = False,
        axis: AxisLike = None,
    ) -> None:
        self.arguments = Arguments({"input": input, "target": target}, _ARRAYS)
        self._log_target = as_flag("log_target", log_target)
        self._slicing = self.arguments.examine(_slicing, _as_reduction(reduction), as_axis(axis))
        self.value_shape = self._slicing.reduced_shape

    def _options(self, kernel: str) -> tuple[Slicing, str]:
        return self._slicing, _kernel(kernel, self._log_target)

    def value(self) -> Any:
        return _operands(self.arguments).call(_describe_terms, self._options("value"))

    def vjp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return _operands(arguments).call(_describe_gradient, (*self._options(f"vjp_{name}"), name), out)

    def jvp(self, arguments: Arguments, out: Any) -> Any:
        return _operands(arguments).call(_describe_terms, self._options("jvp"), out)

    def hvp(self, arguments: Arguments, name: str, out: Any) -> Any:
        return _operands(arguments).call(_describe_gradient, (*self._options(f"hvp_{name}"), name), out)


def _operands(arguments: Any) -> Operands:
    return arguments if isinstance(arguments, Operands) else Operands(arguments)
