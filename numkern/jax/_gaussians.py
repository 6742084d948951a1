"""The Gaussians and their KL, with parameters that JAX may be tracing."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

import numkern as nk

from .._dispatch.plans.task import Shape
from .._hosts.functions import Arrays
from .._hosts.gaussians import GaussianFunction, Recipe, batching_for
from ._primitive import as_arrays, call


def _evaluated(name: str, recipes: tuple[Recipe, ...], given: Arrays) -> Any:
    return call(GaussianFunction(name, tuple(given), recipes), as_arrays(given))


class _Gaussian:
    """It holds only its parameters, which are its leaves as a pytree. Each call factors the covariance."""

    def __init__(self, recipe: Recipe, **parameters: Any) -> None:
        self._recipe = recipe
        self._parameters = as_arrays(
            {name: x for name, x in parameters.items() if x is not None or name == "loc"}
        )
        batching_for(self._parameters)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flattened, cls._unflattened)

    def _flattened(self) -> tuple[Any, Any]:
        return tuple(self._parameters.values()), (self._recipe, tuple(self._parameters))

    @classmethod
    def _unflattened(cls, static: Any, leaves: Any) -> _Gaussian:
        gaussian = object.__new__(cls)
        gaussian._recipe, gaussian._parameters = static[0], dict(zip(static[1], leaves, strict=True))
        return gaussian

    @property
    def batch_shape(self) -> Shape:
        return batching_for(self._parameters).batch

    @property
    def event_shape(self) -> Shape:
        return (batching_for(self._parameters).sizes["coordinates"],)

    @property
    def loc(self) -> Any:
        return jnp.broadcast_to(self._parameters["loc"], self.batch_shape + self.event_shape)

    mean = mode = loc

    def log_prob(self, value: Any) -> Any:
        """The log-density at `value`. It is NaN where numkern itself would refuse the covariance."""
        return _evaluated("log_prob", (self._recipe,), self._parameters | {"value": value})

    def entropy(self) -> Any:
        return _evaluated("entropy", (self._recipe,), self._parameters)


class MultivariateNormal(_Gaussian):
    """`numkern.MultivariateNormal`, with `log_prob` and `entropy` for JAX."""

    __module__ = "numkern.jax"

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        *,
        allow_singular: bool = False,
    ) -> None:
        matrices = {
            "covariance_matrix": covariance_matrix,
            "precision_matrix": precision_matrix,
            "scale_tril": scale_tril,
        }
        # The plain class words the refusals of a wrong choice of arguments.
        nk.MultivariateNormal(
            0.0, **{name: 1.0 for name, x in matrices.items() if x is not None}, allow_singular=allow_singular
        )
        super().__init__(
            Recipe(nk.MultivariateNormal, (("allow_singular", bool(allow_singular)),)), loc=loc, **matrices
        )


class LowRankMultivariateNormal(_Gaussian):
    """`numkern.LowRankMultivariateNormal`, with `log_prob` and `entropy` for JAX."""

    __module__ = "numkern.jax"

    def __init__(self, loc: Any, cov_factor: Any, cov_diag: Any) -> None:
        super().__init__(
            Recipe(nk.LowRankMultivariateNormal), loc=loc, cov_factor=cov_factor, cov_diag=cov_diag
        )


class DiagonalNormal(_Gaussian):
    """`numkern.DiagonalNormal`, with `log_prob` and `entropy` for JAX."""

    __module__ = "numkern.jax"

    def __init__(self, loc: Any, cov_diag: Any) -> None:
        super().__init__(Recipe(nk.DiagonalNormal), loc=loc, cov_diag=cov_diag)


def kl_divergence(p: Any, q: Any) -> Any:
    """`numkern.kl_divergence`, between two Gaussians of `numkern.jax`."""
    recipes, arrays = [], dict[str, Any]()
    for side, gaussian in {"p": p, "q": q}.items():
        if not isinstance(gaussian, _Gaussian):
            raise TypeError(f"{side} must be one of numkern.jax's Gaussians, not {type(gaussian).__name__}")
        recipes.append(Recipe(gaussian._recipe.kind, gaussian._recipe.options, f"{side}."))
        arrays |= {f"{side}.{name}": x for name, x in gaussian._parameters.items()}
    return _evaluated("kl_divergence", tuple(recipes), arrays)
