"""The same work in other libraries, for the cases that have a counterpart. "special" is scipy.special."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Peer = Callable[..., Any]  # takes the library's module, the axis, and the arrays in order


def _same_name(name: str) -> dict[str, Peer]:
    return {
        "special": lambda special, axis, x: getattr(special, name)(x, axis=axis),
        "torch": lambda torch, axis, x: getattr(torch, name)(x, axis),
        "jax": lambda jax, axis, x: getattr(jax.nn, name)(x, axis),
    }


def _kl_div(log_target: bool) -> Peer:
    return lambda torch, axis, x, t: torch.nn.functional.kl_div(
        x, t, reduction="none", log_target=log_target
    ).sum(axis)


def _plain_kl(module: Any, axis: int, x: Any, t: Any) -> Any:
    return (module.softmax(t, axis) * (module.log_softmax(t, axis) - module.log_softmax(x, axis))).sum(axis)


def _plain_entropy(module: Any, axis: int, x: Any) -> Any:
    return -(module.softmax(x, axis) * module.log_softmax(x, axis)).sum(axis)


PEERS: dict[str, dict[str, Peer]] = {
    "embedding": {
        "torch": lambda torch, axis, table, indices: torch.nn.functional.embedding(indices, table, 0)
    },
    "embedding_bag sum": {
        "torch": lambda torch, axis, table, weights, indices, offsets: torch.nn.functional.embedding_bag(
            indices, table, offsets, mode="sum", per_sample_weights=weights
        )
    },
    "embedding_bag max": {
        "torch": lambda torch, axis, table, indices, offsets: torch.nn.functional.embedding_bag(
            indices, table, offsets, mode="max"
        )
    },
    **{name: _same_name(name) for name in ("logsumexp", "softmax", "log_softmax")},
    "logsumexp b": {
        "special": lambda special, axis, a, b: special.logsumexp(a, axis=axis, b=b),
        "torch": lambda torch, axis, a, b: torch.logsumexp(a + b.log(), axis),
        "jax": lambda jax, axis, a, b: jax.nn.logsumexp(a, axis, b=b),
    },
    "logsumexp bias": {
        "special": lambda special, axis, a, bias: special.logsumexp(a + bias, axis=axis),
        "torch": lambda torch, axis, a, bias: torch.logsumexp(a + bias, axis),
        "jax": lambda jax, axis, a, bias: jax.nn.logsumexp(a + bias, axis),
    },
    "logmeanexp": {"jax": lambda jax, axis, a: jax.nn.logmeanexp(a, axis)},
    "log1mexp": {"jax": lambda jax, axis, x: jax.nn.log1mexp(-x)},
    "entropy_logits": {
        "special": _plain_entropy,
        "torch": _plain_entropy,
        "jax": lambda jax, *rest: _plain_entropy(jax.nn, *rest),
    },
    "cross_entropy": {
        "torch": lambda torch, axis, x, labels: torch.nn.functional.cross_entropy(
            x.movedim(axis, 1), labels, ignore_index=0
        )
    },
    "softmax_matmul": {
        "special": lambda special, axis, x, values, bias: special.softmax(x + bias, -1) @ values,
        "torch": lambda torch, axis, x, values, bias: torch.softmax(x + bias, -1) @ values,
        "jax": lambda jax, axis, x, values, bias: jax.nn.softmax(x + bias) @ values,
    },
    "logcumsumexp": {
        "torch": lambda torch, axis, x: torch.logcumsumexp(x, axis),
        "jax": lambda jax, axis, x: jax.lax.cumlogsumexp(x, axis),
    },
    "kl_div": {"torch": _kl_div(log_target=False)},
    "kl_div log_target": {"torch": _kl_div(log_target=True)},
    "kl_div_logits": {
        "special": _plain_kl,
        "torch": _plain_kl,
        "jax": lambda jax, *rest: _plain_kl(jax.nn, *rest),
    },
}
