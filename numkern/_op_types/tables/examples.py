"""Typical calls of embedding and embedding_bag. A shape is the table's."""

from __future__ import annotations

import numpy as np

from ..._dispatch.plans.task import Shape
from ..._ops.embedding import embedding
from ..._ops.embedding_bag import embedding_bag
from ..registry import Build, Example, declare, logits


def _indices(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """As many as the table has rows. Most differ, but one row takes a sixteenth of the hits."""
    indices = rng.permutation(shape[0])
    indices[::16] = 1
    return indices


def _offsets(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.append(0, np.sort(rng.integers(shape[0], size=shape[0] // 8)))


def _sample_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[0])


def _long_bags(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.integers(shape[0], size=(4, shape[0] // 4))


_TABLE: dict[str, Build] = {"weight": logits}
_LOOKUPS: dict[str, Build] = {"indices": _indices}
_RUNS: dict[str, Build] = {"indices": _indices, "offsets": _offsets}
_ROWS: dict[str, Build] = {"indices": _long_bags}
_SHAPES = (70, 12), (40, 301)

declare(
    embedding,
    # The first table has a run that is long enough to share.
    Example(_TABLE, {"padding_idx": 0, "scale_grad_by_freq": True}, "", _LOOKUPS, ((2400, 12), (40, 301))),
    Example(_TABLE, {}, "plain", _LOOKUPS, _SHAPES, warm_only=True),
)
declare(
    embedding_bag,
    Example(
        _TABLE | {"per_sample_weights": _sample_weights},
        {"mode": "sum", "padding_idx": 0},
        "sum",
        _RUNS,
        _SHAPES,
    ),
    Example(_TABLE, {"mode": "max", "padding_idx": 0}, "max", _RUNS, _SHAPES),
    *(
        Example(_TABLE, {"mode": mode}, f"{mode} {label}", bags, _SHAPES, warm_only=True)
        for mode in ("sum", "mean", "max")
        for label, bags in {"1-D": _RUNS, "2-D": _ROWS}.items()
    ),
)
