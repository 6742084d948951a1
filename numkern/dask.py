"""The ops and Gaussians on Dask arrays: the same names and arguments, with lazy results."""

import typing as _typing

from ._dask.distributions import DiagonalNormal, LowRankMultivariateNormal, MultivariateNormal, kl_divergence
from ._dask.ops import lazy as _lazy
from ._op_types.groups import Groups
from ._op_types.op import OPS as _OPS
from ._ops.lazy_matrices import DotProducts, SquaredDistances

globals().update({name: _lazy(op) for name, op in _OPS.items()})

__all__ = ["DiagonalNormal", "Groups", "LowRankMultivariateNormal", "MultivariateNormal", "kl_divergence"]
__all__ += ["DotProducts", "SquaredDistances", *_OPS]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
