"""Each op's stages, in order, on one group of whole slices. The last operand takes the result.

Sums are compensated, so even the longest slice needs no blocks and no merging.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

from llvmlite import ir

from numkern._cpu.kernels import kl_div, logcumsumexp, logsumexp, weighted_logsumexp
from numkern._cpu.runtime.compiler import inline
from numkern._cpu.runtime.memory import load_splat, on_stack, write
from numkern._cpu.runtime.tracing import traced
from numkern._lanes import Vector, full_like, select
from numkern._lanes.target import VECTOR_BYTES

from ..tiles import Along, Entries, Group, accumulate, load, new_sum, store, total
from ..tiles.groups import without_tail

_SCAN_STEPS = 32  # vectors in each of a scan's buffers

_, _normalise, _log_of_sum = logsumexp.logsumexp.functions
_, _, _reciprocal, _rescale = logsumexp.softmax.functions
_, _, _log_total, _log_weight = logsumexp.log_softmax.functions
_, _weigh, _log_size, _unsigned, _ = weighted_logsumexp.logsumexp.functions
_prefixes, _log_of_prefix = logcumsumexp.logcumsumexp.functions
_kl_term, _ = kl_div.value.functions
_log_kl_term, _ = kl_div.log_value.functions


@traced
def _deposit(group: Group, out: Entries, result: Vector) -> None:
    """Store one number for each slice."""
    if isinstance(group, Along):
        write(out.address, result.pick([0]).llvm)
    else:
        store(group, out, group.steps.like(0), result)


@traced
def _constant(number: Entries) -> Vector:
    return load_splat(number.address, number.missing)


@traced
def _buffer(like: Vector) -> Entries:
    address = on_stack(like.builder, ir.ArrayType(like.llvm.type, _SCAN_STEPS))
    return Entries(address, address.like(VECTOR_BYTES), address.like(0), like.like(-inf))


@traced
def _block(group: Group, x: Entries, start: Any) -> tuple[Group, Entries]:
    """As many steps from `start` on as fit a buffer."""
    left = group.steps - start
    width = group.width - start * x.missing.lanes if isinstance(group, Along) else group.width
    block = type(group)(select(left < _SCAN_STEPS, left, _SCAN_STEPS), width)
    return block, x._replace(address=x.address + start * x.stride)


@inline
def _logsumexp(group: Group, x: Entries, out: Entries) -> None:
    _deposit(group, out, _log_of_sum(*_normalise(group, x, None))[0])


@inline
def _weighted_logsumexp(group: Group, x: Entries, b: Entries, out: Entries) -> None:
    _deposit(group, out, _unsigned(*_log_size(*_weigh(group, x, b))))


@inline
def _softmax(group: Group, x: Entries, out: Entries) -> None:
    scale = _reciprocal(_normalise(group, x, out)[1])
    for step in range(group.steps):
        store(group, out, step, _rescale(load(group, out, step), scale))


@inline
def _log_softmax(group: Group, x: Entries, out: Entries) -> None:
    peak, rest = _normalise(group, x, None)
    log_total = _log_total(rest)
    for step in range(group.steps):
        store(group, out, step, _log_weight(load(group, x, step), peak, log_total))


@inline
def _logcumsumexp(group: Group, x: Entries, out: Entries) -> None:
    levels, rests = _buffer(x.missing), _buffer(x.missing)
    level, rest, lost = full_like(x.missing, -inf), full_like(x.missing, 0), full_like(x.missing, 0)
    for start in range(0, group.steps, _SCAN_STEPS):
        block, entries = _block(group, x, start)
        level, rest, lost = _prefixes(block, entries, level, rest, lost, levels, rests)
        for step in range(block.steps):
            store(
                group, out, start + step, _log_of_prefix(load(block, levels, step), load(block, rests, step))
            )


def _kl_terms(term: Callable[..., Vector]) -> Callable[..., None]:
    @inline
    def body(group: Group, input: Entries, target: Entries, share: Entries, out: Entries) -> None:
        factor = _constant(share)
        for step in range(group.steps):
            store(group, out, step, term(load(group, input, step), load(group, target, step), factor))

    return body


def _kl_sum(term: Callable[..., Vector]) -> Callable[..., None]:
    @inline
    def body(group: Group, input: Entries, target: Entries, share: Entries, out: Entries) -> None:
        factor = _constant(share)  # NaN for the mean of nothing
        running = new_sum(group, factor)
        for step in range(group.steps):
            terms = term(load(group, input, step), load(group, target, step), factor)
            running = accumulate(running, step, without_tail(group, step, terms))
        _deposit(group, out, select(factor == factor, total(group, running), factor))

    return body


BODIES: dict[str, Callable[..., None]] = {
    "logsumexp": _logsumexp,
    "weighted_logsumexp": _weighted_logsumexp,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logcumsumexp": _logcumsumexp,
    "kl_terms": _kl_terms(_kl_term),
    "kl_sum": _kl_sum(_kl_term),
    "log_kl_terms": _kl_terms(_log_kl_term),
    "log_kl_sum": _kl_sum(_log_kl_term),
}
