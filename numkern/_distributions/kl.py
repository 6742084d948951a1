"""The KL divergence between any two of the Gaussians, and its gradients."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import numpy as np

from .._dispatch.arrays.axes import common_shape
from .._dispatch.devices import sum_to
from .._dispatch.plans.matrices import run
from .._dispatch.plans.task import Shape
from .._formulas.gaussians import diagonal
from .._ir.typing import Array
from .._op_types.linearize import rule_of
from .caching import cached_property
from .factors.diagonal import Diagonal
from .factors.factor import Factor, Points
from .frozen import Frozen
from .normal import Gaussian
from .parameters import common_batch, common_dtype
from .rules import GaussianRule, Gradients
from .singular.factor import require_full_rank
from .values import CheckedCall


def kl_divergence(p: Gaussian, q: Gaussian) -> Array:
    """``KL(p || q)`` between two Gaussians, of any kinds, whose batches broadcast. It is never negative.

    The terms that depend only on the covariances are computed once for each pair of distinct ones.
    In `linearize`, name a parameter like ``wrt="p.loc"`` or ``wrt="q.cov_diag"``.

    Examples
    --------
    >>> import numpy as np, numkern as nk
    >>> p = nk.MultivariateNormal([[0.0, 0.0], [2.0, 0.0]], np.eye(2))
    >>> nk.kl_divergence(p, nk.MultivariateNormal([0.0, 0.0], np.eye(2)))
    array([0., 2.])
    """
    return _value(_checked_call(p, q), p, q)


def refuse_side(side: str, given: Any) -> NoReturn:
    if isinstance(given, Frozen):
        module = type(given).__module__
        raise TypeError(f"{side} is a Gaussian of {module}; use {module}.kl_divergence")
    raise TypeError(f"{side} must be one of numkern's Gaussians, not {type(given).__name__}")


def paired_batch(p: Frozen, q: Frozen) -> Shape:
    if p.event_shape != q.event_shape:
        raise ValueError(f"p has event shape {p.event_shape}, but q has event shape {q.event_shape}")
    return common_batch({"p": p.batch_shape, "q": q.batch_shape})


def _checked_call(p: Gaussian, q: Gaussian) -> CheckedCall:
    for side, given in ("p", p), ("q", q):
        if not isinstance(given, Gaussian):
            refuse_side(side, given)
    shape = paired_batch(p, q)
    require_full_rank(p=p._parameters.own.factor, q=q._parameters.own.factor)
    arguments = p._parameters.arguments.prefixed("p.").joined(q._parameters.arguments.prefixed("q."))
    return CheckedCall(arguments, arguments.examine(common_dtype), shape)


def divergence(p: Factor, p_loc: Array, q: Factor, q_loc: Array) -> Array:
    """Compiled code runs this too, on its own Gaussians. Only rounding makes the matrices' terms negative."""
    matrix_terms = (q.half_trace(p) - p.d / 2) + q.half_log_ratio(p)
    return np.maximum(matrix_terms, 0) + q.half_distance(p_loc, q_loc)


def _value(call: CheckedCall, *sides: Gaussian) -> Array:
    (p_loc, p), (q_loc, q) = (each._parameters.factored(call.arguments.device, call.dtype) for each in sides)
    with call.arguments.device.computing():
        return call.deliver(divergence(p, p_loc, q, q_loc))


def _added(own: Array, other: Array) -> Array:
    """Into `own` if it fits, since a large new array costs more than the sum."""
    if (own.shape, own.dtype) != (other.shape, other.dtype):
        return own + other
    own += other
    return own


@rule_of(kl_divergence)
class Divergence(GaussianRule):
    label = "kl_divergence"

    def __init__(self, p: Gaussian, q: Gaussian) -> None:
        call, self._sides = _checked_call(p, q), (p, q)
        super().__init__(
            call, (*(f"p.{name}" for name in p._PARAMETERS), *(f"q.{name}" for name in q._PARAMETERS))
        )
        self._p, self._q = (each._parameters.factored(call.arguments.device, call.dtype) for each in (p, q))

    def value(self) -> Array:
        return _value(self._call, *self._sides)

    @cached_property
    def _means(self) -> Points:
        return Points(self._q.factor, self._p.loc, self._q.loc)

    def _gradients(self, g: Array, careful: bool) -> Gradients:
        p, q = self._p.factor, self._q.factor
        by_means = sum_to(g, self._means.batch)
        distance = q.pullback(self._means, by_means, careful)
        by_pair = sum_to(g, common_shape(p.batch, q.batch))
        trace = functools.cache(lambda: q.trace_gradients(by_pair, p, careful))

        @functools.cache
        def of_diagonals(side: str) -> tuple[Array, Array] | None:
            """By the mean and the variances in one pass, if there is a pair for each of that side's."""
            paired = (p if side == "p" else q).batch == by_means.shape == by_pair.shape
            if careful or not (paired and isinstance(p, Diagonal) and isinstance(q, Diagonal)):
                return None
            kernel = diagonal.kl_by_p if side == "p" else diagonal.kl_by_q
            return tuple(run(p.device, kernel, p.scales, q.scales, self._p.loc, self._q.loc, by_pair))

        def gradient(full_name: str) -> Array:
            side, name = full_name.split(".")
            if both := of_diagonals(side):
                return both[name != "loc"]
            if name == "loc":
                return distance.by_x() if side == "p" else distance.by_loc()
            if side == "p":
                traced = p.traced_gradient(name, by_pair, q, careful)
                return _added(traced, p.logdet_gradient(name, -sum_to(by_pair, p.batch)))
            return _added(trace()(name), distance.with_logdet(name))

        return gradient
