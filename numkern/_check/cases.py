"""A typical call of each op, for numkern and for its peers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import numkern as nk

Shape = tuple[int, ...]
Build = Callable[[np.random.Generator, Shape], np.ndarray]
Form = Callable[..., Any]  # takes a peer's module, the axis, and the arrays in order


def _logits(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 3 * rng.standard_normal(shape)


def _row_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[-1])


@dataclass(frozen=True)
class Case:
    """`op(**arrays, axis=axis, **options)`, differentiated by all its arrays."""

    name: str
    op: Callable[..., Any]
    arrays: dict[str, Build]
    options: dict[str, Any] = field(default_factory=dict)
    # "special" is scipy.special, or its twin in CuPy.
    peers: dict[str, Form] = field(default_factory=dict)

    def build(self, shape: Shape, dtype: Any) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        return {name: build(rng, shape).astype(dtype, copy=False) for name, build in self.arrays.items()}


def _family(name: str, argument: str) -> Case:
    peers: dict[str, Form] = {
        "special": lambda special, axis, x: getattr(special, name)(x, axis=axis),
        "torch": lambda torch, axis, x: getattr(torch, name)(x, axis),
        "jax": lambda jax, axis, x: getattr(jax.nn, name)(x, axis),
    }
    return Case(name, getattr(nk, name), {argument: _logits}, peers=peers)


CASES = {
    case.name: case
    for case in (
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
    )
}
