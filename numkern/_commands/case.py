"""One op on arrays of any size: how to build them, and the calls that reach all its kernels."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import numkern as nk

from .._dispatch.plans.task import Shape
from .._op_types.examples import Build, Example
from .peers import Peer

__all__ = ["Build", "Calls", "Case", "Shape"]

Calls = dict[str, Callable[[], tuple[Any, ...]]]


@dataclass(frozen=True)
class Case:
    """An `Example` of an op, differentiated by all its arrays."""

    name: str
    op: Callable[..., Any]
    arrays: dict[str, Build]
    options: dict[str, Any] = field(default_factory=dict)
    peers: dict[str, Peer] = field(default_factory=dict)
    fixed: dict[str, Build] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = ()
    timed_core: Shape = Example.timed_core
    order: int = 2  # of its highest derivative
    timed: bool = True  # false for one that only reaches a rare path

    def settings(self, shape: Shape, axis: int, put: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        """The arguments that have no derivative."""
        rng = np.random.default_rng(2)
        slices_last = (*shape[:axis], *shape[axis + 1 :], *shape[axis : axis + 1])
        fixed = {
            name: put(build(rng, shape if self.shapes else slices_last)) for name, build in self.fixed.items()
        }
        return (
            fixed | ({"axis": axis} if "axis" in inspect.signature(self.op).parameters else {}) | self.options
        )

    def build(self, shape: Shape, dtype: Any) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        return {name: build(rng, shape).astype(dtype, copy=False) for name, build in self.arrays.items()}

    def results(self, arrays: dict[str, Any], settings: dict[str, Any]) -> tuple[Any, ...]:
        found = self.op(**arrays, **settings)
        return found if isinstance(found, tuple) else (found,)

    def inputs(self, shape: Shape, axis: int, dtype: np.dtype) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The arrays, and a cotangent."""
        arrays = self.build(shape, dtype)
        value_shape = np.shape(self.results(arrays, self.settings(shape, axis, np.asarray))[0])
        return arrays, np.asarray(np.random.default_rng(1).standard_normal(value_shape), dtype)

    def timed_shape(self, numbers: int) -> Shape:
        return numbers // math.prod(self.timed_core), *self.timed_core

    def linearize(self, arrays: dict[str, Any], settings: dict[str, Any]) -> nk.Linearization:
        return nk.linearize(self.op, **arrays, **settings, wrt=tuple(arrays))

    def calls(self, arrays: dict[str, Any], g: Any, settings: dict[str, Any]) -> Calls:
        """The value and each derivative. The arrays serve as their own tangents."""
        calls: Calls = {"value": lambda: self.results(arrays, settings)}
        if not self.order:
            return calls
        linear, tangents = self.linearize(arrays, settings), tuple(arrays.values())
        calls |= {"vjp": lambda: linear.vjp(g), "jvp": lambda: (linear.jvp(tangents),)}
        return calls | ({"hvp": lambda: linear.hvp(g, tangents)} if self.order > 1 else {})
