"""The kit's references in long double, with what the manual promises for empty slices and special values."""

import numpy as np

from ..kit import reference


def log_softmax(x, axis=None, where=True):
    x = np.where(where, x, -np.inf)
    if not x.size:
        return x
    infinite = (x == np.inf).any(axis, keepdims=True) & ~np.isnan(x).any(axis, keepdims=True)
    x = np.where(infinite, np.where(x == np.inf, 0, -np.inf), x)
    return np.where(x == -np.inf, x, reference.log_softmax(x, axis))


def softmax(x, axis=None, where=True):
    return np.exp(log_softmax(x, axis, where))


def weighted_sums(a, axis, b=1, keepdims=False, where=True):
    """Each slice's peak, and its sum relative to that."""
    a, b = np.broadcast_arrays(a, b)
    kept = where & (b != 0) & ((a != -np.inf) | np.isnan(b))
    peak = np.max(a, axis, keepdims=True, where=kept, initial=-np.inf)
    total = np.sum(b * np.where(a == peak, 1, np.exp(a - peak)), axis, keepdims=keepdims, where=kept)
    return peak.reshape(total.shape), total


def logsumexp(a, axis=None, b=1, keepdims=False, where=True):
    peak, total = weighted_sums(a, axis, b, keepdims, where)
    return peak + np.log(total)


def logcumsumexp(x, axis, reverse, exclusive):
    return reference.logcumsumexp(x, axis or 0, reverse, exclusive) if x.size else x


def _kl_terms(input, target, log_target):
    dropped = target == (-np.inf if log_target else 0)
    return np.where(dropped, 0, reference.kl_terms(input, target, log_target))


def kl_div(input, target, reduction, log_target, axis):
    terms = _kl_terms(input, target, log_target)
    if reduction == "none":
        return terms
    counts = {"sum": 1, "mean": np.ones_like(terms).sum(axis), "batchmean": (*terms.shape, 1)[0]}
    return terms.sum(axis) / counts[reduction]


def kl_div_logits(input, target, axis, temperature, keepdims):
    log_q, log_p = (log_softmax(x / temperature, axis) for x in np.broadcast_arrays(input, target))
    return _kl_terms(log_q, log_p, True).sum(axis, keepdims=keepdims)
