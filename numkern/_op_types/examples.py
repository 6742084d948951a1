"""Typical calls of an op, which `check`, `warm` and the tests of every op make, and their arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._dispatch.plans.task import Shape

Build = Callable[[np.random.Generator, Shape], np.ndarray]


@dataclass(frozen=True)
class Example:
    """A typical call: `op(**arrays, axis=axis, **options)`, with arrays of any size.

    An op that has no axis names its own `shapes`. `fixed` arrays have no derivative, and are built
    for the shape with its axis moved last.
    """

    arrays: dict[str, Build]
    options: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # tells an op's examples apart
    fixed: dict[str, Build] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = ()
    warm_only: bool = False  # common options, which compile differently but reach no further stage
    timed_core: Shape = (4096,)  # the last axes of the shape that is timed


def logits(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return 3 * rng.standard_normal(shape)


def row_weights(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(0.5, 2, shape[-1])


def group_labels(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """In any order, for groups of very unequal sizes, of which none is empty."""
    return np.asarray(np.unique(rng.zipf(1.5, shape[-1]), return_inverse=True)[1])


def in_runs(name: str, **options: Any) -> Example:
    """The CPU has kernels of its own for groups that are consecutive runs."""
    fixed: dict[str, Build] = {"groups": lambda rng, shape: np.sort(group_labels(rng, shape))}
    return Example({name: logits}, options, "runs", fixed, shapes=((3, 1000),), warm_only=True)


def probabilities(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def log_probabilities(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.asarray(np.log(probabilities(rng, shape)))


def row_indices(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """As many as the table has rows. Most differ, but one row takes a sixteenth of the hits."""
    indices = rng.permutation(shape[0])
    indices[::16] = 1
    return indices
