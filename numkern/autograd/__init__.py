"""numkern's ops and Gaussians for code that the autograd package differentiates, under the same names."""

import typing as _typing

from .._op_types.groups import Groups
from .._op_types.op import OPS as _OPS
from .._ops.lazy_matrices import DotProducts, SquaredDistances
from ._gaussians import DiagonalNormal, LowRankMultivariateNormal, MultivariateNormal, kl_divergence
from ._ops import differentiable as _differentiable

globals().update({name: _differentiable(op.function) for name, op in _OPS.items()})

__all__ = ["DiagonalNormal", "Groups", "LowRankMultivariateNormal", "MultivariateNormal", "kl_divergence"]
__all__ += ["DotProducts", "SquaredDistances", *_OPS]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
