"""numkern's ops and Gaussians for code that the autograd package differentiates, under the same names."""

from ._gaussians import LowRankMultivariateNormal, MultivariateNormal, kl_divergence
from ._ops import (
    embedding,
    embedding_bag,
    kl_div,
    kl_div_logits,
    log_softmax,
    logcumsumexp,
    logsumexp,
    softmax,
)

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
