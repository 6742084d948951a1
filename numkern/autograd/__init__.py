"""numkern's ops for code that the autograd package differentiates, under the same names and arguments."""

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
    "embedding",
    "embedding_bag",
    "kl_div",
    "kl_div_logits",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "softmax",
]
