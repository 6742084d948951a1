"""The ops and Gaussians on Dask arrays: the same names and arguments, with lazy results."""

from ._dask.distributions import LowRankMultivariateNormal, MultivariateNormal, kl_divergence
from ._dask.embedding import embedding
from ._dask.embedding_bag import embedding_bag
from ._dask.kl_div import kl_div
from ._dask.kl_div_logits import kl_div_logits
from ._dask.logcumsumexp import logcumsumexp
from ._dask.logsumexp import logsumexp
from ._dask.softmax import log_softmax, softmax

__all__ = [
    "LowRankMultivariateNormal",
    "MultivariateNormal",
    "embedding",
    "embedding_bag",
    "kl_div",
    "kl_div_logits",
    "kl_divergence",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "softmax",
]
