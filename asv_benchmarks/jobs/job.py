"""What a job is."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Arrays = tuple[np.ndarray, ...]
Program = Callable[..., Any]  # takes the job's data, and gives its answer as one array


@dataclass(frozen=True)
class Job:
    """A whole piece of statistical work in float64, written once for each library.

    A program imports its library when it runs, so that a process loads only the one that it times.
    """

    task: str  # a sentence for the manual
    data: Callable[[np.random.Generator], Arrays]
    programs: dict[str, Program]  # numkern's, JAX's and a specialist's, by the package's name on PyPI
    tolerance: float  # for the gap between two answers, relative to their largest entry

    @property
    def specialist(self) -> str:
        """The package that is made for this job."""
        (name,) = self.programs.keys() - {"numkern", "jax"}
        return name

    def prepare(self, package: str) -> Callable[[], np.ndarray]:
        data = self.data(np.random.default_rng(0))
        return lambda: np.asarray(self.programs[package](*data))


def jitted(function: Callable[..., Any]) -> Program:
    """`function(jax, *arrays)` under `jax.jit`, which compiles it once."""

    @functools.cache
    def compiled() -> Any:
        jax = importlib.import_module("jax")
        jax.config.update("jax_enable_x64", True)
        return jax.jit(functools.partial(function, jax))

    return lambda *arrays: compiled()(*arrays)


@jitted
def on_jax(jax: Any, *arrays: Any) -> Any:
    """JAX's own copies of data that an optimiser will hand to it many times."""
    return arrays
