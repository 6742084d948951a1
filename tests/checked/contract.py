"""The kit's references in long double, with what the manual promises for empty slices and special values."""

import numpy as np

from ..kit import reference


def _prepared(x, bias, where):
    return np.where(where & (x != -np.inf) & (bias != -np.inf), x + bias, -np.inf)


def by_group(function, reduces, groups, axis, **arguments):
    """`function` on each group's entries in turn."""
    names = [name for name in arguments if isinstance(arguments[name], np.ndarray)]
    arrays = dict(zip(names, np.broadcast_arrays(*map(arguments.get, names)), strict=True))
    members = [np.flatnonzero(groups == label) for label in range(groups.max() + 1)]
    arguments |= {"axis": axis} | ({"keepdims": True} if reduces else {})
    parts = [
        function(**arguments | {name: x.take(each, axis) for name, x in arrays.items()}) for each in members
    ]
    joined = np.concatenate(parts, axis)
    return joined if reduces else joined.take(np.argsort(np.concatenate(members)), axis)


def log_softmax(x, axis=None, where=True, bias=0):
    x = _prepared(x, bias, where)
    if not x.size:
        return x
    infinite = (x == np.inf).any(axis, keepdims=True) & ~np.isnan(x).any(axis, keepdims=True)
    x = np.where(infinite, np.where(x == np.inf, 0, -np.inf), x)
    return np.where(x == -np.inf, x, reference.log_softmax(x, axis))


def softmax(x, axis=None, where=True, bias=0):
    return np.exp(log_softmax(x, axis, where, bias))


def entropy_logits(x, axis, where=True):
    logs = log_softmax(x, axis, where)
    return -np.where(logs == -np.inf, 0, np.exp(logs) * logs).sum(axis)


def weighted_sums(a, axis, b=1, keepdims=False, where=True, bias=0):
    """Each slice's peak, and its sum relative to that."""
    a, b = np.broadcast_arrays(_prepared(a, bias, True), b)
    kept = where & (b != 0) & ((a != -np.inf) | np.isnan(b))
    peak = np.max(a, axis, keepdims=True, where=kept, initial=-np.inf)
    total = np.sum(b * np.where(a == peak, 1, np.exp(a - peak)), axis, keepdims=keepdims, where=kept)
    return peak.reshape(total.shape), total


def logsumexp(a, axis=None, b=1, keepdims=False, where=True, bias=0):
    peak, total = weighted_sums(a, axis, b, keepdims, where, bias)
    return peak + np.log(total)


def logmeanexp(a, axis=None, keepdims=False, where=True, bias=0):
    count = np.ones_like(a).sum(axis, keepdims=keepdims, where=where)
    return logsumexp(a, axis, 1, keepdims, where, bias) - np.log(count)


def logcumsumexp(x, axis, reverse, exclusive, where=True, bias=0):
    x = _prepared(x, bias, where)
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
