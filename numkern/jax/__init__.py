"""numkern's ops and Gaussians for JAX's CPU back end, under the same names."""

import typing as _typing

try:
    from ._gaussians import DiagonalNormal, LowRankMultivariateNormal, MultivariateNormal, kl_divergence
    from ._ops import FUNCTIONS as _FUNCTIONS
except (ImportError, AttributeError) as _error:
    raise ImportError(
        f"numkern.jax needs JAX 0.10 to 0.12, which numkern's jax extra installs ({_error})"
    ) from _error
from .._op_types.groups import Groups
from .._ops.lazy_matrices import DotProducts, SquaredDistances

globals().update(_FUNCTIONS)

__all__ = ["DiagonalNormal", "DotProducts", "Groups", "LowRankMultivariateNormal", "MultivariateNormal"]
__all__ += ["SquaredDistances", "kl_divergence", *_FUNCTIONS]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
