"""The ops and Gaussians on Dask arrays: the same names and arguments, with lazy results."""

import typing as _typing

from ._dask.distributions import DiagonalNormal, LowRankMultivariateNormal, MultivariateNormal, kl_divergence
from ._dask.embedding import embedding
from ._dask.embedding_bag import embedding_bag
from ._dask.products import chain_logsumexp, log_matmul
from ._dask.slice_ops import lazy as _lazy
from ._op_types.groups import Groups
from ._op_types.registry import OPS as _OPS

globals().update({name: _lazy(op) for name, op in _OPS.items() if op.on_slices})

__all__ = ["DiagonalNormal", "Groups", "LowRankMultivariateNormal", "MultivariateNormal", "kl_divergence"]
__all__ += ["chain_logsumexp", "embedding", "embedding_bag", "log_matmul"]
__all__ += [name for name, op in _OPS.items() if op.on_slices]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
