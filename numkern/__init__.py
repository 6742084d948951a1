"""Log-space maths and its derivatives, as Numba kernels."""

from ._ops.linearize import Linearization, linearize
from ._ops.logsumexp import log_softmax, logsumexp, softmax

__version__ = "0.1.0.dev0"

__all__ = ["Linearization", "linearize", "log_softmax", "logsumexp", "softmax"]
