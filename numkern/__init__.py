"""Log-space maths and its derivatives, as Numba kernels."""

from ._distributions.kl import kl_divergence
from ._distributions.normal import DiagonalNormal, LowRankMultivariateNormal, MultivariateNormal
from ._op_types.groups import Groups
from ._op_types.linearize import Linearization, linearize
from ._ops.chain_filter import chain_filter
from ._ops.chain_logsumexp import chain_logsumexp
from ._ops.chain_sample import chain_sample
from ._ops.chain_viterbi import chain_viterbi
from ._ops.cross_entropy import cross_entropy
from ._ops.embedding import embedding
from ._ops.embedding_bag import embedding_bag
from ._ops.entropy_logits import entropy_logits
from ._ops.kalman import kalman_filter, kalman_log_prob, kalman_smooth
from ._ops.kl_div import kl_div
from ._ops.kl_div_logits import kl_div_logits
from ._ops.lazy_matrices import DotProducts, SquaredDistances
from ._ops.log_matmul import log_matmul
from ._ops.logcumsumexp import logcumsumexp
from ._ops.logdiffexp import log1mexp, logdiffexp
from ._ops.logsumexp import log_softmax, logmeanexp, logsumexp, softmax
from ._ops.softmax_matmul import softmax_matmul
from ._ops.sparse_rows import SparseRows
from ._overloads import overload_all as _overload_all

_overload_all()

__version__ = "0.1.0.dev0"

__all__ = [
    "DiagonalNormal",
    "DotProducts",
    "Groups",
    "Linearization",
    "LowRankMultivariateNormal",
    "MultivariateNormal",
    "SparseRows",
    "SquaredDistances",
    "chain_filter",
    "chain_logsumexp",
    "chain_sample",
    "chain_viterbi",
    "cross_entropy",
    "embedding",
    "embedding_bag",
    "entropy_logits",
    "kalman_filter",
    "kalman_log_prob",
    "kalman_smooth",
    "kl_div",
    "kl_div_logits",
    "kl_divergence",
    "linearize",
    "log1mexp",
    "log_matmul",
    "log_softmax",
    "logcumsumexp",
    "logdiffexp",
    "logmeanexp",
    "logsumexp",
    "softmax",
    "softmax_matmul",
]
