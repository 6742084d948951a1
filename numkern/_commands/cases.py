"""A typical call of each op, for numkern and for its peers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

import numkern as nk

from .case import Build, Case, Form, Shape
from .gaussians import GAUSSIAN_CASES


def _logits(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 3 * rng.standard_normal(shape)


def _row_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[-1])


def _probabilities(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def _log_probabilities(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(np.log(_probabilities(rng, shape)))


def _indices(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """As many as the table has rows. Most differ, but one row takes a sixteenth of the hits."""
    indices = rng.permutation(shape[0])
    indices[::16] = 1
    return indices


def _offsets(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.append(0, np.sort(rng.integers(shape[0], size=shape[0] // 8)))


def _sample_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[0])


def _bag(mode: str, **arrays: Build) -> Case:
    peers: dict[str, Form] = {
        "torch": lambda torch, axis, table, *more: torch.nn.functional.embedding_bag(
            more[-2], table, more[-1], mode=mode, per_sample_weights=more[0] if arrays else None
        )
    }
    options = {"mode": mode, "padding_idx": 0}
    indexing: dict[str, Build] = {"indices": _indices, "offsets": _offsets}
    tables = (70, 12), (40, 301)
    return Case(
        f"embedding_bag {mode}",
        nk.embedding_bag,
        {"weight": _logits, **arrays},
        options,
        peers,
        indexing,
        tables,
    )


def _family(name: str, argument: str) -> Case:
    peers: dict[str, Form] = {
        "special": lambda special, axis, x: getattr(special, name)(x, axis=axis),
        "torch": lambda torch, axis, x: getattr(torch, name)(x, axis),
        "jax": lambda jax, axis, x: getattr(jax.nn, name)(x, axis),
    }
    return Case(name, getattr(nk, name), {argument: _logits}, peers=peers)


def _kl_div(name: str, log_target: bool) -> Case:
    peers: dict[str, Form] = {
        "torch": lambda torch, axis, x, t: torch.nn.functional.kl_div(
            x, t, reduction="none", log_target=log_target
        ).sum(axis)
    }
    arrays: dict[str, Build] = {
        "input": _log_probabilities,
        "target": _log_probabilities if log_target else _probabilities,
    }
    return Case(name, nk.kl_div, arrays, {"reduction": "sum", "log_target": log_target}, peers)


def _plain_kl(softmax: Form, log_softmax: Form, axis: int, x: Any, t: Any) -> Any:
    return (softmax(t, axis) * (log_softmax(t, axis) - log_softmax(x, axis))).sum(axis)


CASES = {
    case.name: case
    for case in (
        Case(
            "embedding",
            nk.embedding,
            {"weight": _logits},
            {"padding_idx": 0, "scale_grad_by_freq": True},
            {"torch": lambda torch, axis, table, indices: torch.nn.functional.embedding(indices, table, 0)},
            {"indices": _indices},
            ((2400, 12), (40, 301)),  # the first has a run that is long enough to share
        ),
        _bag("sum", per_sample_weights=_sample_weights),
        _bag("max"),
        _family("logsumexp", "a"),
        Case(
            "logsumexp b",
            nk.logsumexp,
            {"a": _logits, "b": _row_weights},
            peers={
                "special": lambda special, axis, a, b: special.logsumexp(a, axis=axis, b=b),
                "torch": lambda torch, axis, a, b: torch.logsumexp(a + b.log(), axis),
                "jax": lambda jax, axis, a, b: jax.nn.logsumexp(a, axis, b=b),
            },
        ),
        _family("softmax", "x"),
        _family("log_softmax", "x"),
        Case(
            "logcumsumexp",
            nk.logcumsumexp,
            {"x": _logits},
            peers={
                "torch": lambda torch, axis, x: torch.logcumsumexp(x, axis),
                "jax": lambda jax, axis, x: jax.lax.cumlogsumexp(x, axis),
            },
        ),
        _kl_div("kl_div", log_target=False),
        _kl_div("kl_div log_target", log_target=True),
        Case(
            "kl_div_logits",
            nk.kl_div_logits,
            {"input": _logits, "target": _logits},
            peers={
                "special": lambda special, axis, x, t: _plain_kl(
                    special.softmax, special.log_softmax, axis, x, t
                ),
                "torch": lambda torch, axis, x, t: _plain_kl(torch.softmax, torch.log_softmax, axis, x, t),
                "jax": lambda jax, axis, x, t: _plain_kl(jax.nn.softmax, jax.nn.log_softmax, axis, x, t),
            },
        ),
        *GAUSSIAN_CASES,
    )
}


class UnknownOpError(LookupError):
    pass


def starting_with(prefixes: tuple[str, ...], cases: Iterable[Case]) -> list[Case]:
    """All of `cases` if there is no prefix."""
    chosen = [case for case in cases if case.name.startswith(prefixes or "")]
    if not chosen:
        raise UnknownOpError(f"no op starts with {' or '.join(prefixes)}; there are {', '.join(CASES)}")
    return chosen
