"""A Gaussian's `log_prob`, `entropy` and KL, as functions of its parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._dispatch import Layout
from .._distributions.kl import kl_divergence
from .._distributions.normal import Gaussian
from .._ir.typing import Array
from .._op_types.batched.signature import Batching, batching_of, parse
from .._op_types.linearize import linearize
from .functions import Arrays, Folding, Function, Linear, Names, missing_derivative, whole_shapes

_MATRIX = "(coordinates?,coordinates?)"
_CORES = {
    "loc": "(coordinates?)",
    "covariance_matrix": _MATRIX,
    "precision_matrix": _MATRIX,
    "scale_tril": _MATRIX,
    "cov_factor": "(coordinates,rank)",
    "cov_diag": "(coordinates?)",
    "value": "(coordinates)",
}
# From this many coordinates on, factoring a covariance again costs more than keeping a copy of the arrays.
_COSTLY_COORDINATES = 32


def batching_for(arrays: Arrays) -> Batching:
    """Check the shapes of parameters and points. A name may have a prefix, as in `p.loc`."""
    cores = []
    for name in arrays:
        prefix, _, parameter = name.rpartition(".")
        cores.append(_CORES[parameter].replace("rank", f"{prefix}rank"))
    layouts = {name: Layout(x.shape, (), x.dtype) for name, x in arrays.items()}
    return batching_of(parse(tuple(arrays), ",".join(cores) + "->()"), layouts, {})


@dataclass(frozen=True)
class Recipe:
    """A Gaussian without its parameters, whose names start with `prefix`."""

    kind: type[Gaussian]
    options: tuple[tuple[str, Any], ...] = ()
    prefix: str = ""

    def _accepts(self, parameters: Arrays) -> bool:
        try:
            self.kind(**parameters, **dict(self.options))
        except ValueError:
            return False
        return True

    def made_from(self, arrays: Arrays) -> tuple[Gaussian, Any]:
        """With a mask of the items whose covariance is refused. Those get the identity instead."""
        own = {
            name: arrays[key] for name in _CORES if (key := self.prefix + name) in arrays and name != "value"
        }
        try:
            return self.kind(**own, **dict(self.options)), False
        except ValueError:
            spread = {name: x for name, x in own.items() if name != "loc"}
        batching = batching_for(spread)
        d, refused = batching.sizes["coordinates"], np.zeros(batching.batch, bool)
        cores = {name: core.shape(batching.sizes) for name, core in batching.signature.inputs.items()}
        whole = {name: np.broadcast_to(x, batching.batch + cores[name]) for name, x in spread.items()}
        for item in np.ndindex(refused.shape):
            refused[item] = not self._accepts(
                {"loc": np.zeros(d)} | {name: x[item] for name, x in whole.items()}
            )
        for name, x in whole.items():
            identity = np.ones(d, x.dtype) if name == "cov_diag" else np.eye(*cores[name], dtype=x.dtype)
            own[name] = np.where(refused[(..., *[None] * identity.ndim)], identity, x)
        return self.kind(**own, **dict(self.options)), refused


class _Spoilt:
    """A linearization with NaN for the `refused` items, and for the gradients that they go into."""

    def __init__(self, linear: Linear, refused: Array) -> None:
        self._linear, self._refused = linear, refused

    def _spoilt(self, x: Any) -> Any:
        return np.where(self._refused, np.nan, x)

    @property
    def value(self) -> Any:
        return self._spoilt(self._linear.value)

    def vjp(self, g: Any, *, out: Any = None) -> Any:
        return self._linear.vjp(self._spoilt(g), out=out)

    def jvp(self, v: Any, *, out: Any = None) -> Any:
        return self._spoilt(self._linear.jvp(v))

    def hvp(self, g: Any, v: Any, *, out: Any = None) -> Any:
        return self._linear.hvp(self._spoilt(g), v, out=out)


@dataclass(frozen=True)
class GaussianFunction(Function):
    """A function of Gaussians' parameters.

    Its name is that of a method of one Gaussian, or `kl_divergence` for two.
    """

    recipes: tuple[Recipe, ...]

    def layouts(self, arrays: Arrays) -> list[Layout]:
        return batching_for(arrays).results()

    def differentiable(self, arrays: Arrays) -> Names:
        return self.names

    def lacks(self, order: int, is_forward: bool, wrt: Names) -> str | None:
        if missing := missing_derivative(order):
            return missing
        others = [name for name in wrt if name not in ("value", "loc") or self.name != "log_prob"]
        if others and (is_forward or order == 2):
            return f"{'second' if order == 2 else 'forward-mode'} derivative for {', '.join(others)}"
        return None

    def _bound(self, arrays: Arrays) -> tuple[Any, list[Any], Any]:
        """The plain function, its arguments, and a mask of the refused items."""
        gaussians, refused = zip(*(recipe.made_from(arrays) for recipe in self.recipes), strict=True)
        if len(gaussians) == 2:
            return kl_divergence, list(gaussians), np.logical_or(*refused)
        return getattr(gaussians[0], self.name), [arrays["value"]] if "value" in arrays else [], refused[0]

    def results(self, arrays: Arrays, out: Array | None) -> Any:
        function, arguments, refused = self._bound(arrays)
        return np.where(refused, np.nan, function(*arguments)) if np.any(refused) else function(*arguments)

    def linearize(self, arrays: Arrays, wrt: Names) -> Linear:
        function, arguments, refused = self._bound(arrays)
        linear = linearize(function, *arguments, wrt=wrt)
        return _Spoilt(linear, refused) if np.any(refused) else linear

    def shares_work(self, arrays: Arrays) -> bool:
        return batching_for(arrays).sizes["coordinates"] >= _COSTLY_COORDINATES

    def over_batch(self, arrays: Arrays) -> Folding:
        return Folding(self, whole_shapes(batching_for(arrays)))
